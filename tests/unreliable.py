"""An HTTP proxy on loopback that delays requests, answers 503 and cuts bodies short."""

import asyncio
import random
import re
import socket
import threading
from collections import Counter
from contextlib import closing, suppress

_UNAVAILABLE = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\n\r\n"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Proxy:
    """For requests without a body. `seen` counts requests, faults and the objects' bytes."""

    def __init__(self, upstream_port):
        self.delay = self.refuse = self.cut = 0
        self.seen = Counter()
        self._upstream, self._chance = upstream_port, random.Random(0)
        self._loop = asyncio.new_event_loop()
        server = asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024, limit=1 << 20)
        self._server = self._loop.run_until_complete(server)
        self.port = self._server.sockets[0].getsockname()[1]
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def close(self):
        self._loop.call_soon_threadsafe(self._server.close)

    async def _serve(self, client, to_client):
        server, to_server = await asyncio.open_connection(
            "127.0.0.1", self._upstream, limit=1 << 20
        )
        with closing(to_client), closing(to_server), suppress(OSError, asyncio.IncompleteReadError):
            while True:
                request = await client.readuntil(b"\r\n\r\n")
                self.seen["requests"] += 1
                await asyncio.sleep(self.delay)
                if self._chance.random() < self.refuse:
                    self.seen["refused"] += 1
                    to_client.write(_UNAVAILABLE)
                    continue
                head, body = await self._answer(request, server, to_server)
                if b"?" not in request.split()[1]:
                    self.seen["bytes"] += len(body)
                cut = bool(body) and self._chance.random() < self.cut
                self.seen["cut"] += cut
                to_client.writelines([head, body[: len(body) // 2] if cut else body])
                await to_client.drain()
                if cut or b"connection: close" in head.lower():
                    return

    async def _answer(self, request, server, to_server):
        to_server.write(request)
        head = await server.readuntil(b"\r\n\r\n")
        return head, b"" if request.startswith(b"HEAD") else await _body(server, head)


async def _body(server, head):
    if length := re.search(rb"content-length: (\d+)", head.lower()):
        return await server.readexactly(int(length[1]))
    return await (server.readuntil(b"\r\n0\r\n\r\n") if b"chunked" in head else server.read())
