"""The CPU time that each stage spends on an image, in one thread."""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np

import ingest
from actors.core import library
from benchmarks.peers.ours import randaugment_recipe
from benchmarks.support.datasets import linked
from benchmarks.support.reports import markdown
from ingest.order.stream import Stream
from ingest.pipeline.block import Rows
from ingest.pipeline.pipeline import Pipeline
from ingest.pipeline.tickets import TicketWriter

RECIPES = {
    "imagenet": ingest.recipes.imagenet,
    "simclr": ingest.recipes.simclr,
    "randaugment": randaugment_recipe,
}
STAGES = READ, CORE, REST, FINISH = (
    "Reading",
    "The compiled core",
    "Python and libraries, in the worker",
    "Finishing, in the trainer",
)
BLOCK, BATCH = 256, 64


def milliseconds(folder: str, recipe: ingest.Recipe, blocks: int) -> list[float]:
    """For each stage, the median over blocks."""
    source = ingest.open(folder)
    bound = recipe.bind(source.catalog.schema, len(source.classes or ()))
    pipeline, write = Pipeline.of(source.catalog, bound), TicketWriter(source.catalog)
    finish, stream = pipeline.finisher(), Stream(len(source), 0, shuffle=True)
    spent: list[Counter[str]] = []

    def timed(stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
        started = time.thread_time()
        result = function(*arguments)
        spent[-1].update({stage: 1000 * (time.thread_time() - started) / BLOCK})
        return result

    core = library.load() or SimpleNamespace(block_run=None)
    run, core.block_run = core.block_run, partial(timed, CORE, core.block_run)
    try:
        for number in range(blocks + 1):
            spent.append(Counter())
            encoded = timed(
                READ, pipeline.read, write(*stream.at(number * BLOCK + np.arange(BLOCK)))
            )
            block = pipeline.open(timed(REST, pipeline.decode, encoded))
            spent[-1][REST] -= spent[-1][CORE]
            for start in range(0, BLOCK, BATCH):
                rows = Rows(block, range(start, start + BATCH))
                timed(FINISH, finish, timed(FINISH, pipeline.collate, rows, BATCH, source.name))
    finally:
        core.block_run = run
    return [median(one[stage] for one in spent[1:]) for stage in STAGES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders of JPEG files")
    parser.add_argument("--work", nargs="+", choices=RECIPES, default=[*RECIPES])
    parser.add_argument("--blocks", type=int, default=15, help=f"of {BLOCK} images")
    options = parser.parse_args()
    with linked(options.data, 20) as folder:
        columns = [milliseconds(folder, RECIPES[w](size=224), options.blocks) for w in options.work]
    cells = [[f"{value:.3f}" for value in (*column, sum(column))] for column in columns]
    rows = [*zip((*STAGES, "All"), *cells, strict=True)]
    print(markdown(["CPU ms for each image", *options.work], rows))


if __name__ == "__main__":
    main()
