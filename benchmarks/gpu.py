"""The GPU back ends beside their peers, in one process and without Ray.

Every row ends in normalised float32 batches on the device. `--device cpu` runs the same code
where there is no GPU, which checks the script but measures nothing of use.
"""

import argparse
import os
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import count, islice

import numpy as np
import torch
from torchvision.io import ImageReadMode, decode_jpeg, read_file

import ingest
from benchmarks.compare import rate, table
from benchmarks.datasets import linked
from benchmarks.peers import Epoch, dataloader, list_files
from ingest.batches.assembly import Block, Rows, assemble
from ingest.batches.handover import decode_for_trainer
from ingest.batches.torch import TorchLibrary
from ingest.order.stream import Stream
from ingest.pool import installed_backends
from ingest.runtime.tickets import TicketWriter

SIZE = 224


def ours(backend: str, threads: int, folder: str, batch_size: int, device: str) -> Epoch:
    """What `placement="trainer"` does, with threads reading in place of Ray tasks."""
    source, recipe = ingest.open(folder), ingest.recipes.imagenet(size=SIZE)
    tickets = TicketWriter(source.catalog, Stream(len(source), 0, shuffle=True))
    bound = recipe.bind(source.catalog.schema)
    worker, finish = (
        bound.worker(backend, device),
        bound.finisher(TorchLibrary(torch.device(device))),
    )
    read, readers, decoders = (
        source.catalog.reader(),
        ThreadPoolExecutor(2),
        ThreadPoolExecutor(threads),
    )

    def batches() -> Iterator[tuple[torch.Tensor, np.ndarray]]:
        ahead: deque[Future[Block]] = deque()
        for start in count(0, batch_size):
            encoded = readers.submit(read, tickets(np.arange(start, start + batch_size)))
            ahead.append(decoders.submit(lambda e=encoded: decode_for_trainer(worker, e.result())))
            if len(ahead) > 2 * threads:
                rows = Rows(ahead.popleft().result(), range(batch_size))
                raw = assemble(rows, batch_size, source.name)
                yield finish(raw)["image"], raw.fields["label"]

    return partial(islice, batches(), len(source) // batch_size)


def whole_loader(pool: ingest.Pool, folder: str, batch_size: int, device: str) -> Epoch:
    recipe = ingest.recipes.imagenet(size=SIZE)
    loader = ingest.Loader(ingest.open(folder), recipe, batch_size=batch_size, pool=pool)
    view = loader.torch(device, map=lambda batch: (batch["image"], batch["label"]))
    return lambda: view


def plain_dataloader(folder: str, batch_size: int, device: str) -> Epoch:
    epoch = dataloader.build(folder, SIZE, batch_size, len(os.sched_getaffinity(0)))
    return lambda: ((images.to(device, non_blocking=True), labels) for images, labels in epoch())


def plain_torchvision(folder: str, batch_size: int, device: str) -> Epoch:
    paths, labels = map(np.array, list_files(folder))
    transform = dataloader.transform(SIZE)

    def epoch() -> Iterator[tuple[torch.Tensor, np.ndarray]]:
        order = np.random.permutation(len(paths))[: len(paths) // batch_size * batch_size]
        for ids in order.reshape(-1, batch_size):
            images = decode_jpeg(list(map(read_file, paths[ids])), ImageReadMode.RGB, device)
            yield torch.stack([transform(image) for image in images]), labels[ids]

    return epoch


def plain_dali(folder: str, batch_size: int, device: str) -> Epoch:
    from benchmarks.peers import dali

    return dali.build(folder, SIZE, batch_size, len(os.sched_getaffinity(0)), device != "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders of JPEG files")
    parser.add_argument("--device", default="cuda:0", choices=("cuda:0", "cpu"))
    parser.add_argument("--links", type=int, default=100, help="how often each file appears")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4, help="the least time for each round")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--threads", type=int, default=2, help="that decode, as a pool's workers")
    parser.add_argument("--ray", action="store_true", help="add whole loaders, which need Ray")
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    builders = {f"ingest {b}": partial(ours, b, options.threads) for b in installed_backends()}
    if options.ray:
        on_gpu = partial(ingest.Pool, device=options.device.partition(":")[0])
        pools = {
            "cpu back end": ingest.Pool("cpu"),
            "trainer placement": on_gpu(placement="trainer"),
            "four actors": on_gpu(placement="cluster", workers=4),
        }
        builders |= {f"ingest Loader, {n}": partial(whole_loader, p) for n, p in pools.items()}
    builders |= {"torch DataLoader": plain_dataloader, "plain torchvision": plain_torchvision}
    if "dali" in installed_backends():
        builders["plain DALI"] = plain_dali
    finish = torch.cuda.synchronize if options.device != "cpu" else None
    with linked(options.data, options.links) as folder:
        epochs = {
            n: build(folder, options.batch_size, options.device) for n, build in builders.items()
        }
        rates: dict[str, list[float]] = {name: [] for name in epochs}
        for turn in range(options.rounds + 1):  # the first warms up
            for name, epoch in epochs.items():
                rates[name].append(rate(epoch, options.seconds if turn else 0, finish))
                print(f"round {turn}: {name} {rates[name][-1]:,.0f}", file=sys.stderr)
    print(table({name: values[1:] for name, values in rates.items()}))


if __name__ == "__main__":
    main()
