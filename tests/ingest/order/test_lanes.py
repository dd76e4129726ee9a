"""The shuffle of sources that can only be read a chunk at a time."""

import copy
import os
import shutil
from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

import ingest
from ingest.loader.shard_prefetcher import ShardPrefetcher
from ingest.order.batcher import PassBatcher
from ingest.order.lanes import Lanes, choose_lanes
from ingest.order.permutation import permute_each
from ingest.order.state import Place
from ingest.order.stream import Stream
from ingest.pipeline.tickets import TicketWriter
from tests.support.helpers import SMALL, SMALL_EVAL, dealt, epoch_of, ids_of, ranks, render
from tests.support.writers import write_mds, write_parquet, write_tars

MIB = 1 << 20


def lanes_of(sizes, lanes, window):
    return Lanes(int(np.sum(sizes)), np.array(sizes), None, lanes, window)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=30),
    st.sampled_from([1, 2, 8, 64]),
    st.integers(1, 5),
    st.integers(0, 2**40),
)
def test_each_epoch_is_a_permutation_that_any_part_of_repeats(sizes, lanes, window, epoch):
    order = lanes_of(sizes, lanes, window)
    positions = epoch * order.samples + np.arange(order.samples)
    ids, _ = order.at(positions, seed=3)
    assert sorted(ids) == [*range(order.samples)]
    assert np.array_equal(lanes_of(sizes, lanes, window).at(positions[::-3], 3)[0], ids[::-3])


def test_golden_order():
    """Saved states rely on it."""
    ids, _ = lanes_of([5, 3, 4, 6, 2, 4], 2, 2).at(np.arange(24), seed=0)
    assert (
        " ".join(map(str, ids)) == "22 16 8 0 10 4 9 13 11 15 21 14 23 1 20 17 19 12 6 2 5 3 18 7"
    )


@pytest.mark.parametrize("size", [2, 3, 5, 17])
def test_small_windows_are_shuffled_evenly(size):
    keys = np.arange(20_000, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    first, second = (permute_each(np.full(20_000, p), np.full(20_000, size), keys) for p in (0, 1))
    counts = Counter(zip(first.tolist(), second.tolist(), strict=True))
    assert len(counts) == size * (size - 1) and scipy.stats.chisquare([*counts.values()])[1] > 1e-3


@pytest.mark.parametrize(
    ("chunks", "each", "shape"),
    [
        (2200, 64, (16, 2)),
        (13000, 10, (64, 3)),
        (10, 1, (8, 10)),
        (3, 100, (1, 3)),
        (9, 3000, (1, 1)),
    ],
)
def test_lanes_follow_from_the_budget(chunks, each, shape):
    assert choose_lanes(np.full(chunks, each * MIB), 4096 * MIB, None) == shape


def test_ten_shards_of_one_class_each_mix_like_a_full_shuffle(samples, tmp_path):
    rows = [(samples[0][0], number // 200) for number in range(2000)]
    source = ingest.open(write_tars(tmp_path, rows, 200, "tar.gz"))

    def entropy(ids):
        return np.mean([scipy.stats.entropy(np.bincount(b)) for b in ids.reshape(-1, 40) // 200])

    full = entropy(np.random.default_rng(0).permutation(2000))
    assert entropy(source.catalog.order.at(np.arange(6000), seed=0)[0]) >= 0.95 * full


@pytest.fixture(scope="module")
def many_chunks(samples, tmp_path_factory):
    """96 row groups sorted by class, of which about a third fit in memory."""
    rows = [(samples[0][0] + number.to_bytes(2), number // 480) for number in range(1920)]
    folder = write_parquet(tmp_path_factory.mktemp("chunks"), rows, 20)
    largest = max(chunk.size for chunk in ingest.open(folder).catalog.chunks)
    return ingest.open(folder, shuffle_memory=32 * largest)


def counting(source, loads):
    def counted(number, chunk):
        return replace(chunk, load=lambda: loads.append(number) or chunk.load())

    catalog = copy.copy(source.catalog)
    catalog.chunks = [counted(*pair) for pair in enumerate(catalog.chunks)]
    return ingest.Source(catalog)


def test_ranks_get_the_same_stream_and_read_each_chunk_about_once(many_chunks, caplog):
    streams = []
    for count in (1, 4):
        loads = []
        with ranks(count, counting(many_chunks, loads), SMALL, batch_size=64 // count) as loaders:
            epoch_of(loaders)
            loads.clear()
            streams.append([epoch_of(loaders) for _ in range(3)])
            assert len(loads) <= 1.15 * 3 * 96
    assert streams[0] == streams[1] and len({sample for sample, _ in streams[0][0]}) == 1920
    assert "seem sorted by class" in caplog.text and "is read about" not in caplog.text


def test_a_rank_holds_no_more_than_the_budget(many_chunks):
    stream = Stream(1920, 0, True, many_chunks.catalog.order)
    batcher, place, most = PassBatcher(stream, 16, "drop"), Place(0, 0, 0), 0
    with closing(ShardPrefetcher(TicketWriter(many_chunks.catalog), batcher)) as shards:
        while place.epoch < 2:
            shards.ticket(place, *batcher.samples([place]))
            most = max(most, sum(chunk.size for chunk in shards._buffer.held))
            place = batcher.after(place)
    assert 0.5 < most / many_chunks.catalog.setup.shuffle_memory <= 1


def test_a_resume_on_other_ranks_rereads_one_window(executor, many_chunks, caplog):
    with ingest.Loader(many_chunks, SMALL, batch_size=48) as loader:
        steps = iter(loader)
        for _ in range(20):
            next(steps)
        state = loader.state_dict()
        expected = [sample for batch in steps for sample in dealt([batch])]
    with ranks(3, many_chunks, SMALL, batch_size=16) as loaders:
        for loader in loaders:
            loader.load_state_dict(state)
        assert epoch_of(loaders) == expected
    assert "3 ranks share 8 lanes, so each shard is read about 3 times" in caplog.text
    loads = []
    with ingest.Loader(counting(many_chunks, loads), SMALL, batch_size=48) as loader:
        loader.load_state_dict(state)
        next(iter(loader))
    assert len(loads) < 96 // 2
    other = ingest.open(many_chunks.name(0).partition("#")[0], lanes=2)
    with pytest.raises(ingest.ConfigError, match="another shuffle"):
        ingest.Loader(other, SMALL, batch_size=48).load_state_dict(state)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_one_shard_on_four_ranks_equals_the_folder(source, samples, tmp_path, compression):
    shard = ingest.open(write_mds(tmp_path / "one", samples, compression=compression))
    for recipe in (SMALL, SMALL_EVAL):
        with (
            ranks(4, shard, recipe, batch_size=6) as four,
            ranks(1, source, recipe, batch_size=24) as one,
        ):
            assert epoch_of(four) == epoch_of(one)


def test_a_selection_is_shuffled_by_its_own_chunks(many_chunks):
    chosen = many_chunks.select(np.random.default_rng(0).permutation(1920)[:1200])
    loads = []
    with ingest.Loader(chosen, SMALL, batch_size=100) as loader:
        assert sorted(ids_of(loader)) == [*range(1200)]
    with ingest.Loader(
        counting(many_chunks, loads).select(range(40)), SMALL, batch_size=8
    ) as loader:
        assert len(ids_of(loader) + ids_of(loader)) == 80 and sorted(loads) == [0, 1]


def test_a_damaged_chunk_reaches_the_trainer_as_a_source_error(executor, written, tmp_path):
    folder = shutil.copytree(written("mds zstd"), tmp_path / "copy")
    loader = ingest.Loader(ingest.open(folder), SMALL, batch_size=50, max_errors=100)
    shard = folder / "shard.00001.mds.zstd"
    content, before = shard.read_bytes(), shard.stat()

    def rot(data):
        shard.write_bytes(data)
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))

    rot(content[::-1])
    with pytest.raises(ingest.SourceError, match=r"00001\.mds\.zstd: it is damaged"):
        list(loader)
    rot(content)
    with loader:
        assert len(ids_of(loader)) == 100


def test_as_a_ray_dataset_and_with_decoding_in_the_trainer(shared_ray, written, source):
    chunked = ingest.open(written("parquet"))
    pool = ingest.Pool("cpu", placement="trainer")
    with ingest.Loader(chunked, SMALL, batch_size=20, pool=pool) as loader:
        expected = [sample for batch in loader for sample in dealt([batch])]
    rows = ingest.Loader(chunked, SMALL, batch_size=20).to_ray_dataset().take_all()
    assert [(row["index"], row["image"].tobytes()) for row in rows] == expected
    assert np.array_equal(rows[0]["image"], render(source, SMALL, [rows[0]["index"]])[0])
