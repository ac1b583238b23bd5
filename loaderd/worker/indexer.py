"""Build a dataset's index in a worker that ends afterwards, which frees the memory that building it took."""

import gc
import hashlib
import os
import resource
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from loaderd.errors import DaemonError, error_to_wire
from loaderd.formats.registry import FORMATS
from loaderd.index.build import build_index, outline_of
from loaderd.index.decoded_cache_layout import reachable_bytes
from loaderd.index.identity import identify
from loaderd.index.model import NONE, Index
from loaderd.index.scan.scanner import Overdue, ScanRequest, ScanResult, scan_file
from loaderd.protocol.channel import Channel
from loaderd.protocol.declaration import Declaration, FileField, parts_of
from loaderd.protocol.messages import Outlined, Progress, Reading, Refused, Resolved
from loaderd.protocol.parcel import parcel_bytes, parcel_memfd, read_parcel
from loaderd.read.cache.shuffle_buffer import shuffle_buffer_bytes
from loaderd.read.whole_field import read_field
from loaderd.storage.concurrent_calls import Stopwatch
from loaderd.storage.confinement import is_confined
from loaderd.system.descriptors import closing_fd
from loaderd.system.limits import available_memory, usable_cpus
from loaderd.system.mapping import map_file
from loaderd.system.ranks import local_ranks
from loaderd.system.shortage import shortage_behind
from loaderd.worker.scan_pool import ScannerDied, scan_in_parallel

SERIAL_SCAN_S = 0.1  # a scan that ends within this time is not worth starting processes for
PROGRESS_INTERVAL_S = 0.1
SCANNERS_LIMIT = 16
WAITING_SCANNERS_LIMIT = 64  # where they mostly wait, as for a network file system
SCANNER_BYTES = 8 * 2**20  # what a fork costs before it opens a file
OBJECTS_PER_COLLECTION = 10_000  # nearly all of them stay alive, so frequent collections find nothing


def resolve(channel: Channel, declaration_fd: int, *, trace_crashes: bool) -> None:
    """Build the index of the declaration in `declaration_fd`, and answer the daemon with `Resolved` or `Refused`.

    With `trace_crashes`, files are scanned one by one and each is named to the daemon first.
    """
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    try:
        declaration = read_parcel(map_file(declaration_fd))
        _refuse_trust(declaration)
        index = build_index(declaration, _FileScans(channel, trace_crashes), read_field)
        identity = identify(declaration, index)
        if outline := outline_of(declaration, index):
            with closing_fd(outline_fd := parcel_memfd(outline)):
                channel.send(Outlined(), outline_fd)
        index_fd = parcel_memfd(index)
    except ScannerDied:
        os._exit(1)  # a file crashed its library; the daemon tries again with crash tracing
    except Exception as error:
        channel.send(Refused(error_to_wire(shortage_behind(error, "the dataset cannot be indexed") or error)))
        return
    with closing_fd(index_fd):
        digest = hashlib.sha256(map_file(index_fd).data).digest()
        summary, decoding = index.summary, index.decoding
        sizes = summary.sample_bytes, decoding.size, shuffle_buffer_bytes(index), summary.count, reachable_bytes(index)
        found = parcel_bytes(summary), identity._asdict(), digest, decoding.digest
        channel.send(Resolved(*found, *sizes, _needs_decoding(index)), index_fd)


def _needs_decoding(index: Index) -> bool:
    """Whether some value is a sound or a picture, or can be read only through its format's library."""
    return any(
        FORMATS[table.spec.decoding.format].medium or ((table.layout != NONE) & (table.offset == NONE)).any()
        for part in index.parts
        for table in part.tables.values()
    )


def _refuse_trust(declaration: Declaration) -> None:
    """Raise if a shared daemon is asked for a field with `trust=True`.

    Opening a file checks this too, but an index that comes from the cache opens none.
    """
    for part in parts_of(declaration) if is_confined() else ():
        for name, field in part.fields.items():
            if isinstance(field, FileField) and (field.options.get("trust") or field.decoding.options.get("trust")):
                raise DaemonError(
                    f"the field {name!r} has trust=True, but a shared daemon runs no code from files. "
                    "Leave out address= and LOADERD_ADDRESS to use a private one."
                )


class _FileScans:
    """Scans files for `build_index` and reports progress. It starts alone, and forks scanners if that takes long."""

    def __init__(self, channel: Channel, trace_crashes: bool) -> None:
        self._channel, self._trace_crashes = channel, trace_crashes

    def __call__(self, requests: Sequence[ScanRequest], label: str) -> Iterator[ScanResult]:
        self._channel.send(Progress(label, 0, len(requests)))
        reported = time.monotonic()
        for done, result in enumerate(self._results(requests), 1):
            if time.monotonic() - reported > PROGRESS_INTERVAL_S or done == len(requests):
                self._channel.send(Progress(label, done, len(requests)))
                reported = time.monotonic()
            yield result

    def _results(self, requests: Sequence[ScanRequest]) -> Iterator[ScanResult]:
        if self._trace_crashes:
            for request in requests:
                self._channel.send(Reading(request.path, -1))
                yield scan_file(request)
            return
        stopwatch, peak, deadline = Stopwatch(), _peak_bytes(), time.monotonic() + SERIAL_SCAN_S
        done = 0
        with suppress(Overdue):  # the other files must not wait for all of one that has many keys
            while done < len(requests) - 1 and time.monotonic() < deadline:
                yield scan_file(requests[done], deadline)
                done += 1
        if len(requests) - done > 1:
            yield from scan_in_parallel(requests[done:], _scanners(*stopwatch.lap(), _peak_bytes() - peak))
        else:
            yield scan_file(requests[done])


def _scanners(waited: float, computed: float, used_bytes: int) -> int:
    """Choose enough scanner processes to keep the node's CPUs busy, to judge by how the first files went.

    The other ranks wait for this scan. Since they may instead have files of their own, the memory is only this rank's.
    """
    busy = round(usable_cpus(ranks=1) * (waited + computed) / max(computed, 1e-6))
    affordable = available_memory() // local_ranks() // 4 // (used_bytes + SCANNER_BYTES)
    # Some more than the CPUs in any case, since the later files may be colder.
    return max(min(2 * usable_cpus(), SCANNERS_LIMIT), min(busy, affordable, WAITING_SCANNERS_LIMIT))


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
