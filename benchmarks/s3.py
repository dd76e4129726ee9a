"""A SeaweedFS server on loopback, behind the tests' proxy."""

import os
import re
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import unquote

import pyarrow.fs
import tenacity

from tests.unreliable import Proxy, free_port


class Shortcut(Proxy):
    """With a `folder`, it answers range requests from there and spares the server's CPU time."""

    folder: Path | None = None

    async def _answer(self, request: bytes, *upstream: object) -> tuple[bytes, bytes]:
        span = re.search(rb"range: bytes=(\d+)-(\d+)", request.lower())
        if not (self.folder and span):
            return await super()._answer(request, *upstream)
        start, last = map(int, span.groups())
        with open(
            self.folder / unquote(request.split()[1]).removeprefix("/data/"), "rb", 0
        ) as file:
            body = os.pread(file.fileno(), last + 1 - start, start)
        head = f"HTTP/1.1 206 Partial\r\nContent-Length: {len(body)}\r\n"
        return f"{head}Content-Range: bytes {start}-{last}/*\r\n\r\n".encode(), body


def _client(port: int) -> pyarrow.fs.S3FileSystem:
    return pyarrow.fs.S3FileSystem(
        access_key="test",
        secret_key="test",
        region="us-east-1",
        endpoint_override=f"http://127.0.0.1:{port}",
        allow_bucket_creation=True,
        allow_delayed_open=True,
    )


@contextmanager
def served(folder: str, weed: str) -> Iterator[tuple[Proxy, pyarrow.fs.FileSystem]]:
    """The folder's content as the bucket `data`."""
    ports = {part: free_port() for part in ("master", "volume", "filer", "s3")}
    with tempfile.TemporaryDirectory(prefix="ingest-bench-") as store:
        command = [weed, "server", "-s3", f"-dir={store}", "-ip=127.0.0.1", "-volume.max=30"]
        command += ["-master.volumeSizeLimitMB=1000", "-master.telemetry=false"]
        for part, port in ports.items():
            command += [f"-{part}.port={port}", f"-{part}.port.grpc={free_port()}"]
        login = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, cwd=store, env=login, stdout=quiet, stderr=quiet) as server:
            try:
                direct = _client(ports["s3"])
                for attempt in tenacity.Retrying(
                    stop=tenacity.stop_after_delay(90), wait=tenacity.wait_fixed(1), reraise=True
                ):
                    with attempt:
                        socket.create_connection(("127.0.0.1", ports["s3"])).close()
                        direct.create_dir("data")
                        direct.open_output_stream("data/ready").close()
                for path in sorted(Path(folder).rglob("*")):
                    if path.is_file():
                        with direct.open_output_stream(
                            f"data/{path.relative_to(folder)}", None
                        ) as to:
                            to.write(path.read_bytes())
                with closing(Shortcut(ports["s3"])) as proxy:
                    yield proxy, _client(proxy.port)
            finally:
                server.kill()
