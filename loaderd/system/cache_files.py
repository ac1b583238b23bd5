"""Files in the user's cache folder, which last between runs. Losing one costs time and nothing else."""

import hashlib
import logging
import os
import pwd
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

from loaderd.errors import printable
from loaderd.system.environment import variable

UNUSED_LIFETIME_S = 30 * 86_400
DIGEST_BYTES = 16

logger = logging.getLogger("loaderd")


class CacheFile:
    """The file that `identity` names, among those of one `kind`."""

    def __init__(self, kind: str, identity: str) -> None:
        folder, name = _cache_folder(), digest(identity.encode(errors="surrogatepass")).hex()
        self._path = folder and folder / kind / f"{name}.index"

    def load(self) -> bytes | None:
        """Return what was saved, or None if that is absent or damaged."""
        if self._path is None:
            return None
        try:
            data = self._path.read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(self._path)
        content = data[DIGEST_BYTES:]
        return content if data[:DIGEST_BYTES] == digest(content) else None

    def save(self, content: bytes) -> None:
        """Replace the file atomically, and remove those of its kind that are unused. A failure only logs a warning."""
        if self._path is None:
            _warn_uncached("this user has no home folder")
            return
        draft = self._path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_bytes(digest(content) + content)
            draft.replace(self._path)
            _prune(self._path.parent)
        except OSError as error:
            _warn_uncached(f"{self._path.parent}: {error.strerror}")
            with suppress(OSError):
                draft.unlink()


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=DIGEST_BYTES).digest()


@cache  # once in a process, since a thousand sources would each look at the files of all
def _prune(folder: Path) -> None:
    for file in folder.iterdir():
        with suppress(FileNotFoundError):
            if file.stat().st_mtime < time.time() - UNUSED_LIFETIME_S:
                file.unlink()


def _cache_folder() -> Path | None:
    """Return loaderd's cache folder, or None for a user without a home, as containers often run."""
    if caches := variable("XDG_CACHE_HOME"):
        return Path(caches, "loaderd")
    with suppress(KeyError):
        return Path(variable("HOME") or pwd.getpwuid(os.getuid()).pw_dir, ".cache", "loaderd")
    return None


@cache  # once for each cause, not for each field
def _warn_uncached(cause: str) -> None:
    logger.warning("the index is not cached (%s). Point XDG_CACHE_HOME at a folder with room.", printable(cause))
