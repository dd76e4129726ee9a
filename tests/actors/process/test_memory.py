"""What bounds memory, at small sizes. benchmarks/memory.py measures it at full size."""

import gc
import io
import struct
import tempfile
import threading
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ingest
from actors.codecs import transcode
from actors.process import memory
from actors.worker.worker import Worker
from ingest.loader import shard_buffer
from ingest.loader.shard_buffer import ShardBuffer
from ingest.runtime import executors, in_process
from ingest.transforms import Map
from tests.support.helpers import SMALL, SMALL_EVAL, decode_bytes, epoch_of, ranks
from tests.support.writers import WRITERS

MAPS = Path("/proc/self/maps")


def epoch(source, recipe, world_size=1, **options):
    with ranks(world_size, source, recipe, **{"batch_size": 8, **options}) as loaders:
        return epoch_of(loaders)


def test_a_sample_that_needs_too_much_is_refused_from_its_header(monkeypatch):
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    png = bytearray(file.getvalue())
    struct.pack_into(">II", png, 16, 14_000, 14_000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG", progressive=True, subsampling=0)
    jpeg = bytearray(file.getvalue())
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc2") + 5, 14_000, 14_000)
    with pytest.raises(ingest.SampleError, match=r"1\.76 GB .* 1\.25 GB .* INGEST_SAMPLE_MEM"):
        decode_bytes(bytes(jpeg), SMALL)
    monkeypatch.setenv(memory.VARIABLE, "0.5")
    with pytest.raises(ingest.SampleError, match=r"0\.78 GB .* limit of 0\.5 GB"):
        decode_bytes(bytes(png), SMALL)


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "0.png", "wb") as file:
        file.truncate(1_900_000_000)
    with pytest.raises(ingest.SampleError, match=r"0\.png: it would take 1\.90 GB"):
        epoch(ingest.open(tmp_path), SMALL_EVAL)


def test_large_samples_take_turns(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(memory, "_CORES_PER_TURN", 1 << 20)
    entered = threading.Event()

    def other():
        with memory.Piece(1):
            memory.need(memory.LARGE_BYTES + 1)
            entered.set()

    with memory.Piece(1):
        memory.need(memory.LARGE_BYTES + 1)
        memory.need(memory.LARGE_BYTES + 1)  # it has the turn already
        threading.Thread(target=other).start()
        assert not entered.wait(0.2)
    assert entered.wait(50)
    monkeypatch.setattr(memory, "_STUCK_SECONDS", 0.1)
    with memory.Piece(1):
        memory.need(memory.LARGE_BYTES + 1)
        entered.clear()
        threading.Thread(target=other).start()
        assert entered.wait(50)


def test_a_turn_lasts_as_long_as_the_outermost_piece(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(memory, "_CORES_PER_TURN", 1 << 20)

    def take_turn():
        with memory.Piece(1):
            memory.need(memory.LARGE_BYTES + 1)

    with memory.Piece(1):
        take_turn()
        take_turn()
        (other := threading.Thread(target=take_turn)).start()
        other.join(0.2)
        assert other.is_alive()
    other.join(50)
    assert not other.is_alive()


@pytest.mark.parametrize("seed", range(8))
def test_shrinking_in_bands_gives_pillows_pixels(monkeypatch, seed):
    chance = np.random.default_rng(seed)
    monkeypatch.setattr(transcode, "_BAND_BYTES", int(chance.integers(100, 9000)))
    height, width = sorted(chance.integers(60, 200, 2).tolist())
    image = Image.fromarray(chance.integers(0, 256, (height, width, 3), np.uint8))
    image.save(file := io.BytesIO(), "PNG")
    small = Image.open(io.BytesIO(transcode.rewrite(file.getvalue(), None, None, 40)[0]))
    assert max(small.size) == 40
    assert np.array_equal(small, image.resize(small.size, Image.Resampling.LANCZOS))


@pytest.mark.parametrize("format", [None, "tar"])
def test_large_files_are_read_a_few_at_a_time(source, written, monkeypatch, format):
    source = ingest.open(written(format)) if format else source
    expected, sizes, decode = epoch(source, SMALL, batch_size=50), [], Worker.decode

    def watched(self, block, **more):
        sizes.append((len(block), sum(len(cell.as_py()) for cell in block["image"])))
        return decode(self, block, **more)

    monkeypatch.setattr(Worker, "decode", watched)
    monkeypatch.setattr(memory, "PIECE_BYTES", 9000)
    assert epoch(source, SMALL, batch_size=50) == expected
    assert sum(rows for rows, _ in sizes) == 100
    assert all(size <= 9000 or rows == 1 for rows, size in sizes)


def relabel(sample, rng):
    if sample["index"] % 4 == 2:
        sample["label"] = 9
    return {**sample, "note": str(sample["index"])}


def test_pieces_that_differ_make_one_block(tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    for number in range(4):
        Image.new("L", (2, 2), number).save(tmp_path / f"a/{number}.png")
    (tmp_path / "a/0.png").write_bytes(b"<html>")
    monkeypatch.setattr(memory, "PIECE_BYTES", 1)
    recipe = ingest.Recipe([Map(relabel)], train=False)
    with ingest.Loader(ingest.open(tmp_path), recipe, batch_size=4, max_errors=1) as loader:
        (batch,) = loader
    assert batch["index"].tolist() == [-1, 1, 2, 3] and batch["note"] == ["1", "1", "2", "3"]
    assert batch["label"].tolist() == [-100, 0, 9, 0]
    assert batch["image"][:, 0, 0, 0].tolist() == [1, 1, 2, 3]


class Executor(in_process.InProcessExecutor):
    """Takes blocks of many steps, as Ray's do."""

    works_ahead, sizes = True, None

    def __init__(self, planner):
        super().__init__(planner)
        self.plan = replace(self.plan, open_tickets=4, open_bytes=1 << 30)

    def take(self, order):
        self.sizes.append((block := super().take(order)).size)
        return block


@pytest.mark.parametrize("ending", ["jpg", "png"])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_block_ends_where_its_rows_prove_large(tmp_path, monkeypatch, ending, batch_size):
    sides = [4] * 60 + [200] * 21 + [4] * 30 + [200] * 9
    for number, side in enumerate(sides):
        Image.new("RGB", (side, side), (number,) * 3).save(tmp_path / f"{number:03}.{ending}")
    monkeypatch.setitem(executors.EXECUTORS, "ahead", f"{__name__}:Executor")
    monkeypatch.setenv(executors.VARIABLE, "ahead")
    monkeypatch.setattr(Executor, "sizes", [])
    monkeypatch.setattr(memory, "BLOCK_BYTES", 300_000)
    recipe = ingest.Recipe([], train=False)
    with ingest.Loader(ingest.open(tmp_path), recipe, batch_size=batch_size) as loader:
        for step in 0, 78 // batch_size:
            loader.set_epoch(0)
            next(iter(loader))
            loader.set_epoch(0, step=step)
            found = [(image.shape[-1], image.max()) for batch in loader for image in batch["image"]]
            assert found == [(side, n) for n, side in enumerate(sides)][step * batch_size :]
    assert 300_000 < max(Executor.sizes) < 4 * 120_000


def mapped_chunks():
    return sum("(deleted)" in line and "/spilled/" in line for line in MAPS.read_text().split("\n"))


@pytest.fixture
def spilling(monkeypatch, tmp_path):
    (folder := tmp_path / "spilled").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(shard_buffer, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(shard_buffer, "LEAST_SPILLED_BYTES", 0)
    return folder


@pytest.mark.parametrize("format", WRITERS)
def test_chunks_in_temporary_files_give_the_same_stream(written, spilling, format):
    source = ingest.open(written(format))
    expected = epoch(ingest.open(written(format), shuffle_memory="4GiB"), SMALL)
    with ingest.Loader(source, SMALL, batch_size=8) as loader:
        assert epoch_of([loader]) == expected
        assert mapped_chunks() == len(source.catalog.chunks) and not [*spilling.iterdir()]
    gc.collect()
    assert not mapped_chunks()


def test_chunks_stay_in_memory_if_no_file_can_be_written(written, spilling, caplog):
    source = ingest.open(written("tar gz"))
    expected = epoch(source, SMALL)
    spilling.rmdir()
    assert epoch(source, SMALL) == expected and caplog.text.count("Set TMPDIR") == 1


@pytest.mark.parametrize("format", ["tar gz", "parquet"])
def test_a_permuted_selection_holds_no_more_than_the_budget(written, monkeypatch, caplog, format):
    largest = max(chunk.size for chunk in ingest.open(written(format)).catalog.chunks)
    sharded, held, get = ingest.open(written(format), shuffle_memory=largest), [], ShardBuffer.get

    def watched(self, chunk):
        held.append(sum(chunk.size for chunk in {*self.held, chunk}))
        return get(self, chunk)

    ids = np.random.default_rng(0).permutation(100)
    expected = epoch(ingest.open(written(format)).select(ids), SMALL_EVAL, batch_size=50)
    monkeypatch.setattr(ShardBuffer, "get", watched)
    assert epoch(sharded.select(ids), SMALL_EVAL, batch_size=50) == expected
    assert max(held) <= largest < sharded.catalog.chunk_bytes
    epoch(sharded.select(np.sort(ids)), SMALL_EVAL)
    assert caplog.text.count("Sort the ids") == 1
