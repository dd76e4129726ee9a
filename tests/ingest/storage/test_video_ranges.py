"""What a clip costs in a real S3 server."""

from contextlib import closing

import numpy as np
import pytest

pytest.importorskip("av")

import ingest
from ingest import tools
from tests.support import buckets
from tests.support.unreliable import Proxy
from tests.support.videos import write_long_video

RECIPE = ingest.Recipe([ingest.transforms.RandomClip(8, 4)], layout="channels_last")
TWO_HOURS = pytest.param(3750, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def bucket():
    with buckets.serving() as bucket:
        yield bucket


@pytest.fixture
def proxy(bucket, monkeypatch):
    with closing(Proxy(bucket.port)) as proxy:
        for name, value in {**bucket.environment, "AWS_ENDPOINT_URL": proxy.url}.items():
            monkeypatch.setenv(name, value)
        yield proxy


def check_epochs(source, frames, proxy, epochs):
    """Returns the requests and the bytes that the clips took."""
    proxy.seen.clear()
    with ingest.Loader(source, RECIPE, batch_size=1) as loader:
        for _ in range(epochs):
            (batch,) = loader
            assert np.array_equal(batch["video"], frames[batch["frames"] % 48])
    return proxy.seen["requests"], proxy.seen["bytes"]


@pytest.mark.parametrize("repeats", [100, TWO_HOURS])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_clip_costs_one_range(bucket, proxy, tmp_path, repeats, is_packed):
    path, frames = write_long_video(tmp_path / "set/long.mp4", repeats)
    if is_packed:
        tools.pack(str(path.parent), str(tmp_path / "pack"))
    uri = bucket.upload(tmp_path / ("pack" if is_packed else "set"), f"{repeats}-{is_packed}")
    requests, size = check_epochs(ingest.open(uri), frames, proxy, 5)
    assert requests == 5 and size < 5 * 1.2 * path.stat().st_size / repeats
    proxy.seen.clear()
    ingest.open(uri)
    assert proxy.seen["bytes"] < 4096  # the index was kept


def test_a_cache_keeps_a_small_video_for_all_clips(bucket, proxy, tmp_path):
    path, frames = write_long_video(tmp_path / "set/long.mkv", 5)
    source = ingest.open(bucket.upload(path.parent, "small"), cache_dir=tmp_path / "cache")
    assert check_epochs(source, frames, proxy, 5) == (1, path.stat().st_size)
