"""Get the scans of a field's files: from the cache where they still hold, and otherwise anew."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from loaderd.errors import LoaderError
from loaderd.index.scan.cache import ScanCache
from loaderd.index.scan.scanner import Executor, Inlined, Scan, ScanRequest
from loaderd.storage.concurrent_calls import ConcurrentCalls
from loaderd.storage.file import Stat
from loaderd.storage.registry import open_file, store_for

SPOT_CHECKS = 256  # of a field's cached scans are compared with their files' checksums


class ScannedFile(NamedTuple):
    """Where a file's values lie, and the inlined ones as they are now."""

    scan: Scan
    inlined: Inlined


class _StatsMislead(Exception):
    """A file has changed under the same Stat, as through a memory map or in another image of a file system."""


def scan_files(requests: Sequence[ScanRequest], cache: ScanCache, executor: Executor) -> list[ScannedFile]:
    """Answer each request, through `executor` where the cache cannot."""
    stats = ConcurrentCalls().map(_settled_stat, [request.path for request in requests])
    found = _recall(requests, stats, cache)
    if unknown := [at for at in range(len(requests)) if at not in found]:
        try:
            results = executor([requests[at] for at in unknown], requests[0].field.path)
            for at, (packed, inlined, is_cacheable) in zip(unknown, results, strict=True):
                found[at] = ScannedFile(scan := Scan.unpack(packed), inlined)
                if is_cacheable and (stat := stats[at]) == tuple(scan.stamp[:-1]):
                    cache.put(requests[at].path, stat, repr(requests[at].patterns), packed)
        finally:
            cache.save()  # an interrupted scan continues where it stopped
    return [found[at] for at in range(len(requests))]


def _settled_stat(path: str) -> Stat | None:
    """Return a file's Stat, or None if another write might leave it as it is."""
    (store := store_for(path)).check_allowed(path)
    with suppress(LoaderError):  # the scan will report it
        if (stat := store.stat(path)) and stat.is_settled:
            return stat
    return None


def _recall(requests: Sequence[ScanRequest], stats: list[Stat | None], cache: ScanCache) -> dict[int, ScannedFile]:
    """Return the cached scans that hold, by request. If one file belies its Stat, none is trusted."""
    found = {
        at: ScannedFile(Scan.unpack(packed), {})
        for at, (request, stat) in enumerate(zip(requests, stats, strict=True))
        if stat and (packed := cache.get(request.path, stat, repr(request.patterns)))
    }
    stride = len(found) // SPOT_CHECKS + 1
    to_open = [at for place, (at, (scan, _)) in enumerate(found.items()) if scan.plain or place % stride == 0]
    try:
        values = ConcurrentCalls().map(lambda at: _reread(requests[at].path, found[at].scan), to_open)
    except _StatsMislead:
        cache.clear()
        return {}
    for at, inlined in zip(to_open, values, strict=True):
        if inlined is None:
            del found[at]
        else:
            found[at].inlined.update(inlined)
    return found


def _reread(path: str, scan: Scan) -> Inlined | None:
    """Read a file's inlined values at the places that its scan names. Returns None if it must be scanned again."""
    with suppress(LoaderError, OSError, EOFError), open_file(path) as file:
        inlined, checksum = scan.read_inlined(file), file.checksum()
        if file.current_stat() == tuple(scan.stamp[:-1]):
            if checksum != scan.stamp[-1]:
                raise _StatsMislead
            return inlined
    return None
