"""A real S3 server behind a proxy that misbehaves, other filesystems, and the cache."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import fsspec
import numpy as np
import pyarrow.fs
import pytest
from fsspec.implementations.local import LocalFileSystem

import ingest
from ingest.runtime import parallel
from ingest.storage import Span
from ingest.storage.cache import Cache, key_of
from ingest.storage.locations import storage_at
from ingest.tools.outputs import Output
from tests.support.buckets import LOGIN, serving
from tests.support.helpers import SMALL, SMALL_EVAL, epoch_of, pairs, ranks, render, stored
from tests.support.processes import BIN, run, started, wait_until
from tests.support.unreliable import Proxy
from tests.support.writers import mosaic, write_mds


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
        query = f"?endpoint_override={proxy.url}"
        proxy.at = lambda location: location.replace("://", "://test:test@") + query
        yield proxy


@pytest.mark.parametrize("format", ["files", "mds", "mds zstd", "tar", "tfrecord", "parquet"])
def test_faults_lose_repeat_and_spoil_nothing(shared_ray, bucket, proxy, written, photos, format):
    folder = photos if format == "files" else written(format)
    location = bucket.upload(folder, f"faults {format}")
    proxy.delay, proxy.refuse, proxy.cut = 0.005, 0.1, 0.15
    remote, local = ingest.open(proxy.at(location)), ingest.open(folder)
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


def test_an_outage_is_raised_and_is_no_bad_sample(bucket, proxy, written):
    location = bucket.upload(written("tar"), "outage")
    source = ingest.open(location, filesystem=proxy.filesystem, retry_seconds=0.3)
    proxy.cut = 1
    with pytest.raises(ingest.SourceError, match=r"cannot read s3://data/outage/s-0000\.tar#"):
        stored(source, [0])


def test_the_default_is_to_wait_five_minutes_and_to_say_so(
    bucket, proxy, written, monkeypatch, caplog
):
    source, pauses = ingest.open(proxy.at(bucket.upload(written("tar"), "outage"))), []
    monkeypatch.setattr("tenacity.nap.time", mock.Mock(sleep=pauses.append))
    monkeypatch.setattr("ingest.storage.retries._said", {})
    proxy.refuse = 1
    with pytest.raises(ingest.SourceError, match="503"):
        stored(source, [0])
    assert 300 <= sum(pauses) < 308 and max(pauses) <= 8
    assert "waiting for s3://data: the server answers 503" in caplog.text


@pytest.mark.parametrize("status", [429, 500, 503])
def test_an_outage_is_ridden_out(bucket, proxy, written, samples, status):
    source = ingest.open(proxy.at(bucket.upload(written("tar"), "outage")))
    proxy.refuse, proxy.refusal = 1, (status, b"")
    with ThreadPoolExecutor() as threads:
        read = threads.submit(pairs, source)
        wait_until(lambda: proxy.seen["refused"] > 8)
        proxy.refuse = 0
        assert read.result() == samples


def test_a_full_disk_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(ingest.IngestError, match=r"No space left. Free some space, and [^.]*$"):
        Output.at(str(tmp_path)).write("a", b"1")
    with pytest.raises(ingest.IngestError, match="storage that every node shares"):
        Output.at(str(tmp_path / "absent")).write("a", b"1")


def test_a_write_waits_for_a_busy_store(tmp_path, monkeypatch):
    disk, refusal = LocalFileSystem(skip_instance_cache=True), OSError("AWS Error SLOW_DOWN")
    disk.open = mock.Mock(wraps=disk.open, side_effect=[*[refusal] * 20, mock.DEFAULT])
    handler = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(disk))
    storage = storage_at("", pyarrow.fs.SubTreeFileSystem(str(tmp_path), handler), None)
    monkeypatch.setattr("tenacity.nap.time", mock.Mock())
    Output(storage, "").write("a", b"whole")
    assert (tmp_path / "a").read_bytes() == b"whole" and disk.open.call_count == 21


def test_the_rank_hears_why_its_workers_wait(shared_ray, loose, proxy, monkeypatch, caplog):
    monkeypatch.setattr("ingest.runtime.watchdog.WARN_AFTER_SECONDS", 2)
    with (
        ThreadPoolExecutor() as threads,
        ingest.Loader(ingest.open(proxy.at(loose)), SMALL, batch_size=4) as loader,
    ):
        proxy.refuse = 1
        batch = threads.submit(lambda: next(iter(loader)))
        wait_until(lambda: "waiting for s3://data: the server answers 503" in caplog.text)
        proxy.refuse = 0
        assert batch.result()["mask"].all() and f"process {os.getpid()} " not in caplog.text


@pytest.fixture(scope="module")
def loose(bucket, photos):
    return bucket.upload(photos, "loose")


def test_a_store_that_throttles_gets_fewer_requests_at_a_time(loose, proxy, samples):
    source = ingest.open(proxy.at(loose))
    proxy.delay, proxy.refuse = 0.02, 1
    with ThreadPoolExecutor() as threads:
        read = threads.submit(stored, source, [0])
        wait_until(lambda: proxy.seen["refused"] >= 5)
        proxy.refuse = 0
        read.result()
    proxy.seen.clear()
    assert stored(source, range(20))["image"] == [image for image, _ in samples[:20]]
    assert proxy.seen["most open"] < 16


@pytest.mark.parametrize("listing", ["folders", "manifest"])
def test_a_sample_takes_one_request_and_many_are_open(
    bucket, loose, proxy, source, samples, tmp_path, monkeypatch, listing
):
    monkeypatch.setattr("ingest.storage.traffic._LAG_SECONDS", 1000)
    monkeypatch.setattr("ingest.storage.traffic.MOST_REQUESTS", 64)  # fewer than the samples
    if listing == "manifest":
        rows = [f"../loose/{'/'.join(source.name(i).split('/')[-2:])},0" for i in range(100)]
        (tmp_path / "a.csv").write_text("\n".join(["path,label", *rows]))
        loose = bucket.upload(tmp_path, "lists") + "/a.csv"
    remote = ingest.open(proxy.at(loose))
    proxy.seen.clear()
    proxy.delay = 0.2
    assert stored(remote)["image"] == [image for image, _ in samples]
    assert proxy.seen["requests"] == 100 and 1 < proxy.seen["most open"] <= 64


def test_neighbours_in_a_shard_share_a_request(bucket, proxy, written, samples, monkeypatch):
    monkeypatch.setattr("ingest.storage.traffic._LAG_SECONDS", 1000)
    source = ingest.open(proxy.at(bucket.upload(written("tar"), "neighbours")))
    proxy.seen.clear()
    assert stored(source, [2, 0, 1, 1])["image"] == [samples[i][0] for i in (2, 0, 1, 1)]
    assert proxy.seen["requests"] == 1


def test_a_request_that_hangs_is_sent_again(loose, proxy, samples, monkeypatch):
    monkeypatch.setattr("ingest.storage.stores.base.SILENCE_SECONDS", 1000)
    source = ingest.open(proxy.at(loose))
    proxy.stall = 3
    assert stored(source, range(10))["image"] == [image for image, _ in samples[:10]]


class Gauge(LocalFileSystem):
    """Notes the most bytes that were asked for at a time."""

    cachable, lock, open_bytes, most = False, threading.Lock(), 0, 0

    def cat_file(self, path, start, end):
        with self.lock:
            self.open_bytes += end - start
            self.most = max(self.most, self.open_bytes)
        time.sleep(0.005)
        with self.lock:
            self.open_bytes -= end - start
        return super().cat_file(path, start, end)


def test_any_spans_give_their_own_bytes_within_the_budget(tmp_path, monkeypatch):
    for name, value in [(".PART_BYTES", 5000), (".spans.PART_BYTES", 5000)]:
        monkeypatch.setattr(f"ingest.storage{name}", value)
    monkeypatch.setattr("ingest.storage.traffic._MOST_BYTES", 20_000)
    monkeypatch.setattr("ingest.storage.traffic._LAG_FACTOR", 10**6)
    rng, storage = np.random.default_rng(0), storage_at("", gauge := Gauge(), None)
    contents = [rng.bytes(60_000) for _ in range(3)]
    for number, content in enumerate(contents):
        (tmp_path / str(number)).write_bytes(content)
    files = storage.files(str(tmp_path / str(number)) for number in range(3))
    for longest in (10, 500, 12_000) * 3:
        drawn = rng.integers(0, [3, 48_000, longest], (30, 3)).tolist()
        ready = storage.ahead(Span(files[n], at, length) for n, at, length in drawn)
        for n, at, length in drawn:
            assert ready.fetch(files[n], at, length) == contents[n][at : at + length]
    assert gauge.most <= 20_000


@pytest.mark.slow
def test_a_uri_needs_only_the_usual_variables(shared_ray, bucket, written, tmp_path):
    bucket.upload(written("mds zstd"), "job/train")
    endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{bucket.port}", "AWS_REGION": "us-east-1"}
    flags = ["--size", 16, "--epochs", 1, "--batch-size", 20, "--cache-dir", tmp_path, "--json"]
    flags += ["--val-share", 0.2, "--output", tmp_path / "run"]
    settings = {**LOGIN, **endpoint, "RAY_ADDRESS": shared_ray}
    result = json.loads(run(BIN / "ingest", "train", "s3://data/job", *flags, **settings).stdout)
    assert (result["train_samples"], result["val_samples"]) == (80, 20)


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
    assert pairs(ingest.open(location, filesystem=proxy.filesystem, cache_dir=tmp_path)) == samples
    source = ingest.open(proxy.at(location), cache_dir=tmp_path)  # the other client finds it too
    proxy.seen.clear()
    assert pairs(source) == samples and not proxy.seen["requests"]


def test_the_cache_notices_a_rewrite_of_equal_size(bucket, proxy, samples, tmp_path):
    options = {"filesystem": proxy.filesystem, "cache_dir": tmp_path / "cache"}
    for label in range(3):
        rows = [(samples[0][0], label)]
        location = bucket.upload(write_mds(tmp_path / str(label), rows), "rewritten")
        assert pairs(ingest.open(location, **options)) == rows


def test_a_filesystem_notices_a_replaced_shard(bucket, proxy, samples, tmp_path):
    first, second = (write_mds(tmp_path / str(n), [(samples[0][0], n)]) for n in range(2))
    source = ingest.open(bucket.upload(first, "replaced"), filesystem=proxy.filesystem)
    bucket.upload(second, "replaced")
    with pytest.raises(ingest.SourceError, match="changed since the source was opened"):
        pairs(source)


def filled_by_streaming(remote, local):
    """As its reader leaves it: the index, and unpacked shards."""
    local.mkdir(parents=True)
    shutil.copy(remote / "index.json", local)
    for shard in remote.glob("shard*"):
        codec = "zstd" if shard.suffix == ".zstd" else None
        unpacked = mosaic("compression").decompress(codec, shard.read_bytes())
        (local / shard.name.removesuffix(".zstd")).write_bytes(unpacked)
    return sorted(local.glob("shard*"))


@pytest.mark.parametrize("format", ["mds", "mds zstd"])
def test_streamings_local_folder_is_used_where_it_is_sound(
    bucket, proxy, written, samples, tmp_path, format
):
    location = proxy.at(bucket.upload(written(format), f"{format}/train").removesuffix("/train"))
    shards = filled_by_streaming(written(format), tmp_path / "train")
    assert pairs(ingest.open(tmp_path, split="train")) == samples
    shards[0].unlink()
    shards[1].write_bytes(shards[1].read_bytes()[:-9] + b"not these")
    source = ingest.open(location, split="train", local=tmp_path)
    assert pairs(source) == samples and len(shards) > 3
    assert {*re.findall(rb"GET \S*shard\.(\d+)", b"".join(proxy.heads))} == {b"00000", b"00001"}
    assert source.catalog.fingerprint == ingest.open(location, split="train").catalog.fingerprint


def test_a_local_folder_of_other_data_is_not_used(bucket, proxy, samples, tmp_path, caplog):
    rows = [[(samples[0][0], label)] for label in range(2)]
    old, new = (write_mds(tmp_path / str(n), rows[n], hashes=["sha1"]) for n in range(2))
    source = ingest.open(proxy.at(bucket.upload(new, "newer")), local=old, verify=False)
    assert pairs(source) == rows[1] and f"not using the shards in {old}" in caplog.text


def test_a_remote_manifest(bucket, proxy, photos, samples, tmp_path):
    bucket.upload(photos, "listed/photos")
    lines = ["path,label", "../photos/class0/000.jpg,1", "s3://data/listed/photos/class0/004.jpg,2"]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    source = ingest.open(
        f"{bucket.upload(tmp_path, 'listed/lists')}/a.csv", filesystem=proxy.filesystem
    )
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


READ_THROUGH_CACHE = """
import os, pathlib, sys
from ingest.storage.cache import Cache
from ingest.storage.locations import storage_at
disk, photos = map(pathlib.Path, sys.argv[1:])
(disk / "other").write_bytes(bytes(150_000))
os.fork()
storage = storage_at(str(photos), None, Cache(disk / "ingest-v1/data", 1 << 30))
for path in photos.glob("*/*"):
    assert storage.load_whole(storage.file(str(path)), bytes) == path.read_bytes()
os.write(1, b"read\\n")  # in one piece, since both processes write to this pipe
sys.stdin.read()
"""


def test_a_full_disk_under_the_cache_is_bypassed_with_one_warning(photos, tmp_path):
    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    script = f'mount -t tmpfs -o size=256k none {tmp_path} && exec "$@"'
    command = [sys.executable, "-c", READ_THROUGH_CACHE, tmp_path, photos]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(["unshare", "-m", "sh", "-c", script, "sh", *command], **pipes) as jobs:
        assert [jobs.stdout.readline() for _ in range(2)] == [b"read\n"] * 2
        (warning,) = jobs.communicate()[1].decode().splitlines()
    assert "going on without it: No space left" in warning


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
    with mock.patch.object(parallel, "map_on_workers", wraps=parallel.map_on_workers) as on_ray:
        assert pairs(ingest.open(folder)) == samples and on_ray.called
    shard = sorted(folder.glob("s*"))[1]
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(ingest.SourceError, match=f"^{shard}: it is damaged"):
        ingest.open(folder)
