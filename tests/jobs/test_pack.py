"""`ingest pack`, tiled JPEGs, and decoding at a reduced scale."""

import io
import json
import os
import shutil
from unittest import mock

import numpy as np
import pyarrow.dataset
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import ingest
from actors.codecs import open_picture, tiles
from actors.operations import Crop
from ingest import transforms as T
from tests.support.helpers import SMALL, batch_of, decode_bytes, epoch_of, ranks, render, stored
from tests.support.processes import command, killed

PLAIN = ingest.Recipe([], layout="channels_last")


def same(first, second):
    return len(first) == len(second) and all(map(np.array_equal, first, second))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.data(), st.integers(1, 100), st.integers(1, 100), st.integers(0, 3), st.integers(1, 4))
def test_any_crop_of_tiles_equals_that_of_a_full_decode(data, height, width, sampling, interval):
    noise = np.random.default_rng(height).integers(256, size=(height, width, 3), dtype=np.uint8)
    image, file = Image.fromarray(noise).convert("L" if sampling == 3 else "RGB"), io.BytesIO()
    image.save(file, "JPEG", subsampling=sampling % 3, restart_marker_blocks=interval)
    top, left = (data.draw(st.integers(0, side - 1)) for side in (height, width))
    rows, columns = (data.draw(st.integers(1, most)) for most in (height - top, width - left))
    jpeg, crop = open_picture(bytearray(file.getvalue()), exif=True), Crop(top, left, rows, columns)
    expected = np.array(Image.open(file).convert("RGB"))[top:, left:][:rows, :columns]
    for core in "01":
        with mock.patch.dict(os.environ, INGEST_CORE=core):
            assert np.array_equal(jpeg.decode(crop), expected)
    assert interval > 1 or tiles.cut(jpeg, crop, 4) is not None


def test_a_tiled_file_that_lacks_tiles_is_bad_whichever_crop_is_drawn(source):
    Image.open(source.name(0)).save(file := io.BytesIO(), "JPEG", restart_marker_blocks=1)
    for key in range(10):
        with pytest.raises(ingest.SampleError):
            decode_bytes(file.getvalue()[:-200] + b"\xff\xd9", SMALL, key)


def test_a_pack_is_its_source(data, shared_ray, cli, tmp_path):
    result = cli("pack", data / "imagenet", tmp_path)
    assert (result["samples"], result["splits"]) == (153, ["train", "val"])
    original, pack = (ingest.open(f, split="train") for f in (data / "imagenet", tmp_path))
    assert pack.classes == original.classes and stored(pack)["label"] == stored(original)["label"]
    for recipe in (PLAIN, ingest.recipes.imagenet(size=64), ingest.recipes.simclr(size=32)):
        assert same(render(pack, recipe), render(original, recipe))
    with (
        ranks(1, original, SMALL, batch_size=8) as ours,
        ranks(2, pack, SMALL, batch_size=4) as theirs,
    ):
        epoch_of(ours)
        for loader in theirs:
            loader.load_state_dict(ours[0].state_dict())
        assert epoch_of(theirs) == epoch_of(ours)
    table = pyarrow.dataset.dataset(tmp_path / "train", format="arrow").to_table()
    files = table["image"].to_pylist()
    assert same([Image.open(io.BytesIO(f)).convert("RGB") for f in files], render(original, PLAIN))
    if result["tiled"]:
        jpegs = [open_picture(bytearray(file), exif=True) for file in files]
        assert sum(tiles.cut(jpeg, Crop(0, 0, 1, 1), 4) is not None for jpeg in jpegs) > 110
    assert cli("pack", data / "imagenet", tmp_path)["written"] == 0
    assert (
        "another max side"
        in cli("pack", data / "imagenet", tmp_path, "--max-side", 9, status=2)["error"]
    )
    assert (
        "another source"
        in cli("pack", data / "imagenet/val", tmp_path / "train", status=2)["error"]
    )


def test_odd_files_keep_their_pixels(data, local_workers, cli, tmp_path):
    assert "--exclude" in cli("pack", data / "odd", tmp_path / "all", status=1)["error"]
    (report := tmp_path / "report.json").write_text(
        json.dumps(cli("check", data / "odd", status=1))
    )
    cli("pack", data / "odd", tmp_path / "good", "--exclude", report)
    original, pack = ingest.open(data / "odd", exclude=report), ingest.open(tmp_path / "good")
    for recipe in (ingest.Recipe([], exif=False), ingest.recipes.imagenet(size=32)):
        assert same(render(pack, recipe), render(original, recipe))


@pytest.mark.parametrize("folder", ["mds/ade20k/val", "tfds/cifar_sample", "parquet", "manifest"])
def test_any_source_can_be_packed(data, source, written, local_workers, cli, tmp_path, folder):
    rows = [f"{source.name(i)},{i / 2},{i},é {i}" for i in range(40)]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,other,caption", *rows]))
    location = {"parquet": written("parquet"), "manifest": tmp_path / "list.csv"}.get(
        folder, data / folder
    )
    columns = {"manifest": ["caption"], "mds/ade20k/val": ["uid"]}.get(folder, [])
    splits = cli("pack", location, tmp_path / "pack", *["--columns"][: len(columns)], *columns)[
        "splits"
    ]
    for split in splits or [None]:
        both = [ingest.open(f, split=split, columns=columns) for f in (location, tmp_path / "pack")]
        expected, found = (batch_of(one, SMALL) for one in both)
        assert found.keys() == expected.keys() and both[0].classes == both[1].classes
        assert all(np.array_equal(found[name], expected[name]) for name in expected)


def test_max_side_shrinks_images_and_label_maps_alike(data, local_workers, cli, tmp_path):
    assert not cli("pack", data / "ade20k", tmp_path, "--split", "train", "--max-side", 300)[
        "lossless"
    ]
    original, pack = (ingest.open(folder, split="train") for folder in (data / "ade20k", tmp_path))
    for sample in range(len(pack)):
        found = batch_of(pack, PLAIN, [sample])
        size = found["label"].shape[1:]
        expected = batch_of(
            original, ingest.Recipe([T.Resize(size)], layout="channels_last"), [sample]
        )
        assert max(size) <= 300 and (found["label"] == expected["label"]).mean() > 0.99
        assert np.abs(found["image"] - expected["image"].astype(float)).mean() < 5


def test_damage_to_a_pack_is_named(photos, local_workers, cli, tmp_path):
    cli("pack", photos, tmp_path)
    shard, index = tmp_path / "shard-00001.arrow", tmp_path / "_index.ipc"
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    with pytest.raises(ingest.SampleError, match=r"shard-00001.arrow#class1/.* checksum"):
        stored(ingest.open(tmp_path))
    index.write_bytes(index.read_bytes()[:-1])
    with pytest.raises(ingest.SourceError, match=r"_index.ipc.* checksum"):
        ingest.open(tmp_path)
    shard.write_bytes(content[:-1])
    with pytest.raises(ingest.SourceError, match=r"shard-00001.arrow has"):
        ingest.open(tmp_path)


@pytest.mark.slow
def test_a_killed_pack_goes_on_to_the_same_files(data, shared_ray, tmp_path):
    for number in range(8):
        for folder in (data / "imagenet/train").iterdir():
            shutil.copytree(folder, tmp_path / f"set/{folder.name}{number}")
    arguments, out = ["pack", tmp_path / "set"], tmp_path / "out"
    killed(lambda: [*out.glob("*.arrow")], *arguments, out, RAY_ADDRESS=shared_ray)
    with pytest.raises(ingest.SourceError, match="unfinished"):
        ingest.open(out)
    assert 0 < command(*arguments, out, RAY_ADDRESS=shared_ray)["written"] < 16
    command(*arguments, tmp_path / "clean", RAY_ADDRESS=shared_ray)
    assert all((out / f.name).read_bytes() == f.read_bytes() for f in tmp_path.glob("clean/*"))


@pytest.mark.parametrize(("size", "shrink"), [(300, 1), (150, 2), (70, 4), (20, 8)])
def test_reduced_decoding_is_libjpegs_own_scaling(data, size, shrink):
    image = Image.open(min((data / "imagenet/val/dog").iterdir())).resize((480, 320))
    for options in ({}, {"restart_marker_blocks": 1}):
        image.save(file := io.BytesIO(), "JPEG", **options)
        (small := Image.open(file)).draft("RGB", (480 // shrink, 320 // shrink))
        kept = small.crop([side // shrink for side in (80, 0, 400, 320)])
        recipe = ingest.Recipe([T.CenterCrop(320), T.Resize((size, size))], reduced_decode=True)
        expected = kept.resize((size, size), Image.Resampling.BILINEAR)
        assert np.array_equal(decode_bytes(file.getvalue(), recipe), expected)
