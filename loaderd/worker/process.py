"""A worker's main loop: take tasks from the daemon, prefetch the data of all of them, and fill their slots in order."""

from __future__ import annotations

import gc
import os
import socket
import sys
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from loaderd.batch.fetchers import BatchPlan
from loaderd.batch.maker import BatchMaker
from loaderd.batch.pickling import Pickled
from loaderd.batch.user_code import UserCode
from loaderd.errors import error_to_wire
from loaderd.protocol.channel import Channel
from loaderd.protocol.messages import (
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
from loaderd.protocol.requests import Report, Request
from loaderd.read.cache.decoded import DecodedCache
from loaderd.read.resources import Resources
from loaderd.read.sinks import SlotSink
from loaderd.system.descriptors import closing_fd
from loaderd.system.mapping import create_memfd, map_file
from loaderd.system.shortage import shortage_behind
from loaderd.worker.indexer import resolve
from loaderd.worker.memory_growth import MemoryGrowth

SLOT_HEADROOM = 1.125  # batches vary a little, and the next one should fit too
SLOT_SPARE_BYTES = 16 * 2**10  # for the manifest and small fields
_NO_MEMORY = np.zeros(0, np.uint8)


@dataclass
class _ServedJob:
    """What a worker keeps for one job: its batch maker, and the slots that it has mapped."""

    maker: BatchMaker
    slots: dict[int, tuple[int, np.ndarray]] = field(default_factory=dict)  # each with the serial of its memory


class Worker:
    """Answers the daemon's messages on `channel`, with one reply for each task, in order.

    `number` is its worker id. `code` is None unless it was forked from a trainer to run user code.
    """

    def __init__(self, channel: Channel, number: int, code: UserCode | None) -> None:
        self._channel, self._number, self._code = channel, number, code
        self._resources = Resources.for_worker()
        self._next_job_fds = ExitStack()  # open only while that job is set up
        self._next_resources = self._resources
        self._jobs: dict[int, _ServedJob | Exception] = {}  # an error, if its settings were unusable
        self._queue: deque[tuple[Task, tuple[_ServedJob, BatchPlan] | Exception]] = deque()
        self._growth: MemoryGrowth | None = None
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
            if self._code and settings.max_growth:
                self._growth = MemoryGrowth(settings.max_growth)
            return _ServedJob(BatchMaker(settings, index, self._code, resources, self._number))
        except Exception as error:
            return error  # other jobs' batches depend on this worker

    def _plan(self, task: Task, slot_fd: int | None) -> tuple[_ServedJob, BatchPlan] | Exception:
        """Map a task's slot and start its reads. An error is returned, to be reported in the task's turn."""
        if isinstance(job := self._jobs[task.job], Exception):
            return job
        try:
            if job.slots.get(task.slot, (None,))[0] != task.serial:
                job.slots[task.slot] = task.serial, _NO_MEMORY if slot_fd is None else map_file(slot_fd, writable=True)
            return job, job.maker.fetcher.plan(Request.from_bytes(task.request), read_ahead=not task.traces_crashes)
        except Exception as error:
            return error

    def _fill(self, task: Task, planned: tuple[_ServedJob, BatchPlan] | Exception) -> None:
        """Make a task's batch in its slot, and reply. A slot that is too small is replaced by a larger one."""
        if isinstance(planned, Exception):
            self._refuse(planned)
            return
        (job, plan), replacement = planned, list[int]()

        def enlarge(size: int) -> np.ndarray:
            while replacement:
                os.close(replacement.pop())
            replacement.append(create_memfd(int(size * SLOT_HEADROOM) + SLOT_SPARE_BYTES))
            return map_file(replacement[0], writable=True)

        try:
            writer = ParcelWriter(job.slots[task.slot][1], enlarge)
            report = self._write(job, task, plan, writer)
        except Exception as error:
            self._refuse(error)
        else:
            if replacement:
                job.slots[task.slot] = task.serial + 1, writer.memory
            done = Done(report.samples, [report.disk_s, report.decode_s, report.transform_s], self._is_retiring)
            self._channel.send(done, *replacement)
        finally:
            for fd in replacement:
                os.close(fd)

    def _write(self, job: _ServedJob, task: Task, plan: BatchPlan, writer: ParcelWriter) -> Report:
        """Write the batch and its report into the slot. User code's exception takes the batch's place."""
        sink, trace = SlotSink(writer), self._trace if task.traces_crashes else None
        if self._code is None:
            batch, report = job.maker.make(plan, sink, trace)
        else:
            try:
                batch, report = job.maker.make(plan, sink, trace)
                batch, report = Pickled.of(batch, sink), report._replace(bytes_used=sink.nbytes)
            except Exception as error:
                batch, report = Pickled.of_error(error), plan.stats.report(0, 0)
            self._watch_growth(report, self._code)
            for stream in (sys.stdout, sys.stderr):  # a worker that is killed would lose the user's prints
                with suppress(AttributeError, OSError, ValueError):
                    stream.flush()
        writer.finish([batch, list(report)])
        return report

    def _watch_growth(self, report: Report, code: UserCode) -> None:
        if self._growth and (grown := self._growth.after_batch(report.samples)):
            self._is_retiring = not code.is_stream
            action = "Such workers are replaced" if self._is_retiring else "An iterable's worker cannot be replaced"
            report.warnings.append(("growth", f"{grown}. {action}; max_worker_growth= sets the limit."))

    def _refuse(self, error: Exception) -> None:
        shortage = shortage_behind(error, "a batch cannot be made")
        self._channel.send(Starved(str(shortage)) if shortage else Refused(error_to_wire(error)))

    def _trace(self, what: str, position: int) -> None:
        self._channel.send(Reading(what, position))
