"""Packing again, after the source has changed or a bad sample has stopped the job."""

import json
import os
import shutil

import pytest
from PIL import Image

import ingest
from tests.support.helpers import stored


def write_set(folder, caption="old"):
    folder.mkdir(exist_ok=True)
    for number in range(70):
        for kind in "image", "map":
            Image.new("L", (4, 4), number).save(folder / f"{kind}{number}.png")
    rows = (f"image{n}.png,map{n}.png,{caption if n == 40 else n}\n" for n in range(70))
    (folder / "a.csv").write_text("path,label,caption\n" + "".join(rows))
    return folder / "a.csv"


@pytest.mark.parametrize("column", ["caption", "image", "label"])
def test_a_stale_pack_is_refused_and_an_unfinished_one_mended(cli, tmp_path, column):
    manifest, out = write_set(tmp_path / "set"), tmp_path / "pack"
    command = "pack", manifest, out, "--columns", "caption"
    assert cli(*command)["written"] == 3
    if column == "caption":
        write_set(tmp_path / "set", "new")
    else:  # one that is not among the 32 probed
        Image.new("L", (5, 4), 9).save(tmp_path / f"set/{column.replace('label', 'map')}41.png")
    assert f"{column!r} has changed" in cli(*command, status=2)["error"]
    record = json.loads((out / "_pack.json").read_text())
    del record["shards"]
    (out / "_pack.json").write_text(json.dumps(record))
    assert cli(*command)["written"] == 1
    found, expected = (stored(ingest.open(one, columns=["caption"])) for one in (out, manifest))
    assert found == expected


def test_overwrite_packs_anew_and_removes_nothing_else(cli, tmp_path):
    manifest, out = write_set(tmp_path / "set"), tmp_path / "pack"
    assert "only read" in cli("pack", manifest, manifest.parent, "--overwrite", status=2)["error"]
    out.mkdir()
    for name in ("notes.txt", "shard-00001.arrow", "shard-00007.arrow", "_pack.json"):
        (out / name).write_text("mine")
    assert "--overwrite" in cli("pack", manifest, out, status=2)["error"]
    assert {path.read_text() for path in out.iterdir()} == {"mine"}
    assert cli("pack", manifest, out, "--overwrite")["written"] == 3
    assert (out / "notes.txt").read_text() == (out / "shard-00007.arrow").read_text() == "mine"
    assert cli("pack", manifest, out, "--overwrite")["written"] == 0
    (out / "shard-00001.arrow").write_bytes((out / "shard-00002.arrow").read_bytes())
    assert "out of date" in cli("pack", manifest, out, status=2)["error"]
    Image.new("L", (4, 4), 200).save(tmp_path / "set/image41.png")
    assert cli("pack", manifest, out, "--overwrite")["written"] == 3
    assert stored(ingest.open(out)) == stored(ingest.open(manifest))


def test_a_splits_name_cannot_lead_out_of_the_output(cli, tmp_path):
    manifest = write_set(tmp_path / "set")
    manifest.write_text("path,label,split\nimage0.png,a,train\nimage1.png,b,../elsewhere\n")
    assert "--split" in cli("pack", manifest, tmp_path / "pack", status=2)["error"]
    assert [path.name for path in tmp_path.iterdir()] == ["set"]


def test_a_copy_of_the_source_is_the_same(cli, tmp_path):
    cli("pack", write_set(tmp_path / "set"), tmp_path / "pack")
    shutil.copytree(tmp_path / "set", tmp_path / "copy", copy_function=shutil.copyfile)
    assert cli("pack", tmp_path / "copy/a.csv", tmp_path / "pack")["written"] == 0


def test_the_remedy_for_a_bad_sample_works(cli, tmp_path, caplog):
    for split in "train", "val":
        for number in range(40):
            (tmp_path / f"set/{split}/a").mkdir(parents=True, exist_ok=True)
            image = Image.new("L", (4, len(split)), number)  # the splits share no image
            image.save(tmp_path / f"set/{split}/a/{number:02}.png")
    (tmp_path / "set/val/a/38.png").write_bytes(b"<html>")
    assert "--exclude" in cli("pack", tmp_path / "set", tmp_path / "pack", status=1)["error"]
    report = tmp_path / "report.json"
    report.write_text(json.dumps(cli("check", tmp_path / "set", status=1)))
    kept = os.stat(tmp_path / "pack/train/shard-00000.arrow")
    assert cli("pack", tmp_path / "set", tmp_path / "pack", "--exclude", report)["written"] == 2
    assert os.stat(tmp_path / "pack/train/shard-00000.arrow").st_ino == kept.st_ino
    for split, count in ("train", 40), ("val", 39):
        assert len(ingest.open(tmp_path / "pack", split=split, exclude=report)) == count
