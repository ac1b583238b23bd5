"""Have a worker build one job's index, and try again if that worker dies."""

import os
from collections.abc import Callable

from loaderd.daemon.pool import OUT_OF_MEMORY, START_ATTEMPTS, Pool, WorkerHandle
from loaderd.daemon.scheduler import DEATHS_FOR_BLAME, DEATHS_LIMIT
from loaderd.errors import DaemonError, DataError, ShortageError, error_to_wire, printable
from loaderd.protocol.messages import Message, ProtocolError, Reading, Refused, Resolve, Resolved
from loaderd.system import memfd
from loaderd.system.shortage import NO_MEMORY
from loaderd.system.sizes import format_bytes

DECLARATION_LIMIT = 2**30  # bytes; only a table or a subset makes one large


def check_declaration(fd: int | None) -> None:
    """Raise unless `fd` is a sealed memfd of at most DECLARATION_LIMIT bytes.

    Mapping anything but memory that cannot shrink could hang or crash the indexer.
    """
    if fd is not None and not memfd.is_memory(fd):
        raise ProtocolError("a declaration in something other than a memfd")
    if fd is None or memfd.can_shrink(fd):
        raise ProtocolError("a job without a sealed declaration")
    if (size := os.fstat(fd).st_size) > DECLARATION_LIMIT:
        raise DaemonError(
            f"the declaration takes {format_bytes(size)}, over the limit of {format_bytes(DECLARATION_LIMIT)}. "
            "Pass its table as a CSV file."
        )


class Indexing:
    """Builds one job's index in a worker of its own, and retries with crash tracing if that worker dies.

    `report` gets any number of Progress messages, then one Resolved or Refused.
    """

    def __init__(
        self, declaration_fd: int, pool: Callable[[], Pool], report: Callable[[Message, int | None], None]
    ) -> None:
        self._declaration_fd: int | None = os.dup(declaration_fd)
        self._pool, self._report = pool, report
        self._reading = ""
        self._deaths: list[str] = []  # the file that was being read at each
        self._start_failures = 0  # of the machine to start a worker
        self._worker = pool().spawn(0, self)

    @property
    def is_starved(self) -> bool:
        """Whether the machine has refused to start the indexer."""
        return self._declaration_fd is not None and self._worker.start_error is not None

    def check(self) -> None:
        """Retry an indexer that could not start, and continue an indexer or scanner that a signal has stopped.

        Call it once a second. Indexing has no deadline, so a stopped process is never replaced.
        """
        if self._declaration_fd is None:
            return
        self._worker.pool.wake()
        if self.is_starved:
            self._worker = self._pool().spawn(0, self)

    def stop(self) -> None:
        if self._declaration_fd is not None:
            os.close(self._declaration_fd)
            self._declaration_fd = None
            self._worker.end()

    def on_started(self, worker: WorkerHandle) -> None:
        worker.peer.send(Resolve(traces_crashes=bool(self._deaths)), self._declaration_fd)

    def on_message(self, worker: WorkerHandle, message: Message, fd: int | None) -> None:
        if isinstance(message, Reading):
            self._reading = message.what
            return
        if isinstance(message, Resolved | Refused):
            self.stop()
        self._report(message, fd)

    def on_dead(self, worker: WorkerHandle, how: str) -> None:
        """Start another indexer, or fail the job. A file is blamed only if two indexers in a row died on it."""
        if self._declaration_fd is None:
            return
        if worker.start_error:  # `check` tries again
            self._start_failures += 1
            if self._start_failures >= START_ATTEMPTS:
                self._fail(worker.start_error)
            return
        self._deaths.append(self._reading)
        self._reading = ""
        path = self._deaths[-1]
        if len(self._deaths) >= DEATHS_FOR_BLAME and how == OUT_OF_MEMORY:
            self._fail(
                ShortageError(printable(f"the worker that indexed {path or 'the dataset'} was killed: {NO_MEMORY}"))
            )
        elif len(self._deaths) >= DEATHS_FOR_BLAME and path and path == self._deaths[-2]:
            self._fail(DataError(path, f"every worker that opened it {how}", "Write it again, or leave it out"))
        elif len(self._deaths) >= DEATHS_LIMIT:
            self._fail(DaemonError(f"{DEATHS_LIMIT} workers in a row failed to index the dataset; the last {how}"))
        else:
            self._worker = self._pool().spawn(0, self)

    def _fail(self, error: Exception) -> None:
        self.stop()
        self._report(Refused(error_to_wire(error)), None)
