"""Get the scans of a field's files: from the cache where they still hold, from another rank, or else anew."""

import zlib
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from loaderd.errors import LoaderError
from loaderd.index.scan.cache import ScanCache, signature
from loaderd.index.scan.scanner import Executor, Inlined, Scan, ScanRequest, ScanResult
from loaderd.index.scan.shared_scans import SharedScans
from loaderd.storage.concurrent_calls import ConcurrentCalls
from loaderd.storage.confinement import is_confined
from loaderd.storage.file import Stat
from loaderd.storage.registry import open_file, store_for

SPOT_CHECKS = 256  # of a field's cached scans are compared with their files' checksums


class ScannedFile(NamedTuple):
    """Where a file's values lie, and the inlined ones as they are now."""

    scan: Scan
    inlined: Inlined


class _StatsMislead(Exception):
    """A file has changed under the same Stat, as through a memory map or in another image of a file system."""


def scan_files(
    requests: Sequence[ScanRequest], identity: str, executor: Executor, *, partial: bool
) -> list[ScannedFile]:
    """Answer each request, through `executor` where neither the cache nor another rank can.

    `identity` and `partial` are the ScanCache's.
    """
    paths = [request.path for request in requests]
    listing = zlib.crc32("\0".join(paths).encode(errors="surrogatepass"))  # ranks with other files must not wait
    # Joined before the cache is loaded, so that a scan that ends in between is in the one or the other.
    with closing(SharedScans((identity, listing, is_confined()))) as shared:
        scans = _FieldScans(requests, ConcurrentCalls().map(_settled_stat, paths), ScanCache(identity, partial=partial))
        if scans.unknown():
            try:
                while scans.unknown() and (results := shared.receive()):
                    scans.adopt(results)
                scans.scan(executor, shared)
            finally:
                scans.cache.save()  # an interrupted scan continues where it stopped
    return [scans.found[at] for at in range(len(requests))]


class _FieldScans:
    """Collects the answers to a field's requests, by their numbers. It begins with those that the cache has."""

    def __init__(self, requests: Sequence[ScanRequest], stats: list[Stat | None], cache: ScanCache) -> None:
        self._requests, self._stats, self.cache = requests, stats, cache
        cached = {
            at: ScannedFile(Scan.unpack(packed), {})
            for at, (request, stat) in enumerate(zip(requests, stats, strict=True))
            if stat and (packed := cache.get(request.path, stat, repr(request.patterns)))
        }
        self.found = self._verified(cached)

    def unknown(self) -> list[int]:
        return [at for at in range(len(self._requests)) if at not in self.found]

    def adopt(self, results: dict[bytes, ScanResult]) -> None:
        """Take those of another rank's results that are for the files as this one has found them."""
        offered = {at: result for at in self.unknown() if (result := results.get(self._key(at)))}
        files = {at: ScannedFile(Scan.unpack(result.packed), result.inlined) for at, result in offered.items()}
        for at, file in self._verified(files).items():
            self._keep(at, file, offered[at])

    def scan(self, executor: Executor, shared: SharedScans) -> None:
        """Scan the files that are still unknown, and pass the results on to the other ranks."""
        if not (unknown := self.unknown()):
            return
        results = executor([self._requests[at] for at in unknown], self._requests[0].field.path)
        for at, result in zip(unknown, results, strict=True):
            if self._keep(at, file := ScannedFile(Scan.unpack(result.packed), result.inlined), result):
                shared.send(self._key(at), result)
            elif file.scan.dependencies:  # the next files are probably like it, so the others would wait in vain
                shared.complete()
        shared.complete()

    def _keep(self, at: int, file: ScannedFile, result: ScanResult) -> bool:
        """Note an answer, and cache it if it may be. Returns whether other ranks may have it."""
        self.found[at], request = file, self._requests[at]
        if (stat := self._stats[at]) != tuple(file.scan.stamp[:-1]):
            return False
        if result.is_cacheable:
            self.cache.put(request.path, stat, repr(request.patterns), result.packed)
        return result.is_shareable

    def _key(self, at: int) -> bytes:
        request, stat = self._requests[at], self._stats[at]
        return signature(stat, repr((request.path, request.patterns))) if stat else b""

    def _has_etag(self, at: int) -> bool:
        """Whether the file's Stat cannot mislead."""
        return store_for(self._requests[at].path).is_remote and bool((stat := self._stats[at]) and stat.serial)

    def _verified(self, found: dict[int, ScannedFile]) -> dict[int, ScannedFile]:
        """Return the scans that hold, with their plain values read anew. If one file belies its Stat, none does."""
        stride = len(found) // SPOT_CHECKS + 1
        to_open = [
            at
            for n, (at, file) in enumerate(found.items())
            if file.scan.plain or file.inlined or (n % stride == 0 and not self._has_etag(at))
        ]
        try:
            values = ConcurrentCalls().map(lambda at: _reread(self._requests[at].path, found[at].scan), to_open)
        except _StatsMislead:
            self.cache.clear()
            return {}
        for at, inlined in zip(to_open, values, strict=True):
            if inlined is None:
                del found[at]
            else:
                found[at].inlined.update(inlined)
        return found


def _settled_stat(path: str) -> Stat | None:
    """Return a file's Stat, or None if another write might leave it as it is."""
    (store := store_for(path)).check_allowed(path)
    with suppress(LoaderError):  # the scan will report it
        if (stat := store.stat(path)) and stat.is_settled:
            return stat
    return None


def _reread(path: str, scan: Scan) -> Inlined | None:
    """Read a file's inlined values at the places that its scan names. Returns None if it must be scanned again."""
    with suppress(LoaderError, OSError, EOFError), open_file(path) as file:
        inlined, checksum = scan.read_inlined(file), file.checksum()
        if file.current_stat() == tuple(scan.stamp[:-1]):
            if checksum != scan.stamp[-1]:
                raise _StatsMislead
            return inlined
    return None
