"""Count the cache's entries anew, and evict those that no running job needs. The caller holds the ledger's lock.

A running job's entries always stay. Under a shuffle a sample comes again only after all the others, so replacing one
with another would lose the hit that each was kept for.
"""

import heapq
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from loaderd.storage.cache.claims import HeldClaims
from loaderd.storage.cache.entries import BLOCK_BYTES, FOLDERS, KEY_DIGITS, CacheEntry, disk_bytes, tag_of
from loaderd.storage.cache.folder import CLAIMS, make
from loaderd.storage.cache.ledger import Ledger

BOOKKEEPING_BYTES = 24 * BLOCK_BYTES  # the folders and the ledger
EVICTED_LIMIT = 500_000  # entries in one sweep, for the sake of its time and memory
UNWRITTEN_NS = 300 * 10**9  # Linux starts to write data out after 30 s
# A sweep that leaves nothing to evict is not repeated for so many times its duration, unless the claims change.
# Nor is a long one whose process is killed, since a batch's timeout may have been the cause.
REST_FACTOR, LONG_SWEEP_S = 100, 0.5


def recount(folder: str, ledger: Ledger) -> None:
    """Bring a ledger that is not current up to date.

    The machine may have lost power, and an entry that had not reached the disk can then hold zeros. So this removes
    those from the last minutes in which the cache is known to have been used.
    """
    make(folder)
    status = os.stat(f"{folder}/ledger")
    times = (_written_at(folder, entry) for entries in _by_folder(folder) for entry in entries)
    last_used = max(max(times, default=0), status.st_mtime_ns if status.st_size else 0)
    ledger.used = _bookkeeping_bytes(folder)
    for entries in _by_folder(folder):
        for entry in entries:
            if _written_at(folder, entry) > last_used - UNWRITTEN_NS:
                _remove(folder, entry)
            else:
                ledger.used += disk_bytes(entry.size)
    ledger.save()


def sweep(folder: str, ledger: Ledger, target: int) -> None:
    """Recount, and evict the oldest entries that nobody needs until only `target` bytes are used, if there are any."""
    claims, began = HeldClaims(folder), time.time()
    if claims.digest == ledger.claims and began < ledger.next_sweep:
        return
    used, tags = _bookkeeping_bytes(folder), claims.tags()

    def rest() -> None:
        ledger.claims, ledger.next_sweep = claims.digest, (now := time.time()) + REST_FACTOR * (now - began)
        ledger.save()

    def evictable() -> Iterator[tuple[int, CacheEntry]]:
        nonlocal used
        for entries in _by_folder(folder):
            if time.time() - began > LONG_SWEEP_S:
                rest()
            used += sum(disk_bytes(entry.size) for entry in entries)
            yield from ((_written_at(folder, entry), entry) for entry in _unneeded(folder, entries, tags))

    for _, entry in (oldest := heapq.nsmallest(EVICTED_LIMIT, evictable())):
        if used > target:
            _remove(folder, entry)
            used -= disk_bytes(entry.size)
    ledger.used, ledger.next_sweep = used, 0
    if used > target and len(oldest) < EVICTED_LIMIT:
        rest()
    ledger.save()


def remove_other_versions(folder: str, ledger: Ledger, stems: Iterable[str]) -> None:
    """Evict the entries of these files that do not begin with these stems, whoever claims them."""
    wanted = {name[:KEY_DIGITS]: name for name in map(os.path.basename, stems)}
    for names in (os.listdir(f"{folder}/{name}") for name in FOLDERS):
        for name in names:
            if not name.startswith(wanted.get(name[:KEY_DIGITS], "")) and (entry := CacheEntry.named(name)):
                _remove(folder, entry)
                ledger.used -= disk_bytes(entry.size)


def _unneeded(folder: str, entries: list[CacheEntry], claimed: np.ndarray) -> Iterator[CacheEntry]:
    """Yield the entries of files that are not claimed, and those of a claimed file's earlier versions."""
    by_file = defaultdict[str, list[CacheEntry]](list)
    for entry in entries:
        by_file[entry.key].append(entry)
    tags = np.fromiter(map(tag_of, by_file), "<u8")
    is_claimed = claimed.searchsorted(tags, "right") > claimed.searchsorted(tags, "left")
    for own, is_needed in zip(by_file.values(), is_claimed.tolist(), strict=True):
        if not is_needed:
            yield from own
        elif any(entry.version != own[0].version for entry in own):
            latest = max(own, key=lambda entry: _written_at(folder, entry))
            yield from (entry for entry in own if entry.version != latest.version)


def _by_folder(folder: str) -> Iterator[list[CacheEntry]]:
    return (list(filter(None, map(CacheEntry.named, os.listdir(f"{folder}/{name}")))) for name in FOLDERS)


def _bookkeeping_bytes(folder: str) -> int:
    with os.scandir(f"{folder}/{CLAIMS}") as claims:
        return BOOKKEEPING_BYTES + sum(disk_bytes(claim.stat().st_size) for claim in claims)


def _written_at(folder: str, entry: CacheEntry) -> int:
    with suppress(FileNotFoundError):
        return os.stat(entry.path_in(folder)).st_mtime_ns
    return 0


def _remove(folder: str, entry: CacheEntry) -> None:
    with suppress(FileNotFoundError):
        os.unlink(entry.path_in(folder))
