"""What holds for every sharded format."""

import pickle
import re
import shutil

import numpy as np
import pytest

import ingest
from tests.support.helpers import SMALL, pairs, render, stored
from tests.support.writers import WRITERS

every_format = pytest.mark.parametrize("format", WRITERS)


def largest_shard(folder):
    return max(folder.iterdir(), key=lambda path: path.stat().st_size)


@every_format
def test_it_is_recognised_and_gives_what_was_written(written, source, samples, format):
    opened = pickle.loads(pickle.dumps(ingest.open(written(format))))
    assert pairs(opened) == samples
    assert np.array_equal(render(opened, SMALL, [70, 3]), render(source, SMALL, [70, 3]))
    assert re.fullmatch(rf"{written(format)}/[^#]+#\d+", opened.name(99))
    assert stored(opened.select([99, 0, 99]))["label"] == [3, 0, 3]
    assert "label" not in stored(ingest.open(written(format), label=False))


@every_format
def test_a_copy_elsewhere_is_the_same_source(written, tmp_path, format):
    copy = shutil.copytree(written(format), tmp_path / "copy")
    assert ingest.open(copy).catalog.fingerprint == ingest.open(written(format)).catalog.fingerprint


@every_format
@pytest.mark.parametrize("share", [0.4, 0.97])
def test_a_cut_shard_is_named_with_an_offset(written, tmp_path, format, share):
    folder = shutil.copytree(written(format), tmp_path / "copy")
    ingest.open(folder)  # its cached index must not hide the change
    shard = largest_shard(folder)
    content = shard.read_bytes().rstrip(b"\0")
    shard.write_bytes(content[: int(len(content) * share)])
    with pytest.raises(ingest.SourceError, match=rf"{shard.name}.*bytes? [\d,]+"):
        ingest.open(folder)


@pytest.mark.parametrize("format", [f for f in WRITERS if f not in ("tar", "parquet", "arrow")])
def test_a_flipped_byte_is_named_with_an_offset_and_never_cached(
    written, samples, tmp_path, format
):
    folder = shutil.copytree(written(format), tmp_path / "copy")
    shard = largest_shard(folder)
    content = bytearray(shard.read_bytes())
    content[len(content) // 3] ^= 0x10
    shard.write_bytes(content)
    with pytest.raises(ingest.IngestError, match=rf"{shard.name}.*bytes? [\d,]+"):
        stored(ingest.open(folder, cache_dir=tmp_path / "cache"))
    around = content[len(content) // 3 - 8 :][:16]
    assert not any(around in path.read_bytes() for path in tmp_path.glob("cache/*/data/??/*"))


@pytest.mark.parametrize("format", ["mds", "mds zstd", "tfrecord", "arrow"])
def test_a_missing_shard_is_reported_at_open(written, tmp_path, format):
    folder = shutil.copytree(written(format), tmp_path / "copy")
    (shard,) = folder.glob("*00001[.-]*")
    shard.unlink()
    with pytest.raises(ingest.SourceError, match=shard.name):
        ingest.open(folder)


@pytest.mark.parametrize("format", ["mds", "tar", "tfrecord", "parquet"])
def test_an_index_is_made_once(written, format, monkeypatch):
    ingest.open(written(format))
    monkeypatch.setattr("ingest.sources.request.IndexCache._put", None)
    assert len(ingest.open(written(format))) == 100


@pytest.mark.parametrize("format", ["mds", "tar", "tfrecord", "parquet"])
def test_wrong_options_name_the_choices(written, format):
    with pytest.raises(ingest.ConfigError, match=r"no column 'caption'.*it has '"):
        ingest.open(written(format), columns=["caption"])
    with pytest.raises(ingest.ConfigError, match="no option cache"):
        ingest.open(written(format), cache="x")
    with pytest.raises(ingest.SourceError, match="split"):
        ingest.open(written(format), split="val")


def test_images_come_before_an_archive_or_table_beside_them(photos, written, tmp_path, caplog):
    folder = shutil.copytree(photos, tmp_path / "photos")
    shutil.copy(largest_shard(written("tar")), folder / "backup.tar")
    (folder / "notes.csv").write_text("path,label\nclass0/000.jpg,a\n")
    (folder / "index.json").write_text("[]")
    assert len(ingest.open(folder)) == 100 and not caplog.text
    assert len(ingest.open(folder, format="webdataset")) == 30
    assert len(ingest.open(folder, format="csv")) == 1
