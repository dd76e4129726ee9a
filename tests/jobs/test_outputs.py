"""Commands replace only what they wrote, and know a dataset by its content."""

import os
import shutil
from argparse import Namespace
from dataclasses import replace

import pytest
from PIL import Image

import ingest
from ingest.tools.checker.contents import content_digest, find_copies
from ingest.tools.outputs import Output
from jobs.flags.output import output_from
from tests.support import buckets
from tests.support.helpers import write_photos


@pytest.fixture(params=["disk", "bucket"])
def output(request, tmp_path, monkeypatch):
    if request.param == "disk":
        yield Output.at(str(tmp_path))
        return
    with buckets.serving() as bucket:
        for name, value in bucket.environment.items():
            monkeypatch.setenv(name, value)
        yield Output.at("s3://data/out")


def test_only_a_file_that_is_still_as_we_wrote_it_is_replaced(output):
    output.publish("a", b"first")
    output.publish("a", b"second")
    assert output.read("a") == b"second"
    assert output.listing().folders == [] and [*output.listing().files] == ["a"]
    for name, content in (("a", b"first"), ("a", b""), ("b", b"second")):
        output.write(name, content)
        for attempt in (output.require_replaceable, output.withdraw):
            with pytest.raises(ingest.ConfigError, match=f"/{name} exists.*overwrite=True"):
                attempt(name)
        with pytest.raises(ingest.ConfigError, match="overwrite=True"):
            output.publish(name, b"ours")
        assert output.read(name) == content
    output.adopt("a", "b", "absent")
    output.publish("b", b"ours")
    with pytest.raises(ingest.ConfigError):
        output.publish("a", b"ours")
    replace(output, overwrite=True).publish("a", b"forced")
    output.withdraw("a")
    assert [*output.listing().files] == ["b"]


@pytest.mark.parametrize("writes", range(3))
def test_a_file_stays_ours_wherever_its_replacement_is_interrupted(writes, tmp_path, monkeypatch):
    output, write, left = Output.at(str(tmp_path)), Output.write, iter(range(writes))
    output.publish("a", b"first")
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(Output, "write", lambda *args: (next(left), write(*args)))
        output.publish("a", b"second")
    output.publish("a", b"third")
    assert output.read("a") == b"third"


def test_a_claim_removes_only_our_own_leftovers(tmp_path):
    own = [".notes.partial", ".download.zip.partial", ".lock"]
    for name in (*own, f".{'0a' * 16}.partial"):
        (tmp_path / name).write_text("mine")
    with Output.at(str(tmp_path)).claimed():
        pass
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == dict.fromkeys(own, "mine")


def test_no_output_lies_within_the_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("data/a"), os.mkdir("far"), os.mkdir("photos")
    os.symlink("../far", "data/b"), os.symlink("data/a", "alias")

    def chosen(output, **more):
        return output_from(Namespace(output=output, overwrite=True, **{"data": "data", **more}))

    for inside in ("data", "data/a/x", "data/b/x", "far/x", "alias/x"):
        with pytest.raises(ingest.ConfigError, match="only read"):
            chosen(inside)
    with pytest.raises(ingest.ConfigError, match="only read"):
        chosen("photos/answers.parquet", data="photos/*.parquet")
    for flag in ("root", "label_maps"):
        with pytest.raises(ingest.ConfigError, match="only read"):
            chosen("photos/x", data="list.csv", **{flag: "photos"})
    assert chosen("data-2").overwrite and chosen("runs", data="list.csv", root=".").overwrite


def test_the_digest_follows_the_content_and_not_the_place(tmp_path):
    first = write_photos(tmp_path / "first", 80)
    second = shutil.copytree(first, tmp_path / "second")
    seen = {content_digest(ingest.open(first)), content_digest(ingest.open(second))}
    assert len(seen) == 1
    changes = [
        lambda: shutil.copy(second / "class0/000.jpg", second / "class1/005.jpg"),
        lambda: (second / "class1/001.jpg").rename(second / "class0/999.jpg"),
        lambda: (second / "class3").rename(second / "class4"),
    ]
    for count, change in enumerate(changes, 2):
        change()
        seen.add(content_digest(ingest.open(second)))
        assert len(seen) == count


def test_copies_are_found_by_their_pixels(tmp_path):
    train, val = write_photos(tmp_path / "train", 8), tmp_path / "val"
    val.mkdir()
    Image.open(train / "class1/001.jpg").save(val / "a.png")
    Image.open(train / "class1/001.jpg").rotate(180).save(val / "b.png")
    shutil.copy(train / "class3/003.jpg", train / "class3/008.jpg")
    for name in "cd":
        (val / f"{name}.png").write_bytes(b"junk")
    assert find_copies(ingest.open(train), ingest.open(val, label=False)) == [
        [(0, 2), (1, 0)],
        [(0, 6), (0, 8)],
    ]
