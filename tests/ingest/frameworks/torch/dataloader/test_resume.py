"""A resumed `ingest.DataLoader` gives what one that was never stopped gives."""

import io
import json
import random
import time
from itertools import cycle, islice

import numpy as np
import pytest
import torch
from torch.utils import data as D

import ingest
from tests.support.loaders import (
    RandomBatches,
    dealt,
    ids,
    numbers,
    rows,
    seed_all,
    stored_loaders,
    stream,
)
from tests.support.processes import STORED_FILES

STORED = json.loads((STORED_FILES / "dataloader-1.json").read_text())


def saved(loader):
    """Its state, after a trip through JSON and a checkpoint."""
    torch.save(json.loads(json.dumps(loader.state_dict())), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Stateful:
    """Counts its epochs after their last index, and shuffles a list in place."""

    def __init__(self):
        self.rng, self.order, self.passes = np.random.default_rng(), [*range(20)], 0

    def __len__(self):
        return 20

    def __iter__(self):
        self.rng.shuffle(self.order)
        yield from np.roll(self.order, self.passes).tolist()
        self.passes += 1


class Protocol:
    """Keeps a part of its state where only `state_dict` reaches it."""

    def __init__(self):
        self.hidden, self.given, self.skip = type("Hidden", (), {"passes": 0})(), 0, 0

    def __len__(self):
        return 20

    def __iter__(self):
        self.hidden.passes += 1
        self.given, self.skip = self.skip, 0
        for i in np.random.default_rng(self.hidden.passes).permutation(20)[self.given :]:
            self.given += 1
            yield i

    def state_dict(self):
        return {"passes": self.hidden.passes, "given": self.given}

    def load_state_dict(self, state):
        self.hidden.passes, self.skip = state["passes"], state["given"]


class Cycling:
    """Each epoch goes on where the last one ended."""

    def __init__(self):
        self.indices = cycle(range(19))

    def __len__(self):
        return 14

    def __iter__(self):
        return islice(self.indices, 14)


class Counting(D.Dataset):
    calls = 0

    def __len__(self):
        return 20

    def __getitem__(self, i):
        self.calls += 1
        return {"id": i + 100 * self.calls, "draws": torch.rand(2)}

    def state_dict(self):
        return {"calls": np.int64(self.calls)}

    def load_state_dict(self, state):
        self.calls = int(state["calls"])


class Seeking(D.IterableDataset):
    at = 0

    def __iter__(self):
        worker = D.get_worker_info()
        while self.at < 9 + (3 * worker.id if worker else 9):
            self.at += 1
            yield {"id": self.at, "draws": torch.rand(2)}
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class OwnIterator(D.IterableDataset):
    def __iter__(self):
        self.left = [*range(9)]
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return {"id": self.left.pop(), "draws": torch.rand(2)}

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left[:] = state["left"]


LOADERS = {
    "shuffled": lambda: (numbers(20), {"shuffle": True}),
    "seed": lambda: (numbers(20), {"shuffle": True, "seed": 2}),
    "seeded sampler": lambda: (numbers(20), {"sampler": Stateful(), "seed": 2}),
    "generator": lambda: (numbers(20), {"shuffle": True, "generator": torch.Generator()}),
    "stateful": lambda: (numbers(20), {"sampler": Stateful()}),
    "protocol": lambda: (numbers(20), {"sampler": Protocol()}),
    "cycling": lambda: (numbers(20), {"sampler": Cycling()}),
    "batches": lambda: (numbers(), {"batch_sampler": RandomBatches(), "batch_size": 1}),
    "counting": lambda: (Counting(), {"shuffle": True}),
    "stream": lambda: (stream(20), {}),
    "seeded stream": lambda: (stream(20), {"seed": 1}),
    "seeking": lambda: (Seeking(), {}),
    "own iterator": lambda: (OwnIterator(), {}),
}
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
USUAL = "shuffled", "seeking"


def build(name, **workers):
    dataset, options = LOADERS[name]()
    return ingest.DataLoader(dataset, **{"batch_size": 4} | options, **workers)


@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
@pytest.mark.parametrize(
    ("name", "workers"),
    [
        pytest.param(name, workers, marks=[pytest.mark.slow] * bool(workers and name not in USUAL))
        for name in LOADERS
        for workers in WORKERS
    ],
    ids=str,
)
def test_a_resume_gives_the_rest_of_the_run(name, workers):
    seed_all(0)
    loader, batches, stops = build(name, **workers), [], []
    for _ in range(3):
        for batch in loader:
            batches.append(rows([batch]))
            stops.append((len(batches), saved(loader)))
        stops.append((len(batches), saved(loader)))
    # With workers, each resume takes a while: within the first two epochs, and around an end.
    for done, state in stops[2:9:2] + stops[5:6] if workers else stops[:-2]:
        seed_all(99)
        resumed = build(name, **workers)
        resumed.load_state_dict(state)
        if done % 2:  # a run that is stopped again before its first batch
            state, resumed = saved(resumed), build(name, **workers)
            resumed.load_state_dict(state)
        rest = [rows([batch]) for _ in range(resumed.epoch, 3) for batch in resumed]
        assert rest == batches[done:], (state["epoch"], state["step"])


@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0), (2, 1)])
@pytest.mark.parametrize("name", ["generator", "batches", "counting", "stream", "seeking"])
def test_a_resume_with_other_workers_and_a_second_one(name, before, after):
    loader = build(name, num_workers=before)
    batches = iter(loader)
    next(batches)
    second, third = build(name, num_workers=after), build(name, num_workers=after)
    state, rest = saved(loader), rows(batches)
    second.load_state_dict(state)
    found = rows(islice(second, 2))
    third.load_state_dict(saved(second))
    assert found + rows(third) == rest


class Endless:
    def __iter__(self):
        while True:
            yield from torch.randperm(7).tolist()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("restores_first", [False, True])
def test_a_sampler_that_draws_between_the_models_draws(workers, restores_first):
    def train(batches, steps):
        return [(rows([batch]), torch.rand(()).item()) for batch in islice(batches, steps)]

    loader, resumed = (
        ingest.DataLoader(numbers(), 3, sampler=Endless(), num_workers=workers) for _ in range(2)
    )
    train(batches := iter(loader), 9)
    state, generator = saved(loader), torch.get_rng_state()
    rest = train(batches, 12)
    if restores_first:
        torch.set_rng_state(generator)
    resumed.load_state_dict(state)
    torch.set_rng_state(generator)
    assert train(resumed, 12) == rest


def test_a_script_that_seeds_each_epoch_is_followed_after_a_resume():
    def epoch(loader, number):
        seed_all(number)
        return rows(loader)

    loader, resumed = build("batches"), build("batches")
    epoch(loader, 0)
    resumed.load_state_dict(saved(loader))
    assert epoch(resumed, 1) == epoch(loader, 1)


def test_a_resume_leaves_the_global_generators_alone():
    loader, resumed = build("batches"), build("batches")
    list(islice(loader, 2))
    state = saved(loader)
    seed_all(5)
    resumed.load_state_dict(state)
    list(resumed)
    found = random.random(), np.random.rand(), torch.rand(())
    seed_all(5)
    assert found == (random.random(), np.random.rand(), torch.rand(()))


def test_weights_that_were_changed_in_mid_epoch_count_from_the_next():
    loader, resumed = (
        ingest.DataLoader(numbers(), 3, sampler=D.WeightedRandomSampler([1] * 9 + [0] * 9, 9))
        for _ in range(2)
    )
    next(batches := iter(loader)), next(batches)
    loader.sampler.weights = loader.sampler.weights.flip(0)
    state, rest = saved(loader), rows(batches) + rows(loader)
    resumed.load_state_dict(state)
    assert rows(resumed) + rows(resumed) == rest and min(rest[3:])[0] >= 9


def test_each_batch_goes_to_the_worker_that_it_would_have_gone_to():
    dataset = numbers(5)
    type(dataset).__getitem__ = lambda self, i: D.get_worker_info().seed
    loader, resumed = (ingest.DataLoader(dataset, num_workers=2) for _ in range(2))
    next(batches := iter(loader))
    resumed.load_state_dict(saved(loader))
    assert [*resumed] == [*batches]


def test_a_stream_says_that_it_makes_its_batches_again(caplog):
    loader, resumed = (ingest.DataLoader(stream(120)) for _ in range(2))
    list(islice(loader, 110))
    resumed.load_state_dict(saved(loader))
    assert len(ids(resumed)) == 10 and "first 110 batches" in caplog.text


def test_a_sampler_whose_iterator_cannot_go_back_is_refused():
    state = saved(loader := build("cycling"))
    list(loader)
    with pytest.raises(ingest.ConfigError, match="Cycling keeps an iterator"):
        loader.load_state_dict(state)


def test_leaving_a_resumed_epoch_keeps_what_the_sampler_did_in_it():
    loader, resumed = build("stateful"), build("stateful")
    list(islice(loader, 2))
    resumed.load_state_dict(saved(loader))
    resumed.set_epoch(1)
    assert ids(resumed) == ids(loader)


def test_looks_do_not_move_the_position():
    loader, resumed = build("shuffled"), build("shuffled")
    batches = iter(loader)
    next(batches), next(batches), next(iter(loader))
    resumed.load_state_dict(saved(loader))
    next(iter(resumed))
    assert rows(resumed) == rows(batches) and resumed.epoch == loader.epoch == 1


def test_batches_that_came_early_are_not_repeated():
    class Slow(D.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, i):
            time.sleep(0.5 * (i == 0))
            return i

    loader, resumed = (ingest.DataLoader(Slow(), num_workers=2, in_order=False) for _ in range(2))
    seen = [*islice(loader, 3)]
    resumed.load_state_dict(saved(loader))
    assert sorted(map(int, [*seen, *resumed])) == [*range(8)]


SAMPLERS = {
    "weighted": lambda d, *_: D.WeightedRandomSampler([1, 0] * 12, 36),
    "subset": lambda d, *_: D.SubsetRandomSampler(range(12), torch.Generator().manual_seed(1)),
    "distributed": lambda d, rank, ranks: D.DistributedSampler(d, ranks, rank, seed=4),
}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_rank_0s_state_resumes_on_other_ranks(sampler):
    def loaders(count, size, epoch):
        dataset, make = numbers(24), SAMPLERS[sampler]
        for rank in range(count):
            options = {"rank": rank, "world_size": count, "generator": torch.Generator()}
            loader = ingest.DataLoader(dataset, size, sampler=make(dataset, rank, count), **options)
            loader.set_epoch(epoch)
            yield loader

    first, second = dealt(loaders(1, 4, 0)), dealt(loaders(1, 4, 1))
    assert [i for i, _ in first] != [i for i, _ in second]
    assert len({draws[0] for _, draws in first}) == len(first)
    assert dealt(loaders(2, 3, 0)) == first
    before, after = next(loaders(2, 3, 1)), [*loaders(3, 1, 0)]
    next(iter(before))
    for loader in after:
        loader.load_state_dict(saved(before))
    assert dealt(after) == second[6:]


def test_rank_0s_state_does_not_give_its_share_to_another_rank():
    from timm.data.distributed_sampler import RepeatAugSampler

    def loader(rank, ranks=2):
        sampler = RepeatAugSampler(range(23), ranks, rank, selected_round=0)
        return ingest.DataLoader(numbers(), 2, sampler=sampler)

    first, second, resumed = loader(0), loader(1), loader(1)
    first.sampler.set_epoch(3), second.sampler.set_epoch(3)
    list(islice(first, 2))
    resumed.load_state_dict(saved(first))
    assert ids(resumed) == ids(second)[2:]
    with pytest.raises(ingest.ConfigError, match="for 2 ranks"):
        loader(0, 3).load_state_dict(saved(first))


def test_the_samplers_next_epoch_ends_a_resumed_one():
    loader, resumed = (
        ingest.DataLoader(numbers(), 3, sampler=D.DistributedSampler(range(23), 2, 1))
        for _ in range(2)
    )
    list(islice(loader, 2))
    resumed.load_state_dict(saved(loader))
    batches = iter(resumed)
    resumed.sampler.set_epoch(1), loader.sampler.set_epoch(1)
    assert ids(batches) == ids(loader) and resumed.epoch == 2


@pytest.mark.parametrize("name", ["seed", "seeded stream"])
def test_set_epoch_starts_at_a_step(name):
    loader, moved = build(name), build(name)
    loader.set_epoch(4), moved.set_epoch(4, step=2)
    assert rows(moved) == rows(loader)[8:]


def test_a_state_that_does_not_fit_is_refused():
    class Unseeded:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(10**6).tolist())

    def loader(count=10**6, **options):
        return ingest.DataLoader(numbers(count), 4, **{"sampler": Unseeded()} | options)

    next(iter(before := loader()))
    state = saved(before)
    for other, given, cause in [
        (loader(7), state, "7 samples"),
        (loader(seed=1), state, "seed"),
        (loader(sampler=None), state, "SequentialSampler"),
        (loader(), state | {"version": 3}, "upgrade"),
        (loader(), {"version": 2}, "damaged"),
        (loader(sampler=None), STORED["shuffled"]["state"], "another dataset"),
    ]:
        with pytest.raises(ingest.ConfigError, match=cause):
            other.load_state_dict(given)
    (resumed := loader()).load_state_dict(state)
    with pytest.raises(ingest.ConfigError, match="gives other samples"):
        next(iter(resumed))
    resumed.set_epoch(0, step=0)
    assert len(next(iter(resumed))["id"]) == 4


@pytest.mark.parametrize("name", STORED)
def test_a_version_1_state_finishes_its_epoch(name, photos, monkeypatch):
    def listed(batches):
        return [(batch[1] if name == "fast" else batch).tolist() for batch in batches]

    if name == "launched ranks":
        monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    make, rest = stored_loaders(ingest.DataLoader, photos)[name], STORED[name]["rest"]
    loader, again = make(), make()
    loader.load_state_dict(STORED[name]["state"])
    assert (loader.epoch, loader.step) == (1, 2)
    batches = iter(loader)
    assert listed([next(batches)]) == rest[:1]
    again.load_state_dict(saved(loader))
    assert listed(batches) == listed(again) == rest[1:]
    assert loader.epoch == 2 and len([*loader]) == len(loader)


@pytest.mark.parametrize("how", ["shard", "sampler"])
def test_a_version_1_state_resumes_in_a_script_that_now_asks_for_sharding(how, monkeypatch):
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    sampler, stored = D.DistributedSampler(range(23), 2, 1), STORED["launched ranks"]
    options = {"shuffle": True, "shard": True} if how == "shard" else {"sampler": sampler}
    loader = ingest.DataLoader(range(23), 3, **options)
    loader.load_state_dict(stored["state"])
    assert [batch.tolist() for batch in loader] == stored["rest"]
    assert loader.epoch == 2 and len([*loader]) == 4


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_shuffled_hugging_face_stream_loses_no_buffered_sample(workers):
    import datasets

    def loader():
        table = datasets.Dataset.from_dict({"id": [*range(40)]})
        stream = table.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=8)
        return ingest.DataLoader(stream.map(lambda row: row), 4, num_workers=workers)

    whole, first, resumed = [batch["id"].tolist() for batch in loader()], loader(), loader()
    batches = iter(first)
    before = [next(batches)["id"].tolist() for _ in range(3)]
    resumed.load_state_dict(first.state_dict())
    assert before + [batch["id"].tolist() for batch in resumed] == whole
