"""A real S3 server behind a proxy that misbehaves, other filesystems, and the cache."""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import closing
from unittest import mock

import fsspec
import numpy as np
import pyarrow.fs
import pytest
from buckets import LOGIN, serving
from helpers import SMALL, SMALL_EVAL, epoch_of, pairs, ranks, render, stored
from processes import BIN, run, started
from unreliable import Proxy
from writers import write_mds

import ingest
from ingest.runtime import spreading
from ingest.storage.cache import Cache, key_of


@pytest.fixture(scope="module")
def bucket():
    with serving() as bucket:
        yield bucket


@pytest.fixture
def proxy(bucket):
    with closing(Proxy(bucket.port)) as proxy:
        proxy.filesystem = pyarrow.fs.S3FileSystem(
            access_key="test",
            secret_key="test",
            region="us-east-1",
            endpoint_override=f"http://127.0.0.1:{proxy.port}",
            # Without the client's own retries, every fault reaches ours.
            retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )
        yield proxy


@pytest.mark.parametrize("format", ["files", "mds", "mds zstd", "tar", "tfrecord", "parquet"])
def test_faults_lose_repeat_and_spoil_nothing(shared_ray, bucket, proxy, written, photos, format):
    folder = photos if format == "files" else written(format)
    location = bucket.upload(folder, f"faults {format}")
    proxy.delay, proxy.refuse, proxy.cut = 0.005, 0.1, 0.15
    remote, local = ingest.open(location, filesystem=proxy.filesystem), ingest.open(folder)
    assert (
        remote.catalog.fingerprint == local.catalog.fingerprint and remote.classes == local.classes
    )
    assert remote.name(5) == local.name(5).replace(str(folder), location)
    with (
        ranks(1, remote, SMALL, batch_size=25, max_errors=100) as ours,
        ranks(1, local, SMALL, batch_size=25) as expected,
    ):
        assert epoch_of(ours) == epoch_of(expected) and not ours[0].errors
    assert proxy.seen["refused"] + proxy.seen["cut"]


def test_an_outage_is_raised_and_is_no_bad_sample(bucket, proxy, written, monkeypatch):
    source = ingest.open(bucket.upload(written("tar"), "outage"), filesystem=proxy.filesystem)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    proxy.cut, proxy.seen["requests"] = 1, 0
    with pytest.raises(ingest.SourceError, match=r"cannot read s3://data/outage/s-0000\.tar#"):
        stored(source, [0])
    assert 10 < proxy.seen["requests"] < 40


@pytest.mark.slow
def test_a_uri_needs_only_the_usual_variables(shared_ray, bucket, written, tmp_path):
    for split in ("train", "val"):
        bucket.upload(written("mds zstd"), f"job/{split}")
    endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{bucket.port}", "AWS_REGION": "us-east-1"}
    flags = ["--size", 16, "--epochs", 1, "--batch-size", 20, "--cache-dir", tmp_path, "--json"]
    settings = {**LOGIN, **endpoint, "RAY_ADDRESS": shared_ray}
    result = json.loads(run(BIN / "ingest", "train", "s3://data/job", *flags, **settings).stdout)
    assert (result["train_samples"], result["val_samples"]) == (100, 100)


def test_a_missing_prefix_and_an_unknown_scheme(bucket, proxy):
    with pytest.raises(ingest.SourceError, match="s3://data/nothing: No such file"):
        ingest.open("s3://data/nothing", filesystem=proxy.filesystem)
    with pytest.raises(ingest.SourceError, match="filesystem="):
        ingest.open("ftp://127.0.0.1/data")


@pytest.mark.parametrize("format", ["files", "mds", "mds zstd", "parquet"])
def test_the_cache_spares_a_second_job_all_reads(
    bucket, proxy, written, photos, samples, tmp_path, format
):
    location = bucket.upload(photos if format == "files" else written(format), f"cached {format}")
    options = {"filesystem": proxy.filesystem, "cache_dir": tmp_path}
    assert pairs(ingest.open(location, **options)) == samples
    source = ingest.open(location, **options)
    proxy.seen.clear()
    assert pairs(source) == samples and not proxy.seen["requests"]


def test_the_cache_notices_a_rewrite_of_equal_size(bucket, proxy, samples, tmp_path):
    options = {"filesystem": proxy.filesystem, "cache_dir": tmp_path / "cache"}
    for label in range(3):
        rows = [(samples[0][0], label)]
        location = bucket.upload(write_mds(tmp_path / str(label), rows), "rewritten")
        assert pairs(ingest.open(location, **options)) == rows


def test_a_remote_manifest(bucket, proxy, photos, samples, tmp_path):
    bucket.upload(photos, "listed/photos")
    lines = ["path,label", "../photos/class0/000.jpg,1", "s3://data/listed/photos/class0/004.jpg,2"]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    source = ingest.open(bucket.upload(tmp_path, "listed/lists"), filesystem=proxy.filesystem)
    assert pairs(source) == [(samples[0][0], 1), (samples[1][0], 2)]


@pytest.mark.parametrize("kind", ["fsspec", "wrapped", "subtree"])
@pytest.mark.parametrize("format", ["files", "tar", "parquet"])
def test_other_filesystems(written, photos, samples, kind, format):
    folder = photos if format == "files" else written(format)
    filesystem = fsspec.filesystem("dir", path=str(folder.parent), target_protocol="file")
    if kind == "wrapped":
        filesystem = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(filesystem))
    elif kind == "subtree":
        filesystem = pyarrow.fs.SubTreeFileSystem(str(folder.parent), pyarrow.fs.LocalFileSystem())
    assert pairs(ingest.open(folder.name, filesystem=filesystem)) == samples


def test_a_damaged_or_unwritable_cache_changes_nothing(source, photos, tmp_path):
    cached = ingest.open(photos, cache_dir=tmp_path / "cache", cache_limit="1MB")
    expected = render(source, SMALL_EVAL)
    assert np.array_equal(render(cached, SMALL_EVAL), expected)
    entries = list(tmp_path.glob("cache/*/data/??/*"))
    for number, entry in enumerate(entries):
        entry.write_bytes(entry.read_bytes()[: number % 7 * 100])
    assert len(entries) == 100 and np.array_equal(render(cached, SMALL_EVAL), expected)
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").write_text("a file in the way")
    assert np.array_equal(render(cached, SMALL_EVAL), expected)


FILL_CACHE = """
import itertools, pathlib, random, sys
from ingest.storage.cache import Cache, key_of
cache = Cache(pathlib.Path(sys.argv[1]), 2_000_000)
for turn in itertools.count():
    number = random.randrange(100)
    content = bytes([number]) * (number * 2000)
    assert cache.get(key_of(number)) in (None, content)
    cache.put(key_of(number), memoryview(content))
    if turn == 300:
        print(flush=True)
"""


def test_the_cache_keeps_its_limit_under_two_jobs_and_kills(tmp_path):
    command = [sys.executable, "-c", FILL_CACHE, tmp_path]
    for _ in range(2):
        with started(*command) as first, started(*command) as second:
            assert first.stdout.readline() and second.stdout.readline()
            time.sleep(0.2)
            for job in (first, second):
                assert job.poll() is None
                os.kill(job.pid, signal.SIGKILL)
                job.wait()
        assert 0 < sum(path.stat().st_size for path in tmp_path.glob("??/*")) <= 2_000_000
    for number in range(100):
        assert Cache(tmp_path, 1).get(key_of(number)) in (None, bytes([number]) * (number * 2000))


@pytest.mark.parametrize("format", ["mds", "tar"])
def test_a_large_index_is_built_on_ray(shared_ray, written, samples, tmp_path, monkeypatch, format):
    monkeypatch.setattr("ingest.sources.request._LARGE_BYTES", 0)
    folder = shutil.copytree(written(format), tmp_path / "copy")
    with mock.patch.object(spreading, "on_ray", wraps=spreading.on_ray) as on_ray:
        assert pairs(ingest.open(folder)) == samples and on_ray.called
    shard = sorted(folder.glob("s*"))[1]
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(ingest.SourceError, match=f"^{shard}: it is damaged"):
        ingest.open(folder)
