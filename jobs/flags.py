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
_ARGUMENT = re.compile(r"(?<=[ (])(\w+)=('[^']*'|\w+)?(?=[ ,;:)]|\.?$|\. )", re.MULTILINE)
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
    parser.add_argument(
        "--recipe",
        type=any_recipe,
        choices=recipes,
        default="imagenet",
        help=("" if recipes else f"{ANY_RECIPE}; ") + "default: imagenet",
    )
    parser.add_argument("--size", type=at_least(1), help="image side; default: the recipe's")
    parser.add_argument(
        "--batch-size", type=at_least(1), help=f"per rank; default: {batch_size}, or 2 volumes"
    )
    parser.set_defaults(usual_batch_size=batch_size)
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--fold", type=at_least(0), help="of prepared volumes; default: 0")
    parser.add_argument("--nfolds", type=at_least(2), help="default: 5")
    add_data_arguments(parser)


def batch_size_from(options: argparse.Namespace) -> int:
    return int(
        options.batch_size or (2 if options.recipe == "nnunet" else options.usual_batch_size)
    )


def add_loader_arguments(
    parser: argparse.ArgumentParser, recipes: Collection[str], *, batch_size: int
) -> None:
    add_recipe_arguments(parser, recipes, batch_size=batch_size)
    parser.add_argument(
        "--max-errors", type=at_least(0), default=0, help="bad samples that each rank may skip"
    )
    parser.add_argument("--backend", choices=ingest.Pool.BACKENDS, default="auto")
    parser.add_argument(
        "--device", choices=("auto", "cpu", "cuda"), default="auto", help="of decoding"
    )
    parser.add_argument("--placement", choices=("auto", "cluster", "trainer"), default="auto")
    parser.add_argument(
        "--decode-workers",
        type=lambda text: 0 if text == "0" else count_or_range(text),
        metavar="N|MIN:MAX",
        help="for each rank; 0 decodes in the rank itself",
    )
    parser.add_argument("--gpus-per-worker", type=float, metavar="SHARE", help="of decoding")


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image", metavar="COLUMN", help="default: recognised")
    parser.add_argument("--label", metavar="COLUMN", help="default: recognised")
    parser.add_argument("--class-names", nargs="+", metavar="NAME", help="in the labels' order")
    parser.add_argument("--tags", metavar="SEPARATOR", help="between several classes in one cell")
    parser.add_argument("--root", metavar="FOLDER", help="where a manifest's paths start")
    parser.add_argument("--encoding", help="of a manifest that is not Unicode, such as cp1252")
    parser.add_argument("--label-maps", metavar="FOLDER", help="pairs with the images by name")
    parser.add_argument("--masks", action="store_true", help="read the objects' masks too")
    parser.add_argument("--keypoints", action="store_true", help="read the objects' keypoints too")
    parser.add_argument("--box-format", choices=BOX_FORMATS, help="of a table; default: recognised")
    parser.add_argument(
        "--data-format", choices=format_names(), metavar="NAME", help="default: recognised"
    )
    parser.add_argument("--media", choices=("images", "videos"), help="where there are both")
    parser.add_argument(
        "--palette",
        type=_palette_entry,
        nargs="+",
        metavar="VALUE[=CLASS]",
        help="each class's value or colour in the label maps, as in `0 255` or `0,0,0 128,64,128`",
    )
    parser.add_argument(
        "--label-orientation",
        choices=("stored", "upright"),
        help="what the label maps of images with an EXIF orientation were drawn on",
    )
    parser.add_argument("--cache-dir", help="keeps remote data on each node's disk")
    parser.add_argument("--cache-limit", metavar="SIZE", help="default: 50GiB")
    parser.add_argument(
        "--retry-seconds", type=float, help="to wait for a store that is down; default: 300"
    )
    parser.add_argument("--exclude", metavar="FILE", help="what `ingest check --json` printed")
    parser.add_argument(
        "--allow-incomplete", action="store_true", help="although shards, files or rows are lost"
    )


def add_caption_arguments(parser: argparse.ArgumentParser) -> None:
    """A command without these flags has no use for captions, and reads none."""
    parser.add_argument(
        "--caption",
        nargs="?",
        const=True,
        metavar="NAME",
        help="insist on captions, perhaps of this column or ending; default: recognised",
    )
    parser.add_argument("--no-caption", dest="caption", action="store_false", help="read none")


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="replace files that ingest did not write, too"
    )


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
    chosen["caption"] = getattr(options, "caption", None)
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
        if found[0] == "caption=False" and name in vars(options):
            return "--no-caption"
        if name not in vars(options) or value == "False":
            return found[0]
        return "--" + name.replace("_", "-") + ("" if value in (None, "True") else f" {value}")

    return _ARGUMENT.sub(flag, message)
