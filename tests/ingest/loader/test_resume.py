import json
import random
from itertools import islice

import numpy as np
import pytest

import ingest
from ingest.order.stream import Stream
from tests.support.helpers import SMALL, SMALL_EVAL, dealt, epoch_of, ids_of, ranks


@pytest.fixture
def loader(source, executor):
    with ingest.Loader(source, SMALL, batch_size=10) as loader:
        yield loader


def order(epoch, n=100):
    return Stream(n, 0, shuffle=True).at(np.arange(n) + epoch * n)[0].tolist()


@pytest.mark.parametrize(("world_size", "batch_size"), [(2, 4), (3, 5)])
def test_stop_at_step_7_and_resume_on_other_ranks(executor, source, world_size, batch_size):
    with ranks(1, source, SMALL, batch_size=10, last="short") as loaders:
        reference = epoch_of(loaders) + epoch_of(loaders)
    with ranks(2, source, SMALL, batch_size=4, last="short") as loaders:
        before = [s for step in islice(zip(*loaders, strict=True), 7) for s in dealt(step)]
        (saved,) = {json.dumps(loader.state_dict()) for loader in loaders}
    with ranks(world_size, source, SMALL, batch_size=batch_size, last="short") as loaders:
        for loader in loaders:
            loader.load_state_dict(json.loads(saved))
            loader.set_epoch(0)  # as training loops do
            assert len(loader) == -(-100 // (world_size * batch_size))
        assert len(before) == 56
        assert before + epoch_of(loaders) + epoch_of(loaders) == reference


def test_what_moves_the_loader_and_what_does_not(loader):
    start = loader.state_dict()
    iter(loader)
    assert ids_of([next(iter(loader))]) == order(0)[:10]
    assert loader.state_dict() == start
    for _ in loader:
        break
    assert loader.step == 1
    assert ids_of(islice(loader, 3)) == order(0)[:30]
    assert (loader.epoch, loader.step) == (0, 3)
    held = iter(loader)
    assert ids_of([next(held)]) == order(1)[:10]
    assert ids_of(islice(loader, 10)) == order(1)
    assert (loader.epoch, loader.step) == (2, 0)
    with pytest.raises(ingest.ConfigError, match="iterated again"):
        next(held)
    loader.set_epoch(7, step=8)
    assert ids_of(loader) == order(7)[80:]


@pytest.mark.parametrize("face", [lambda loader: loader, lambda loader: loader.torch("cpu")])
def test_a_state_saved_after_a_break_at_the_first_step_keeps_that_step(source, face):
    loader, resumed = (ingest.Loader(source, SMALL, batch_size=10) for _ in range(2))
    next(iter(face(loader)))
    assert loader.step == 0
    for _ in enumerate(face(loader)):
        break
    resumed.load_state_dict(loader.state_dict())
    assert ids_of(resumed) == order(0)[10:]


def test_a_loop_of_looks_is_refused_in_training(source):
    loader = ingest.Loader(source, SMALL, batch_size=50)
    for _ in range(12):  # a look in each epoch is no such loop
        assert ids_of([next(iter(loader))]) == ids_of(loader)[:50]
    with pytest.raises(ingest.ConfigError, match="keep one iterator"):
        for _ in range(12):
            next(iter(loader))
    assert ids_of(loader) == order(12)
    watched = ingest.Loader(source, SMALL_EVAL, batch_size=1)
    assert ids_of(next(iter(watched)) for _ in range(12)) == [0] * 12


def test_a_peek_at_the_only_batch_ends_the_epoch(executor, source):
    with ingest.Loader(source, SMALL, batch_size=60) as loader:
        assert [ids_of([next(iter(loader))]) for _ in range(2)] == [order(0)[:60], order(1)[:60]]


def test_steps_per_epoch_lays_permutations_end_to_end(executor, source):
    few = source.select(range(25, 30))
    with ranks(2, few, SMALL, batch_size=4, steps_per_epoch=3) as loaders:
        samples = epoch_of(loaders) + epoch_of(loaders)
        assert len(loaders[0]) == 3
    assert [i for i, _ in samples] == [i for epoch in range(10) for i in order(epoch, 5)][:48]
    assert len(set(samples)) == 48  # each repeat is augmented anew


def test_a_state_of_version_1_loads(source, loader):
    """Users have stored this form: it must load in every release."""
    stored = (
        '{"version": 1, "samples": 100, "source": "71052a0dbb752832beaa5afeaf7a9dd3", "seed": 0,'
        ' "shuffle": true, "epoch": 2, "step": 4, "position": 280, "steps_per_epoch": null}'
    )
    loader.load_state_dict(json.loads(stored))
    assert ids_of(loader) == order(2)[80:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 1, this one's is 0"),
        ({"samples": 99}, "had 99 samples, this has 100"),
        ({"source": "0"}, "other names or labels"),
        ({"shuffle": False}, "shuffle"),
        ({"steps_per_epoch": 3}, "steps_per_epoch"),
        ({"version": 99}, "upgrade"),
        ({"position": 500}, "damaged"),
        ({"epoch": "0"}, "integer"),
    ],
)
def test_a_foreign_state_says_what_differs(source, change, message):
    loader = ingest.Loader(source, SMALL, batch_size=10)
    with pytest.raises(ingest.ConfigError, match=message):
        loader.load_state_dict({**loader.state_dict(), **change})


def test_evaluation_resumes_in_order(executor, source):
    with ingest.Loader(source, SMALL_EVAL, batch_size=30) as loader:
        loader.set_epoch(0, step=3)
        assert [ids_of(loader), ids_of(loader)] == [list(range(90, 100)), list(range(100))]


class Model:
    """The promises on order and epochs, for `last="drop"` or for pieces of `steps` steps."""

    def __init__(self, n, steps):
        self.n, self.steps, self.epoch, self.step, self.at, self.broken = n, steps, 0, 0, 0, False

    def take(self, count, size):
        epoch, step, at = self.following(size) if self.broken else (self.epoch, self.step, self.at)
        left = self.steps - step if self.steps else ((epoch + 1) * self.n - at) // size
        count = min(count, left)
        if count > 1 or count == left:
            self.epoch, self.step, self.at, self.broken = (
                epoch,
                step + count,
                at + count * size,
                True,
            )
        if count == left:
            self.epoch, self.step, self.at, self.broken = *self.following(size), False
        return [order(p // self.n, self.n)[p % self.n] for p in range(at, at + count * size)]

    def following(self, size):
        at = self.at + (self.steps - self.step) * size if self.steps else (self.epoch + 1) * self.n
        return self.epoch + 1, 0, at


@pytest.mark.parametrize("seed", range(2))
def test_random_use_follows_the_model(executor, source, seed):
    use_at_random(source, seed)


@pytest.mark.parametrize("seed", range(2, 6))
def test_more_random_use_in_process(source, seed):
    use_at_random(source, seed)


def use_at_random(source, seed):
    rng = random.Random(seed)
    n, steps = rng.randint(12, 40), rng.choice([4, 7]) if seed % 2 else None
    model, saved = Model(n, steps), None
    for _ in range(5):  # each turn resizes
        world_size, batch_size = rng.randint(1, 3), rng.randint(1, 4)
        options = {"batch_size": batch_size, "steps_per_epoch": steps}
        with ranks(world_size, source.select(range(n)), SMALL, **options) as loaders:
            for action in [
                "resume",
                *rng.choices(["all", "break", "peek", "save", "resume"], k=7),
                "save",
            ]:
                if action == "save":
                    (state,) = {json.dumps(loader.state_dict()) for loader in loaders}
                    saved = state, {**vars(model), "broken": False}
                elif action == "resume" and saved:
                    vars(model).update(saved[1])
                    for loader in loaders:
                        loader.load_state_dict(json.loads(saved[0]))
                elif action != "resume":
                    count = {"all": 99, "peek": 1, "break": rng.randint(2, 4)}[action]
                    taken = [list(islice(loader, count)) for loader in loaders]
                    got = [i for step in zip(*taken, strict=True) for i, _ in dealt(step)]
                    assert got == model.take(count, world_size * batch_size)
                assert {loader.epoch for loader in loaders} == {model.epoch}
