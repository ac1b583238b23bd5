"""Get batches from a daemon, and connect again if it is lost.

The position lives in the loader, so a lost daemon costs only the time to reach another.
"""

from __future__ import annotations

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from loaderd.errors import DaemonError, DataError, ShortageError, error_from_wire
from loaderd.protocol import messages
from loaderd.protocol.declaration import NO_OPTIONS_WHEN_SHARED, Declaration, FileField, parts_of
from loaderd.protocol.messages import SHORTAGE, Failed, Filled
from loaderd.protocol.parcel import from_parcel_bytes, is_portable, parcel_bytes, parcel_memfd, read_parcel
from loaderd.protocol.requests import Identity, Outline, Report, Request, Settings, Summary
from loaderd.system.descriptors import closing_fd
from loaderd.system.mapping import map_file
from loaderd.system.shortage import shortage_behind, wait_out
from loaderd_client.devices.host import Delivery
from loaderd_client.disk_cache_options import hold_claim
from loaderd_client.progress import ProgressBar
from loaderd_client.sampling.request_queue import PlannedRequest, RequestQueue
from loaderd_client.transport import bundling, memory_allowance
from loaderd_client.transport.connection import ATTACH_WAIT_S, RETURN_WAIT_S, Connection, ConnectionLost, wait_limit
from loaderd_client.transport.pace_reports import PaceReporter
from loaderd_client.transport.ring import DEPTH_LIMIT, Ring, Slot

if TYPE_CHECKING:
    from loaderd.batch.user_code import UserCode
    from loaderd_client.transport.forking import ForkServer

LOSSES_LIMIT = 8  # of the daemon in a row, without a batch in between
_Result = TypeVar("_Result")

logger = logging.getLogger("loaderd")


@dataclass(frozen=True)
class JobSpec:
    """What a feed is to deliver, and with which daemon, workers and memory. It is fixed for a loader's life."""

    declaration: Declaration | None
    code: UserCode | None
    settings: Settings
    batch_size: int
    workers: int
    decoding_workers: int  # how many a private daemon may run instead, if the index shows that it must decode
    world_size: int
    prefetch: int
    may_bundle: bool
    timeout_s: float
    address: str | None
    cache_bytes: int | None  # None leaves it to the daemon
    in_blocks: bool
    persistent_workers: bool
    start_method: str
    shows_progress: bool


class RetryableError(Exception):
    """Wraps an error that is no fault of the batch that was asked for, so that the pass asks for it again."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class TrainerShortageError(ShortageError, OSError):
    """A shortage in the trainer's own process. Programs may catch it as the OSError that it began as."""


class Feed(Protocol):
    """Turns planned requests into batches: through a daemon, or in this process."""

    @property
    def summary(self) -> Summary | None:
        """What indexing found, or None if the data is not declared."""

    @property
    def identity(self) -> Identity | None:
        """What tells the dataset from others. None if it is not declared, or the daemon is of the first release."""

    @property
    def outline(self) -> Outline:
        """The lengths of a mixture's sources, and of the samples if the declaration asks for them."""

    @property
    def workers(self) -> int:
        """How many workers make its batches."""

    @property
    def worker_restarts(self) -> int:
        """How many times a worker has been replaced."""

    def get(self, head: PlannedRequest, queue: RequestQueue) -> tuple[Any, Report]:
        """Return the batch for `head`, the first request in `queue`. It may read ahead there, but never pops."""

    def end_pass(self) -> None:
        """Let go of what belongs to one pass, since the user may change the dataset before the next."""

    def close(self) -> None:
        """Release the processes, files and memory. Batches that were handed out stay valid."""


class DaemonFeed:
    """A feed that asks a daemon for each batch. It connects at once, and owns the connection and the ring."""

    def __init__(self, job: JobSpec, delivery: Delivery) -> None:
        if job.address and job.declaration and any(part.storage_options for part in parts_of(job.declaration)):
            raise DaemonError(NO_OPTIONS_WHEN_SHARED)  # before they are sent
        self._job, self._delivery = job, delivery
        self._daemon_name = f"the daemon at {job.address}" if job.address else "the private daemon"
        self.summary: Summary | None = None
        self.identity: Identity | None = None
        self.outline = Outline()
        self.workers = self.worker_restarts = self._earlier_restarts = 0
        self._link: tuple[Connection, Ring] | None = None
        self._fork_server: ForkServer | None = None
        self._dismissed: ForkServer | None = None  # the last pass's, which may still be leaving
        self._pace_reporter = PaceReporter()
        self._release_claim: Callable[[], None] = lambda: None
        self._with_reconnect(self._connect)

    def get(self, head: PlannedRequest, queue: RequestQueue) -> tuple[Any, Report]:
        try:
            received = self._with_reconnect(lambda: self._receive(head, queue))
        except (DaemonError, OSError) as error:
            raise RetryableError(error) from None
        if isinstance(received, Failed):
            failure = error_from_wire(received.error)
            with _explaining_an_older_daemon():  # it reads the settings only now
                raise ShortageError(*failure.args) if received.fatal_position == SHORTAGE else failure
        batch, report = received
        return batch.load() if self._job.code else batch, report

    def end_pass(self) -> None:
        """Drop what user code has made ahead, and dismiss its workers unless they persist."""
        if not (self._link and self._job.code and self._link[0].pid == os.getpid()):
            return
        connection, ring = self._link
        try:
            ring.abandon()
            if self._fork_server and not self._job.persistent_workers:
                self._hold_claim()  # again, since the cache's folder may have been deleted meanwhile
                connection.tell(messages.Dismiss())
                self._retire_fork_server()
        except (ConnectionLost, DaemonError):
            self.close()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Disconnect, which ends a private daemon. The next `get` connects again."""
        link, self._link = self._link, None
        memory_allowance.release(self)
        self._release_claim()
        self._delivery.close()
        if link and link[0].pid == os.getpid():
            link[1].close()
            link[0].close()
            self._retire_fork_server()
            self._await_dismissed()
        self._fork_server = self._dismissed = None

    def _with_reconnect(self, action: Callable[[], _Result]) -> _Result:
        """Run `action`, and run it again from a new connection each time that the daemon is lost."""
        for _ in range(LOSSES_LIMIT):
            try:
                return action()
            except ConnectionLost:
                self.close()
                logger.warning("%s was lost; connecting again", self._daemon_name)
            except BaseException as error:
                self.close()  # an interrupt may have fallen between a message and its bookkeeping
                if isinstance(error, Exception) and (shortage := shortage_behind(error, "the Loader cannot go on")):
                    raise TrainerShortageError(*shortage.args) from error
                raise
        raise DaemonError(f"{self._daemon_name} was lost {LOSSES_LIMIT} times in a row; its error output says why")

    def _receive(self, head: PlannedRequest, queue: RequestQueue) -> tuple[Any, Report] | Failed:
        connection, ring = self._link_with_workers()
        asked_at = time.monotonic()
        slot = self._take(ring, head, queue)
        waited_s = time.monotonic() - asked_at
        if isinstance(answer := slot.answer, Failed):
            ring.release(slot)
            return answer
        assert isinstance(answer, Filled)
        self.worker_restarts = self._earlier_restarts + answer.restarts
        batch, figures = self._delivery.unpack(ring, slot, slot.manifests[0])
        ring.advance(slot, report := Report(*figures))
        if self._job.address and (pace := self._pace_reporter.after_batch(waited_s, report)):
            connection.send(pace)
        return batch, report

    def _link_with_workers(self) -> tuple[Connection, Ring]:
        """Return this process's connection and ring. Connect, and fork the workers for user code, if need be."""
        try:
            link = self._link if self._link and self._link[0].pid == os.getpid() else self._connect()
            if self._job.code and not self._fork_server:
                self._fork(*link, self._job.code)
        except ConnectionLost:
            raise
        except Exception as error:
            raise RetryableError(error) from None
        return link

    def _take(self, ring: Ring, head: PlannedRequest, queue: RequestQueue) -> Slot:
        """Take the head's slot. Under on_error="skip", ask again without each sample that kills workers."""
        slot, request = ring.take(head, queue), head.request
        while isinstance(slot.answer, Failed) and self._may_skip(slot.answer, request) and head.worker < 0:
            request = request._replace(fatal=(*request.fatal, slot.answer.fatal_position))
            ring.redo(slot, request)
            slot = ring.take(head, queue)
        return slot

    def _connect(self) -> tuple[Connection, Ring]:
        self.close()
        job, self._earlier_restarts = self._job, self.worker_restarts
        wait_s = wait_limit(RETURN_WAIT_S if self.summary else ATTACH_WAIT_S)
        allowance = memory_allowance.allowance(0 if job.code else job.workers, job.decoding_workers, job.world_size)
        connection = Connection(job.address or allowance, wait_s)
        try:
            opened = self._open(connection)
            summary = from_parcel_bytes(opened.summary) if opened.summary else None
            self.workers = opened.workers or job.workers
            depth = min(job.prefetch * self.workers, DEPTH_LIMIT)
            status, bundle_bytes = self._reserve_bundles(connection, depth + messages.CLIENT_SLOTS)
            identity = Identity(*map(own.get, Identity._fields)) if (own := status.get("dataset")) else None
            self._check_same_dataset(summary, identity)
            if not job.address:
                sizes = status["memory"]["used_bytes"], status["memory"]["cache_reserved_bytes"]
                memory_allowance.reserve(self, status["pid"], *sizes, job.cache_bytes is None)
        except BaseException:
            connection.close()
            raise
        self.summary, self.identity = summary, identity or self.identity
        # Only the first batch of user code tells its size. Ranks that share a node read ahead once they know it.
        unknown_bytes = opened.ring_bytes if allowance.local_ranks > 1 else 0
        sample_bytes = summary.sample_bytes if summary else 0
        batch_bytes = job.batch_size * sample_bytes if summary else unknown_bytes
        widens = self._delivery.widens and "bundle_bytes" in status  # an older daemon reads no Bundle
        bundler = bundling.Bundler(bundle_bytes, sample_bytes, job.timeout_s, client_widens=widens)
        self._hold_claim()
        self._link = connection, Ring(connection, bundler, depth, opened.ring_bytes, batch_bytes)
        return self._link

    def _hold_claim(self) -> None:
        release_earlier, self._release_claim = self._release_claim, hold_claim(self._job.settings.disk_cache)
        release_earlier()

    def _open(self, connection: Connection) -> messages.Opened:
        job = self._job
        label = f"{os.path.basename(sys.argv[0]) if sys.argv else 'python'} (pid {os.getpid()})"
        settings, cache_bytes = parcel_bytes(job.settings), -1 if job.cache_bytes is None else job.cache_bytes
        request = messages.Open(
            label,
            settings,
            job.batch_size,
            job.prefetch,
            job.timeout_s,
            cache_bytes,
            bundle_bytes=0,
            in_blocks=job.in_blocks,
        )
        with closing_fd(fd := None if job.declaration is None else parcel_memfd(job.declaration)):
            connection.tell(request, fd)
        with closing(ProgressBar(is_wanted=job.shows_progress)) as bar, _explaining_an_older_daemon():
            while True:
                match connection.hear():
                    case messages.Progress() as progress, _:
                        bar.show(progress)
                    case messages.Outlined(), int(outline_fd):
                        with closing_fd(outline_fd):
                            self.outline = Outline(*deepcopy(read_parcel(map_file(outline_fd))))
                    case messages.Opened() as opened, _:
                        return opened
                    case other, _:
                        raise DaemonError(f"the daemon answered a job with {type(other).__name__}")

    def _reserve_bundles(self, connection: Connection, slots: int) -> tuple[dict[str, Any], int]:
        """Return the daemon's status, and the bytes that it sets aside for a bundle: 0 if batches must go singly."""
        connection.tell(messages.AskStatus())
        status = connection.expect(messages.Status).report
        if not self._job.may_bundle or "bundle_bytes" not in status:
            return status, 0
        connection.tell(messages.Reserve(slots, bundling.BUNDLE_BYTES))
        status = connection.expect(messages.Status).report
        return status, status["bundle_bytes"]

    def _check_same_dataset(self, summary: Summary | None, identity: Identity | None) -> None:
        """Refuse to go on with other data after a reconnection, which has indexed the files anew."""
        if summary and self.summary and summary.fingerprint != self.summary.fingerprint:
            cause = "its samples changed while the daemon was away"
            if summary.count != self.summary.count:
                cause += f" (from {self.summary.count:,} to {summary.count:,})"
            raise DataError("the dataset", cause, "Make a new Loader")
        changed = identity and self.identity and identity.versions.items() - self.identity.versions.items()
        if changed and self._job.declaration:
            name, _ = min(changed)
            cause = f"the data of '{name}' has changed since this Loader indexed it"
            raise DataError(_origin(self._job.declaration, name), cause, "Finish writing, then make a new Loader")
        for warning in summary.warnings if summary and not self.summary else ():
            logger.warning("%s", warning)

    def _fork(self, connection: Connection, ring: Ring, code: UserCode) -> None:
        from loaderd_client.transport.forking import ForkServer

        self._fork_server = wait_out(lambda: ForkServer(code, self._job.start_method))
        with closing(self._fork_server.channel) as channel:
            adopt = messages.Adopt(self._fork_server.pid, code.workers, not code.is_stream)
            connection.tell(adopt, channel.socket.fileno())
        while not isinstance((heard := connection.hear())[0], messages.Adopted):
            ring.accept(*heard)

    def _retire_fork_server(self) -> None:
        """Set the fork server aside without waiting: a trainer's copy takes as long to leave as a short pass does."""
        self._await_dismissed()
        self._dismissed, self._fork_server = self._fork_server, None

    def _await_dismissed(self) -> None:
        server, self._dismissed = self._dismissed, None
        if server:
            server.await_exit()

    def _may_skip(self, failure: Failed, request: Request) -> bool:
        is_new = failure.fatal_position >= 0 and failure.fatal_position not in request.fatal
        return is_new and self._job.settings.skip_errors


@contextmanager
def _explaining_an_older_daemon() -> Iterator[None]:
    """Give the cause where a daemon lacks one of a job's classes, or a field that one has gained."""
    try:
        yield
    except (DaemonError, TypeError) as error:
        unknown = re.search(r"KeyError: '(\w+)'$", str(error)) or re.match(r"(\w+)\.__init__\(\) takes", str(error))
        if not unknown or not is_portable(unknown[1]):
            raise
        raise DaemonError(
            f"the daemon is older than this client, and does not know this job's {unknown[1]}. "
            "Upgrade it, or leave out address= and LOADERD_ADDRESS to use a private one."
        ) from None


def _origin(declaration: Declaration, name: str) -> str:
    """Name a field's pattern for a message, or the root if it reads no files."""
    part = parts_of(declaration)[0]
    return os.path.join(part.root, field.path) if isinstance(field := part.fields[name], FileField) else part.root
