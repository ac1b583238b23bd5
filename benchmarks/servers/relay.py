"""The process behind `Proxy`, which calls the methods of `Relay` with lines of JSON.

It shares the CPUs with what is being measured, so it passes answers on without parsing more than their status.
"""

import asyncio
import inspect
import itertools
import json
import random
import re
import resource
import socket
import struct
import sys
from contextlib import closing
from dataclasses import dataclass

import uvloop

from .process import LOOPBACK

END_OF_HEADERS = b"\r\n\r\n"
ERRORS = {"200": "Back Soon", "404": "Not Found", "503": "SlowDown", "429": "TooManyRequests", "500": "InternalError"}
BACKLOG = 4096


@dataclass(slots=True)
class Exchange:
    head: bytes
    fault: str | None
    round_trip: int
    status: int | None = None


def header(head, name):
    found = re.search(rf"(?im)^{name}: *(.*?)\r$", head.decode("latin-1"))
    return found and found[1]


class Relay:
    def __init__(self, server_port):
        self.server_port, self.clients, self.in_flight, self._listener = server_port, set(), 0, None
        self._reservation = socket.socket()  # keeps the port while nothing listens
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._reservation.bind((LOOPBACK, 0))
        self.port = self._reservation.getsockname()[1]
        self.delay(0)
        self.break_one_in(0, (), 0, "")
        self.forget()

    async def obey(self, reader, writer):
        with closing(writer):
            method, *arguments = json.loads(await reader.readline())
            result = getattr(self, method)(*arguments)
            writer.write(json.dumps(await result if inspect.isawaitable(result) else result).encode())

    def delay(self, seconds):
        self.delay_s = seconds

    def break_one_in(self, count, faults, seed, matching):
        self._one_in, self._faults = count, itertools.cycle(faults)
        self._random, self._matching = random.Random(seed), re.compile(matching.encode())

    def go_down(self):
        if self._listener:
            self._listener.close()
            self._listener = None
        for client in list(self.clients):
            client.reset()

    async def come_up(self):
        self._listener = self._listener or await asyncio.get_running_loop().create_server(
            lambda: ClientSide(self), LOOPBACK, self.port, reuse_port=True, backlog=BACKLOG
        )

    def requests(self):
        return [
            (*it.head.decode().split()[:2], header(it.head, "Range"), header(it.head, "If-Match"), it.fault, it.status)
            for it in self._exchanges
        ]

    def counts(self):
        round_trips = max((exchange.round_trip for exchange in self._exchanges), default=0)
        return len(self._exchanges), self.bytes, self._most_in_flight, round_trips

    def forget(self):
        self._exchanges, self.bytes, self._most_in_flight, self._round_trips = [], 0, 0, 0
        for client in self.clients:
            if client.exchange:
                client.exchange.round_trip = 0

    def begin(self, head):
        may_break = self._one_in and self._matching.search(head.partition(b"\r")[0])
        fault = next(self._faults) if may_break and self._random.randrange(self._one_in) == 0 else None
        self._exchanges.append(exchange := Exchange(head, fault, self._round_trips + 1))
        self.in_flight += 1
        self._most_in_flight = max(self._most_in_flight, self.in_flight)
        return exchange

    def end(self, exchange):
        self.in_flight -= 1
        self._round_trips = max(self._round_trips, exchange.round_trip)


class ClientSide(asyncio.Protocol):
    """A client's connection, which gets one of its own to the server."""

    def __init__(self, relay):
        self._relay, self._server, self._connecting = relay, None, None
        self._request, self._answer = b"", b""  # as far as they have come
        self.exchange = None  # until its answer begins
        self._bytes_to_fault, self._fault = None, None

    def connection_made(self, transport):
        self._client = transport
        self._relay.clients.add(self)

    def data_received(self, data):
        self._request += data
        if self._request.endswith(END_OF_HEADERS):
            self.exchange, self._request = self._relay.begin(self._request), b""
            asyncio.get_running_loop().call_later(self._relay.delay_s, self._pass_request)

    def _pass_request(self):
        if not (exchange := self.exchange) or exchange.fault == "stalled headers":
            return
        if exchange.fault == "reset":
            self.reset()
        elif exchange.fault in ERRORS:
            body = f"<Error><Code>{ERRORS[exchange.fault]}</Code></Error>"
            head = f"HTTP/1.1 {exchange.fault} {ERRORS[exchange.fault]}\r\nContent-Length: {len(body)}\r\n\r\n"
            self._end_exchange()
            self._client.write((head if exchange.head.startswith(b"HEAD") else head + body).encode())
        elif self._server:
            self._server.write(exchange.head)
        else:
            self._connecting = asyncio.create_task(self._connect(exchange.head))

    async def _connect(self, head):
        try:
            self._server, _ = await asyncio.get_running_loop().create_connection(
                lambda: ServerSide(self), LOOPBACK, self._relay.server_port
            )
            self._server.write(head)
        except OSError:
            self.reset()

    def pass_answer(self, data):
        if exchange := self.exchange:
            data, self._answer = self._answer + data, b""
            if (head_size := data.find(END_OF_HEADERS)) < 0:
                self._answer = data
                return
            exchange.status = int(data[:16].split()[1])
            self._end_exchange()
            if exchange.fault:
                head = data[: head_size + len(END_OF_HEADERS)]
                size = 0 if exchange.head.startswith(b"HEAD") else int(header(head, "Content-Length") or 0)
                # Where there is no body of a known size, the headers break.
                self._bytes_to_fault, self._fault = len(head) + size // 2 if size else head_size // 2, exchange.fault
        if self._fault:
            data = data[: self._bytes_to_fault]
            self._bytes_to_fault -= len(data)
        if not self._client.is_closing():
            self._relay.bytes += len(data)
            self._client.write(data)
        if self._fault == "cut body" and not self._bytes_to_fault:
            self._client.close()

    def _end_exchange(self):
        if self.exchange:
            self._relay.end(self.exchange)
        self.exchange = None

    def server_closed(self):
        if self._fault != "stalled body":
            self._client.close()

    def reset(self):
        self._end_exchange()
        if not self._client.is_closing():
            at_once = struct.pack("ii", 1, 0)
            self._client.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
            self._client.abort()

    def pause_writing(self):
        if self._server and not self._server.is_closing():
            self._server.pause_reading()

    def resume_writing(self):
        if self._server and not self._server.is_closing():
            self._server.resume_reading()

    def connection_lost(self, error):
        self._end_exchange()
        self._relay.clients.discard(self)
        if self._connecting:
            self._connecting.cancel()
        if self._server:
            self._server.abort()


class ServerSide(asyncio.Protocol):
    def __init__(self, client_side):
        self._client_side = client_side

    def data_received(self, data):
        self._client_side.pass_answer(data)

    def connection_lost(self, error):
        self._client_side.server_closed()


async def main(server_port):
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    await (relay := Relay(server_port)).come_up()
    control = await asyncio.start_server(relay.obey, LOOPBACK, 0)
    print(relay.port, control.sockets[0].getsockname()[1], flush=True)
    await control.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
