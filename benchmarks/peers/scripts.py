"""torchvision's ImageNet example, with either `DataLoader`. Nothing else differs."""

from functools import partial

import torch
from torchvision import datasets, transforms

import ingest
from benchmarks.peers import MEAN, STD, Epoch


class OwnFolder(datasets.ImageFolder):
    """A subclass, which must run as it is written."""


def _build(kind: type, dataset: type, folder: str, size: int, batch_size: int, cores: int) -> Epoch:
    steps = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    loader = kind(
        dataset(folder, transforms.Compose(steps)),
        batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=cores,
        persistent_workers=True,
    )
    return lambda: loader


fast = partial(_build, ingest.DataLoader, datasets.ImageFolder)
as_written = partial(_build, ingest.DataLoader, OwnFolder)
theirs = partial(_build, torch.utils.data.DataLoader, datasets.ImageFolder)
