"""Carry out the scheduler's actions on real workers, and turn what happens to those into its events."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from loaderd.daemon.job import Job
from loaderd.daemon.pool import OUT_OF_MEMORY, START_ATTEMPTS, Pool, WorkerHandle
from loaderd.daemon.scheduler import Action, Culprit, Dispatch, Outcome, Release, Return, Scheduler, Work
from loaderd.errors import DaemonError, DataError, LoaderError, ShortageError, error_to_wire, printable
from loaderd.protocol import messages as m
from loaderd.system.processes import state_of
from loaderd.system.shortage import NO_MEMORY
from loaderd.system.usage import resident_bytes

COMMON_POOL = -1  # the scheduler's name for the clean workers, whichever fork server they come from
OVERDUE_S = 0.3  # a worker that has held a task for so long is looked at
STOPPED_CHECKS_LIMIT = 5  # checks and not seconds, so that suspending and resuming a whole job costs no worker
ENDED_JOB_TIMEOUT_S = 5.0  # for a batch that nobody waits for any more
BOOT_FAILURES_LIMIT = 20  # workers in a row that died before they had started

logger = logging.getLogger("loaderd")


@dataclass
class _RunningWorker:
    """A worker that has started, and what the supervisor has seen of its current task."""

    worker: WorkerHandle
    since: float = field(default_factory=time.monotonic)  # when its current task became its oldest
    culprit: Culprit | None = None
    is_retiring: bool = False
    is_evicted: bool = False  # it was ended so that another process can start
    stopped_checks: int = 0


class Supervisor:
    """Sends tasks to workers, turns their answers into replies to clients, and replaces workers that die or hang.

    It calls `reply` with each slot that goes back to its client, `on_grown` when a slot has got new memory, and
    `refuse` for a job whose workers cannot start.
    """

    def __init__(
        self,
        jobs: Mapping[int, Job],
        reply: Callable[[Job, m.Message], None],
        on_grown: Callable[[Job], None],
        refuse: Callable[[Job, DaemonError], None],
    ) -> None:
        self.scheduler = Scheduler()
        self._jobs, self._reply, self._on_grown, self._refuse = jobs, reply, on_grown, refuse
        self._missing: list[WorkerHandle] = []  # those that could not start, or were evicted
        self._start_failures: Counter[tuple[int, int]] = Counter()  # in a row, by pool and number
        self._running: dict[int, _RunningWorker] = {}
        self.samples = self.restarts = 0  # since the daemon began

    @property
    def size(self) -> int:
        """The number of running workers, in all pools."""
        return len(self._running)

    @property
    def missing_workers(self) -> int:
        """The number of workers that could not start or made room for an indexer, and wait to be started again."""
        return len(self._missing)

    def start_workers(self, pool: Pool, numbers: range) -> None:
        for number in numbers:
            pool.spawn(number, self)

    def start_missing_workers(self) -> None:
        missing, self._missing = self._missing, []
        for worker in missing:
            if worker.pool.is_alive:
                worker.pool.spawn(worker.number, self)

    def make_room_for_indexer(self) -> None:
        """End an idle worker, unless it is the last, so that an indexer can start. It then counts as missing."""
        common = {
            identity: running for identity, running in self._running.items() if not running.worker.pool.holds_user_code
        }
        idle = [running for identity, running in common.items() if self.scheduler.current(identity) is None]
        if idle and sum(not running.is_evicted for running in common.values()) > 1:
            idle[-1].is_evicted = True
            idle[-1].worker.end("made room for an indexer")

    def apply(self, actions: Iterable[Action], answer: m.Message | None = None, how: str = "") -> None:
        """Carry out the scheduler's actions by sending messages to workers and clients.

        `answer` is the worker's reply, or `how` the way it died, if one of those caused the actions.
        """
        for action in actions:
            match action:
                case Dispatch():
                    self._dispatch(action)
                case Release():
                    self._running[action.worker].worker.peer.send(m.Forget(action.job))
                case Return(work=work) if job := self._jobs.get(work.job):
                    self._reply(job, _reply_for(job, action, answer, how))

    def enforce_deadlines(self) -> None:
        """End each busy worker that has passed its job's timeout, stays stopped by a signal, or is a zombie."""
        now = time.monotonic()
        for identity, running in self._running.items():
            if (work := self.scheduler.current(identity)) is None:
                continue
            timeout = job.timeout_s if (job := self._jobs.get(work.job)) else ENDED_JOB_TIMEOUT_S
            state = state_of(running.worker.pid).letter if now - running.since > OVERDUE_S else "R"
            running.stopped_checks = running.stopped_checks + 1 if state == "T" else 0
            if timeout and now - running.since > timeout:
                running.worker.end(f"passed the timeout of {timeout:g} s")
            elif running.stopped_checks >= STOPPED_CHECKS_LIMIT:
                running.culprit = None  # its sample is not to blame
                running.worker.end("was stopped by a signal")
            elif state == "Z":  # dead without an EOF, since a child of its own holds its channel
                running.worker.end()

    def status(self) -> list[dict[str, Any]]:
        return [
            {
                "pid": running.worker.pid,
                "job": work.job if (work := self.scheduler.current(identity)) else None,
                "memory_bytes": resident_bytes(running.worker.pid),
            }
            for identity, running in self._running.items()
        ]

    def on_started(self, worker: WorkerHandle) -> None:
        self._running[worker.identity] = _RunningWorker(worker)
        del self._start_failures[worker.pool.identity, worker.number]
        pool = worker.pool.identity if worker.pool.holds_user_code else COMMON_POOL
        self.apply(self.scheduler.add_worker(worker.identity, pool, worker.number))

    def on_message(self, worker: WorkerHandle, message: m.Message, fd: int | None) -> None:
        """Handle a worker's answer to its oldest task, or note what it is reading under crash tracing."""
        running, work = self._running[worker.identity], self.scheduler.current(worker.identity)
        if isinstance(message, m.Reading):
            running.culprit = Culprit(message.what, message.position)
            return
        if work is None or not isinstance(message, m.Done | m.Refused | m.Starved):
            raise m.ProtocolError(f"a worker's {type(message).__name__} message out of turn")
        job = self._jobs.get(work.job)
        # The worker's own figure, where there is one: its answers may reach the daemon in bursts.
        busy_s = message.total_s if isinstance(message, m.Done) else time.monotonic() - running.since
        samples = message.samples if isinstance(message, m.Done) else 0
        running.since, running.culprit, running.stopped_checks = time.monotonic(), None, 0
        running.is_retiring = isinstance(message, m.Done) and message.retiring
        if job and isinstance(message, m.Done):
            job.stats.add_batch(message)
            self.samples += samples
            job.restarts += message.retiring
            if fd is not None:
                (slot := job.slots[work.slot]).replace(fd)
                job.peer.send(m.Buffer(work.slot, slot.serial), fd)
        actions = self.scheduler.answered(worker.identity, busy_s, samples, is_last=running.is_retiring)
        self.apply(actions, answer=message)
        if running.is_retiring:
            worker.end()
        if job and fd is not None:
            self._on_grown(job)

    def on_dead(self, worker: WorkerHandle, how: str) -> None:
        """Requeue a dead worker's tasks and replace it. A pool whose workers keep dying at startup is closed."""
        if worker.start_error:
            self._on_start_failure(worker, worker.start_error)
            return
        running = self._running.pop(worker.identity, None)
        worker.pool.boot_failures += running is None
        if running and not running.is_retiring:
            if worker.pool.is_alive:
                logger.warning("worker %s %s, and is replaced", worker.pid, how)
            self.restarts += 1
            for job in self._jobs.values():
                job.restarts += _serves(worker.pool, job)
            self.apply(self.scheduler.worker_died(worker.identity, running.culprit), how=how)
        if worker.pool.boot_failures > BOOT_FAILURES_LIMIT and worker.pool.is_alive:
            logger.error("workers keep dying before they have started")
            worker.pool.close()
        elif running and running.is_evicted:
            self._missing.append(worker)
        elif worker.pool.is_alive:
            worker.pool.spawn(worker.number, self)

    def _on_start_failure(self, worker: WorkerHandle, refusal: ShortageError) -> None:
        """Go on with the other workers until this one can start. Jobs that cannot are told why, if it takes long."""
        self._missing.append(worker)
        self._start_failures[place := (worker.pool.identity, worker.number)] += 1
        if self._start_failures[place] == 1:
            logger.warning("%s", refusal)
        if self._start_failures[place] >= START_ATTEMPTS:
            has_others = any(running.worker.pool is worker.pool for running in self._running.values())
            for job in self._jobs.values():
                if _serves(worker.pool, job) and (job.needs_every_worker or not has_others):
                    self._refuse(job, refusal)

    def _dispatch(self, dispatch: Dispatch) -> None:
        """Send a worker its Task, after the job's shared memory and index if it has not served that job yet."""
        running, work = self._running[dispatch.worker], dispatch.work
        job = self._jobs[work.job]
        if dispatch.is_new_job:
            for file in filter(None, (job.cache, job.shuffle_buffer)):
                running.worker.peer.send(m.Share(file is job.shuffle_buffer, file.size), file.fd)
            serve = m.Serve(job.number, job.request.settings, float(job.timeout_s))
            running.worker.peer.send(serve, job.index.fd if job.index else None)
        if self.scheduler.current(dispatch.worker) is work:
            running.since = time.monotonic()
        slot = job.slots[work.slot]
        running.worker.peer.send(m.Task(job.number, work.slot, slot.serial, work.request, work.traces_crashes), slot.fd)


def _serves(pool: Pool, job: Job) -> bool:
    return job.own_pool is pool if pool.holds_user_code else not job.own_pool


def _reply_for(job: Job, returned: Return, answer: m.Message | None, how: str) -> m.Message:
    """Build the Filled, Failed or Cancelled message that gives a slot back to its client."""
    work = returned.work
    if returned.outcome is Outcome.CANCELLED:
        return m.Cancelled(work.slot)
    if returned.outcome is Outcome.FATAL:
        culprit = work.deaths[-1] if work.deaths else None
        if how == OUT_OF_MEMORY:
            return _shortage_reply(work, f"a worker was killed{f' on {culprit.what}' if culprit else ''}: {NO_MEMORY}")
        position = culprit.position if culprit else m.NO_CULPRIT
        return m.Failed(work.slot, error_to_wire(_fatal_error(work, how)), position)
    if isinstance(answer, m.Refused):
        return m.Failed(work.slot, answer.error, m.NO_CULPRIT)
    if isinstance(answer, m.Starved):
        return _shortage_reply(work, answer.cause)
    return m.Filled(work.slot, job.slots[work.slot].serial, job.restarts)


def _shortage_reply(work: Work, cause: str) -> m.Failed:
    return m.Failed(work.slot, error_to_wire(ShortageError(printable(cause))), m.SHORTAGE)


def _fatal_error(work: Work, how: str) -> LoaderError:
    """Build the error for a task that was given up because its workers died."""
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
