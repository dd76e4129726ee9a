import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import ingest
from actors import blocks
from tests.support.helpers import SMALL_EVAL, decode_bytes, pairs, stored
from tests.support.writers import mosaic, write_mds


def mosaic_rows(folder, scratch):
    """Mosaic's reader takes unpacked shards, so it gets a copy."""
    folder = shutil.copytree(folder, scratch / "for-mosaic")
    for entry in json.loads((folder / "index.json").read_text())["shards"]:
        if entry["compression"]:
            packed = (folder / entry["zip_data"]["basename"]).read_bytes()
            raw = mosaic("compression").decompress(entry["compression"], packed)
            (folder / entry["raw_data"]["basename"]).write_bytes(raw)
        yield from mosaic("format").reader_from_json(str(folder), None, entry)


@pytest.mark.parametrize(("split", "count"), [("train", 6), ("validation", 12)])
def test_the_shared_sets_equal_mosaics_reading(data, tmp_path, split, count):
    found = stored(ingest.open(data / "mds/ade20k", split=split, columns=["uid"]))
    expected = list(mosaic_rows(data / "mds/ade20k" / split[:5].replace("valid", "val"), tmp_path))
    assert len(expected) == count and found["uid"] == [row["uid"] for row in expected]
    for ours, theirs in (("image", "x"), ("label", "y")):
        for content, row in zip(found[ours], expected, strict=True):
            assert np.array_equal(Image.open(io.BytesIO(content)), row[theirs])


def test_a_merged_index_is_read_in_its_own_order(data, tmp_path):
    source = ingest.open(data / "mds/merged_index")
    assert [source.name(i).split("merged_index/")[1] for i in (2, 3)] == [
        "26/shard.00000.mds#2",
        "25/shard.00000.mds#0",
    ]
    with pytest.raises(ingest.ConfigError, match=r"no column of images among 'dept', 'id'"):
        stored(source)
    reader = source.catalog.reader()
    records = []
    object.__setattr__(
        reader, "parser", lambda parts, at: records.append(parts[0]) or {"image": b""}
    )
    assert not any(reader(source.catalog.locate(np.arange(5)))[blocks.FAILURE].to_pylist())
    expected = list(mosaic_rows(data / "mds/merged_index", tmp_path))
    assert [bytes(r[8:]).decode() for r in records] == [row["dept"] + row["id"] for row in expected]


def test_merged_image_sets(samples, tmp_path):
    write_mds(tmp_path / "a", samples[:7])
    write_mds(tmp_path / "b", samples[7:12], compression="gz")
    parts = [str(tmp_path / name / "index.json") for name in "ab"]
    mosaic("util").merge_index(parts, str(tmp_path))
    assert pairs(ingest.open(tmp_path)) == samples[:12]


@pytest.mark.parametrize("compression", ["br", "bz2:1", "gz:3", "snappy", "zstd:9"])
def test_compressions(samples, tmp_path, compression):
    write_mds(tmp_path / "set", samples[:9], compression=compression, size_limit=9000)
    assert pairs(ingest.open(tmp_path / "set")) == samples[:9]


def test_encodings(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    values = {
        "str": "007",
        "int": -(2**40),
        "uint8": 200,
        "float16": 1.5,
        "str_int": 12,
        "str_float": 0.1,
        "bytes": b"\0\xff",
        "json": {"a": [1, None]},
        "ndarray": np.arange(600, dtype=np.int16).reshape(2, 300),
        "ndarray:float32": np.ones((2, 2), np.float32),
        "ndarray:uint8:5,7,3": pixels,
    }
    row = {**values, "pil": Image.fromarray(pixels)}
    write_mds(tmp_path / "set", [row], {name: name for name in row})
    found = stored(ingest.open(tmp_path / "set", columns=list(values)))
    for name, value in values.items():
        assert np.array_equal(found[name][0], value), name
    assert np.array_equal(decode_bytes(found["image"][0]), pixels)
    as_array = ingest.open(
        tmp_path / "set", image="ndarray:uint8:5,7,3", label=["uint8", "float16"]
    )
    assert np.array_equal(decode_bytes(stored(as_array)["image"][0]), pixels)
    assert stored(as_array)["label"][0].tolist() == [200, 1.5]


@pytest.mark.parametrize("encoding", ["jpeg_array", "list[jpeg]", "list[png]", "list[pil]"])
def test_lists_of_images_equal_mosaics_reading(samples, tmp_path, encoding):
    files = [data for data, _ in samples[:4]]
    items = files if encoding == "jpeg_array" else [Image.open(io.BytesIO(f)).copy() for f in files]
    rows = [{"one": items[:1], "some": items[1:]}, {"one": items[1:2], "some": items[:1]}]
    folder = write_mds(tmp_path / "set", rows, {"one": encoding, "some": encoding})
    source = ingest.open(folder, image="one", columns=["some"])
    with ingest.Loader(source, SMALL_EVAL, batch_size=3, last="pad") as loader:
        lists = next(iter(loader))["some"]
    for row, expected in enumerate(mosaic_rows(folder, tmp_path)):
        found = [stored(source)["image"][row], *lists[row]]
        for file, image in zip(found, expected["one"] + expected["some"], strict=True):
            assert np.array_equal(Image.open(io.BytesIO(file)), image)
    with pytest.raises(ingest.ConfigError, match=r"#0: .* holds 3 images, but a sample has one"):
        stored(ingest.open(folder, image="some"))


def test_text_labels_become_classes(samples, tmp_path):
    rows = [
        {"x": data, "y": name}
        for (data, _), name in zip(samples, ["NA", "007", "NA"], strict=False)
    ]
    write_mds(tmp_path / "set", rows, {"x": "bytes", "y": "str"}, compression="zstd")
    source = ingest.open(tmp_path / "set")
    assert source.classes == ["007", "NA"] and stored(source)["label"] == [1, 0, 1]
    assert stored(ingest.open(tmp_path / "set", classes=["NA", "b", "007"]))["label"] == [0, 2, 0]


def test_a_pickle_is_refused_only_if_it_is_asked_for(samples, tmp_path):
    write_mds(tmp_path / "set", [{"x": samples[0][0], "p": {1}}], {"x": "jpeg", "p": "pkl"})
    assert stored(ingest.open(tmp_path / "set")) == {"image": [samples[0][0]]}
    with pytest.raises(ingest.SourceError, match="'p' has the encoding 'pkl'"):
        ingest.open(tmp_path / "set", columns=["p"])


def test_a_byte_flipped_after_opening_costs_one_sample(written, tmp_path):
    folder = shutil.copytree(written("mds"), tmp_path / "copy")
    source = ingest.open(folder)
    path = folder / "shard.00000.mds"
    with path.open("r+b") as shard:
        shard.seek(1500)
        shard.write(b"damage")
    shutil.copystat(written("mds") / path.name, path)  # a failing disk leaves the time as it is
    with pytest.raises(ingest.SampleError, match=r"00000.mds#0: bytes \d+ to [\d,]+ do not match"):
        stored(source)
    assert len(stored(source, range(1, 100))["image"]) == 99
    assert len(ingest.open(folder, verify=False)) == 100


def test_an_index_cannot_point_outside_its_folder(written, tmp_path):
    index = (written("mds") / "index.json").read_text()
    (tmp_path / "index.json").write_text(index.replace('"shard.0', '"../shard.0'))
    with pytest.raises(ingest.SourceError, match="outside the dataset's folder"):
        ingest.open(tmp_path)
