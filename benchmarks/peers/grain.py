"""Grain's manual has threads for steps that release the GIL, and `mp_prefetch` for the rest."""

from collections.abc import Callable
from functools import partial
from itertools import islice

import grain
import numpy as np

from benchmarks.peers import Epoch, list_files, threads


def _load(augment: Callable, size: int, sample: tuple[str, int], rng: np.random.Generator) -> tuple:
    return augment(sample[0], size, rng), sample[1]


def _collate(finish: Callable, rows: list[tuple[np.ndarray, int]]) -> tuple:
    images, labels = zip(*rows, strict=True)
    return finish(images), np.array(labels)


def _batches(
    folder: str, size: int, batch_size: int, augment: Callable, finish: Callable
) -> tuple[grain.MapDataset, int]:
    samples = list(zip(*list_files(folder), strict=True))
    shuffled = grain.MapDataset.source(samples).seed(0).shuffle().repeat()
    loaded = shuffled.random_map(partial(_load, augment, size))
    # Batched before the threads, so that each thread makes whole batches.
    batches = loaded.batch(batch_size, drop_remainder=True, batch_fn=partial(_collate, finish))
    return batches, len(samples) // batch_size


def build(
    folder: str,
    size: int,
    batch_size: int,
    cores: int,
    augment: Callable = threads.imagenet,
    finish: Callable = threads.normalised,
) -> Epoch:
    dataset, steps = _batches(folder, size, batch_size, augment, finish)
    options = grain.ReadOptions(num_threads=cores, prefetch_buffer_size=2 * cores)
    batches = iter(dataset.to_iter_dataset(options))
    return lambda: islice(batches, steps)


def in_processes(folder: str, size: int, batch_size: int, cores: int) -> Epoch:
    """The workers send uint8, which is a quarter of the bytes to copy."""
    dataset, steps = _batches(folder, size, batch_size, threads.imagenet, np.stack)
    serial = dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    options = grain.MultiprocessingOptions(num_workers=cores, per_worker_buffer_size=2)
    batches = ((threads.normalised(x), labels) for x, labels in serial.mp_prefetch(options))
    return lambda: islice(batches, steps)


simclr = partial(build, augment=threads.simclr, finish=threads.scaled)
