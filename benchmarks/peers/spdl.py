from itertools import count, islice

import numpy as np
import torch
from spdl.pipeline import PipelineBuilder

from benchmarks.peers import Epoch, list_files
from benchmarks.peers.threads import augmented, normalised


def build(folder: str, size: int, batch_size: int, cores: int) -> Epoch:
    paths, labels = list_files(folder)
    rng = np.random.default_rng()

    def load(sample: int) -> tuple[np.ndarray, int]:
        return augmented(paths[sample], size, rng), labels[sample]

    def collate(samples: list[tuple[np.ndarray, int]]) -> tuple[torch.Tensor, torch.Tensor]:
        images, classes = zip(*samples, strict=True)
        return torch.from_numpy(normalised(list(images))), torch.tensor(classes)

    pipeline = (
        PipelineBuilder()
        .add_source(sample for _ in count() for sample in rng.permutation(len(paths)))
        .pipe(load, concurrency=2 * cores)
        .aggregate(batch_size)
        .pipe(collate)
        .add_sink(3)
        .build(num_threads=cores + 1)
    )
    pipeline.start()
    batches = pipeline.get_iterator(timeout=60)
    return lambda: islice(batches, len(paths) // batch_size)
