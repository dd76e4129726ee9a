"""The cache is its user's alone, and never answers for a file that may have changed."""

import os
import shutil
from pathlib import Path

import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from PIL import Image

import ingest
from ingest.storage.cache import Cache, key_of
from tests.support.processes import STORED_FILES


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def test_data_and_indexes_are_private(written, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    ingest.open(written("tfrecord"))
    ingest.open(written("tfrecord"), cache_dir=tmp_path / "scratch")[0]
    for root in (tmp_path / "home/ingest-v1", tmp_path / "scratch/ingest-v1"):
        made = [root, *root.rglob("*")]
        assert len(made) > 4 and not any(path.stat().st_mode & 0o077 for path in made)


def test_an_older_cache_becomes_private_even_if_it_is_only_read(tmp_path):
    root = shutil.copytree(STORED_FILES / "cache-1/cache/ingest-v1", tmp_path / "c")
    root.chmod(0o755)
    assert Cache(root / "data", 1 << 20).get("248c10c6773b3c2bf9ef8968783d68d647851084")
    assert root.stat().st_mode & 0o777 == 0o700


def test_another_users_cache_is_neither_read_nor_written(tmp_path, monkeypatch, caplog):
    Cache(tmp_path / "mine/data", 1 << 20).put(key_of(1), memoryview(b"planted"))
    (root := (tmp_path / "mine").rename(tmp_path / "theirs")).chmod(0o777)

    def not_the_owner(*arguments):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(Path, "chmod", not_the_owner)
    cache, before = Cache(root / "data", 1 << 20), sorted(root.rglob("*"))
    cache.put(key_of(2), memoryview(b"secret"))
    assert cache.get(key_of(1)) is None and sorted(root.rglob("*")) == before
    assert "going on without it" in caplog.text


def test_a_file_without_a_version_is_read_anew_at_each_opening(tmp_path):
    class Undated(DirFileSystem):
        def info(self, path, **options):
            return {key: super(Undated, self).info(path)[key] for key in ("name", "size", "type")}

    (tmp_path / "list.csv").write_text("path,label\n0.bmp,a\n")
    filesystem = Undated(str(tmp_path), LocalFileSystem())
    for value in (10, 20):
        Image.new("L", (4, 4), value).save(tmp_path / "0.bmp")
        source = ingest.open("list.csv", filesystem=filesystem, cache_dir=tmp_path / "cache")
        assert source[0]["image"].max() == value
