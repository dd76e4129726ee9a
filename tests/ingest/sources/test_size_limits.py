"""Small files that would take gigabytes are refused by a named limit, or read in little memory."""

import gzip
import json
import tarfile

import numpy as np
import pyarrow as pa
import pytest

import ingest
from ingest.sources.formats.tfds import tfrecord
from ingest.sources.readers import size_limits
from tests.support.helpers import stored
from tests.support.layouts import labels_of, parquet, png, tar, write
from tests.support.writers import write_arrayrecord, write_mds

LARGE = png() + bytes(1 << 20)
DEEP = "[" * 100 + "]" * 100


def repeated(value, rows):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), pa.array([value]))


def arrow(columns, **options):
    table, sink = pa.table(columns), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.fixture
def no_allowance(monkeypatch):
    """So that a megabyte or two show the limit."""
    monkeypatch.setattr(size_limits, "_FREE_BYTES", 0)


@pytest.mark.parametrize("in_struct", [False, True])
@pytest.mark.parametrize("store_schema", [False, True])
def test_one_image_in_20_000_rows_of_parquet_stays_one(tmp_path, in_struct, store_schema):
    images = repeated(LARGE, 20_000)
    images = pa.StructArray.from_arrays([images], ["bytes"]) if in_struct else images
    data = parquet({"image": images, "label": np.arange(20_000)}, store_schema=store_schema)
    source = ingest.open(write(tmp_path, {"a.parquet": data}))
    assert stored(source, [19_999, 3]) == {"image": [LARGE] * 2, "label": [19_999, 3]}
    _, batches = source.catalog.chunks[0].load()
    assert sum(batch.get_total_buffer_size() for batch in batches) < 64 << 20


def test_parquet_in_other_encodings_is_read_as_before(tmp_path):
    columns = {"image": [png(n) for n in range(200)], "label": [f"c{n % 3}" for n in range(200)]}
    for encoding in "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY", "PLAIN":
        data = parquet(columns, use_dictionary=False, column_encoding=encoding)
        source = ingest.open(write(tmp_path / encoding, {"a.parquet": data}))
        assert (stored(source)["image"], labels_of(source)) == (*columns.values(),)


def long_lists():
    return pa.ListArray.from_arrays([0, 2000], repeated("x" * (1 << 20), 2000))


def shared_views():
    one = pa.array([LARGE], pa.binary_view())
    _, view, data = one.buffers()
    views = pa.py_buffer(view.to_pybytes()[:16] * 2000)
    return pa.Array.from_buffers(one.type, 2000, [None, views, data])


@pytest.mark.parametrize(
    ("name", "make", "limit"),
    [
        ("a.csv", lambda: "path" + ",c" * 40_000 + "\n0.png\n", "32,768 columns"),
        ("a.tsv", lambda: "path\tlabel\n0.png" + "\t" * 40_000, "32,768 columns"),
        ("a.csv", lambda: "path\n0.png" + ",a" * (1 << 23), "16,777,216 characters"),
        ("a.jsonl", lambda: '{"path": "' + "a" * (1 << 25), "16,777,216 characters"),
        (
            "a.jsonl",
            lambda: "".join(f'{{"path": "0.png", "{n}": 0}}\n' for n in range(40_000)),
            "32,768 columns",
        ),
        ("a.jsonl", lambda: f'{{"path": "0.png", "label": {DEEP}}}', "64 levels"),
        ("a.jsonl", lambda: '{"label": ' + "[" * 100_000, "64 levels"),
        (
            "a.jsonl",
            lambda: (
                json.dumps({"path": "0.png", "label": [*map(str, range(1 << 16))]})
                + '{"path": "0.png"}' * 9000
            ),
            "536,870,912",
        ),
        ("a.tar.gz", lambda: tar({"a" * (2 << 20) + ".png": png()}, "w:gz"), "1 MiB"),
        ("a.tar", lambda: tar({"a" * (2 << 20): b""}, format=tarfile.GNU_FORMAT), "1 MiB"),
        ("a.tar", lambda: tar({"a" * 5000 + ".png": png()}), "4096 letters"),
        (
            "a.parquet",
            lambda: parquet({"image": pa.nulls(5_000_000, pa.binary())}),
            "one for each byte",
        ),
        (
            "a.parquet",
            lambda: parquet(
                {"image": repeated(png(), 2000), "label": repeated("x" * (1 << 20), 2000)}
            ),
            "100 times",
        ),
        (
            "a.parquet",
            lambda: parquet({"image": [png()], "label": long_lists()}, store_schema=False),
            "100 times",
        ),
        ("a.arrow", lambda: arrow({"image": shared_views()}), "100 times"),
    ],
)
def test_open_names_the_limit(tmp_path, name, make, limit):
    with pytest.raises(ingest.SourceError, match=f"{name}.*limit of.*{limit}"):
        ingest.open(write(tmp_path, "0.png", {name: make()}) / name)


def test_a_passed_column_that_swells_is_refused_with_its_row(tmp_path):
    data = parquet({"image": [png()], "notes": long_lists()}, store_schema=False)
    source = ingest.open(write(tmp_path, {"a.parquet": data}), columns=["notes"])
    with pytest.raises(ingest.SourceError, match=r"a\.parquet#0.*100 times"):
        stored(source)


def record(payload):
    length = len(payload).to_bytes(8, "little")
    return b"".join(p + tfrecord._masked_crc(p).to_bytes(4, "little") for p in (length, payload))


PACKED = {
    "tar": lambda to: write(to, {"a.tgz": tar({"0.png": LARGE}, "w:gz")}),
    "tfrecord": lambda to: write(to, {"a.tfrecord.gz": gzip.compress(record(LARGE))}),
    "mds": lambda to: write_mds(to, [(LARGE, 0)], compression="zstd"),
    "parquet": lambda to: write(to, {"a.parquet": parquet({"image": [LARGE]}, compression="zstd")}),
    "arrow": lambda to: write(to, {"a.arrow": arrow({"image": [LARGE]}, compression="zstd")}),
    "arrayrecord": lambda to: write_arrayrecord(to, [(LARGE * 16, 0)], "zstd"),
}


@pytest.mark.parametrize("format", PACKED)
def test_every_compressed_format_has_the_same_limit(tmp_path, format, no_allowance):
    with pytest.raises(ingest.SourceError, match="limit of 100 times"):
        ingest.open(PACKED[format](tmp_path / "set"))


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
def test_compressed_arrow_within_the_limit(tmp_path, codec):
    columns = {"image": [png(1), LARGE], "label": [4, 2]}
    source = ingest.open(write(tmp_path, {"a.arrow": arrow(columns, compression=codec)}))
    assert stored(source) == columns


def test_deep_json_in_a_tar(tmp_path):
    write(tmp_path, {"a.tar": tar({"0.png": png(), "0.json": f'{{"k": {DEEP}}}'.encode()})})
    with pytest.raises(ingest.SampleError, match="limit of 64 levels"):
        stored(ingest.open(tmp_path, columns=["json"]))
    with pytest.raises(ingest.SourceError, match=r"0\.json.*limit of 64 levels"):
        ingest.open(tmp_path, label="json.k")


def test_a_wide_header_over_short_rows_keeps_two_columns(tmp_path):
    header = ",".join(["path", "label", *(f"c{n}" for n in range(30_000))])
    write(tmp_path, "0.png", {"a.csv": header + "\n0.png,7" * 20_000})
    assert labels_of(ingest.open(tmp_path / "a.csv").select([19_999])) == [7]
