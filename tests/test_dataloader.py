"""`ingest.DataLoader` against torch's own."""

import json
import logging
import random
import threading
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data as D
from torchvision import transforms as V
from torchvision.datasets import ImageFolder

import ingest

Pair = namedtuple("Pair", "number half")
NORMALIZE = V.Normalize([0.5] * 3, [0.25] * 3)
EVAL = V.Compose([V.Resize(40), V.CenterCrop(32), V.ToTensor(), NORMALIZE])
TRAIN = V.Compose([V.RandomResizedCrop(32), V.RandomHorizontalFlip(), V.ToTensor(), NORMALIZE])


def numbers(count=23, bad=()):
    """Its classes are local, so that they reach the workers by value."""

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


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def dealt(loaders):
    """Each sample's id and draws, in the order of promise 1."""
    steps = zip(*loaders, strict=True)
    rows = ([*zip(b["id"].tolist(), b["draws"].tolist(), strict=True)] for s in steps for b in s)
    per_rank = [[] for _ in loaders]
    for number, batch in enumerate(rows):
        per_rank[number % len(loaders)] += batch
    return [rank[j] for j in range(len(per_rank[0])) for rank in per_rank if j < len(rank)]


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


class Odd(D.Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, key):
        i = key if isinstance(key, int) else sum(key)
        image = torch.arange(24.0).reshape(2, 3, 4).permute(2, 0, 1).bfloat16() + i
        return image, {"text": f"n{i}", "pair": Pair(i, i / 2), "none": torch.empty(0)}, np.eye(2)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 4},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": None},
        {"batch_size": 3, "collate_fn": lambda items: tuple(zip(*items, strict=True))},
        {"batch_size": 2, "sampler": [5, 5, 1, 9, 0]},
        {"batch_size": 2, "sampler": [(1, 2), (3, 4), (0, 0)]},
        {"batch_sampler": [[1], [4, 2, 7], [0, 3]]},
        {"batch_sampler": D.BatchSampler(range(3, 10), 3, True)},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_batches_are_torchs(options, workers):
    ours, theirs = (
        ingest.DataLoader(Odd(), num_workers=workers, **options),
        D.DataLoader(Odd(), **options),
    )
    assert len(ours) == len(theirs)
    next(iter(ours))[0][0].zero_()
    for _ in range(2):
        assert_same(list(ours), list(theirs))


def test_draws_depend_on_the_sample_alone(executor):
    alone = ingest.DataLoader(numbers(24), 24, True, seed=3)
    state = random.getstate(), torch.get_rng_state()
    first, second = dealt([alone]), dealt([alone])
    assert state[0] == random.getstate() and torch.equal(state[1], torch.get_rng_state())
    assert sorted(i for i, _ in first) == [*range(24)] != [i for i, _ in first]
    assert len({draw for _, draws in first + second for draw in draws}) == 144
    options = {"num_workers": 1, "seed": 3, "world_size": 2}
    loaders = [ingest.DataLoader(numbers(24), 5, True, rank=r, **options) for r in range(2)]
    with loaders[0], loaders[1]:
        assert [dealt(loaders), dealt(loaders)] == [first, second]


SAMPLERS = {
    "weighted": lambda d, *_: D.WeightedRandomSampler([1, 0] * 12, 36),
    "subset": lambda d, *_: D.SubsetRandomSampler(range(12), torch.Generator().manual_seed(1)),
    "distributed": lambda d, rank, ranks: D.DistributedSampler(d, ranks, rank, seed=4),
}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_sampler_resumes_on_other_ranks(sampler):
    def loaders(count, size):
        dataset, make = numbers(24), SAMPLERS[sampler]
        return [
            ingest.DataLoader(
                dataset, size, sampler=make(dataset, r, count), rank=r, world_size=count
            )
            for r in range(count)
        ]

    alone, before, after = loaders(1, 4), loaders(2, 3), loaders(3, 1)
    first, second = dealt(alone), dealt(alone)
    assert [i for i, _ in first] != [i for i, _ in second]
    assert len({draws[0] for _, draws in first}) == len(first)
    assert dealt(before) == first
    batches = iter(before[0])
    next(batches)
    for loader in after:
        loader.load_state_dict(json.loads(json.dumps(before[0].state_dict())))
    assert dealt(after) == second[6:]


def test_a_distributed_sampler_gives_torchs_batches():
    dataset = numbers(23)
    for rank in range(3):
        sampler = D.DistributedSampler(dataset, 3, rank)
        ours = ingest.DataLoader(dataset, 3, sampler=sampler)
        for epoch in (0, 1, 7):
            sampler.set_epoch(epoch)
            assert ids(ours) == ids(D.DataLoader(dataset, 3, sampler=sampler))
    ours.set_epoch(2, step=1)
    alone = ingest.DataLoader(dataset, 23, sampler=D.DistributedSampler(dataset, 1, 0))
    alone.load_state_dict(ours.state_dict())
    rest = ids(alone)
    alone.sampler.set_epoch(2)
    assert rest == [[*alone.sampler][9:]]


def test_a_sampler_that_shards_is_not_sharded_again():
    from timm.data.distributed_sampler import OrderedDistributedSampler

    sampler = OrderedDistributedSampler(numbers(), 2, 1)
    assert ids(ingest.DataLoader(numbers(), 99, sampler=sampler)) == [[*sampler]]


@pytest.mark.parametrize("workers", [0, 1])
def test_no_rank_runs_out_of_batches(workers):
    last = ingest.DataLoader(numbers(5), 2, num_workers=workers, rank=1, world_size=2)
    assert ids(last) == ids(last) == [[1, 3], [0]]


def test_bad_samples(executor):
    dataset = numbers(8, bad={0, 4, 5, 6, 7})
    with ingest.DataLoader(dataset, 4, num_workers=2, max_errors=5) as loader:
        assert ids(loader) == [[1, 1, 2, 3], [1, 2]]  # the first good ones stand in
    assert [error.name for error in loader.errors] == [f"Numbers[{i}]" for i in (0, 4, 5, 6, 7)]
    with pytest.raises(ingest.SampleError, match=r"(?s)Numbers\[0\].*in __getitem__.*no item 0"):
        list(ingest.DataLoader(dataset, 4))
    with pytest.raises(ingest.SampleError, match="sample 5"):
        list(ingest.DataLoader(dataset, batch_sampler=[[1, 5]]))
    with pytest.raises(ingest.ConfigError, match="ZeroDivisionError"):
        list(ingest.DataLoader(numbers(), collate_fn=lambda items: 1 / 0))


def test_each_epoch_sees_what_the_script_changed(executor):
    dataset, weights = numbers(4), torch.tensor([1.0, 0, 0, 0]).double()
    sampler = D.WeightedRandomSampler(weights, 4)
    with ingest.DataLoader(dataset, 2, sampler=sampler, num_workers=1) as loader:
        assert ids(loader) == [[0, 0]] * 2
        dataset.offset, sampler.weights = 10, weights.flip(0)
        assert ids(loader) == [[13, 13]] * 2 and loader.epoch == 2


@pytest.mark.parametrize(
    "options",
    [
        {"worker_init_fn": print},
        {"multiprocessing_context": "spawn"},
        {"pin_memory_device": "cuda"},
        {"prefetch_factor": 2},
        {"shuffle": True, "sampler": [1]},
        {"sampler": iter([1])},
        {"num_workers": 1, "pool": ingest.Pool()},
    ],
    ids=lambda options: " ".join(options),
)
def test_what_cannot_be_honoured_is_refused(options):
    with pytest.raises(ingest.ConfigError, match=next(iter(options))):
        ingest.DataLoader(numbers(), **options)


def test_a_dataset_that_cannot_travel():
    dataset = numbers(2)
    dataset.lock = threading.Lock()
    assert ids(ingest.DataLoader(dataset, 2)) == [[0, 1]]
    with pytest.raises(ingest.ConfigError, match="cannot be sent"):
        ingest.DataLoader(dataset, num_workers=1)


ONE_LEVEL = {"atol": 1.01 / 255 / 0.25}


@pytest.mark.parametrize("collate", [None, lambda items: D.default_collate(items)[::-1]])
def test_an_image_folder_takes_the_fast_path(photos, collate, executor):
    dataset = D.random_split(ImageFolder(photos, EVAL), [0.3, 0.7])[0]
    with ingest.DataLoader(dataset, 8, num_workers=2, collate_fn=collate) as ours:
        assert ours.path == "fast", ours
        assert_same(list(ours), list(D.DataLoader(dataset, 8, collate_fn=collate)), **ONE_LEVEL)


def test_the_fast_path_resumes_and_follows_a_new_transform(photos):
    dataset = ImageFolder(photos, TRAIN)
    whole, cut, resumed = (ingest.DataLoader(dataset, 20, True) for _ in range(3))
    list(islice(cut, 2))
    resumed.load_state_dict(cut.state_dict())
    assert_same(list(resumed), list(whole)[2:])
    dataset.transform = V.Compose([V.Resize((8, 8)), V.PILToTensor()])
    images, _ = next(iter(whole))
    assert (whole.path, whole.epoch, images.shape[2], images.dtype) == ("fast", 1, 8, torch.uint8)


def test_it_says_what_kept_it_from_the_fast_path(photos, caplog):
    class WithIndex(ImageFolder):
        def __getitem__(self, i):
            return *super().__getitem__(i), i

    datasets = {
        "WithIndex": WithIndex(photos, EVAL),
        "Lambda": ImageFolder(photos, V.Compose([EVAL, V.Lambda(torch.neg)])),
        "target_transform": ImageFolder(photos, EVAL, float),
    }
    for why, dataset in datasets.items():
        with caplog.at_level(logging.WARNING):
            ours = ingest.DataLoader(dataset, 4)
        assert ours.path == "as written" and why in ours.reason in caplog.text
        assert_same(next(iter(ours)), next(iter(D.DataLoader(dataset, 4))))


def in_place(batch):
    batch["pixel_values"] = [EVAL(image.convert("RGB")) for image in batch["image"]]
    return batch


def pick(items):
    return torch.stack([item["pixel_values"] for item in items]), [item["label"] for item in items]


def anew(batch):
    return {"x": [*map(EVAL, batch["image"])], "y": batch["label"], "name": batch["name"]}


def relabelled(batch):
    return {"x": [*map(EVAL, batch["image"])], "y": [int(label == 1) for label in batch["label"]]}


def padded(batch):
    return {"name": [name.ljust(max(map(len, batch["name"]))) for name in batch["name"]]}


@pytest.fixture(scope="module")
def hugging_face(source):
    import datasets

    paths = [source.name(i) for i in range(0, 100, 9)]
    columns = {"image": paths, "label": source.labels[::9], "name": [*map(str, range(12))]}
    return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())


@pytest.mark.parametrize(
    ("transform", "collate", "path"),
    [
        (in_place, pick, "fast"),
        (anew, None, "fast"),
        (in_place, lambda items: [item["image"].size for item in items], "as written"),
        (relabelled, None, "as written"),
        (padded, None, "as written"),
    ],
)
def test_hugging_face(hugging_face, transform, collate, path):
    dataset = hugging_face.with_transform(transform)
    ours = ingest.DataLoader(dataset, 8, collate_fn=collate)
    assert ours.path == path, ours
    assert_same(list(ours), list(D.DataLoader(dataset, 8, collate_fn=collate)), **ONE_LEVEL)


def test_a_hugging_face_transform_draws_for_each_sample(hugging_face):
    dataset = hugging_face.with_transform(lambda b: {"x": [random.random() for _ in b["name"]]})
    small, large = (torch.cat([b["x"] for b in ingest.DataLoader(dataset, n)]) for n in (2, 5))
    assert torch.equal(small, large) and len(small.unique()) == 12


class Large(torch.utils.data.Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, i):
        values = torch.arange(3 * 64 * 64).reshape(3, 64, 64) + i
        same = values.float()
        kinds = {"array": values.numpy(), "half": values.bfloat16(), "turned": values.mT}
        return same, i, {**kinds, "again": same, "mixed": values.double() if i % 2 else same}


def test_large_tensors_are_stacked_as_torch_stacks_them(executor):
    with ingest.DataLoader(Large(), 3, num_workers=2) as loader:
        torch.testing.assert_close(
            [*loader], [*torch.utils.data.DataLoader(Large(), 3)], rtol=0, atol=0
        )
