"""Flags and set-up that several commands share."""

import argparse
import contextlib
import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import ingest
from actors.backends import BATCH_BACKENDS
from actors.kinds import Volume
from ingest.opening import split_names
from ingest.runtime import executors
from ingest.sources.objects_column import BOX_FORMATS
from ingest.sources.registry import format_names
from ingest.sources.splits import match_split
from ingest.storage.locations import is_uri
from jobs import own_recipes
from jobs.outputs import Output, require_visible

RECIPES: dict[str, tuple[int | None, list[str]]] = {
    "imagenet": (224, ["size"]),
    "simclr": (224, ["size"]),
    "ade20k": (512, ["base_size", "final_size"]),
    "spade": (256, ["image_shape"]),
    "nnunet": (None, []),
    "detection": (None, ["size"]),
}
"""Each one's usual size, and the options that `--size` sets."""
_WORTH_A_CLUSTER = 2000
ANY_RECIPE = f"{', '.join(RECIPES)}, or your own as FILE.py:NAME or MODULE:NAME"


def make_recipe(
    name: str, size: int | None, source: ingest.Source, **options: Any
) -> ingest.Recipe:
    if own_recipes.is_own(name):
        return own_recipes.load(name)
    if name == "nnunet" and size and isinstance(lead := source.catalog.schema.lead, Volume):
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
    if text not in RECIPES and not own_recipes.is_own(text):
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
    """With `recipes=None` it takes any, and the user's own."""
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
    parser.add_argument("--backend", choices=("auto", "cpu", *BATCH_BACKENDS), default="auto")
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


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="replace files that ingest did not write, too"
    )


def output_from(options: argparse.Namespace, location: str | None = None) -> Output:
    """The command's output, or `location`. Not even --overwrite lets it lie within the data."""
    output = Output.at(location or options.output)
    root = getattr(options, "root", None)
    if root and Output.at(options.data).lies_within(Output.at(root)):
        root = None  # it is a project's folder, which holds the manifest and much else
    for read in filter(None, (options.data, root, getattr(options, "label_maps", None))):
        output.require_outside(read)
    return dataclasses.replace(output, overwrite=options.overwrite)


def _palette_entry(text: str) -> tuple[str | tuple[int, ...], int | None]:
    value, _, index = text.partition("=")
    parsed = tuple(map(int, value.split(","))) if value[:1].isdecimal() else value
    return parsed, int(index) if index else None


def open_data(options: argparse.Namespace, split: str | None, **more: Any) -> ingest.Source:
    cache = getattr(options, "cache_dir", None)
    # Mosaic Streaming's own folder may be both the data and the cache.
    if cache and not is_uri(options.data) and Path(cache).resolve() != Path(options.data).resolve():
        Output.at(cache).require_outside(options.data)
    names = ("image", "label", "cache_dir", "cache_limit", "exclude", "fold", "nfolds")
    more.setdefault("retry_seconds", getattr(options, "retry_seconds", None))
    chosen = {n: getattr(options, n, None) for n in (*names, "tags", "root", "label_orientation")}
    asked = ("masks", "keypoints", "box_format", "encoding", "label_maps", "allow_incomplete")
    chosen |= {name: value for name in asked if (value := getattr(options, name, None))}
    chosen["format"] = getattr(options, "data_format", None)
    chosen["classes"] = getattr(options, "class_names", None)
    if palette := getattr(options, "palette", None):
        chosen["palette"] = {v: at if to is None else to for at, (v, to) in enumerate(palette)}
    return ingest.open(options.data, split=split, **{**chosen, **more})


def main_split(options: argparse.Namespace) -> str | None:
    return options.split or ("train" if has_split(options, "train") else None)


def all_splits(options: argparse.Namespace) -> list[str | None]:
    """The one asked for, or each that the location shows, or else None for the location itself."""
    return [options.split] if options.split else [*sorted(_splits(options))] or [None]


def has_split(options: argparse.Namespace, split: str) -> bool:
    return bool(match_split(split, _splits(options)))


def _splits(options: argparse.Namespace) -> set[str]:
    names = "retry_seconds", "encoding", "root", "label_maps", "image", "label"
    chosen = {name: getattr(options, name, None) for name in names}
    is_lenient = getattr(options, "allow_incomplete", False)
    format = getattr(options, "data_format", None)
    return split_names(options.data, format=format, allow_incomplete=is_lenient, **chosen)


def pool_from(options: argparse.Namespace) -> ingest.Pool:
    return ingest.Pool(
        options.backend,
        device=options.device,
        placement=options.placement,
        workers=options.decode_workers,
        gpus_per_worker=options.gpus_per_worker,
    )


def connect_for_tasks(data: str) -> None:
    """For work that goes through an executor, which may need no Ray."""
    if not executors.is_in_process():
        connect(data)


def connect_to_scan(data: str, source: ingest.Source) -> None:
    """For a pass over the source, which takes Ray only if it is long."""
    if len(source) > _WORTH_A_CLUSTER:
        connect_for_tasks(data)


def connect(data: str) -> None:
    from ingest.runtime import cluster

    # Ray's workers import from the driver's folder first, where a `jobs.py` would hide ours.
    with contextlib.chdir(Path(__file__).parent.parent):
        cluster.connect(log_to_driver=False)
    require_visible(data)
