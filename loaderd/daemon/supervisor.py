"""Carry out the scheduler's actions on real workers, and turn what happens to those into its events."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loaderd.daemon.job import Job
from loaderd.daemon.pool import OUT_OF_MEMORY, START_ATTEMPTS, Pool, WorkerHandle
from loaderd.daemon.scheduler import Action, Culprit, Dispatch, Outcome, Release, Return, Scheduler, Work
from loaderd.errors import DaemonError, DataError, LoaderError, ShortageError, error_to_wire, printable
from loaderd.protocol.messages import (
    NO_CULPRIT,
    SHORTAGE,
    Buffer,
    Cancelled,
    Done,
    Failed,
    Filled,
    Forget,
    Message,
    ProtocolError,
    Reading,
    Refused,
    Serve,
    Share,
    Starved,
    Task,
)
from loaderd.system.limits import resident_bytes
from loaderd.system.shortage import NO_MEMORY

COMMON_POOL = -1  # the scheduler's name for the clean workers, whichever fork server they come from
OVERDUE_S = 0.3  # a worker that has held a task for so long is looked at
HALTED_CHECKS_LIMIT = 5  # checks and not seconds, so that suspending and resuming a whole job costs no worker
ENDED_JOB_TIMEOUT_S = 5.0  # for a batch that nobody waits for any more
BOOT_FAILURES_LIMIT = 20  # workers in a row that died before they had started

logger = logging.getLogger("loaderd")


@dataclass
class _Member:
    worker: WorkerHandle
    since: float = field(default_factory=time.monotonic)  # when its current task became its oldest
    culprit: Culprit | None = None
    is_retiring: bool = False
    gives_way: bool = False  # it was ended so that another process can start
    halted_checks: int = 0


class Supervisor:
    def __init__(
        self,
        jobs: Mapping[int, Job],
        reply: Callable[[Job, Message], None],
        on_grown: Callable[[Job], None],
        refuse: Callable[[Job, DaemonError], None],
    ) -> None:
        self.scheduler = Scheduler()
        self._jobs, self._reply, self._on_grown, self._refuse = jobs, reply, on_grown, refuse
        self._vacancies: list[WorkerHandle] = []  # those that the machine could not start
        self._refusals: Counter[tuple[int, int]] = Counter()  # in a row, by pool and number
        self._members: dict[int, _Member] = {}
        self.samples = self.restarts = 0  # since the daemon began

    @property
    def size(self) -> int:
        return len(self._members)

    @property
    def vacancies(self) -> int:
        return len(self._vacancies)

    def staff(self, pool: Pool, count: int) -> None:
        for number in range(count):
            pool.spawn(number, self)

    def fill_vacancies(self) -> None:
        vacancies, self._vacancies = self._vacancies, []
        for worker in vacancies:
            if worker.pool.is_alive:
                worker.pool.spawn(worker.number, self)

    def give_way(self) -> None:
        """End an idle worker, unless it is the last, so that an indexer can start. It leaves a vacancy."""
        common = {
            identity: member for identity, member in self._members.items() if not member.worker.pool.holds_user_code
        }
        idle = [member for identity, member in common.items() if self.scheduler.current(identity) is None]
        if idle and sum(not member.gives_way for member in common.values()) > 1:
            idle[-1].gives_way = True
            idle[-1].worker.end("made room for an indexer")

    def act(self, actions: Iterable[Action], answer: Message | None = None, how: str = "") -> None:
        """`answer` is the worker's reply, or `how` the way it died, if one of those caused the actions."""
        for action in actions:
            match action:
                case Dispatch():
                    self._dispatch(action)
                case Release():
                    self._members[action.worker].worker.peer.send(Forget(action.job))
                case Return(work=work) if job := self._jobs.get(work.job):
                    self._reply(job, _reply_for(job, action, answer, how))

    def enforce_deadlines(self) -> None:
        now = time.monotonic()
        for identity, member in self._members.items():
            if (work := self.scheduler.current(identity)) is None:
                continue
            timeout = job.timeout_s if (job := self._jobs.get(work.job)) else ENDED_JOB_TIMEOUT_S
            state = _state_of(member.worker.pid) if now - member.since > OVERDUE_S else "R"
            member.halted_checks = member.halted_checks + 1 if state == "T" else 0
            if timeout and now - member.since > timeout:
                member.worker.end(f"passed the timeout of {timeout:g} s")
            elif member.halted_checks >= HALTED_CHECKS_LIMIT:
                member.culprit = None  # its sample is not to blame
                member.worker.end("was stopped by a signal")
            elif state == "Z":  # dead without an EOF, since a child of its own holds its channel
                member.worker.end()

    def status(self) -> list[dict[str, Any]]:
        return [
            {
                "pid": member.worker.pid,
                "job": work.job if (work := self.scheduler.current(identity)) else None,
                "memory_bytes": resident_bytes(member.worker.pid),
            }
            for identity, member in self._members.items()
        ]

    def on_started(self, worker: WorkerHandle) -> None:
        self._members[worker.identity] = _Member(worker)
        del self._refusals[worker.pool.identity, worker.number]
        pool = worker.pool.identity if worker.pool.holds_user_code else COMMON_POOL
        self.act(self.scheduler.add_worker(worker.identity, pool, worker.number))

    def on_message(self, worker: WorkerHandle, message: Message, fd: int | None) -> None:
        member, work = self._members[worker.identity], self.scheduler.current(worker.identity)
        if isinstance(message, Reading):
            member.culprit = Culprit(message.what, message.position)
            return
        if work is None or not isinstance(message, Done | Refused | Starved):
            raise ProtocolError(f"a worker's {type(message).__name__} message out of turn")
        job = self._jobs.get(work.job)
        # The worker's own figure, where there is one: its answers may reach the daemon in bursts.
        busy_s = sum(message.busy_s) if isinstance(message, Done) else time.monotonic() - member.since
        samples = message.samples if isinstance(message, Done) else 0
        member.since, member.culprit, member.halted_checks = time.monotonic(), None, 0
        member.is_retiring = isinstance(message, Done) and message.retiring
        if job and isinstance(message, Done):
            job.activity.add_batch(message)
            self.samples += samples
            job.restarts += message.retiring
            if fd is not None:
                (slot := job.slots[work.slot]).replace(fd)
                job.peer.send(Buffer(work.slot, slot.serial), fd)
        self.act(self.scheduler.answered(worker.identity, busy_s, samples, is_last=member.is_retiring), answer=message)
        if member.is_retiring:
            worker.end()
        if job and fd is not None:
            self._on_grown(job)

    def on_dead(self, worker: WorkerHandle, how: str) -> None:
        if worker.refusal:
            self._do_without(worker, worker.refusal)
            return
        member = self._members.pop(worker.identity, None)
        worker.pool.boot_failures += member is None
        if member and not member.is_retiring:
            if worker.pool.is_alive:
                logger.warning("worker %s %s, and is replaced", worker.pid, how)
            self.restarts += 1
            for job in self._jobs.values():
                job.restarts += _serves(worker.pool, job)
            self.act(self.scheduler.worker_died(worker.identity, member.culprit), how=how)
        if worker.pool.boot_failures > BOOT_FAILURES_LIMIT and worker.pool.is_alive:
            logger.error("workers keep dying before they have started")
            worker.pool.close()
        elif member and member.gives_way:
            self._vacancies.append(worker)
        elif worker.pool.is_alive:
            worker.pool.spawn(worker.number, self)

    def _do_without(self, worker: WorkerHandle, refusal: ShortageError) -> None:
        """Go on with the other workers until this one can start. Jobs that cannot are told why, if it takes long."""
        self._vacancies.append(worker)
        self._refusals[place := (worker.pool.identity, worker.number)] += 1
        if self._refusals[place] == 1:
            logger.warning("%s", refusal)
        if self._refusals[place] >= START_ATTEMPTS:
            has_others = any(member.worker.pool is worker.pool for member in self._members.values())
            for job in self._jobs.values():
                if _serves(worker.pool, job) and (job.needs_every_worker or not has_others):
                    self._refuse(job, refusal)

    def _dispatch(self, dispatch: Dispatch) -> None:
        member, work = self._members[dispatch.worker], dispatch.work
        job = self._jobs[work.job]
        if dispatch.is_jobs_first:
            for file in filter(None, (job.cache, job.window)):
                member.worker.peer.send(Share(file is job.window, file.size), file.fd)
            member.worker.peer.send(Serve(job.number, job.request.settings), job.index.fd if job.index else None)
        if self.scheduler.current(dispatch.worker) is work:
            member.since = time.monotonic()
        slot = job.slots[work.slot]
        member.worker.peer.send(Task(job.number, work.slot, slot.serial, work.request, work.is_careful), slot.fd)


def _serves(pool: Pool, job: Job) -> bool:
    return job.own_pool is pool if pool.holds_user_code else not job.own_pool


def _state_of(pid: int | None) -> str:
    """The letter that ps shows."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0].decode()
    except (OSError, IndexError):
        return ""


def _reply_for(job: Job, returned: Return, answer: Message | None, how: str) -> Message:
    work = returned.work
    if returned.outcome is Outcome.CANCELLED:
        return Cancelled(work.slot)
    if returned.outcome is Outcome.FATAL:
        culprit = work.deaths[-1] if work.deaths else None
        if how == OUT_OF_MEMORY:
            return _starved(work, f"a worker was killed{f' on {culprit.what}' if culprit else ''}: {NO_MEMORY}")
        return Failed(work.slot, error_to_wire(_fatal_error(work, how)), culprit.position if culprit else NO_CULPRIT)
    if isinstance(answer, Refused):
        return Failed(work.slot, answer.error, NO_CULPRIT)
    if isinstance(answer, Starved):
        return _starved(work, answer.cause)
    return Filled(work.slot, job.slots[work.slot].serial, job.restarts)


def _starved(work: Work, cause: str) -> Failed:
    return Failed(work.slot, error_to_wire(ShortageError(printable(cause))), SHORTAGE)


def _fatal_error(work: Work, how: str) -> LoaderError:
    if len(work.deaths) <= 1:
        return DaemonError(
            f"a worker {how}. An iterable's batches cannot be redone, so this pass cannot go on; "
            "num_workers=0 runs the iterable in this process."
        )
    if (culprit := work.deaths[-1]) is None:
        return DaemonError(f"{len(work.deaths)} workers in a row died while they made one batch; the last {how}")
    return DataError(
        culprit.what,
        f"{len(work.deaths)} workers in a row died on it; the last {how}",
        "Try it with num_workers=0, or pass on_error='skip'",
    )
