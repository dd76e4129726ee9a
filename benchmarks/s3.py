"""Loading from S3 with a delay on every request, against loading the same files from a disk.

The loader has half of the cores, and the server the others, so that its work is not counted.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

import psutil

import ingest
from benchmarks.support import usage
from benchmarks.support.datasets import linked

_DATE = "Last-Modified: Wed, 01 Jan 2025 00:00:00 GMT"
_LISTED_DATE = "<LastModified>2025-01-01T00:00:00.000Z</LastModified>"
_RANGE = re.compile(r"range: bytes=(\d+)-(\d+)", re.IGNORECASE)
LAYOUTS = {"files": "files", "pack": "pack", "manifest": "list.csv"}


class _Connection(asyncio.Protocol):
    """As much of S3 as a reader needs, for a folder. It is cheap enough not to be the limit."""

    def __init__(self, folder: str, delay: float, counts: Any) -> None:
        self._folder, self._delay, self._counts, self._text = folder, delay, counts, ""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._text += data.decode()
        if self._text.endswith("\r\n\r\n"):
            asyncio.get_running_loop().call_later(self._delay, self._answer, self._text)
            self._text = ""

    def _answer(self, request: str) -> None:
        method, target, _ = request.split(" ", 2)
        url, status, lines = urlsplit(target), 200, [_DATE, 'ETag: "1"']
        path = self._folder + unquote(url.path).removeprefix("/data")
        body, size = b"", 0
        if url.query:
            size = len(body := self._listing(parse_qs(url.query)))
        elif os.path.isfile(path):
            start, size = 0, os.path.getsize(path)
            if span := _RANGE.search(request):
                start, last = int(span[1]), min(int(span[2]), size - 1)
                lines.append(f"Content-Range: bytes {start}-{last}/{size}")
                status, size = 206, last + 1 - start
            if method == "GET":
                with open(path, "rb", 0) as file:
                    body = os.pread(file.fileno(), size, start)
                self._counts[1] += size
        else:
            status = 404
        self._counts[0] += 1
        head = [f"HTTP/1.1 {status} -", f"Content-Length: {size}", *lines, "", ""]
        self._transport.write("\r\n".join(head).encode() + body)

    def _listing(self, query: dict[str, list[str]]) -> bytes:
        prefix, entries = query.get("prefix", [""])[0], []
        for folder, folders, files in os.walk(f"{self._folder}/{prefix}", followlinks=True):
            key = escape(os.path.join(folder, "").removeprefix(f"{self._folder}/"))
            for name in files:
                size = f"<Size>{os.path.getsize(os.path.join(folder, name))}</Size>"
                entries.append(
                    f"<Contents><Key>{key}{escape(name)}</Key>{size}{_LISTED_DATE}</Contents>"
                )
            if "delimiter" in query:
                prefixes = (f"<Prefix>{key}{escape(name)}/</Prefix>" for name in folders)
                entries += (f"<CommonPrefixes>{one}</CommonPrefixes>" for one in prefixes)
                break
        return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode()


def _serve(folder: str, delay: float, counts: Any, cores: list[int]) -> None:
    async def run() -> None:
        server = await asyncio.get_running_loop().create_server(
            lambda: _Connection(folder, delay, counts), "127.0.0.1", 0, backlog=4096
        )
        counts[2] = server.sockets[0].getsockname()[1]
        await server.serve_forever()

    os.sched_setaffinity(0, cores)
    asyncio.run(run())


@contextmanager
def served(folder: str, delay: float, cores: list[int]) -> Iterator[Any]:
    """The folder as `s3://data`. Gives the counts of requests and of bytes, and the port."""
    context = multiprocessing.get_context("spawn")
    counts = context.RawArray("q", 3)
    server = context.Process(target=_serve, args=(folder, delay, counts, cores))
    server.start()
    try:
        while not counts[2] and server.is_alive():
            time.sleep(0.05)
        os.environ |= dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "test")
        os.environ["AWS_ENDPOINT_URL_S3"] = f"http://127.0.0.1:{counts[2]}"
        yield counts
    finally:
        server.kill()


def _cpu_seconds(family: list[psutil.Process]) -> float:
    """Of those on the loader's cores."""
    total = 0.0
    for process in family:
        with suppress(psutil.Error, ProcessLookupError):
            if os.sched_getaffinity(process.pid) == os.sched_getaffinity(0):
                total += sum(process.cpu_times()[:2])
    return total


def _settle() -> None:
    """Until the last loader has filled its queue, and leaves the cores alone."""
    family = usage.family()
    for _ in range(20):
        used = _cpu_seconds(family)
        time.sleep(0.2)
        if _cpu_seconds(family) - used < 0.07:
            return
    print("the cores did not come to rest", file=sys.stderr)


def _measure(batches: Iterator[Any], seconds: float, counts: Any) -> tuple[float, float, float]:
    """Images a second; and for each, milliseconds of CPU time and requests."""
    for _ in range(32 * len(os.sched_getaffinity(0))):  # what was made ahead, since its last turn
        next(batches)
    family = usage.family()
    images, before, used, started = 0, counts[0], _cpu_seconds(family), time.perf_counter()
    while (taken := time.perf_counter() - started) < seconds:
        images += len(next(batches)["image"])
    used = _cpu_seconds(family) - used
    return images / taken, 1000 * used / images, (counts[0] - before) / images


def _compare(root: str, layout: str, counts: Any, options: argparse.Namespace) -> None:
    pool = ingest.Pool("cpu", workers=options.workers)
    settings = {"batch_size": 64, "steps_per_epoch": 10**6, "pool": pool}
    sources = [ingest.open(f"{place}/{LAYOUTS[layout]}") for place in (root, "s3://data")]
    loaders = [ingest.Loader(one, ingest.recipes.imagenet(), **settings) for one in sources]
    streams, rounds = [iter(loader) for loader in loaders], []
    for turn in range(options.rounds + 1):  # the first warms up
        rounds.append([])
        for stream in streams:
            rounds[-1].append(_measure(stream, options.seconds if turn else 1, counts))
            _settle()
        print(layout, turn, *(f"{side[0]:.0f}/s" for side in rounds[-1]), file=sys.stderr)
    for loader in loaders:
        loader.close()
    disk, s3 = (
        [statistics.median(values) for values in zip(*side, strict=True)]
        for side in zip(*rounds[1:], strict=True)
    )
    shares = [remote[0] / local[0] for local, remote in rounds[1:]]
    print(
        f"| {layout} | {disk[0]:.0f} | {s3[0]:.0f} | {statistics.median(shares):.0%} "
        f"({min(shares):.0%} to {max(shares):.0%}) | {disk[1]:.2f} | {s3[1]:.2f} | {s3[2]:.2f} |",
        flush=True,
    )


def _write(files: str, root: Path, layouts: list[str]) -> None:
    (root / "files").symlink_to(files)
    rows = [f"files/{p.relative_to(files)},{p.parent.name}" for p in Path(files).glob("*/*")]
    (root / "list.csv").write_text("\n".join(["path,label", *rows]))
    if "pack" in layouts and not (root / "pack").exists():
        command = [sys.executable, "-m", "jobs", "pack", files, root / "pack", "--json"]
        assert json.loads(subprocess.check_output(command))["samples"] == len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders of JPEG files")
    parser.add_argument("--only", nargs="+", choices=LAYOUTS, default=[*LAYOUTS])
    parser.add_argument("--pack", help="a pack of them, if there is one already")
    parser.add_argument("--delay", type=float, default=0.03, help="seconds for each request")
    parser.add_argument("--workers", type=int, help="0 loads without Ray")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    with linked(options.data, 20) as files, tempfile.TemporaryDirectory() as root:
        if options.pack:
            Path(root, "pack").symlink_to(os.path.abspath(options.pack))
        _write(files, Path(root), options.only)
        with served(root, options.delay, cores[len(cores) // 2 :]) as counts:
            for thread in psutil.Process().threads():
                os.sched_setaffinity(thread.id, cores[: len(cores) // 2])
            print("| | Disk, images/s | S3 | Share | Disk, CPU ms | S3 | Requests a sample |")
            for layout in options.only:
                _compare(root, layout, counts, options)


if __name__ == "__main__":
    main()
