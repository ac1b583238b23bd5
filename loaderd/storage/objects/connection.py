"""Call the gateway from any thread, and again if it has gone."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any
from weakref import finalize

from loaderd.errors import OutageError, ShortageError, error_from_wire
from loaderd.storage.objects.link import SECRET, Link
from loaderd.storage.objects.wire import Greeting, Range, Reply, frame
from loaderd.storage.traffic import Traffic
from loaderd.system.shortage import naming_shortages

ATTEMPTS = 5  # at a call, since the gateway may be leaving or be killed
HINTS_AT_ONCE = 4096
# After an outage has been reported, calls fail at once for this long. Every other route to the batch would otherwise
# wait it out again.
OUTAGE_STANDS_S = 3.0

Receiver = Callable[[Any], Sequence[memoryview]]  # given a call's result, says where the bytes that follow it go


class Gateway:
    """One bucket's connections to the gateway: one for each thread that is calling. A forked child makes its own."""

    def __init__(self, url: str, options: dict[str, Any], traffic: Traffic, patience_s: float, *, is_indexed: bool):
        self._greeting, self._traffic = Greeting(SECRET, url, options, patience_s, is_indexed), traffic
        self._idle: list[Link] = []
        self._hints: list[tuple[Range, bool]] = []
        self._outage: tuple[float, str] = 0.0, ""  # until when it stands, and its message
        finalize(self, _close_all, self._idle)

    def call(self, *message: Any, into: Receiver | None = None) -> Any:
        """Return the result of a call. Raises DataError or ShortageError."""
        if time.monotonic() < self._outage[0]:
            raise OutageError(self._outage[1])
        reply = self._exchange(self._take_hints() + frame(message), partial(_receive_reply, into=into))
        self._traffic.requests += reply.requests
        self._traffic.retries += reply.retries
        self._traffic.network_bytes += reply.network_bytes
        match reply.error:
            case None:
                return reply.result
            case ["DaemonError", str(cause)]:
                self._outage = time.monotonic() + OUTAGE_STANDS_S, cause
                raise OutageError(cause)
        raise error_from_wire(reply.error)

    def hint(self, wanted: Range, *, is_block: bool) -> None:
        """Note a range to prefetch. It is sent with the next call or `flush`, so that neighbours can be merged."""
        self._hints.append((wanted, is_block))
        if len(self._hints) >= HINTS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        if hints := self._take_hints():
            with suppress(ShortageError):  # reading will report it
                self._exchange(hints, lambda _: None)

    def close(self) -> None:
        """Close the connections, which drops what they have prefetched. A later call makes a new one."""
        self._hints.clear()
        _close_all(self._idle)

    def _take_hints(self) -> bytes:
        hints, self._hints = self._hints, []
        return frame(("prefetch", hints)) if hints else b""

    def _exchange(self, frames: bytes, receive: Callable[[Link], Any]) -> Any:
        """Send frames and receive. After a failure or an interrupt, the link is out of step and is closed."""
        began = time.monotonic()
        for _ in range(ATTEMPTS):
            with naming_shortages(f"{self._greeting.url} cannot be read"), ExitStack() as on_failure:
                with suppress(ConnectionError):
                    link = on_failure.enter_context(closing(self._take_idle() or Link(self._greeting)))
                    link.send(frames)
                    received = receive(link)
                    on_failure.pop_all()
                    self._idle.append(link)
                    self._traffic.network_s += time.monotonic() - began
                    return received
                self.close()
        raise ShortageError(f"the process that reads {self._greeting.url} keeps ending; its error output says why")

    def _take_idle(self) -> Link | None:
        with suppress(IndexError):
            while (link := self._idle.pop()).is_closed:
                pass
            return link
        return None


def _receive_reply(link: Link, into: Receiver | None) -> Reply:
    reply = Reply(*link.receive())
    if into and not reply.error:
        link.receive_into(into(reply.result))
    return reply


def _close_all(links: list[Link]) -> None:
    with suppress(IndexError):  # another thread may take the last
        while True:
            links.pop().close()
