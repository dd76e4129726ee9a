"""A shard that is replaced after `open` is refused; one that is only touched or copied is not."""

import os
import shutil
import time

import pytest

import ingest
from ingest.storage.changes import Opening
from tests.support.helpers import pairs
from tests.support.writers import WRITERS


@pytest.fixture
def opened(written, tmp_path):
    def open_copy(format):
        folder = shutil.copytree(written(format), tmp_path / "set")
        source = ingest.open(folder)
        time.sleep(0.02)  # the clock of file times is coarse
        return source, max(folder.iterdir(), key=lambda path: path.stat().st_size)

    return open_copy


def replace_with_copy(shard, copy=shutil.copy2):
    os.replace(copy(shard, shard.with_name(".new")), shard)


@pytest.mark.parametrize("format", [name for name in WRITERS if "record" not in name])
def test_a_shard_of_the_same_size_and_time_is_moved_into_place(opened, format):
    source, shard = opened(format)
    replace_with_copy(shard)
    with pytest.raises(ingest.SourceError, match=rf"{shard.name}.*changed since"):
        pairs(source)
    assert len(pairs(ingest.open(shard.parent))) == 100


def test_a_shard_is_written_over(opened):
    source, shard = opened("tar")
    shard.write_bytes(shard.read_bytes())
    with pytest.raises(ingest.SourceError, match="changed since"):
        pairs(source)


def test_new_rights_and_links_change_nothing(opened, samples):
    source, shard = opened("tar")
    shard.chmod(0o400)
    os.link(shard, shard.with_name(".backup"))
    assert pairs(source) == samples


def test_another_node_may_have_an_earlier_copy(opened, samples):
    source, shard = opened("tar")
    replace_with_copy(shard, shutil.copy)
    disk = source.catalog._storage.driver
    disk.opening = Opening("another node")
    assert pairs(source) == samples
    time.sleep(0.02)
    replace_with_copy(shard, shutil.copy)
    with pytest.raises(ingest.SourceError, match="changed since"):
        pairs(source)
