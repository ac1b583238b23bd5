"""Where values lie, kept between runs in the user's cache folder. Losing them costs time and nothing else."""

import hashlib
import logging
import os
import pwd
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgpack

from loaderd.errors import printable
from loaderd.storage.file import Stat
from loaderd.system.environment import variable

VERSION = 3  # part of each cache file's name, so a new version simply starts afresh
SAVE_INTERVAL_S = 10  # a scan that is killed loses this much work; more, if saving would take over a tenth of its time
UNUSED_LIFETIME_S = 30 * 86_400
_DIGEST_BYTES = 16

logger = logging.getLogger("loaderd")


class ScanCache:
    """One field's scan results by path, in one cache file.

    Saving drops the results that this run did not use, unless `partial` says that it may ask for only some files.
    """

    def __init__(self, identity: str, *, partial: bool) -> None:
        folder, name = _cache_folder(), _digest(f"{VERSION} {identity}".encode()).hex()
        self._path = folder and folder / f"{name}.index"
        self._known = self._load()
        self._kept = self._known if partial else {}
        self._next_save = time.monotonic() + SAVE_INTERVAL_S

    def get(self, path: str, stat: Stat, question: str) -> bytes | None:
        """Return a file's result, if it was stored for this Stat and this question."""
        entry = self._known.get(path)
        if entry is None or entry[:_DIGEST_BYTES] != signature(stat, question):
            return None
        self._kept[path] = entry
        return entry[_DIGEST_BYTES:]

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
        if self._path is None:
            _warn_uncached("this user has no home folder")
            return
        content = msgpack.packb(self._kept, unicode_errors="surrogatepass")
        draft = self._path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_bytes(_digest(content) + content)
            draft.replace(self._path)
            _prune(self._path.parent)
        except OSError as error:
            _warn_uncached(f"{self._path.parent}: {error.strerror}")
            with suppress(OSError):
                draft.unlink()

    def _load(self) -> dict[str, bytes]:
        if self._path is None:
            return {}
        try:
            data = self._path.read_bytes()
        except OSError:
            return {}
        with suppress(OSError):
            os.utime(self._path)
        content = data[_DIGEST_BYTES:]
        sound = data[:_DIGEST_BYTES] == _digest(content)
        return dict(msgpack.unpackb(content, unicode_errors="surrogatepass")) if sound else {}


def _prune(folder: Path) -> None:
    for file in folder.iterdir():
        with suppress(FileNotFoundError):
            if file.stat().st_mtime < time.time() - UNUSED_LIFETIME_S:
                file.unlink()


def _cache_folder() -> Path | None:
    """Return the folder of the cache files, or None for a user without a home, as containers often run."""
    if caches := variable("XDG_CACHE_HOME"):
        return Path(caches, "loaderd", "index")
    with suppress(KeyError):
        return Path(variable("HOME") or pwd.getpwuid(os.getuid()).pw_dir, ".cache", "loaderd", "index")
    return None


@cache  # once for each cause, not for each field
def _warn_uncached(cause: str) -> None:
    logger.warning("the index is not cached (%s). Point XDG_CACHE_HOME at a folder with room.", printable(cause))


def signature(stat: Stat, question: str) -> bytes:
    """Hash what a file's scan depends on."""
    return _digest(f"{' '.join(map(str, stat))} {question}".encode())


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest()
