"""Flags and set-up that several commands share."""

import argparse
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import ingest
from ingest import tools
from ingest.extend import Volume
from ingest.tools import BOX_FORMATS, Output, format_names, is_uri, match_split

RECIPES: dict[str, tuple[int | None, list[str]]] = {
    "imagenet": (224, ["size"]),
    "simclr": (224, ["size"]),
    "ade20k": (512, ["base_size", "final_size"]),
    "spade": (256, ["image_shape"]),
    "nnunet": (None, []),
    "detection": (None, ["size"]),
    "video": (224, ["size"]),
    "text_to_image": (512, []),
}
"""Each recipe's usual size, and the options that `--size` sets."""
_SAME_NAMES = (
    *("image", "label", "tags", "root", "encoding", "exclude", "allow_incomplete"),
    *("label_maps", "label_orientation", "masks", "keypoints", "box_format", "fold", "nfolds"),
    *("cache_dir", "cache_limit", "retry_seconds", "media"),
)
DATA_FLAGS = {name: name for name in _SAME_NAMES} | {
    "format": "data_format",
    "classes": "class_names",
}
"""For each argument of `ingest.open`, the flag that sets it."""
# A word of its own, unlike the folder `split=train/` in a path.
_ARGUMENT = re.compile(
    r"(?<=[ (])(\w+)=('[^']*'|\w+|\[[\d, ]+]|\{[\d:, ]+})?(?=[ ,;:)]|\.?$|\. )", re.MULTILINE
)
_PHRASES = {
    r"\blabel=False": "--no-labels",
    r"\bcaption=False": "--no-caption",
    r"\btrimmed=False": "--no-trimmed",
    r"\bclasses=\[\*map\(str, range\((\d+)\)\)]": r"--class-names $(seq 0 $((\1 - 1)))",
    r"\bworkers=0": "--decode-workers 0",
    r"\bPool\(device='cuda'\)": "--device cuda",
    r"\bPool\('cpu'\)": "--backend cpu",
    r"\bdrop placement and gpus_per_worker": "drop --placement and --gpus-per-worker",
    r"\bdrop gpus_per_worker": "drop --gpus-per-worker",
    r"\bLower \w*batch_size, or pass last=.*": "Lower --batch-size",
}
"""Advice of the library's that takes more than an argument's name to say in flags."""
WEIGHTS_HELP = "a .safetensors file, a state dict, or none for untrained (default: published ones)"
DEVICES = "auto", "cpu", "cuda"
ANY_RECIPE = f"{', '.join(RECIPES)}, or your own as FILE.py:NAME or MODULE:NAME"


def make_recipe(
    name: str, size: int | None, source: ingest.Source | None = None, **options: Any
) -> ingest.Recipe:
    if name not in RECIPES:
        return tools.import_recipe(name)
    if name == "nnunet" and size and source and isinstance(lead := source.schema.lead, Volume):
        options["patch_size"] = [size] * len(lead.patch)
    recipe: ingest.Recipe = getattr(ingest.recipes, name)(
        **dict.fromkeys(RECIPES[name][1], size), **options
    )
    return recipe


def usual_size(recipe: str) -> int | None:
    return RECIPES.get(recipe, (None,))[0]


def size_from(options: argparse.Namespace) -> int | None:
    return options.size or usual_size(options.recipe)


def any_recipe(text: str) -> str:
    if text not in RECIPES and ":" not in text:
        raise argparse.ArgumentTypeError(
            f"invalid choice: {text!r} (choose from {', '.join(RECIPES)}, or FILE.py:NAME)"
        )
    return text


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 0 and below 1, not {text}")
    return float(text)


def count_or_range(text: str) -> tuple[int, int]:
    least, colon, most = text.partition(":")
    ends = at_least(1)(least), at_least(1)(most if colon else least)
    if ends[0] > ends[1]:
        raise argparse.ArgumentTypeError(f"must be MIN:MAX in that order, not {text}")
    return ends


def add_recipe_arguments(
    parser: argparse.ArgumentParser, recipes: Collection[str] | None, *, batch_size: int
) -> None:
    """Adds the flags of a recipe. With `recipes=None` they take any, and the user's own."""
    add = parser.add_argument_group("the batches").add_argument
    sizes = (f"{usual_size(name)} for {name}" for name in recipes or RECIPES if usual_size(name))
    add(
        "--recipe",
        type=any_recipe,
        choices=recipes,
        default="imagenet",
        help=f"the augmentations{'' if recipes else f': {ANY_RECIPE}'} (default: imagenet)",
    )
    add(
        "--size",
        type=at_least(1),
        help=f"the images' side (default: a pretrained model's, or else {', '.join(sizes)})",
    )
    add(
        "--batch-size",
        type=at_least(1),
        metavar="N",
        help=f"the samples in each trainer's batch (default: {batch_size}, or 2 volumes)",
    )
    parser.set_defaults(usual_batch_size=batch_size)
    add("--seed", type=int, default=0, help="fixes the order and the augmentations (default: 0)")
    add(
        "--fold",
        type=at_least(0),
        help="the part of prepared volumes to validate on, or UCF101's fold (default: the first)",
    )
    add("--nfolds", type=at_least(2), help="the number of such parts (default: 5)")
    add_data_arguments(parser)


def batch_size_from(options: argparse.Namespace) -> int:
    return int(
        options.batch_size or (2 if options.recipe == "nnunet" else options.usual_batch_size)
    )


def add_loader_arguments(
    parser: argparse.ArgumentParser, recipes: Collection[str], *, batch_size: int
) -> None:
    add_recipe_arguments(parser, recipes, batch_size=batch_size)
    add = parser.add_argument_group("decoding").add_argument
    add(
        "--max-errors",
        type=at_least(0),
        default=0,
        metavar="N",
        help="the bad samples that each trainer may skip (default: 0)",
    )
    add(
        "--decode-workers",
        type=lambda text: 0 if text == "0" else count_or_range(text),
        metavar="N|MIN:MAX",
        help="the workers that read and decode for each trainer; with 0, the trainer does that "
        "itself (default: as many as fit)",
    )
    for flag, choices, text in (
        ("--backend", ingest.Pool.BACKENDS, "the library that decodes and augments"),
        ("--device", DEVICES, "whether CPUs or GPUs do that"),
        ("--placement", ("auto", "cluster", "trainer"), "on Ray's workers, or on a trainer's GPU"),
    ):
        add(flag, choices=choices, default="auto", help=f"{text} (default: auto)")
    add(
        "--gpus-per-worker",
        type=float,
        metavar="SHARE",
        help="the share of a GPU that each worker reserves (default: at most 0.5)",
    )


def add_predictor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=DEVICES,
        default="auto",
        help="where the model runs; pass cuda if a cluster's GPUs scale from zero (default: auto)",
    )
    parser.add_argument(
        "--workers",
        type=at_least(1),
        metavar="N",
        help="each decodes images and runs the model (default: one for each GPU, or else core)",
    )


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "reading the data",
        "By default the format and the columns are recognised, and none of these is needed.",
    ).add_argument
    formats = format_names()
    add("--data-format", choices=formats, metavar="NAME", help=f"one of {', '.join(formats)}")
    add("--media", choices=("images", "videos"), help="which to read, where there are both")
    add("--image", metavar="COLUMN", help="the column of images")
    add("--label", metavar="COLUMN", help="the column of labels")
    add("--no-labels", action="store_true", help="read the images alone")
    add("--class-names", nargs="+", metavar="NAME", help="the classes, in the order of their ids")
    add("--tags", metavar="SEPARATOR", help="what stands between several classes in one cell")
    add("--root", metavar="FOLDER", help="where a manifest's paths start")
    add("--encoding", help="that of a manifest that is not Unicode, such as cp1252")
    add("--masks", action="store_true", help="read the masks of objects, besides their boxes")
    add("--keypoints", action="store_true", help="read the keypoints of objects too")
    add("--box-format", choices=BOX_FORMATS, help="what the four numbers of a table's boxes mean")
    add("--label-maps", metavar="FOLDER", help="label maps, which pair with the images by name")
    add(
        "--palette",
        type=_palette_entry,
        nargs="+",
        metavar="VALUE[=CLASS]",
        help="each class's value or colour in the label maps, as in `0 255` or `0,0,0 128,64,128`",
    )
    add(
        "--label-orientation",
        choices=("stored", "upright"),
        help="what the label maps of images with an EXIF orientation were drawn on",
    )
    add("--exclude", metavar="FILE", help="leave out the samples that `ingest check --json` found")
    add("--allow-incomplete", action="store_true", help="go on if shards, files or rows are lost")
    add("--cache-dir", metavar="FOLDER", help="keep remote data in this folder of each machine")
    add("--cache-limit", metavar="SIZE", help="the most that it holds (default: 50GiB)")
    add("--retry-seconds", type=float, help="how long to wait for a failing store (default: 300)")


def add_buckets_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--buckets",
        type=at_least(64),
        metavar="SIDE",
        help="sort by aspect ratio into shapes of about SIDE² pixels (default: only for the recipe "
        "text_to_image, at its size)",
    )


def buckets_from(options: argparse.Namespace, size: int | None) -> list[tuple[int, int]] | None:
    side = options.buckets or (options.recipe == "text_to_image" and size)
    return ingest.buckets(side) if side else None


def add_caption_and_video_arguments(parser: argparse.ArgumentParser) -> None:
    """A command without these flags reads no captions, and refuses videos."""
    parser.add_argument(
        "--trimmed",
        action=argparse.BooleanOptionalAction,
        help="whether a manifest's videos are cut to their times already (default: recognised)",
    )
    parser.add_argument(
        "--caption",
        nargs="?",
        const=True,
        metavar="NAME",
        help="insist on captions, perhaps of this column or file ending (default: recognised)",
    )
    parser.add_argument(
        "--no-caption", dest="caption", action="store_false", help="read no captions"
    )


def add_output_arguments(parser: argparse.ArgumentParser, kind: str, text: str) -> None:
    """Adds `--output`, which must be given, with the flag or as a second word."""
    parser.add_argument("--output", metavar=kind, help=f"{text}; or give it after DATA")
    # With nargs="?", argparse would not find it after a flag.
    parser.add_argument("second_word", help=argparse.SUPPRESS).required = False
    add_overwrite_argument(parser)


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace files that ingest did not write, or wrote with other settings",
    )


def add_trainers_argument(parser: argparse.ArgumentParser, **options: Any) -> None:
    """Adds `--trainers`, and its released name `--workers`, which the help leaves out."""
    parser.add_argument("--trainers", **options)
    options.update(dest="trainers", help=argparse.SUPPRESS)
    parser.add_argument("--workers", **options)


def output_from(options: argparse.Namespace, location: str | None = None) -> Output:
    """Returns the command's output, or `location`.

    Not even --overwrite lets it lie within the data.
    """
    chosen = {name: getattr(options, name, None) for name in ("root", "label_maps")}
    return Output.apart_from(location or options.output, options.data, options.overwrite, **chosen)


def _palette_entry(text: str) -> tuple[str | tuple[int, ...], int | None]:
    value, _, index = text.partition("=")
    parsed = tuple(map(int, value.split(","))) if value[:1].isdecimal() else value
    return parsed, int(index) if index else None


def data_options(options: argparse.Namespace) -> dict[str, Any]:
    """Returns the arguments of `ingest.open` that the flags give."""
    cache = getattr(options, "cache_dir", None)
    # Mosaic Streaming's own folder may be both the data and the cache.
    if cache and not is_uri(options.data) and Path(cache).resolve() != Path(options.data).resolve():
        Output.at(cache).require_outside(options.data)
    given = {name: getattr(options, flag, None) for name, flag in DATA_FLAGS.items()}
    chosen = {
        name: value for name, value in given.items() if value is not None and value is not False
    }
    if getattr(options, "no_labels", False):
        if "label" in chosen:
            raise ingest.ConfigError("--label and --no-labels contradict each other")
        chosen["label"] = False
    if "caption" in vars(options):
        chosen |= {"caption": options.caption, "trimmed": options.trimmed}
    else:
        chosen |= {"caption": False, "_refuses_videos": True}
    if palette := getattr(options, "palette", None):
        chosen["palette"] = {v: at if to is None else to for at, (v, to) in enumerate(palette)}
    return chosen


def open_data(options: argparse.Namespace, split: str | None, **more: Any) -> ingest.Source:
    return ingest.open(options.data, split=split, **data_options(options) | more)


def main_split(options: argparse.Namespace) -> str | None:
    return options.split or ("train" if has_split(options, "train") else None)


def has_split(options: argparse.Namespace, split: str) -> bool:
    return bool(match_split(split, ingest.splits(options.data, **data_options(options))))


def pool_from(options: argparse.Namespace) -> ingest.Pool:
    return ingest.Pool(
        options.backend,
        device=options.device,
        placement=options.placement,
        workers=options.decode_workers,
        gpus_per_worker=options.gpus_per_worker,
    )


def in_flags(message: str, options: argparse.Namespace) -> str:
    """Rewrites the library's advice, such as `split='val'`, with this command's flags."""

    def flag(found: re.Match[str]) -> str:
        name, value = DATA_FLAGS.get(found[1], found[1]), found[2]
        if name not in vars(options) or value == "False":
            return found[0]
        if value and value[0] in "[{":
            value = value[1:-1].replace(",", "").replace(": ", "=")
        return "--" + name.replace("_", "-") + ("" if value in (None, "True") else f" {value}")

    for phrase, flags in _PHRASES.items():
        message = re.sub(phrase, flags, message)
    return _ARGUMENT.sub(flag, message)
