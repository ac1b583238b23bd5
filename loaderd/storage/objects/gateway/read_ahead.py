"""Fetch ranges ahead of their reads, merged and only once, and hold them within a limit on memory.

A *span* is what one request brings. It goes once all that was asked of it has been read. Blocks, and the windows around
a parser's reads, are read by several workers and many times, so they stay while they are of use.
"""

from __future__ import annotations

import asyncio
import time
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

from loaderd.storage.objects.gateway.client import BucketClient
from loaderd.storage.objects.wire import Range, Version
from loaderd.storage.traffic import Traffic

GAP_BYTES = 64 * 2**10  # between neighbours; up to this, bringing it along costs less than another request
SPAN_BYTES = 8 * 2**20  # one connection is slower than the network, so more comes in parts
ALONG_BYTES = 64 * 2**10  # are handed over for a smaller read, which spares a parser its next calls
OVERHEAD_BYTES = 8 * 2**10  # of memory for a span, beyond its content
# A span that nobody has read gives way once it is this old, and so many times as old as others were when read.
ABANDONED_S, ABANDONED_LEADS = 2.0, 4
IDLE_S = 60.0  # after its last read, a span goes even if there is room: a disk cache may have taken over
LEAD_DECAY = 0.999  # for each span that is read

_Object = tuple[BucketClient, str, Version]
_START, _STOP = attrgetter("start"), attrgetter("stop")


@dataclass(eq=False)
class Reader:
    """One connection, and the spans that were fetched on its account."""

    client: BucketClient
    traffic: Traffic
    spans: set[Span] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Span:
    """A range of an object that is being fetched, or has been."""

    owner: Reader
    object: _Object
    start: int
    stop: int
    content: asyncio.Task[memoryview]
    asked_at: float
    unread: int = 0  # bytes, counted once for each time that they were prefetched
    is_kept: bool = False
    waiters: int = 0


class ReadAhead:
    """The spans of all readers. Those of one object never overlap."""

    def __init__(self, limit: int) -> None:
        self._room, self._lead_s = limit, 0.0
        self._spans: dict[_Object, list[Span]] = {}  # sorted
        # The oldest come first. One that has been read from is less likely to be needed than one that has not.
        self._unused: OrderedDict[Span, None] = OrderedDict()
        self._used: OrderedDict[Span, float] = OrderedDict()  # with the time of the last read

    def prefetch(self, reader: Reader, hints: Sequence[tuple[Range, bool]]) -> None:
        """Start fetching these ranges, as far as there is room. Each comes with whether it is a block."""
        for object, start, stop in self._lacking(reader, (wanted for wanted, _ in hints)):
            if self._make_room(stop - start + OVERHEAD_BYTES):
                self._fetch(reader, object, start, stop)
        for (key, version, start, stop), is_block in hints:
            for span in self._overlapping((reader.client, key, version), start, stop):
                span.unread += min(stop, span.stop) - max(start, span.start)
                span.is_kept |= is_block

    async def read(self, reader: Reader, ranges: Sequence[Range]) -> list[memoryview]:
        """Return the bytes of these ranges in order, in any number of pieces."""
        self._demand(reader, ranges)
        return await self._collect(reader, ranges)

    async def read_around(
        self, reader: Reader, wanted: Range, window: tuple[int, int], whole_bytes: int
    ) -> tuple[tuple[int, int], list[memoryview]]:
        """Return a start and a stop that enclose the range, and their bytes. If it is lacking, `window` is fetched.

        An object of up to `whole_bytes` is handed over whole, if it is all there.
        """
        key, version, start, stop = wanted
        object, whole = (reader.client, key, version), (key, version, 0, version[0])
        if any(self._gaps(object, start, stop)):
            for span in self._demand(reader, [(key, version, *window)]):
                span.is_kept = window != (start, stop) and not (window == whole[2:] and version[0] <= whole_bytes)
                self._mark_used(span)
        if version[0] <= whole_bytes and not any(self._gaps(object, *whole[2:])):
            return whole[2:], await self._collect(reader, [whole])
        end = max(stop, min(start + ALONG_BYTES, self._overlapping(object, start, stop)[-1].stop))
        return (start, end), await self._collect(reader, [(key, version, start, end)], spare=end - stop)

    def forget(self, reader: Reader) -> None:
        """Drop the spans of a reader that has gone."""
        for span in list(reader.spans):
            self._drop(span)

    def drop_idle(self) -> bool:
        """Drop the spans that have been read from, but not for a long time. Returns whether there were any."""
        idle = [span for span, read_at in self._used.items() if time.monotonic() - read_at > IDLE_S]
        for span in idle:
            self._drop(span)
        return bool(idle)

    def _demand(self, reader: Reader, ranges: Sequence[Range]) -> list[Span]:
        """Start fetching what these ranges lack, ahead of the prefetches and whether or not there is room."""
        lacking = list(self._lacking(reader, ranges))
        return [self._fetch(reader, *each, is_urgent=True) for each in lacking]

    async def _collect(self, reader: Reader, ranges: Sequence[Range], spare: int = 0) -> list[memoryview]:
        """Wait for ranges that spans cover. The last `spare` bytes do not count as read."""
        pieces = [
            (span, max(start, span.start) - span.start, min(stop, span.stop) - span.start)
            for key, version, start, stop in ranges
            for span in self._overlapping((reader.client, key, version), start, stop)
        ]
        spans = {span for span, _, _ in pieces}
        for span in spans:
            span.waiters += 1
        try:
            await _all_done({span.content for span in spans})
            return [span.content.result()[start:stop] for span, start, stop in pieces]
        except asyncio.CancelledError:  # the reader has given up, and its next try must not wait for the same requests
            for span in [span for span in spans | reader.spans if not span.content.done()]:
                self._drop(span)
            raise
        finally:
            for span, start, stop in pieces:
                span.unread -= stop - start
            if spare:
                pieces[-1][0].unread += spare
            for span in spans:
                span.waiters -= 1
                self._after_reading(span)
            self._make_room(0)

    def _lacking(self, reader: Reader, ranges: Iterable[Range]) -> Iterator[tuple[_Object, int, int]]:
        """Yield the requests that would cover these ranges, with neighbours merged and long ones cut."""
        gaps: defaultdict[_Object, list[tuple[int, int]]] = defaultdict(list)
        for key, version, start, stop in ranges:
            object = reader.client, key, version
            gaps[object] += self._gaps(object, start, stop)
        for object, own in gaps.items():
            for start, stop in self._merged(object, own) if len(own) > 1 else own:
                yield from ((object, at, min(at + SPAN_BYTES, stop)) for at in range(start, stop, SPAN_BYTES))

    def _merged(self, object: _Object, gaps: list[tuple[int, int]]) -> list[tuple[int, int]]:
        first, *others = sorted(gaps)
        merged = [first]
        for start, stop in others:
            begin, end = merged[-1]
            if start - end <= GAP_BYTES and not self._overlapping(object, end, start):
                merged[-1] = begin, max(end, stop)
            else:
                merged.append((start, stop))
        return merged

    def _gaps(self, object: _Object, start: int, stop: int) -> Iterator[tuple[int, int]]:
        for span in self._overlapping(object, start, stop):
            if start < span.start:
                yield start, span.start
            start = span.stop
        if start < stop:
            yield start, stop

    def _overlapping(self, object: _Object, start: int, stop: int) -> Sequence[Span]:
        if start >= stop or not (spans := self._spans.get(object)):
            return ()
        return spans[bisect_right(spans, start, key=_STOP) : bisect_left(spans, stop, key=_START)]

    def _fetch(self, reader: Reader, object: _Object, start: int, stop: int, *, is_urgent: bool = False) -> Span:
        client, key, version = object
        fetching = client.get(key, Version(*version), start, stop, reader.traffic, is_urgent=is_urgent)
        span = Span(reader, object, start, stop, asyncio.create_task(fetching), time.monotonic())
        span.content.add_done_callback(partial(self._drop_if_failed, span))
        insort(self._spans.setdefault(object, []), span, key=_START)
        reader.spans.add(span)
        self._unused[span], self._room = None, self._room - (stop - start + OVERHEAD_BYTES)
        return span

    def _drop_if_failed(self, span: Span, content: asyncio.Task[memoryview]) -> None:
        if not content.cancelled() and content.exception():  # a read will ask again
            self._drop(span)

    def _after_reading(self, span: Span) -> None:
        if span in self._unused:
            self._lead_s = max(self._lead_s * LEAD_DECAY, time.monotonic() - span.asked_at)
        if span in span.owner.spans and (span.unread > 0 or span.is_kept):
            self._mark_used(span)
        else:
            self._drop(span)

    def _mark_used(self, span: Span) -> None:
        self._unused.pop(span, None)
        self._used[span] = time.monotonic()
        self._used.move_to_end(span)

    def _make_room(self, size: int) -> bool:
        while self._room < size:
            oldest = next(iter(self._unused), None)
            if oldest and time.monotonic() - oldest.asked_at > max(ABANDONED_S, ABANDONED_LEADS * self._lead_s):
                self._drop(oldest)
            elif self._used:
                self._drop(next(iter(self._used)))
            else:
                return False
        return True

    def _drop(self, span: Span) -> None:
        """Forget a span. Whoever is waiting for it still gets it."""
        if span in span.owner.spans:
            span.owner.spans.remove(span)
            self._unused.pop(span, None)
            self._used.pop(span, None)
            self._room += span.stop - span.start + OVERHEAD_BYTES
            spans = self._spans[span.object]
            del spans[bisect_left(spans, span.start, key=_START)]
            if not spans:
                del self._spans[span.object]
        if not span.waiters:
            span.content.cancel()


async def _all_done(tasks: set[asyncio.Task[memoryview]]) -> None:
    """Wait until all have succeeded, or raise as soon as one fails. None is cancelled if the waiting is."""
    if pending := {task for task in tasks if not task.done() or task.exception()}:
        for task in (await asyncio.wait(pending, return_when=asyncio.FIRST_EXCEPTION))[0]:
            task.result()
