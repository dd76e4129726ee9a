"""The order of buckets, beside a plain reference that keeps a list for each bucket."""

import json
import math
import random
from collections import Counter
from fractions import Fraction
from itertools import islice

import numpy as np
import pytest

import ingest
from ingest.order import hashing
from ingest.order.blends import Mixture
from ingest.order.bucket_batcher import BucketBatching
from ingest.order.buckets import Queues, nearest
from ingest.order.state import Place
from ingest.order.stream import Permutations, Stream

SHAPES = [(8, width) for width in range(1, 9)]
START = Place(0, 0, 0)
GOLDEN = [
    (2, [1949, 1187, 402, 234]),
    (4, [943, 898, 1045, 1906]),
    (1, [1651, 755, 43, 20]),
    (2, [1796, 1746, 1999, 962]),
    (4, [667, 12, 982, 579]),
    (1, [972, 1637, 1135, 979]),
]
STATE = {
    "version": 3,
    "samples": 2000,
    "source": "abc",
    "seed": 7,
    "shuffle": True,
    "buckets": "d773a2ae1ad93747",
    "epoch": 2,
    "step": 5,
    "position": 4020,
    "taken": [0, 4, 8, 0, 8, 0, 0, 0],
    "steps_per_epoch": None,
}


def queues_of(bucket_of, seed=0, shuffle=True, order=None, in_turn=False):
    stream = Stream(len(bucket_of), seed, shuffle, order)
    return Queues(stream, SHAPES, np.array(bucket_of, np.uint8), in_turn or not shuffle)


def batcher_of(queues, size, last="short", rank=0, ranks=1, steps=None):
    return BucketBatching(queues.stream, None, size, last, steps, queues).batcher(rank, ranks)


def random_queues(rng):
    count = rng.randint(2, 150)
    bucket_of = rng.choices(range(8), [rng.random() ** 4 for _ in range(8)], k=count)
    cut = rng.randint(1, count - 1)
    parts = [Permutations(cut), Permutations(count - cut)]
    order = rng.choice([None, None, Mixture(count, parts, [Fraction(1, 3), Fraction(2, 3)])])
    return queues_of(bucket_of, rng.randrange(99), rng.random() < 0.8, order, rng.random() < 0.3)


def reference(queues, epoch, size, last):
    """Each step of an epoch, as its bucket and its ids."""
    stream, steps = queues.stream, []
    ids = stream.at(epoch * stream.samples + np.arange(stream.samples))[0].tolist()
    for bucket in range(len(SHAPES)):
        queue = [at for at, sample in enumerate(ids) if queues.bucket_of[sample] == bucket]
        for start in range(0, len(queue), size):
            step = queue[start : start + size]
            if len(step) == size or last != "drop" or not start:
                drawn = hashing.key(4, stream.seed, epoch, bucket, start) % len(step)
                time = step[-1 if queues.is_read_in_turn else drawn]
                steps.append((time, bucket, [ids[at] for at in step]))
    return [step[1:] for step in sorted(steps)]


def real_ids(batcher, place):
    return batcher.samples([place])[0][: batcher.copies_from(place)].tolist()


def places(batcher, place=START):
    while True:
        yield place
        place = batcher.after(place)


def rest_of_epoch(batcher, place):
    return [*islice(places(batcher, place), batcher.steps_in(place.epoch) - place.step)]


@pytest.mark.parametrize("seed", range(40))
def test_any_division_of_a_global_batch_gives_the_references_steps(seed):
    rng = random.Random(seed)
    queues, size, ranks = random_queues(rng), rng.randint(1, 12), rng.randint(1, 4)
    last = rng.choice(["drop", "short", "pad"])
    batchers = [batcher_of(queues, size, last, rank, ranks) for rank in range(ranks)]
    walks = zip(*map(places, batchers), strict=False)
    for epoch in range(2):
        expected, dropped = reference(queues, epoch, size, last), 0
        assert {batcher.steps_in(epoch) for batcher in batchers} == {len(expected)}
        for step, (bucket, ids) in enumerate(expected):
            (place,) = {*next(walks)}
            assert place == batchers[0].seek(START, epoch, step) and place[:2] == (epoch, step)
            for rank, batcher in enumerate(batchers):
                assert (batcher.bucket(place), real_ids(batcher, place)) == (
                    bucket,
                    ids[rank::ranks],
                )
                assert batcher.fixed_rows(START) in (None, batcher.rows(place))
            dropped += batchers[0].left_out(place)
        assert dropped == queues.stream.samples - sum(len(ids) for _, ids in expected)
        assert last == "drop" or not dropped


@pytest.mark.parametrize("seed", range(40))
def test_a_state_resumes_with_the_samples_that_were_left_through_many_changes(seed):
    rng = random.Random(seed)
    queues, last = random_queues(rng), rng.choice(["drop", "short"])
    samples, seen = queues.stream.samples, []
    batcher = batcher_of(queues, 3, last)
    saved = batcher.save(batcher.seek(START, 1, 0), "")
    while saved["epoch"] == 1:
        batcher = batcher_of(queues, size := rng.randint(1, 9), last)
        place = batcher.restore(json.loads(json.dumps(saved)), "")
        if not (steps := rest_of_epoch(batcher, place)):
            break
        steps = steps[: rng.randint(1, 6)]
        seen += [sample for place in steps for sample in real_ids(batcher, place)]
        saved = batcher.save(after := batcher.after(steps[-1]), "")
        assert batcher.restore(saved, "") == after
    everything = Counter(queues.stream.at(samples + np.arange(samples))[0].tolist())
    assert not Counter(seen) - everything
    left = Counter(queues.bucket_of[sample] for sample in (everything - Counter(seen)).elements())
    assert max(left.values(), default=0) < (size if last == "drop" else 1)


@pytest.mark.parametrize("seed", range(12))
def test_steps_per_epoch_cuts_the_same_steps_into_other_epochs(seed):
    rng = random.Random(seed)
    queues, size, last = random_queues(rng), rng.randint(4, 12), rng.choice(["drop", "short"])
    batcher = batcher_of(queues, size, last, steps=7)
    expected = [step for epoch in range(3) for step in reference(queues, epoch, size, last)]
    for number, (step, place) in enumerate(zip(expected, places(batcher), strict=False)):
        assert (batcher.bucket(place), real_ids(batcher, place)) == step
        assert batcher.rows(place) == size and place[:2] == divmod(number, 7)
        assert place == batcher.seek(START, *place[:2])
        assert place == batcher.restore(batcher.save(place, ""), "")


def test_what_is_dropped_differs_by_epoch_and_a_small_bucket_is_never_dropped():
    batcher = batcher_of(queues_of([0] * 103 + [1] * 61 + [2] * 3), 8, "drop")
    dropped = []
    for epoch in range(4):
        steps = rest_of_epoch(batcher, batcher.seek(START, epoch, 0))
        assert all(len(batcher.share(place)) == 8 for place in steps)
        dropped.append({*range(167)}.difference(*(real_ids(batcher, place) for place in steps)))
    assert [*map(len, dropped)] == [7 + 5] * 4
    assert not set.intersection(*dropped) and max(set.union(*dropped)) < 164


def test_a_rare_buckets_step_comes_anywhere_in_the_epoch():
    batcher = batcher_of(queues_of([0] * 72 + [1] * 8), 8)
    epochs = (rest_of_epoch(batcher, batcher.seek(START, epoch, 0)) for epoch in range(80))
    assert {[*map(batcher.bucket, steps)].index(1) for steps in epochs} == {*range(10)}


def test_the_order_and_the_state_never_change():
    batcher = batcher_of(queues_of([n * n % 7 for n in range(2000)], seed=7), 4, "drop")
    steps = [*islice(places(batcher, batcher.seek(START, 2, 0)), 6)]
    assert [(batcher.bucket(place), real_ids(batcher, place)) for place in steps] == GOLDEN
    assert batcher.save(steps[-1], "abc") == STATE
    assert batcher.restore(STATE, "abc") == steps[-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"buckets": "0"}, "other buckets"),
        ({"version": 1}, "had no buckets"),
        ({"taken": [1]}, "does not add up"),
        ({"taken": [20]}, "does not fit the buckets"),
        ({"taken": [0] * 7 + [20]}, "does not fit the buckets"),
        ({"taken": "many"}, "must be an integer"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(change, message):
    batcher = batcher_of(queues_of([0, 1] * 50), 4)
    with pytest.raises(ingest.ConfigError, match=message):
        batcher.restore(batcher.save(batcher.seek(START, 0, 5), "") | change, "")


def test_the_nearest_bucket_is_that_of_the_logarithm():
    rng = np.random.default_rng(0)
    shapes = rng.permutation(ingest.buckets(1024)).tolist()
    sizes = rng.integers(1, 60_000, (3000, 2), np.int32)
    distances = [[abs(math.log(h / w * b / a)) for a, b in shapes] for h, w in sizes.tolist()]
    assert nearest(shapes, sizes).tolist() == np.argmin(distances, axis=1).tolist()
    for tied in ([(2, 3), (3, 2)], [(3, 2), (2, 3)]):
        assert nearest(tied, np.array([[7, 7]])).tolist() == [0]


@pytest.mark.parametrize(("side", "multiple"), [(512, 64), (1024, 64), (768, 32), (100, 8)])
def test_the_usual_shapes_have_about_the_squares_pixels(side, multiple):
    shapes = ingest.buckets(side, multiple)
    assert {(width, height) for height, width in shapes} == {*shapes}
    assert len({Fraction(*shape) for shape in shapes}) == len(shapes) > 8
    assert all(0.85 * side**2 <= h * w <= side**2 for h, w in shapes)
    assert not (np.array(shapes) % multiple).any()
