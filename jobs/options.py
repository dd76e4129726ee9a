"""Flags and set-up that several commands share."""

import argparse
import contextlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import ingest
from actors.backends import BATCH_BACKENDS
from ingest.opening import split_names
from ingest.sources.splits import match_split

RECIPES = {
    "imagenet": (224, ["size"]),
    "simclr": (224, ["size"]),
    "ade20k": (512, ["base_size", "final_size"]),
    "spade": (256, ["image_shape"]),
}
"""Each one's usual size, and the options that `--size` sets."""


def make_recipe(name: str, size: int, **options: Any) -> ingest.Recipe:
    recipe: ingest.Recipe = getattr(ingest.recipes, name)(
        **dict.fromkeys(RECIPES[name][1], size), **options
    )
    return recipe


def size_from(options: argparse.Namespace) -> int:
    return options.size or RECIPES[options.recipe][0]


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def add_loader_arguments(
    parser: argparse.ArgumentParser, recipes: Collection[str], *, batch_size: int
) -> None:
    parser.add_argument("--recipe", choices=recipes, default="imagenet", help="default: imagenet")
    parser.add_argument("--size", type=at_least(1), help="image side; default: the recipe's")
    parser.add_argument(
        "--batch-size", type=at_least(1), default=batch_size, help="per rank; default: %(default)s"
    )
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument(
        "--max-errors", type=at_least(0), default=0, help="bad samples that each rank may skip"
    )
    parser.add_argument("--backend", choices=("auto", "cpu", *BATCH_BACKENDS), default="auto")
    parser.add_argument(
        "--device", choices=("auto", "cpu", "cuda"), default="auto", help="of decoding"
    )
    parser.add_argument("--placement", choices=("auto", "cluster", "trainer"), default="auto")
    parser.add_argument("--image", metavar="COLUMN", help="default: recognised")
    parser.add_argument("--label", metavar="COLUMN", help="default: recognised")
    parser.add_argument("--cache-dir", help="keeps remote data on each node's disk")
    parser.add_argument("--cache-limit", metavar="SIZE", help="default: 50GiB")


def open_data(options: argparse.Namespace, split: str | None, **more: Any) -> ingest.Source:
    names = ("image", "label", "cache_dir", "cache_limit")
    chosen = {name: getattr(options, name) for name in names}
    return ingest.open(options.data, split=split, **{**chosen, **more})


def has_split(options: argparse.Namespace, split: str) -> bool:
    return bool(match_split(split, split_names(options.data)))


def pool_from(options: argparse.Namespace) -> ingest.Pool:
    return ingest.Pool(options.backend, device=options.device, placement=options.placement)


def connect() -> None:
    from ingest.runtime import cluster

    # Ray's workers import from the driver's folder first, where a `jobs.py` would hide ours.
    with contextlib.chdir(Path(__file__).parent.parent):
        cluster.connect(log_to_driver=False)
