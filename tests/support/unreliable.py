"""An HTTP proxy on loopback that delays requests, turns them away, and cuts bodies short."""

import asyncio
import random
import re
import socket
import threading
from collections import Counter
from contextlib import closing, suppress


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Proxy:
    """For requests without a body. `seen` counts requests, faults and the objects' bytes.

    `refuse` and `cut` are shares of the requests. The next `stall` requests are never answered,
    and any beyond `capacity` at a time are refused. `heads` keeps the requests as they came.
    """

    def __init__(self, upstream_port):
        self.delay = self.refuse = self.cut = self.stall = self.open = 0
        self.refusal, self.capacity = (503, b""), float("inf")
        self.more_headers = b""
        self.seen, self.heads = Counter(), []
        self._upstream, self._chance = upstream_port, random.Random(0)
        self._loop = asyncio.new_event_loop()
        server = asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024, limit=1 << 20)
        self._server = self._loop.run_until_complete(server)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def close(self):
        self._loop.call_soon_threadsafe(self._server.close)

    async def _serve(self, client, to_client):
        with closing(to_client), suppress(OSError, asyncio.IncompleteReadError):
            while True:
                request = await client.readuntil(b"\r\n\r\n")
                self.seen["requests"] += 1
                self.heads.append(request)
                if self.stall:
                    self.stall -= 1
                    await client.read()
                    return
                self.open += 1
                self.seen["most open"] = max(self.seen["most open"], self.open)
                is_over = self.open > self.capacity
                await asyncio.sleep(0 if is_over else self.delay)
                self.open -= 1
                if is_over or self._chance.random() < self.refuse:
                    self.seen["refused"] += 1
                    status, body = self.refusal
                    head = b"HTTP/1.1 %d No\r\nContent-Length: %d\r\n\r\n" % (status, len(body))
                    to_client.write(head if request.startswith(b"HEAD") else head + body)
                    continue
                head, body = await self._answer(request)
                head = head[:-2] + self.more_headers + b"\r\n"
                if b"?" not in request.split()[1]:
                    self.seen["bytes"] += len(body)
                cut = bool(body) and self._chance.random() < self.cut
                self.seen["cut"] += cut
                to_client.writelines([head, body[: len(body) // 2] if cut else body])
                await to_client.drain()
                if cut or b"connection: close" in head.lower() or head.startswith(b"HTTP/1.0"):
                    return

    async def _answer(self, request):
        server, to_server = await asyncio.open_connection(
            "127.0.0.1", self._upstream, limit=1 << 20
        )
        with closing(to_server):
            to_server.write(request)
            head = await server.readuntil(b"\r\n\r\n")
            return head, b"" if request.startswith(b"HEAD") else await _body(server, head)


async def _body(server, head):
    if length := re.search(rb"content-length: (\d+)", head.lower()):
        return await server.readexactly(int(length[1]))
    return await (server.readuntil(b"\r\n0\r\n\r\n") if b"chunked" in head else server.read())
