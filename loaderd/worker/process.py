"""A worker's main loop: take tasks from the daemon, prefetch the data of all of them, and fill their slots in order."""

from __future__ import annotations

import gc
import os
import socket
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from loaderd.batch.fetchers import BatchPlan
from loaderd.batch.maker import BatchMaker
from loaderd.batch.user_code import UserCode
from loaderd.errors import DaemonError, error_to_wire
from loaderd.protocol.channel import Channel
from loaderd.protocol.messages import (
    SLOT_HEADROOM,
    Done,
    Forget,
    Message,
    Reading,
    Refused,
    Resolve,
    Serve,
    Share,
    Started,
    Starved,
    Task,
)
from loaderd.protocol.parcel import ParcelWriter, from_parcel_bytes, read_parcel
from loaderd.protocol.requests import Bundle, DiskCacheSettings, Report, add_traffic
from loaderd.read.cache.decoded import DecodedCache
from loaderd.read.resources import Resources
from loaderd.read.stores import open_stores
from loaderd.storage.confinement import is_confined
from loaderd.system.descriptors import closing_fd
from loaderd.system.mapping import create_memfd, map_file
from loaderd.system.shortage import shortage_behind
from loaderd.worker.indexer import resolve
from loaderd.worker.memory_growth import MemoryGrowth
from loaderd.worker.slot_filling import SlotFiller

SLOT_SPARE_BYTES = 16 * 2**10  # for the manifest and small fields
_NO_MEMORY = np.zeros(0, np.uint8)


@dataclass
class _ServedJob:
    """What a worker keeps for one job: what fills its slots, and those that it has mapped."""

    filler: SlotFiller
    slots: dict[int, tuple[int, np.ndarray]] = field(default_factory=dict)  # each with the serial of its memory


_Planned = tuple[_ServedJob, Bundle, BatchPlan] | Exception


class Worker:
    """Answers the daemon's messages on `channel`, with one reply for each task, in order.

    `number` is its worker id. `code` is None unless it was forked from a trainer to run user code. `disk_cache` is
    a shared daemon's, whose clients may not choose where it writes.
    """

    def __init__(
        self, channel: Channel, number: int, code: UserCode | None, disk_cache: DiskCacheSettings | None = None
    ) -> None:
        self._channel, self._number, self._code, self._disk_cache = channel, number, code, disk_cache
        self._resources = Resources.for_worker()
        self._next_job_fds = ExitStack()  # open only while that job is set up
        self._next_resources = self._resources
        self._jobs: dict[int, _ServedJob | Exception] = {}  # an error, if its settings were unusable
        self._queue: deque[tuple[Task, _Planned]] = deque()
        self._is_retiring = self._is_stopping = False

    def run(self) -> None:
        """Serve until the channel closes. Waiting messages come before queued tasks, so that reads start early."""
        with suppress(EOFError, ConnectionError):
            self._channel.send(Started(os.getpid()))
            while not (self._is_retiring or self._is_stopping):
                if received := self._receive():
                    with closing_fd(received[1]):
                        self._handle(*received)
                else:
                    self._fill(*self._queue.popleft())
            while True:  # leaving with tasks unread would reset the connection, and could lose the last reply
                self._channel.receive()

    def stop(self) -> None:
        """Make `run` return after the current batch. Safe to call from a signal handler.

        User code is not interrupted: it may hold a lock that the trainer shares.
        """
        self._is_stopping = True
        for job in self._jobs.values():
            if isinstance(job, _ServedJob):
                job.filler.is_ending = True
        self._channel.socket.shutdown(socket.SHUT_RD)  # an exception could land in a finalizer, and be lost

    def _receive(self) -> tuple[Message, int | None] | None:
        """Return the next message, or None if there is none yet but there is a task to fill."""
        try:
            return self._channel.receive(wait=not self._queue)
        except BlockingIOError:
            return None

    def _handle(self, message: Message, fd: int | None) -> None:
        match message:
            case Task():
                self._queue.append((message, self._plan(message, fd)))
            case Share() if fd is not None:
                self._attach_shared_memory(message, fd)
            case Serve():
                with self._next_job_fds:
                    resources, self._next_resources = self._next_resources, self._resources
                    self._jobs[message.job] = self._open_job(message, fd, resources)
            case Forget():
                del self._jobs[message.job]
                self._resources.close_files()
                gc.collect()  # a reader holds cycles, and with them the job's index and slots
            case Resolve() if fd is not None:
                resolve(self._channel, fd, trace_crashes=message.traces_crashes)

    def _attach_shared_memory(self, share: Share, fd: int) -> None:
        """Keep a shuffle buffer or decoded cache for the job that the next `Serve` names."""
        with suppress(OSError):  # addresses or descriptors are short, and the job can do without
            if share.is_shuffle_buffer:
                self._next_job_fds.callback(os.close, kept := os.dup(fd))
                self._next_resources = replace(self._next_resources, shuffle_buffer_fd=kept)
            else:
                self._next_resources = replace(self._next_resources, cache=DecodedCache(fd, share.limit))

    def _open_job(self, serve: Serve, index_fd: int | None, resources: Resources) -> _ServedJob | Exception:
        try:
            settings = from_parcel_bytes(serve.settings)
            index = None if index_fd is None else read_parcel(map_file(index_fd))
            growth = MemoryGrowth(settings.max_growth) if self._code and settings.max_growth else None
            disk_cache = self._disk_cache if is_confined() else settings.disk_cache
            resources = replace(resources, stores=open_stores(index, disk_cache, serve.timeout_s))
            maker = BatchMaker(settings, index, self._code, resources, self._number)
            tells_traffic = bool(settings.disk_cache or (index and index.buckets))  # the first release has neither
            return _ServedJob(SlotFiller(maker, self._code, growth, tells_traffic=tells_traffic))
        except Exception as error:
            return error  # other jobs' batches depend on this worker

    def _plan(self, task: Task, slot_fd: int | None) -> _Planned:
        """Map a task's slot and start its reads. An error is returned, to be reported in the task's turn."""
        if isinstance(job := self._jobs[task.job], Exception):
            return job
        try:
            if job.slots.get(task.slot, (None,))[0] != task.serial:
                job.slots[task.slot] = task.serial, _NO_MEMORY if slot_fd is None else map_file(slot_fd, writable=True)
            bundle = Bundle.from_bytes(task.request)
            if task.traces_crashes and len(bundle.requests) > 1:
                raise DaemonError("a crash is traced one batch at a time")  # the client then asks for them singly
            return job, bundle, job.filler.maker.fetcher.plan(bundle, read_ahead=not task.traces_crashes)
        except Exception as error:
            return error

    def _fill(self, task: Task, planned: _Planned) -> None:
        """Make a task's batches in its slot, and reply. A slot that is too small is replaced by a larger one."""
        if isinstance(planned, Exception):
            self._refuse(planned)
            return
        (job, bundle, plan), replacement = planned, list[int]()

        def enlarge(size: int) -> np.ndarray:
            with closing_fd(fd := create_memfd(int(size * SLOT_HEADROOM) + SLOT_SPARE_BYTES)):
                memory = map_file(fd, writable=True)
                replacement.append(os.dup(fd))
            if len(replacement) > 1:  # only now: after a failure, the writer goes on in the memory that it had
                os.close(replacement.pop(0))
            return memory

        try:
            writer = ParcelWriter(job.slots[task.slot][1], enlarge)
            reports = job.filler.fill(bundle, plan, writer, self._trace if task.traces_crashes else None)
        except Exception as error:
            self._refuse(error)
        else:
            if replacement:
                job.slots[task.slot] = task.serial + 1, writer.memory
            self._is_retiring = job.filler.is_ending and not self._is_stopping
            self._channel.send(_done(reports, is_retiring=self._is_retiring), *replacement)
        finally:
            for fd in replacement:
                os.close(fd)

    def _refuse(self, error: Exception) -> None:
        shortage = shortage_behind(error, "a batch cannot be made")
        self._channel.send(Starved(str(shortage)) if shortage else Refused(error_to_wire(error)))

    def _trace(self, what: str, position: int) -> None:
        self._channel.send(Reading(what, position))


def _done(reports: list[Report], *, is_retiring: bool) -> Done:
    """Sum up a task's reports for the daemon."""
    samples, disk_s, decode_s, transform_s, *_, traffics, _ = zip(*reports, strict=True)
    traffic: dict[str, float] = {}
    for each in filter(None, traffics):
        add_traffic(traffic, each)
    return Done(sum(samples), [sum(disk_s), sum(decode_s), sum(transform_s)], is_retiring, traffic)
