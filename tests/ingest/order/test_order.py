from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from ingest.order import hashing
from ingest.order.permutation import permute
from ingest.order.stream import Stream
from ingest.transforms.rng import Rng

quick = settings(max_examples=60, derandomize=True, deadline=None)


def test_chance_is_splitmix64():
    # The published outputs for the seed 1234567.
    chance = Rng(1234567)
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [chance.integer(0, 2**64 - 1) for _ in expected] == expected


def reference_id(position, n, seed, epoch):
    """The order as docs/architecture.md defines it, in plain integers."""

    def key(*parts, start=0):
        for part in parts:
            start = hashing.scramble((start + (part + 1) * 0x9E3779B97F4A7C15) % 2**64)
        return start

    epoch_key = key(1, seed, epoch)
    if n <= 1024:
        return sorted(range(n), key=lambda i: key(i, start=epoch_key))[position]
    side = next(side for side in range(n) if side * side >= n)
    while True:
        left, right = divmod(position, side)
        for turn in range(6):
            left, right = right, (left + key(epoch_key, turn, right)) % side
        position = left * side + right
        if position < n:
            return position


@pytest.mark.parametrize("n", [1, 10, 1024, 1025, 1_281_167, 13_000_000])
@pytest.mark.parametrize(("seed", "epoch"), [(0, 0), (-5, 3), (2**63, 89)])
def test_order_follows_its_definition(n, seed, epoch):
    positions = np.unique(np.linspace(0, n - 1, 8).astype(int))
    ids, _ = Stream(n, seed, shuffle=True).at(epoch * n + positions)
    assert ids.tolist() == [reference_id(int(p), n, seed, epoch) for p in positions]


def test_golden_order():
    """Saved states point into this order, so it can never change."""
    first, second = [8, 5, 7, 6, 3, 4, 9, 1, 0, 2], [3, 8, 4, 6, 7, 9, 0, 1, 5, 2]
    assert Stream(10, 0, True).at(np.arange(20))[0].tolist() == first + second
    assert Stream(1_281_167, 0, True).at(np.arange(4))[0].tolist() == [
        409233,
        961781,
        1002353,
        1028030,
    ]


@quick
@given(st.integers(1, 6000), st.integers(0, 2**64 - 1))
def test_every_epoch_is_a_permutation_in_any_pieces(n, key):
    whole = permute(np.arange(n), n, key)
    assert sorted(whole) == list(range(n))
    pieces = [permute(part, n, key) for part in np.array_split(np.arange(n), 7)]
    assert np.array_equal(np.concatenate(pieces), whole)


def test_small_permutations_are_equally_likely():
    ids, _ = Stream(4, 0, True).at(np.arange(4 * 2400))
    counts = Counter(map(tuple, ids.reshape(-1, 4)))
    assert len(counts) == 24
    assert stats.chisquare(list(counts.values())).pvalue > 0.001


def test_large_permutations_mix_sorted_classes():
    n = 50_000
    classes = Stream(n, 0, True).at(np.arange(n))[0] * 10 // n
    by_position = np.histogram2d(np.arange(n), classes, 10)[0]
    by_neighbour = np.histogram2d(classes[:-1], classes[1:], 10)[0]
    assert stats.chi2_contingency(by_position).pvalue > 0.001
    assert stats.chi2_contingency(by_neighbour).pvalue > 0.001


def test_runs_with_neighbouring_seeds_share_no_epoch():
    epochs = [Stream(50, seed, True).at(np.arange(250)) for seed in range(5)]
    assert len({tuple(row) for ids, _ in epochs for row in ids.reshape(5, 50)}) == 25
    assert len({key for _, keys in epochs for key in keys}) == 25 * 50


def test_augmentation_depends_on_the_sample_not_its_position():
    ids, keys = Stream(30, 7, True).at(np.arange(30))
    assert np.array_equal(keys, Stream(30, 7, False).at(np.arange(30))[1][ids])
