"""Accept readers' connections, and answer their calls."""

from __future__ import annotations

import asyncio
import hmac
import logging
import os
import socket
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import uvloop

from loaderd.errors import LoaderError, error_to_wire
from loaderd.protocol.channel import Channel
from loaderd.protocol.messages import Listen
from loaderd.storage.objects.gateway.client import BucketClient
from loaderd.storage.objects.gateway.read_ahead import IDLE_S, ReadAhead, Reader
from loaderd.storage.objects.wire import LENGTH, Greeting, Range, Reply, frame, parse
from loaderd.storage.traffic import Traffic
from loaderd.system.descriptors import allow_many_files
from loaderd.system.heap import release_free_heap
from loaderd.system.limits import available_memory
from loaderd.system.ranks import local_ranks

LINGER_S = 1.0  # after the last connection, since workers follow their indexer, and one `ds[i]` another
HELD_SHARE, HELD_BYTES_LIMIT = 8, 2**30  # of the available memory, for what is prefetched
SOCKET_BUFFER_BYTES = 4 * 2**20  # the kernel grants what it may

Answer = tuple[Any, Sequence[memoryview]]  # a result, and the bytes that follow it


def main(fd: int) -> None:
    """Run a gateway on the socket that comes over the channel `fd`. `protocol.launch` calls this."""
    if os.fork():  # the gateway outlives the reader that happened to come first, so it must not be its child
        os._exit(0)
    with closing(Channel.inherit(fd)) as channel:
        message, listening_fd = channel.receive()
        assert isinstance(message, Listen)
        (listener := socket.socket(fileno=listening_fd)).listen(socket.SOMAXCONN)  # which makes this the readers' peer
    allow_many_files()
    logging.basicConfig(format="loaderd: %(message)s", level=logging.WARNING)
    uvloop.run(Server(message.secret).serve(listener))


class Server:
    """Gives each connection a Session. They share the clients of their buckets, and what has been prefetched."""

    def __init__(self, secret: bytes) -> None:
        self._secret, self._clients = secret, dict[bytes, BucketClient]()
        self._read_ahead = ReadAhead(min(HELD_BYTES_LIMIT, available_memory() // HELD_SHARE // local_ranks()))
        self._connections = 0

    async def serve(self, listener: socket.socket) -> None:
        """Serve until no connection has been open for a while, and end the process."""
        self._leave_soon()
        async with await asyncio.start_unix_server(self._attend, sock=listener, backlog=socket.SOMAXCONN):
            while True:
                await asyncio.sleep(IDLE_S / 4)
                if self._read_ahead.drop_idle():
                    release_free_heap()

    def _leave_soon(self) -> None:
        self._leaving = asyncio.get_running_loop().call_later(LINGER_S, os._exit, 0)

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections += 1
        self._leaving.cancel()
        try:
            with closing(writer), suppress(EOFError, ConnectionError):
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
                greeting = Greeting(*parse(packed := await _receive(reader)))
                if hmac.compare_digest(greeting.secret, self._secret):
                    client = self._clients.get(packed) or self._clients.setdefault(packed, BucketClient(greeting))
                    with closing(Session(client, self._read_ahead, writer)) as session:
                        while True:
                            session.handle(*parse(await _receive(reader)))
        finally:
            self._connections -= 1
            if not self._connections:
                self._leave_soon()


class Session:
    """Answers the calls of one connection, which makes one at a time."""

    def __init__(self, client: BucketClient, read_ahead: ReadAhead, writer: asyncio.StreamWriter) -> None:
        self._client, self._read_ahead, self._writer = client, read_ahead, writer
        self._reader = Reader(client, Traffic())
        self._answering: asyncio.Task[None] | None = None

    def handle(self, name: str, *arguments: Any) -> None:
        """Begin on a call. It is answered by a task, so that the connection's end is noticed during an outage."""
        if name == "prefetch":
            self._read_ahead.prefetch(self._reader, *arguments)
        else:
            self._answering = asyncio.create_task(self._answer(name, arguments))

    def close(self) -> None:
        if self._answering:
            self._answering.cancel()
        self._read_ahead.forget(self._reader)

    async def head(self, key: str) -> Answer:
        """Return an object's version, or None if it does not exist."""
        return await self._client.head(key, self._reader.traffic), ()

    async def list(self, prefix: str) -> Answer:
        """List a folder, and perhaps all below it, as `BucketClient.list` does."""
        return await self._client.list(prefix, self._reader.traffic), ()

    async def read(self, ranges: Sequence[Range]) -> Answer:
        """Send the bytes of these ranges."""
        return None, await self._read_ahead.read(self._reader, ranges)

    async def read_around(self, wanted: Range, window: tuple[int, int], whole_bytes: int) -> Answer:
        """Send the bytes of a range that includes the `wanted` one, and return its start and stop."""
        return await self._read_ahead.read_around(self._reader, wanted, window, whole_bytes)

    async def _answer(self, name: str, arguments: Sequence[Any]) -> None:
        try:
            async with self._client.deadline():
                (result, content), error = await getattr(self, name)(*arguments), None
        except LoaderError as failure:
            result, content, error = None, (), error_to_wire(failure)
        except Exception:
            self._writer.close()  # or the reader would wait for ever
            raise
        traffic = self._reader.traffic
        reply = Reply(result, error, traffic.requests, traffic.retries, traffic.network_bytes)
        traffic.requests = traffic.retries = traffic.network_bytes = 0
        self._writer.writelines([frame(reply), *content])


async def _receive(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(*LENGTH.unpack(await reader.readexactly(LENGTH.size)))
