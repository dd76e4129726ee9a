"""What a GPU actor's Python costs for each sample, which caps its speed whatever the card.

It runs the real code on CPU tensors, with images so small that the arithmetic is next to nothing.
"""

import argparse
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image

import ingest
from actors import backends
from actors.backends.plans.device_plan import DevicePlan, host_part
from ingest import transforms as T
from ingest.order.stream import Stream
from ingest.pipeline.pipeline import Pipeline
from ingest.pipeline.tickets import TicketWriter

_SIDE = 6
RECIPES = {
    "imagenet": ingest.recipes.imagenet(size=_SIDE),
    "simclr": ingest.recipes.simclr(size=_SIDE),
    "ade20k": ingest.Recipe(ingest.recipes.ade20k(base_size=_SIDE, final_size=_SIDE).steps[:-1]),
    "RandAugment": ingest.Recipe([T.RandomResizedCrop(_SIDE), T.RandAugment()]),
}
COLUMNS = ("Reading task", "Actor", "Launching kernels", "Calling nvImageCodec")


def costs(source: ingest.Source, recipe: ingest.Recipe, rounds: int) -> list[float]:
    """Medians of the thread's microseconds a sample."""
    spent: Counter[str] = Counter()

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            started = time.thread_time()
            result = function(*arguments, **options)
            spent[name] += (time.thread_time() - started) * 1e6 / len(source)
            return result

        return call

    def act(planned: Any) -> None:
        backend.run(DevicePlan(planned, "image")).complete(host_part(planned), 0, backend.fetch)

    bound = recipe.bind(source.catalog.schema, len(source.classes))
    pipeline = replace(Pipeline.of(source.catalog, bound), backend="torch")
    backend = backends.create("torch", "cpu")
    backend.kernels = {kind: timed("kernels", kernel) for kind, kernel in backend.kernels.items()}
    backend.decoder.decode = timed("decoder", backend.decoder.decode)
    (native,) = backend.decoder.natives
    backend.decoder.natives = [SimpleNamespace(decode=timed("native", native.decode))]
    write, stream, rows = TicketWriter(source.catalog), Stream(len(source), 0, shuffle=True), []
    for turn in range(rounds):
        spent.clear()
        encoded = pipeline.read(write(*stream.at(turn * len(source) + np.arange(len(source)))))
        timed("all", act)(timed("plan", pipeline.worker.plan)(encoded))
        own = spent["all"] - spent["kernels"] - spent["decoder"]
        rows.append((spent["plan"], own, spent["kernels"], spent["decoder"] - spent["native"]))
    return [*map(statistics.median, zip(*rows, strict=True))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=256, help="in a block")
    parser.add_argument("--rounds", type=int, default=15)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    torch.set_num_threads(1)
    print(f"| µs a sample | {' | '.join(COLUMNS)} |\n{'|---' * (1 + len(COLUMNS))}|")
    with tempfile.TemporaryDirectory(prefix="ingest-bench-") as folder:
        for row in range(options.rows):
            (path := Path(folder, str(row % 2), f"{row}.jpg")).parent.mkdir(exist_ok=True)
            Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8)).save(path)
        for name, recipe in RECIPES.items():
            found = costs(ingest.open(folder), recipe, options.rounds)
            print(f"| {name} | {' | '.join(f'{cost:.0f}' for cost in found)} |")


if __name__ == "__main__":
    main()
