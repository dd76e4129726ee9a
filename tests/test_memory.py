"""What bounds memory, at small sizes. benchmarks/memory.py measures it at full size."""

import io
import struct
import tempfile
import threading
import zlib

import pytest
from helpers import SMALL, SMALL_EVAL, decode_bytes, epoch_of, ranks
from PIL import Image

import ingest
from actors import memory
from actors.worker import Worker
from ingest.transforms import Map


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


@pytest.mark.parametrize("format", [None, "tar"])
def test_large_files_are_read_a_few_at_a_time(source, written, monkeypatch, format):
    source = ingest.open(written(format)) if format else source
    expected, sizes, decode = epoch(source, SMALL, batch_size=50), [], Worker.decode

    def watched(self, block, *more):
        sizes.append((len(block), sum(len(cell.as_py()) for cell in block["image"])))
        return decode(self, block, *more)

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
    assert batch["label"].tolist() == [0, 0, 9, 0]
    assert batch["image"][:, 0, 0, 0].tolist() == [1, 1, 2, 3]
