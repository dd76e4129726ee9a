"""`ingest.DataLoader` against torch's own."""

import copy
import gc
import logging
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import threading
from argparse import Namespace
from collections import namedtuple
from contextlib import suppress
from itertools import count, islice

import numpy as np
import pytest
import torch
from torch.utils import data as D

import ingest
from tests.support.loaders import (
    RandomBatches,
    assert_same,
    dealt,
    ids,
    numbers,
    rows,
    seed_all,
    stream,
)

Pair = namedtuple("Pair", "number half")
BOTH = ingest.DataLoader, D.DataLoader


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


class Eager:
    """Draws as soon as it is asked for an iterator, and again for each batch."""

    def __iter__(self):
        order = torch.randperm(20).tolist()
        return (random.sample(order[:9], np.random.randint(1, 5)) for _ in range(6))


class OwnIterator:
    def __iter__(self):
        self.left = [*np.random.permutation(12).reshape(4, 3)]
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


ORDERS = {
    "shuffled": lambda: {"batch_size": 4, "shuffle": True},
    "generator": lambda: {"batch_size": 4, "shuffle": True, "generator": torch.Generator()},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "weighted": lambda: {"batch_size": 3, "sampler": D.WeightedRandomSampler(range(20), 30)},
    "distributed": lambda: {"batch_size": 3, "sampler": D.DistributedSampler(range(20), 3, 1)},
    "batches": lambda: {"batch_sampler": RandomBatches()},
    "own iterator": lambda: {"batch_sampler": OwnIterator()},
    "eager": lambda: {"batch_sampler": Eager()},
}
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("order", ORDERS)
def test_the_order_and_the_scripts_generators_are_as_with_torch(order, workers):
    def run(kind):
        seed_all(3)
        loader, seen = kind(range(23), **ORDERS[order](), **workers), []
        for steps in (None, 2, None):
            for batch in islice(loader, steps):
                seen.append([np.ravel(batch).tolist(), torch.rand(()).item(), np.random.rand()])
        return seen, random.random()

    assert run(ingest.DataLoader) == run(D.DataLoader)


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_stream_gives_what_it_gives_with_torch(workers):
    def run(kind):
        seed_all(1)
        loader = kind(stream(), 4, **workers)
        return len(loader), rows(loader), rows(loader), random.random()

    assert run(ingest.DataLoader) == run(D.DataLoader)


def test_nested_zipped_and_endless_loops():
    def run(kind):
        torch.manual_seed(0)
        loader = kind(range(8), 2, True)
        nested = [(outer, inner) for outer in loader for inner in loader]
        endless = kind(range(5), 3, sampler=(i % 5 for i in count()))
        return nested, [*zip(loader, loader, endless, strict=False)]

    assert_same(*map(run, BOTH))


SETTINGS = {"size": 224}


class Informed:
    mark = None

    def __len__(self):
        return 4

    def __getitem__(self, i):
        info = D.get_worker_info()
        return (
            info.id,
            info.num_workers,
            info.seed,
            torch.initial_seed(),
            info.dataset is self,
            self.mark,
            SETTINGS["size"],
        )


def mark_dataset(worker):
    D.get_worker_info().dataset.mark = f"{worker} {random.random()} {np.random.rand()}"


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_see_what_torchs_see(context, monkeypatch):
    monkeypatch.setitem(SETTINGS, "size", 384)

    def run(kind):
        torch.manual_seed(0)
        options = {"worker_init_fn": mark_dataset, "multiprocessing_context": context}
        return [*kind(Informed(), None, num_workers=2, **options)]

    assert run(ingest.DataLoader) == run(D.DataLoader)


def test_without_workers_the_dataset_sees_the_scripts_initial_seed():
    dataset = numbers(2)
    type(dataset).__getitem__ = lambda self, i: torch.initial_seed()
    torch.manual_seed(5)
    assert next(iter(ingest.DataLoader(dataset, 2))).tolist() == [5, 5]


def test_one_machine_needs_no_ray(monkeypatch):
    monkeypatch.delenv("INGEST_EXECUTOR")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    code = "import ingest, sys; [*ingest.DataLoader([1], num_workers=1)]"
    code += "; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_workers_end_with_their_loader():
    before = {*multiprocessing.active_children()}
    gc.disable()
    try:
        for ends in (ingest.DataLoader.close, id):
            loader = ingest.DataLoader(range(99), num_workers=1, persistent_workers=True)
            next(iter(loader))
            ends(loader)
            assert len({*multiprocessing.active_children()} - before) == (ends is id)
            del loader
        with suppress(KeyError):
            list(ingest.DataLoader(numbers(bad={0}), num_workers=1))
        assert {*multiprocessing.active_children()} <= before
    finally:
        gc.enable()


def test_augmentations_follow_torchs_seed():
    def run(manual_seed, **options):
        torch.manual_seed(manual_seed)
        loader = ingest.DataLoader(numbers(), 3, sampler=[0, 0, 1, 1, 2, 2], **options)
        return rows(loader) + rows(loader)

    first, kept = run(0), run(0, num_workers=1, persistent_workers=True)
    assert first == run(0, num_workers=2) != run(1)
    assert run(0, seed=7) == run(1, seed=7) != run(0, seed=8)
    for found in (first, kept):
        assert len({draw for _, draws in found for draw in draws}) == 36


def test_a_seed_gives_one_sequence_on_any_ranks():
    alone = ingest.DataLoader(numbers(24), 24, True, seed=3)
    state = random.getstate(), torch.get_rng_state()
    first, second = dealt([alone]), dealt([alone])
    assert state[0] == random.getstate() and torch.equal(state[1], torch.get_rng_state())
    assert sorted(i for i, _ in first) == [*range(24)] != [i for i, _ in first]
    assert len({draw for _, draws in first + second for draw in draws}) == 144
    options = {"num_workers": 1, "seed": 3, "world_size": 2}
    loaders = [ingest.DataLoader(numbers(24), 5, True, rank=r, **options) for r in range(2)]
    next(iter(loaders[0]))  # one rank may look at a batch
    assert [dealt(loaders), dealt(loaders)] == [first, second]
    assert len({tuple(ids([next(iter(loaders[0]))])[0]) for _ in range(5)}) == 4


def test_only_shard_deals_the_samples(monkeypatch, caplog):
    seen = {True: [], False: []}
    monkeypatch.setenv("WORLD_SIZE", "5")
    for rank in range(5):
        monkeypatch.setenv("RANK", str(rank))
        for shard in seen:
            own = torch.Generator().manual_seed(rank)
            sampler = D.SubsetRandomSampler(range(20), own)
            loader = ingest.DataLoader(range(20), 2, sampler=sampler, shard=shard)
            seen[shard] += torch.cat([*loader]).tolist()
            assert len(loader) == (2 if shard else 10)
    assert sorted(seen[True]) == [*range(20)] and len(seen[False]) == 100
    assert "shard=True" not in caplog.text
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            assert len([*ingest.DataLoader(range(20), 2, True)]) == 10
    assert caplog.text.count("shard=True") == 1


def test_a_sampler_that_shards_is_not_sharded_again():
    from timm.data.distributed_sampler import OrderedDistributedSampler

    sampler = OrderedDistributedSampler(numbers(), 2, 1)
    for options in ({}, {"rank": 1, "world_size": 2}):
        assert ids(ingest.DataLoader(numbers(), 99, sampler=sampler, **options)) == [[*sampler]]


@pytest.mark.parametrize("workers", [0, 1])
def test_no_rank_runs_out_of_batches(workers):
    last = ingest.DataLoader(numbers(5), 2, num_workers=workers, rank=1, world_size=2)
    assert ids(last) == ids(last) == [[1, 3], [0]]


@pytest.mark.parametrize("workers", [0, 2])
def test_bad_samples(workers):
    dataset = numbers(8, bad={0, 4, 5, 6, 7})
    loader = ingest.DataLoader(dataset, 4, num_workers=workers, max_errors=5)
    assert ids(loader) == ids(loader) == [[1, 1, 2, 3], [1] * 4]  # the first good ones stand in
    assert [error.name for error in loader.errors] == [f"Numbers[{i}]" for i in (0, 4, 5, 6, 7)]
    with pytest.raises(ingest.SampleError, match="already skipped max_errors=4"):
        list(ingest.DataLoader(dataset, 4, num_workers=workers, max_errors=4))
    batches = iter(ingest.DataLoader(dataset, 2, num_workers=workers))
    with pytest.raises(KeyError, match=r"(?s)Numbers\[0\].*in __getitem__.*no item 0") as caught:
        next(batches)
    assert isinstance(caught.value, ingest.SampleError) and caught.value.args == ("no item 0",)
    assert ids([next(batches)]) == [[2, 3]]
    del caught  # its traceback holds the workers
    with pytest.raises(ZeroDivisionError):
        list(ingest.DataLoader(numbers(), num_workers=workers, collate_fn=lambda items: 1 / 0))


class Unpicklable(LookupError):
    def __init__(self, one, two):
        super().__init__(one)
        self.lock = threading.Lock()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(2, "gone", "a.jpg"),
        UnicodeDecodeError("utf-8", b"x", 0, 1, "odd"),
        Unpicklable(1, 2),
        Exception("plain"),
        ingest.SampleError("a.jpg", "cut short"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_keeps_its_type(error, workers):
    class Batched:
        def __getitems__(self, indices):
            if 2 in indices:
                raise error
            return indices

    loader = ingest.DataLoader(Batched(), 4, sampler=range(4), num_workers=workers)
    with loader, pytest.raises(type(error)) as caught:
        next(iter(loader))
    for found in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(found, ingest.SampleError) and found.name == "Batched[2]"
        assert getattr(found, "errno", None) == getattr(error, "errno", None)


def test_each_epoch_sees_what_the_script_changed():
    dataset, weights = numbers(4), torch.tensor([1.0, 0, 0, 0]).double()
    sampler = D.WeightedRandomSampler(weights, 4)
    loader = ingest.DataLoader(dataset, 2, sampler=sampler, num_workers=1)
    assert ids(loader) == [[0, 0]] * 2
    dataset.offset, sampler.weights = 10, weights.flip(0)
    assert ids(loader) == [[13, 13]] * 2 and loader.epoch == 2
    assert loader.stats()["samples"] == 8


@pytest.mark.parametrize(
    "options",
    [
        {"prefetch_factor": 2},
        {"shuffle": True, "sampler": [1]},
        {"num_workers": 1, "pool": ingest.Pool()},
        {"shard": True, "dataset": stream()},
        {"rank": 0, "world_size": 2, "sampler": D.DistributedSampler(range(4), 2, 1)},
    ],
    ids=lambda options: " ".join(options),
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(ingest.ConfigError, match=next(iter(options))) as caught:
        ingest.DataLoader(**{"dataset": numbers()} | options)
    assert isinstance(caught.value, ValueError)


def test_a_subclass_keeps_its_own_attributes():
    class Own(ingest.DataLoader[int]):
        def __init__(self):
            self.seed = "mine"
            super().__init__(range(6), 3)
            self.epoch, self.rank, self.world_size, self.path = 9, 1, 2, os.curdir

    loader = Own()
    assert torch.cat([*loader]).tolist() == [*range(6)]
    assert (loader.epoch, loader.seed) == (9, "mine")


def test_a_subclass_that_repeats_its_sampler_and_keeps_one_iterator():
    """Ultralytics and timm do so, to keep their workers from epoch to epoch."""

    def run(kind):
        class Endless(kind):
            def __init__(self, *arguments, **options):
                super().__init__(*arguments, **options)
                self.batches = self.batch_sampler
                repeated = (batch for _ in count() for batch in self.batches)
                object.__setattr__(self, "batch_sampler", repeated)
                self.iterator = super().__iter__()

            def __len__(self):
                return len(self.batches)

            def __iter__(self):
                return islice(self.iterator, len(self))

        torch.manual_seed(0)
        loader = Endless(dataset := numbers(), 4, True, num_workers=1)
        seen = ids(loader) + ids(loader)
        dataset.offset, loader.iterator = 100, loader._get_iterator()
        return seen + ids(loader), len(loader.iterator._workers)

    assert run(ingest.DataLoader) == run(D.DataLoader)


def test_a_samplers_settings_are_not_taken_for_a_sampler():
    class Settings(dict):
        __getattr__ = dict.__getitem__

    sampler = D.SequentialSampler(range(8))
    sampler.settings = Settings(rank=0, world_size=4)
    sampler.arguments = Namespace(rank=0, world_size=4, sampler="plain")
    loader = ingest.DataLoader(numbers(8), 8, sampler=sampler, rank=1, world_size=2)
    assert ids(loader) == [[1, 3, 5, 7]]


def test_a_data_pipe_runs_and_is_saved_but_not_resumed():
    loader = ingest.DataLoader(D.datapipes.iter.IterableWrapper(range(4)), 2)
    assert torch.cat([*loader]).tolist() == [0, 1, 2, 3]
    state = loader.state_dict()  # as trainers do unasked
    with pytest.raises(ingest.ConfigError, match="DataPipe"):
        loader.load_state_dict(state)


def test_a_copy_starts_the_next_epoch():
    loader = ingest.DataLoader(range(9), 3, True, seed=1, num_workers=1, persistent_workers=True)
    list(loader)
    copies = copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))
    assert_same([[*one] for one in copies], [[*loader]] * 2)


def test_generators_are_found_beside_many_small_containers():
    class Noise:
        rng = np.random.default_rng()

    dataset = numbers()
    dataset.files = {kind: [(f"{i}.jpg", kind) for i in range(90)] for kind in range(90)}
    dataset.transforms = [[[Noise()]]]
    type(dataset).__getitem__ = lambda self, i: self.transforms[0][0][0].rng.random()
    assert_same(*([*ingest.DataLoader(dataset, 8, seed=0, num_workers=n)] for n in (0, 2)))
