"""Decides which worker fills which slot. It takes events and returns actions, with no socket or clock inside.

From `submit` until a `Return`, a slot has exactly one owner: its job's queue, or one worker.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from statistics import median_low

# One task is being filled, one is being prefetched, and one is on its way to the worker.
WORKER_DEPTH = 3
DEATHS_FOR_BLAME = 3  # the first death shows that there is a problem; two more show which sample it is
DEATHS_LIMIT = 10  # of one task, without the same culprit twice in a row
ANY_WORKER = -1
OWN_COSTS_KEPT, ALL_COSTS_KEPT = 15, 63
SIMILAR_COSTS = 2  # timings on a busy machine cannot tell costs within this factor apart


@dataclass(frozen=True)
class Culprit:
    """What a worker last said it was working on before it died, and that sample's position or -1."""

    what: str
    position: int


@dataclass(eq=False)
class Work:
    """One request to fill one slot. It keeps the history of the workers that died on it."""

    job: int
    slot: int
    request: bytes
    worker_number: int = ANY_WORKER
    deaths: list[Culprit | None] = field(default_factory=list)
    traces_crashes: bool = False  # a worker died holding it, so the next one reports each step
    is_cancelled: bool = False


class Outcome(Enum):
    """Why a slot goes back to its client."""

    ANSWERED = auto()  # by its worker, with a batch or an error
    CANCELLED = auto()
    FATAL = auto()  # it keeps killing workers, or cannot be redone


@dataclass(frozen=True)
class Dispatch:
    """Action: send this work to this worker."""

    worker: int
    work: Work
    is_new_job: bool  # the worker must be told of the job


@dataclass(frozen=True)
class Return:
    """Action: give this work's slot back to its client."""

    work: Work
    outcome: Outcome


@dataclass(frozen=True)
class Release:
    """Action: tell the worker to forget a job that has ended."""

    worker: int
    job: int


Action = Dispatch | Return | Release


@dataclass
class _Job:
    """A job's queue of work, and the worker time that it has been charged for fair sharing."""

    pool: int | None = None
    is_redoable: bool = True
    waiting: deque[Work] = field(default_factory=deque)
    slots: set[int] = field(default_factory=set)
    served_s: float = 0.0
    # The zeros keep its first tasks, which load libraries and open files, from counting as usual.
    costs_s: deque[float] = field(default_factory=lambda: deque([0.0, 0.0], OWN_COSTS_KEPT))
    last_charge_s: float = 0.0

    @property
    def promised_s(self) -> float:
        """The worker time charged to this job, plus an estimate for the tasks that workers now hold.

        Without the estimate a job would get its whole ring at once, and then starve.
        """
        return self.served_s + self.last_charge_s * (len(self.slots) - len(self.waiting))


@dataclass
class _Worker:
    """The tasks that a worker holds, oldest first, and the jobs that it has been told of."""

    pool: int
    number: int
    tasks: deque[Work] = field(default_factory=deque)
    jobs: set[int] = field(default_factory=set)


class Scheduler:
    """Assigns work to the least loaded worker of its job's pool, and shares worker time fairly among jobs.

    Jobs, workers and pools are plain numbers here. The caller must carry out the actions that a method returns.
    """

    def __init__(self) -> None:
        self._jobs: dict[int, _Job] = {}
        self._workers: dict[int, _Worker] = {}
        self._costs_s: deque[float] = deque(maxlen=ALL_COSTS_KEPT)
        self._level_s = 0.0  # the most that any job had been promised when its turn came

    def open_job(self, job: int) -> None:
        self._jobs[job] = _Job()

    def assign_pool(self, job: int, pool: int | None, *, is_redoable: bool = True) -> list[Action]:
        """Choose the pool whose workers serve a job. With None its work waits.

        Unless `is_redoable`, the work that a dead worker held fails instead of going to another.
        """
        self._jobs[job].pool, self._jobs[job].is_redoable = pool, is_redoable
        return self._dispatch()

    def close_job(self, job: int) -> list[Action]:
        """Drop a job and its queue. Each worker is released from it once it holds none of its tasks."""
        del self._jobs[job]
        return [action for worker in self._workers for action in self._release(worker)]

    def holds(self, job: int, slot: int) -> bool:
        """Whether the slot has been submitted and not yet returned."""
        return slot in self._jobs[job].slots

    def pending(self, job: int) -> int:
        """Count the job's slots that have been submitted and not yet returned."""
        return len(self._jobs[job].slots)

    def submit(self, work: Work) -> list[Action]:
        """Queue work for its job, and dispatch whatever workers have room for."""
        job = self._jobs[work.job]
        assert work.slot not in job.slots, f"slot {work.slot} of job {work.job} was submitted twice"
        if not job.waiting:  # time that a job did not ask for is no credit against the others
            job.served_s += max(0.0, self._level_s - job.promised_s)
        job.slots.add(work.slot)
        job.waiting.append(work)
        return self._dispatch()

    def cancel(self, job: int) -> list[Action]:
        """Return a job's queued slots as cancelled. Slots that workers hold come back when those are done with them."""
        for worker in self._workers.values():
            for work in worker.tasks:
                work.is_cancelled |= work.job == job
        waiting, self._jobs[job].waiting = self._jobs[job].waiting, deque()
        return [self._return(work, Outcome.CANCELLED) for work in waiting]

    def add_worker(self, worker: int, pool: int, number: int) -> list[Action]:
        self._workers[worker] = _Worker(pool, number)
        return self._dispatch()

    def current(self, worker: int) -> Work | None:
        """Return the task that a worker is on, which is its oldest, or None if it is idle or unknown."""
        return next(iter(self._workers[worker].tasks), None) if worker in self._workers else None

    def answered(self, worker: int, busy_s: float, samples: int = 1, *, is_last: bool = False) -> list[Action]:
        """Return the slot of a worker's oldest task, charge its job for the time, and dispatch more work.

        With `is_last` the worker is retiring and will not touch its other tasks, so they are requeued.
        """
        work, actions = self._workers[worker].tasks.popleft(), list[Action]()
        if work.job in self._jobs:
            self._charge(self._jobs[work.job], busy_s, max(samples, 1))
            actions.append(self._return(work, Outcome.ANSWERED))
        actions += self._requeue(self._workers.pop(worker)) if is_last else self._release(worker)
        return actions + self._dispatch()

    def worker_died(self, worker: int, culprit: Culprit | None) -> list[Action]:
        """Requeue a dead worker's tasks with crash tracing on. Fail any that keeps killing or cannot be redone.

        Call it only once the worker is known to be dead: until then it could still write to its slots.
        """
        if (dead := self._workers.pop(worker, None)) is None:
            return []
        for work in dead.tasks:
            work.traces_crashes = True  # even prefetching can crash
        if dead.tasks:
            dead.tasks[0].deaths.append(culprit)
        return self._requeue(dead) + self._dispatch()

    def check(self) -> None:
        """Assert the invariants from scratch: each slot has one owner, and no work waits that a worker could take."""
        held = [work for worker in self._workers.values() for work in worker.tasks]
        for number, job in self._jobs.items():
            owned = [work.slot for work in (*job.waiting, *held) if work.job == number]
            assert sorted(owned) == sorted(job.slots), f"job {number} owns {owned}, but its books say {job.slots}"
            assert not any(self._choose_worker(job, work) is not None for work in job.waiting), "work is left waiting"
        for worker in self._workers.values():
            busy_with = {work.job for work in worker.tasks}
            assert len(worker.tasks) <= WORKER_DEPTH
            assert busy_with <= worker.jobs <= busy_with | self._jobs.keys()

    def _charge(self, job: _Job, busy_s: float, samples: int) -> None:
        """Charge a job for one task, at the cost that its samples usually have.

        The usual cost counts because a preempted worker is not the job's fault, and similar jobs pay the same. The
        price is for a sample, not a task: equal jobs bundle their batches into tasks of unequal sizes.
        """
        job.costs_s.append(latest := busy_s / samples)
        self._costs_s.append(latest)
        own, usual = median_low(job.costs_s), median_low(self._costs_s)
        if latest < own / SIMILAR_COSTS:  # preemption only adds time, so this is real: a cache has got warm
            own = latest
        job.last_charge_s = samples * (usual if usual / SIMILAR_COSTS <= own <= usual * SIMILAR_COSTS else own)
        job.served_s += job.last_charge_s

    def _requeue(self, worker: _Worker) -> list[Action]:
        """Put a departed worker's tasks at the front of their queues, or return those that are cancelled or fatal."""
        actions: list[Action] = []
        for work in reversed(worker.tasks):
            if (job := self._jobs.get(work.job)) is None:
                continue
            if work.is_cancelled:
                actions.append(self._return(work, Outcome.CANCELLED))
            elif not job.is_redoable or _is_fatal(work.deaths):
                actions.append(self._return(work, Outcome.FATAL))
            else:
                job.waiting.appendleft(work)
        return actions

    def _release(self, worker: int) -> list[Action]:
        if (own := self._workers[worker]).jobs <= self._jobs.keys():
            return []
        ended = own.jobs - self._jobs.keys() - {work.job for work in own.tasks}
        own.jobs -= ended
        return [Release(worker, job) for job in sorted(ended)]

    def _return(self, work: Work, outcome: Outcome) -> Return:
        self._jobs[work.job].slots.remove(work.slot)
        return Return(work, outcome)

    def _dispatch(self) -> list[Action]:
        actions: list[Action] = []
        while choice := self._choose():
            worker, work = choice
            own, job = self._workers[worker], self._jobs[work.job]
            actions.append(Dispatch(worker, work, work.job not in own.jobs))
            self._level_s = max(self._level_s, job.promised_s)
            job.waiting.remove(work)
            own.tasks.append(work)
            own.jobs.add(work.job)
        return actions

    def _choose(self) -> tuple[int, Work] | None:
        """Pick the next work and its worker. The job that has had the least of the workers' time goes first."""
        jobs = [job for job in self._jobs.values() if job.waiting]
        for job in sorted(jobs, key=lambda job: job.promised_s) if len(jobs) > 1 else jobs:
            for work in job.waiting:
                if (worker := self._choose_worker(job, work)) is not None:
                    return worker, work
                if work.worker_number == ANY_WORKER:
                    break
        return None

    def _choose_worker(self, job: _Job, work: Work) -> int | None:
        loads = [
            (len(worker.tasks), identity)
            for identity, worker in self._workers.items()
            if worker.pool == job.pool
            and len(worker.tasks) < WORKER_DEPTH
            and work.worker_number in (ANY_WORKER, worker.number)
        ]
        return min(loads)[1] if loads else None


def _is_fatal(deaths: list[Culprit | None]) -> bool:
    """Whether to give up on a task: enough workers died on it and the last two on the same thing, or too many died."""
    is_proven = len(deaths) >= DEATHS_FOR_BLAME and deaths[-1] is not None and deaths[-1] == deaths[-2]
    return is_proven or len(deaths) >= DEATHS_LIMIT
