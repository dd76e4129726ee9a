"""As SPDL's own image example: group the paths first, and let each thread make a whole batch."""

from collections.abc import Callable
from functools import partial
from itertools import count, islice

import numpy as np
from spdl.pipeline import PipelineBuilder

from benchmarks.peers import Epoch, list_files, threads


def build(
    folder: str,
    size: int,
    batch_size: int,
    cores: int,
    augment: Callable = threads.imagenet,
    finish: Callable = threads.normalised,
) -> Epoch:
    paths, labels = list_files(folder)
    order = np.random.default_rng()

    def load(samples: list[int]) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng()
        images = [augment(paths[sample], size, rng) for sample in samples]
        return finish(images), np.array([labels[sample] for sample in samples])

    pipeline = (
        PipelineBuilder()
        .add_source(sample for _ in count() for sample in order.permutation(len(paths)).tolist())
        .aggregate(batch_size)
        .pipe(load, concurrency=cores)
        .add_sink(3)
        .build(num_threads=cores)
    )
    pipeline.start()
    batches = pipeline.get_iterator(timeout=60)
    return lambda: islice(batches, len(paths) // batch_size)


simclr = partial(build, augment=threads.simclr, finish=threads.scaled)
