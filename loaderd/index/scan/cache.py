"""Where values lie, kept between runs in the user's cache folder. Losing them costs time and nothing else."""

import time

import msgpack

from loaderd.storage.file import Stat
from loaderd.system.cache_files import DIGEST_BYTES, CacheFile, digest

VERSION = 3  # part of each cache file's name, so a new version simply starts afresh
SAVE_INTERVAL_S = 10  # a scan that is killed loses this much work; more, if saving would take over a tenth of its time


class ScanCache:
    """One field's scan results by path, in one cache file.

    Saving drops the results that this run did not use, unless `partial` says that it may ask for only some files.
    """

    def __init__(self, identity: str, *, partial: bool) -> None:
        self._file = CacheFile("index", f"{VERSION} {identity}")
        saved = self._file.load()
        self._known: dict[str, bytes] = msgpack.unpackb(saved, unicode_errors="surrogatepass") if saved else {}
        self._kept = self._known if partial else {}
        self._next_save = time.monotonic() + SAVE_INTERVAL_S

    def get(self, path: str, stat: Stat, question: str) -> bytes | None:
        """Return a file's result, if it was stored for this Stat and this question."""
        entry = self._known.get(path)
        if entry is None or entry[:DIGEST_BYTES] != signature(stat, question):
            return None
        self._kept[path] = entry
        return entry[DIGEST_BYTES:]

    def clear(self) -> None:
        self._known.clear()
        self._kept.clear()

    def put(self, path: str, stat: Stat, question: str, result: bytes) -> None:
        """Store a file's result, and save the cache if that is due."""
        self._kept[path] = signature(stat, question) + result
        if (started := time.monotonic()) >= self._next_save:
            self.save()
            self._next_save = started + max(SAVE_INTERVAL_S, 10 * (time.monotonic() - started))

    def save(self) -> None:
        """Replace the cache file atomically. A failure only logs a warning."""
        self._file.save(msgpack.packb(self._kept, unicode_errors="surrogatepass"))


def signature(stat: Stat, question: str) -> bytes:
    """Hash what a file's scan depends on."""
    return digest(f"{' '.join(map(str, stat))} {question}".encode())
