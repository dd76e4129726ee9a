"""Measure how fast a recipe loads a dataset, with no model attached."""

import argparse
import statistics
import time
from typing import Any

from tqdm import tqdm

import ingest
from ingest.tools import connect_for_tasks
from jobs.flags.data import add_caption_and_video_arguments, main_split, open_data
from jobs.flags.loading import (
    RECIPES,
    add_buckets_argument,
    add_loader_arguments,
    batch_size_from,
    buckets_from,
    make_recipe,
    pool_from,
    size_from,
)
from jobs.flags.values import at_least

USAGE = "DATA"
EXAMPLE = "ingest bench data/imagenet --recipe imagenet --json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--split", help="the split to load (default: train, or else DATA itself)")
    add("--rounds", type=at_least(1), default=5, help="timed rounds after a warm-up (default: 5)")
    add("--steps", type=at_least(1), default=40, help="the batches in each round (default: 40)")
    add_buckets_argument(parser)
    add_caption_and_video_arguments(parser)
    add_loader_arguments(parser, RECIPES, batch_size=64)


def run(options: argparse.Namespace) -> dict[str, Any]:
    source = open_data(options, main_split(options))
    loader = ingest.Loader(
        source,
        make_recipe(options.recipe, size_from(options), source),
        batch_size=batch_size_from(options),
        buckets=buckets_from(options, size_from(options)),
        seed=options.seed,
        steps_per_epoch=options.steps,
        max_errors=options.max_errors,
        pool=pool_from(options),
        rank=0,
        world_size=1,
    )
    if options.decode_workers != 0:
        connect_for_tasks(options.data)
    rates = []
    total = (options.rounds + 1) * options.steps
    with loader, tqdm(total=total, unit="batch", leave=False, disable=None) as bar:
        started = time.perf_counter()
        next(iter(loader))
        first_batch = time.perf_counter() - started
        for _ in range(options.rounds + 1):  # the first round warms up
            started, samples = time.perf_counter(), 0
            for batch in loader:
                samples += int(batch["mask"].sum())
                bar.update()
            rates.append(samples / (time.perf_counter() - started))
    return {
        "images_per_second": statistics.median(rates[1:]),
        "rounds": rates[1:],
        "first_batch_seconds": first_batch,
        "samples": len(source),
        "recipe": options.recipe,
        "size": size_from(options),
        "batch_size": loader.batch_size,
        "stats": loader.stats(),
    }


def describe(result: dict[str, Any]) -> str:
    rounds = result["rounds"]
    return (
        f"{result['images_per_second']:,.0f} images/s (median of {len(rounds)} rounds, "
        f"{min(rounds):,.0f} to {max(rounds):,.0f}); "
        f"first batch after {result['first_batch_seconds']:.1f} s\n{result['stats']}"
    )
