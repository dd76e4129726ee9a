from itertools import islice

import grain
import numpy as np
import torch

from benchmarks.peers import Epoch, list_files
from benchmarks.peers.threads import augmented, normalised


def build(folder: str, size: int, batch_size: int, cores: int) -> Epoch:
    samples = list(zip(*list_files(folder), strict=True))

    def collate(rows: list[tuple[np.ndarray, int]]) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = zip(*rows, strict=True)
        return torch.from_numpy(normalised(list(images))), torch.tensor(labels)

    # Threads, since every step releases the GIL: `mp_prefetch` would add a copy.
    dataset = (
        grain.MapDataset.source(samples)
        .seed(0)
        .shuffle()
        .repeat()
        .random_map(lambda sample, rng: (augmented(sample[0], size, rng), sample[1]))
        .batch(batch_size, drop_remainder=True, batch_fn=collate)
        .to_iter_dataset(grain.ReadOptions(num_threads=cores, prefetch_buffer_size=2 * cores))
    )
    batches = iter(dataset)
    return lambda: islice(batches, len(samples) // batch_size)
