"""Read and add the entries of a disk cache, within its bound. No fault of the cache's is ever more than a miss."""

import os
import time
from collections import deque
from contextlib import ExitStack, suppress
from enum import Enum

from loaderd.errors import printable
from loaderd.protocol.requests import DiskCacheSettings
from loaderd.storage.cache import eviction
from loaderd.storage.cache.claims import Claim, JobFiles
from loaderd.storage.cache.entries import disk_bytes, key_of, stem_of
from loaderd.storage.cache.folder import FULL, default_limit, make, own_folder, room_on_disk
from loaderd.storage.cache.ledger import Ledger, Stalled, is_current, locked_ledger
from loaderd.storage.file import Stat
from loaderd.storage.local.file import advise
from loaderd.storage.store import Buffers
from loaderd.system.descriptors import closing_fd

EVICTED_SHARE = 4  # a sweep frees this fraction of the cache, so that sweeps are rare
PAUSE_S = 1.0  # between attempts to add to a cache that takes nothing
MISSES_REMEMBERED = 2**15  # while the cache is full
STALL_FACTOR = 20  # after waiting in vain for the lock, a process does without it for so many times as long
_FOR_READING = os.O_RDONLY | os.O_NOATIME  # or the first hit on each entry would write to the disk

Parts = list[tuple[int, memoryview]]  # of one stripe, each with its start there

Found = Enum("Found", ["ALL", "UNFINISHED", "NOTHING"])


class DiskCache:
    """One job's use of the cache, in one process. Many threads may call it at once.

    Nobody evicts the job's `files` until it is closed. `capacity` is the bytes that the cache may hold, as last seen.
    """

    def __init__(self, settings: DiskCacheSettings, files: JobFiles) -> None:
        self._settings, self._folder, self._files = settings, own_folder(settings.folder), files
        self._claim = Claim(self._folder, settings.claim or files.digest.hex())
        self._trouble = ""  # why the disk has taken no entry
        self._paused_until = 0.0  # 0 for as long as there is room
        self._refused_bytes = self.capacity = 0
        self._missed, self._next_search = deque[str](maxlen=MISSES_REMEMBERED), 0.0
        self._is_trusted = is_current(self._folder)  # otherwise the entries may not have survived a power cut
        self._reserve({})

    def stem(self, path: str, stat: Stat) -> str:
        """Return what the entries for this version of a file begin with. Each ends with its stripe's number."""
        return stem_of(self._folder, key_of(path, self._files.folders), stat)

    def read_start(self, stem: str, buffers: Buffers) -> int:
        """Fill the buffers from a file's first entry, and return the count. It is 0 if there is no such entry."""
        try:
            fd = os.open(stem + "0", _FOR_READING)
            try:
                return os.preadv(fd, buffers, 0) if self._is_trusted else 0
            finally:
                os.close(fd)
        except OSError:
            return 0

    def read_parts(self, entry: str, parts: Parts) -> Found:
        """Fill these parts from an entry. Unless it has them all, their content is undefined."""
        try:
            fd = os.open(entry, _FOR_READING)
            try:
                for start, part in parts:
                    if not self._is_trusted or os.preadv(fd, (part,), start) != len(part):
                        return Found.UNFINISHED
            finally:
                os.close(fd)
        except OSError:
            return Found.NOTHING
        return Found.ALL

    def prefetch(self, entry: str, offset: int, size: int) -> bool:
        """Start bringing a range of an entry into memory. Returns False if there is no such entry."""
        with suppress(OSError), closing_fd(fd := os.open(entry, _FOR_READING)):
            advise(fd, offset, size)
            return self._is_trusted
        return False

    def has_room(self) -> bool:
        """Whether `put` is likely to add entries, so that fetching whole stripes is worth it."""
        if 0 < self._paused_until <= time.monotonic():
            self._reserve({}, self._refused_bytes)
        return not self._paused_until

    def note_miss(self, stem: str) -> None:
        """Remember a file for which there is no room. Another version of it may be what takes the room."""
        self._missed.append(stem)

    def put(self, contents: dict[str, memoryview]) -> None:
        """Add as many of these entries as fit, and complete those that are unfinished."""
        if contents and self.has_room():
            self._reserve({entry: disk_bytes(len(content)) for entry, content in contents.items()})
        for entry, content in contents.items():
            try:
                _complete(entry, content)
            except FileNotFoundError:
                pass  # there was no room for it
            except OSError as error:
                with suppress(OSError):
                    os.unlink(entry)
                self._fail(error)

    def take_warnings(self) -> list[tuple[str, str]]:
        """Return a topic and a warning if the disk has refused an entry since the last call."""
        cause, self._trouble = self._trouble, ""
        if not cause:
            return []
        text = f"nothing more can be added to the disk cache in {self._settings.folder} for now: {cause}. What it lacks"
        return [("disk cache", printable(f"{text} is read from its source. Make room, or choose another folder."))]

    def close(self) -> None:
        """Let other jobs evict this one's entries."""
        self._claim.release()

    def _reserve(self, sizes: dict[str, int], spare: int = 0) -> None:
        """Create those of these entries that are new and fit. Pauses unless all do, with `spare` bytes left over."""
        began = time.monotonic()
        try:
            try:
                self._refused_bytes = self._create(sizes, spare)
            except FileNotFoundError:  # a part of the folder has been deleted
                make(self._folder)
                self._refused_bytes = self._create(sizes, spare)
        except Stalled:
            self._pause(STALL_FACTOR * (time.monotonic() - began))
        except OSError as error:
            self._fail(error)
        else:
            self._paused_until = time.monotonic() + PAUSE_S if self._refused_bytes else 0

    def _create(self, sizes: dict[str, int], spare: int) -> int:
        """Do the work of `_reserve` under the lock. Returns the size of something that did not fit, or 0."""
        with locked_ledger(self._folder) as ledger:
            self._join(ledger)
            new = {entry: size for entry, size in sizes.items() if not os.access(entry, os.F_OK)}
            room, fitting, refused = self._make_room(ledger, sum(new.values()) + spare), [], 0
            for entry, size in new.items():
                if size > room:
                    refused = size
                else:
                    fitting.append(entry)
                    room, ledger.used = room - size, ledger.used + size
            ledger.save()
            for entry in fitting:
                os.close(os.open(entry, os.O_WRONLY | os.O_CREAT, 0o600))
            return refused or (spare if spare > room else 0)

    def _join(self, ledger: Ledger) -> None:
        """See to it that the ledger is current and the job's claim is held."""
        if not ledger.is_current:
            eviction.recount(self._folder, ledger)
        self._is_trusted = True
        if not self._claim.is_held:
            try:
                self._take_claim(ledger)
            except OSError as error:
                if error.errno not in FULL:
                    raise
                eviction.sweep(self._folder, ledger, ledger.used - ledger.used // EVICTED_SHARE)
                self._take_claim(ledger)

    def _take_claim(self, ledger: Ledger) -> None:
        with ExitStack() as on_failure:
            on_failure.callback(self._claim.release)
            self._claim.hold()
            if not self._claim.lists(self._files):
                ledger.used += disk_bytes(self._claim.write(self._files))
            on_failure.pop_all()

    def _make_room(self, ledger: Ledger, wanted: int) -> int:
        """Evict if so many bytes do not fit, and return how many do."""
        self.capacity = capacity = self._capacity(ledger)
        if self._missed and (began := time.monotonic()) >= self._next_search:
            eviction.remove_other_versions(self._folder, ledger, [self._missed.pop() for _ in range(len(self._missed))])
            self._next_search = began + eviction.REST_FACTOR * (time.monotonic() - began)
        if wanted and ledger.used + wanted > capacity:
            eviction.sweep(self._folder, ledger, capacity - max(wanted, capacity // EVICTED_SHARE))
            if wanted > room_on_disk(self._folder):
                self._trouble = "its disk is nearly full"
        return self._capacity(ledger) - ledger.used

    def _capacity(self, ledger: Ledger) -> int:
        limit = default_limit(self._folder, ledger.used) if self._settings.size is None else self._settings.size
        return min(limit, ledger.used + room_on_disk(self._folder))

    def _fail(self, error: OSError) -> None:
        self._pause(PAUSE_S)
        if not isinstance(error, FileNotFoundError | BlockingIOError):  # these pass by themselves
            self._trouble = str(error.strerror)

    def _pause(self, seconds: float) -> None:
        self._paused_until = time.monotonic() + max(PAUSE_S, seconds)


def _complete(entry: str, content: memoryview) -> None:
    """Write an entry that has been created. Others may do so at the same time, since all write the same bytes."""
    with closing_fd(fd := os.open(entry, os.O_WRONLY)):
        while (size := os.fstat(fd).st_size) < len(content):
            if os.pwrite(fd, content[size:], size) == len(content) - size:
                break
