"""Datasets and samplers for the tests of `ingest.DataLoader`."""

import random

import numpy as np
import torch
from torch.utils import data as D
from torchvision import transforms as V
from torchvision.datasets import ImageFolder

NORMALIZE = V.Normalize([0.5] * 3, [0.25] * 3)
EVAL = V.Compose([V.Resize(40), V.CenterCrop(32), V.ToTensor(), NORMALIZE])
TRAIN = V.Compose([V.RandomResizedCrop(32), V.RandomHorizontalFlip(), V.ToTensor(), NORMALIZE])
ONE_LEVEL = {"atol": 1.01 / 255 / 0.25}


def numbers(count=23, bad=()):
    """Its class is local, so that it reaches a cluster's workers by value."""

    class Numbers(D.Dataset):
        offset = 0

        def __len__(self):
            return count

        def __getitem__(self, i):
            if i in bad:
                raise KeyError(f"no item {i}")
            draws = [random.random(), np.random.rand(), torch.rand(()).item()]
            return {"id": i + self.offset, "draws": torch.tensor(draws)}

    return Numbers()


def stream(count=23):
    """Each worker shuffles its share, and draws for each item."""

    class Stream(D.IterableDataset):
        passes = 0

        def __len__(self):
            return count

        def __iter__(self):
            self.passes += 1
            worker = D.get_worker_info()
            mine = [*range(count)][worker.id :: worker.num_workers] if worker else [*range(count)]
            random.shuffle(mine)
            for i in mine:
                yield {"id": i + 100 * self.passes, "draws": torch.rand(2) + np.random.rand()}

    return Stream()


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def rows(batches):
    """Each sample's id and draws."""
    return [row for b in batches for row in zip(b["id"].tolist(), b["draws"].tolist(), strict=True)]


def dealt(loaders):
    """The ranks' rows, in the order from which they were dealt."""
    ranks = [*map(rows, loaders)]
    return [rank[j] for j in range(len(ranks[0])) for rank in ranks if j < len(rank)]


def assert_same(ours, theirs, **tolerances):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert [*ours] == [*theirs]
        ours, theirs = [*ours.values()], [*theirs.values()]
    if isinstance(ours, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other, **tolerances)
    elif isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, **({"rtol": 0, "atol": 0} | tolerances))
    else:
        assert np.array_equal(ours, theirs)


class RandomBatches:
    def __len__(self):
        return 7

    def __iter__(self):
        return iter(np.array_split(np.random.permutation(23), 7))


def stored_loaders(kind, photos):
    """The loaders whose states are in stored/dataloader-1.json, by name."""
    from timm.data.distributed_sampler import RepeatAugSampler

    data, folder = range(23), ImageFolder(photos, EVAL)
    folder.samples[:] = [(path, i % 4) for i, (path, _) in enumerate(folder.samples)]
    own = torch.Generator().manual_seed
    return {
        "sequential": lambda: kind(data, 3),
        "shuffled": lambda: kind(data, 3, True),
        "seed": lambda: kind(data, 3, True, seed=5, drop_last=True),
        "generator": lambda: kind(data, 3, True, generator=own(9)),
        "weighted": lambda: kind(data, 3, sampler=D.WeightedRandomSampler(range(23), 30)),
        "own generator": lambda: kind(data, 3, sampler=D.SubsetRandomSampler(range(20), own(1))),
        "distributed": lambda: kind(data, 3, sampler=D.DistributedSampler(data, 2, 1, seed=4)),
        "repeats": lambda: kind(data, 2, sampler=RepeatAugSampler(data, 2, 1, selected_round=0)),
        "batch sampler": lambda: kind(data, batch_sampler=RandomBatches()),
        "given ranks": lambda: kind(data, 2, True, rank=2, world_size=3),
        "launched ranks": lambda: kind(data, 3, True),
        "fast": lambda: kind(D.Subset(folder, range(5, 45)), 4, True),
    }
