"""Each damaged file gives samples or an IngestError, within a cap on memory."""

import contextlib
import gzip
import json
import random
import re
import shutil
import struct
import tracemalloc

import pytest

import ingest
from ingest.sources.formats.tfds.tfrecord import _masked_crc
from tests.support.helpers import stored
from tests.support.writers import example, write_mds, write_tars

EXTREMES = [b"\0\0\0\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\x01\0\0\0"]
ODD_JSON = [None, -1, 0, 3, 2**31, 2**70, 1.5, "", "x", "pkl", "ndarray:x", "gz", [], {}, [None]]


def mutate(content, chance):
    content = bytearray(content)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(min(len(content), chance.choice([32, 600, 10**9])))
        kind = chance.random()
        if kind < 0.45:
            content[at] ^= 1 << chance.randrange(8)
        elif kind < 0.9:
            content[at : at + 4] = chance.choice(EXTREMES)
        else:
            del content[at + 1 :]
    return bytes(content)


def mutate_json(text, chance):
    values = list(re.finditer(r'(?<=[:\[,] )("[^"]*"|\d+|null)(?=[,\]}])', text))
    value = chance.choice(values)
    return text[: value.start()] + json.dumps(chance.choice(ODD_JSON)) + text[value.end() :]


def framed(payload):
    length = struct.pack("<Q", len(payload))
    checksums = [struct.pack("<I", _masked_crc(part)) for part in (length, payload)]
    return length + checksums[0] + payload + checksums[1]


def mds_cases(folder, chance, **options):
    from PIL import Image

    row = {"image": Image.new("RGB", (3, 2)), "label": 1, "j": [1], "s": "é"}
    columns = {"image": "pil", "label": "int", "j": "json", "s": "str"}
    write_mds(folder, [row] * 4, columns, **options)
    (shard,), index = folder.glob("shard*"), folder / "index.json"
    content, text = shard.read_bytes(), index.read_text()
    while True:
        in_index = chance.random() < 0.4
        shard.write_bytes(content if in_index else mutate(content, chance))
        index.write_text(mutate_json(text, chance) if in_index else text)
        yield {"columns": ["j", "s"]}


def tfrecord_cases(folder, chance):
    folder.mkdir()
    payload = example(image=b"\xff\xd8\xff", label=1, s=b"text", box=[1.0, 2.0])
    while True:
        # Checksums would stop nearly every change before it reaches the protocol buffer.
        records = [framed(chance.choice([payload, mutate(payload, chance)])) for _ in range(3)]
        content = chance.choice([bytes, gzip.compress])(b"".join(records))
        (folder / "a.tfrecord").write_bytes(chance.choice([content, mutate(content, chance)]))
        yield {"columns": chance.choice([[], ["s", "box"]])}


def tar_cases(folder, chance):
    (shard,) = write_tars(folder, [(b"\xff\xd8\xff", 1)] * 2, 2).iterdir()
    content = shard.read_bytes()
    while True:
        shard.write_bytes(mutate(content, chance))
        yield {}


CASES = {
    "mds": mds_cases,
    "mds zstd": lambda *arguments: mds_cases(*arguments, compression="zstd"),
    "mds snappy": lambda *arguments: mds_cases(*arguments, compression="snappy"),
    "tfrecord": tfrecord_cases,
    "tar": tar_cases,
}


@pytest.mark.parametrize("rounds", [120, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("format", CASES)
def test_fuzzed(tmp_path, format, rounds, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries for a missing shard
    cases, read = CASES[format](tmp_path / "set", random.Random(rounds)), 0
    next(cases)
    tracemalloc.start()
    try:
        for _, options in zip(range(rounds), cases, strict=False):
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
            with contextlib.suppress(ingest.IngestError):
                stored(ingest.open(tmp_path / "set", cache_dir=tmp_path / "cache", **options))
                read += 1
            assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert 0 < read < rounds
