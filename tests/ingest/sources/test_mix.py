from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ingest
from ingest.order.blends import Mixture
from ingest.order.lanes import Lanes
from ingest.order.stream import Permutations
from tests.support.helpers import SMALL, SMALL_EVAL, dealt, epoch_of, ids_of, pairs, ranks


def drawn(source, count, seed=0):
    return source.catalog.order.at(np.arange(count), seed)[0]


def assert_cycles(ids, members):
    own = ids[np.isin(ids, members)]
    for start in range(0, len(own) - len(members) + 1, len(members)):
        assert sorted(own[start : start + len(members)]) == sorted(members)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 400), st.integers(0, 9)), min_size=1, max_size=4))
def test_a_mixture_keeps_its_weights_and_cycles_each_part(parts):
    sizes, weights = map(np.array, zip(*parts, strict=True))
    weights[0] += not weights.any()
    shares = [Fraction(int(weight), int(weights.sum())) for weight in weights]
    order = Mixture(int(sizes.sum()), [Permutations(int(size)) for size in sizes], shares)
    ids, keys = order.at(np.arange(4 * order.samples), seed=1)
    assert len(set(keys.tolist())) == len(ids)
    assert np.array_equal(order.at(np.arange(len(ids))[::-7], seed=1)[0], ids[::-7])
    for stop, size, share in zip(np.cumsum(sizes), sizes, shares, strict=True):
        counts = ((stop - size <= ids) & (ids < stop)).reshape(4, -1).sum(1)
        assert np.abs(counts - float(share) * order.samples).max() < len(parts)
        assert_cycles(ids, range(stop - size, stop))


def test_a_mixture_keeps_each_rank_to_its_own_chunks():
    laned = Lanes(6400, np.full(64, 100), None, 8, 2)
    order = Mixture(9600, [laned, Permutations(3200)], [Fraction(1, 2)] * 2)
    ids = order.at(np.arange(9600), seed=0)[0]
    chunks = [{*(mine[mine < 6400] // 100)} for mine in (ids[rank::4] for rank in range(4))]
    assert sum(map(len, chunks)) == len(set().union(*chunks))
    assert len(set(ids[ids < 6400])) == (ids < 6400).sum() == 4800
    assert len(set(order.at(np.arange(30_000), seed=0)[1])) == 30_000


def test_golden_orders(source):
    """Saved states rely on them."""
    mixed = ingest.mix([source.select(range(3)), source.select(range(9))], weights=[0.6, 0.4])
    assert drawn(mixed, 16).tolist() == [7, 9, 5, 11, 0, 1, 2, 2, 0, 6, 1, 0, 4, 1, 3, 2]
    assert drawn(ingest.balance(source.select([0, 1, 2, 30, 60, 61])), 12).tolist() == [
        4,
        0,
        3,
        3,
        5,
        1,
        3,
        2,
        5,
        0,
        4,
        3,
    ]


def test_formats_mix_and_classes_join_by_name(source, samples, written):
    shards = ingest.open(written("mds zstd"), classes=["class3", "new", "class0", "class1"])
    mixed = ingest.mix([source.select(range(95, 100)), shards], weights=[1, 1])
    assert len(mixed) == 105 and mixed.classes == [*source.classes, "new"]
    assert pairs(mixed) == samples[95:] + [(data, [3, 4, 0, 1][label]) for data, label in samples]
    assert (mixed.name(4), mixed.name(5)) == (source.name(99), shards.name(0))


@pytest.mark.parametrize("kind", ["mix", "balance"])
def test_exact_on_any_ranks_and_through_a_resume(source, written, kind):
    parts = [source.select(range(10)), ingest.open(written("parquet"), classes=source.classes)]
    blend = ingest.mix(parts, weights=[3, 1])
    blend = blend if kind == "mix" else ingest.balance(blend.select(range(45)))
    with ingest.Loader(blend, SMALL, batch_size=12) as loader:
        list(loader)
        steps = iter(loader)
        first = dealt([next(steps)])
        state = loader.state_dict()
        rest = [sample for batch in steps for sample in dealt([batch])]
    with ranks(2, blend, SMALL, batch_size=6) as loaders:
        for loader in loaders:
            loader.load_state_dict(state)
        assert epoch_of(loaders) == rest
    assert len({sample for sample, _ in first + rest}) < len(set(first + rest)) - 5
    with ingest.Loader(blend, SMALL_EVAL, batch_size=64) as loader:
        assert ids_of(loader) == [*range(len(blend))]
    with pytest.raises(ingest.ConfigError, match="does not fit"):
        ingest.Loader(ingest.mix(parts, weights=[1, 1]), SMALL, batch_size=12).load_state_dict(
            state
        )


@pytest.mark.parametrize("format", ["mds", "mds zstd", "tfrecord", "tar"])
def test_balance_draws_classes_equally(written, format):
    balanced = ingest.balance(ingest.open(written(format)).select([*range(25), 30, 31, 32, 99]))
    ids = drawn(balanced, 300)
    assert len(balanced) == 29
    assert Counter(np.digitize(ids, [25, 28]).tolist()) == {0: 100, 1: 100, 2: 100}
    assert_cycles(ids, range(25))
    assert_cycles(ids, range(25, 28))
    assert not np.array_equal(ids, drawn(balanced, 300, seed=1))


def test_mistakes(source, written, photos):
    unlabelled = ingest.open(photos, format="images")
    for message, call in {
        "weights must be 2 numbers": lambda: ingest.mix([source, source], weights=[1]),
        "above zero": lambda: ingest.mix([source], weights=[0]),
        "differ in 'label": lambda: ingest.mix([source, unlabelled], weights=[1, 1]),
        "classes=": lambda: ingest.mix([source, ingest.open(written("tar"))], weights=[1, 1]),
        "labels are classes": lambda: ingest.balance(unlabelled),
        "shuffle_memory": lambda: ingest.balance(ingest.open(written("tar gz"), shuffle_memory=9)),
    }.items():
        with pytest.raises(ingest.ConfigError, match=message):
            call()
