"""Flags and set-up that several commands share."""

import argparse
import contextlib
from collections.abc import Callable
from pathlib import Path

import ingest
from actors.backends import BATCH_BACKENDS

RECIPES = {"imagenet": ingest.recipes.imagenet}


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def add_loader_arguments(parser: argparse.ArgumentParser, *, batch_size: int) -> None:
    parser.add_argument("--recipe", choices=RECIPES, default="imagenet", help="default: imagenet")
    parser.add_argument("--size", type=at_least(1), default=224, help="image side; default: 224")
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


def pool_from(options: argparse.Namespace) -> ingest.Pool:
    return ingest.Pool(options.backend, device=options.device, placement=options.placement)


def connect() -> None:
    from ingest.runtime import cluster

    # Ray's workers import from the driver's folder first, where a `jobs.py` would hide ours.
    with contextlib.chdir(Path(__file__).parent.parent):
        cluster.connect(log_to_driver=False)
