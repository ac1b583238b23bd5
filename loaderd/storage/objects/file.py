"""An open object, which is one version of it."""

from collections.abc import Sequence
from functools import cached_property

from loaderd.storage.file import SMALL_FILE_BYTES, File, Stat, first_bytes
from loaderd.storage.objects.catalog import stat_of
from loaderd.storage.objects.connection import Gateway
from loaderd.storage.objects.wire import Range, Version

# A parser reads a few bytes at a time, so a window around them is fetched. It widens while the reads stay close.
LEAST_WINDOW_BYTES, MOST_WINDOW_BYTES = 64 * 2**10, 4 * 2**20
CLOSE_BYTES = 2**20  # so much takes about as long as a round trip
WHOLE_BYTES = 4 * LEAST_WINDOW_BYTES  # an object up to this size is one window


class ObjectFile(File):
    """Gives the bytes of its version, or raises DataError if they have to be fetched and the object has changed."""

    def __init__(self, path: str, key: str, version: Version, gateway: Gateway) -> None:
        self.path, self._key, self._version, self._gateway = path, key, version, gateway
        self._held = 0, memoryview(b"")  # what came with the last read, and where it begins
        self._most_held_bytes = SMALL_FILE_BYTES
        self._window, self._window_bytes = (0, version.size if version.size <= WHOLE_BYTES else 0), LEAST_WINDOW_BYTES

    @cached_property
    def stat(self) -> Stat:  # type: ignore[override]
        return stat_of(self._version)

    def current_stat(self) -> Stat:
        return self.stat

    def range(self, offset: int, size: int) -> Range:
        """Name a range for the gateway. It ends where the object does."""
        end = self._version.size
        return self._key, self._version, min(offset, end), min(offset + size, end)

    def readv(self, offset: int, buffers: Sequence[memoryview | bytearray]) -> int:
        _, _, start, stop = wanted = self.range(offset, sum(map(len, buffers)))
        if stop - start > MOST_WINDOW_BYTES:
            self._gateway.call("read", [wanted], into=lambda _: first_bytes(buffers, stop - start))
        elif stop > start:
            at, content = self._held
            if not at <= start < stop <= at + len(content):
                at, content = self._read_around(wanted)
            for buffer in first_bytes(buffers, stop - start):
                buffer[:] = content[start - at : start - at + len(buffer)]
                at -= len(buffer)
        return stop - start

    def prefetch(self, offset: int, size: int) -> None:
        self._gateway.hint(self.range(offset, size), is_block=False)

    def prefetch_block(self, offset: int, size: int) -> None:
        self._gateway.hint(self.range(offset, size), is_block=True)

    def expect_random_reads(self) -> None:
        self._most_held_bytes = LEAST_WINDOW_BYTES  # a thousand such files may be open

    def _read_around(self, wanted: Range) -> tuple[int, memoryview]:
        """Read a range, and whatever the gateway has at hand beside it. Returns where that begins, and its bytes."""
        received: list[memoryview] = []

        def into(result: tuple[int, int]) -> list[memoryview]:
            received[:] = [memoryview(bytearray(result[1] - result[0]))]
            return received

        window = self._window_for(*wanted[2:])
        start, stop = self._gateway.call("read_around", wanted, window, self._most_held_bytes, into=into)
        if stop - start <= self._most_held_bytes:
            self._held = start, received[0]
        return start, received[0]

    def _window_for(self, start: int, stop: int) -> tuple[int, int]:
        """Return what to fetch if this range has not been prefetched."""
        (low, high), size = self._window, self._window_bytes
        if not low <= start < stop <= high:
            is_close = high > 0 and low - CLOSE_BYTES <= start <= high + CLOSE_BYTES
            size = min(2 * size, MOST_WINDOW_BYTES) if is_close else max(size // 2, LEAST_WINDOW_BYTES)
            high = min(max(stop, start + size), self._version.size)
            low = max(0, min(start, high - size))  # footers are read backwards
            self._window, self._window_bytes = (low, high), size
        return self._window
