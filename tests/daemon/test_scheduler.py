"""The scheduler against a model that knows only the actions it was given."""

import random
from collections import Counter, deque
from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from loaderd.daemon.scheduler import (
    ANY_WORKER,
    DEATHS_FOR_BLAME,
    DEATHS_LIMIT,
    WORKER_DEPTH,
    Culprit,
    Dispatch,
    Outcome,
    Release,
    Return,
    Scheduler,
    Work,
)

pools, picks = st.integers(0, 1), st.integers(0, 7)


def pick(among, number):
    return list(among)[number % len(among)]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scheduler, self.names = Scheduler(), count()
        self.jobs = {}  # each with its pool, and whether it is redoable
        self.workers = {}  # each with its pool and number
        self.tasks, self.told = {}, {}  # by worker
        self.owed, self.cancelled = set(), set()

    def apply(self, actions):
        for action in actions:
            match action:
                case Dispatch(worker, work, is_new_job):
                    assert work in self.owed and work not in self.cancelled and not self.is_held(work)
                    assert self.workers[worker][0] == self.jobs[work.job][0]
                    assert work.worker_number in (ANY_WORKER, self.workers[worker][1])
                    assert is_new_job == (work.job not in self.told[worker])
                    self.told[worker].add(work.job)
                    self.tasks[worker].append(work)
                case Return(work, outcome):
                    assert not self.is_held(work), "a slot went back while a worker could write to it"
                    assert outcome is not Outcome.CANCELLED or work in self.cancelled
                    if outcome is Outcome.FATAL:
                        assert not self.jobs[work.job][1] or len(work.deaths) >= DEATHS_FOR_BLAME
                    self.owed.remove(work)
                case Release(worker, job):
                    assert job not in self.jobs and all(work.job != job for work in self.tasks[worker])
                    self.told[worker].remove(job)

    def is_held(self, work):
        return any(work in tasks for tasks in self.tasks.values())

    def forget_worker(self, worker):
        del self.workers[worker], self.tasks[worker], self.told[worker]

    @initialize()
    def begin(self):
        self.open_job(0, True)
        self.add_worker(0, 0)

    @rule(pool=pools, is_redoable=st.booleans())
    def open_job(self, pool, is_redoable):
        self.scheduler.open_job(job := next(self.names))
        self.jobs[job] = pool, is_redoable
        self.apply(self.scheduler.assign_pool(job, pool, is_redoable=is_redoable))

    @precondition(lambda self: self.jobs)
    @rule(which=picks, pool=st.none() | pools)
    def move_job(self, which, pool):
        self.jobs[job := pick(self.jobs, which)] = pool, True
        self.apply(self.scheduler.assign_pool(job, pool))

    @precondition(lambda self: self.jobs)
    @rule(which=picks)
    def close_job(self, which):
        del self.jobs[job := pick(self.jobs, which)]
        self.owed = {work for work in self.owed if work.job != job}
        self.apply(self.scheduler.close_job(job))

    @precondition(lambda self: self.jobs)
    @rule(which=picks, slots=st.sets(picks, min_size=1), number=st.sampled_from([ANY_WORKER, ANY_WORKER, 0, 1]))
    def submit(self, which, slots, number):
        job = pick(self.jobs, which)
        for slot in slots - {work.slot for work in self.owed if work.job == job}:
            self.owed.add(work := Work(job, slot, b"", number))
            self.apply(self.scheduler.submit(work))

    @precondition(lambda self: self.jobs)
    @rule(which=picks)
    def cancel(self, which):
        job = pick(self.jobs, which)
        self.cancelled |= {work for work in self.owed if work.job == job}
        self.apply(self.scheduler.cancel(job))
        assert all(self.is_held(work) for work in self.owed if work.job == job)

    @rule(pool=pools, number=st.integers(0, 1))
    def add_worker(self, pool, number):
        worker = next(self.names)
        self.workers[worker], self.tasks[worker], self.told[worker] = (pool, number), deque(), set()
        self.apply(self.scheduler.add_worker(worker, pool, number))

    @precondition(lambda self: any(self.tasks.values()))
    @rule(which=picks, busy_s=st.floats(0, 1), is_last=st.booleans())
    def answer(self, which, busy_s, is_last):
        worker = pick([worker for worker, tasks in self.tasks.items() if tasks], which)
        assert self.scheduler.current(worker) is (work := self.tasks[worker].popleft())
        if is_last:
            self.forget_worker(worker)
        self.apply(self.scheduler.answered(worker, busy_s, is_last=is_last))
        assert work not in self.owed

    @precondition(lambda self: self.workers)
    @rule(which=picks, culprit=st.sampled_from([None, Culprit("a", 0), Culprit("b", 1)]))
    def replace_worker(self, which, culprit):
        place = self.workers[worker := pick(self.workers, which)]
        self.forget_worker(worker)
        self.apply(self.scheduler.worker_died(worker, culprit))
        self.add_worker(*place)

    @invariant()
    def books_agree(self):
        self.scheduler.check()
        for job in self.jobs:
            owed = [work for work in self.owed if work.job == job]
            assert self.scheduler.pending(job) == len(owed)
            assert all(self.scheduler.holds(job, work.slot) and len(work.deaths) < DEATHS_LIMIT for work in owed)
        for worker, told in self.told.items():
            assert told <= self.jobs.keys() | {work.job for work in self.tasks[worker]}, "a worker keeps an ended job"

    def teardown(self):
        """With enough workers, every slot comes back."""
        for job in range(len(self.jobs)):
            self.move_job(job, 0)
        self.add_worker(0, 0)
        self.add_worker(0, 1)
        while any(self.tasks.values()):
            self.answer(0, 0.1, False)
        assert not self.owed


TestScheduler = Machine.TestCase
TestScheduler.settings = settings(max_examples=40, stateful_step_count=50)


def serve_hungry_jobs(scheduler, costs, answers, delay=lambda: 0, samples=None):
    """Each job submits a slot again as soon as it is back. Returns the time that each got of worker 0."""
    served = Counter()
    for job in costs:
        for slot in range(2 * WORKER_DEPTH):
            if not scheduler.holds(job, slot):
                scheduler.submit(Work(job, slot, b""))
    for _ in range(answers):
        work = scheduler.current(0)
        served[work.job] += costs[work.job]
        scheduler.answered(0, costs[work.job] + delay(), (samples or {}).get(work.job, 1))
        scheduler.submit(Work(work.job, work.slot, b""))
    return served


def with_jobs(count):
    scheduler = Scheduler()
    scheduler.add_worker(0, 0, 0)
    for job in range(count):
        scheduler.open_job(job)
        scheduler.assign_pool(job, 0)
    return scheduler


def test_jobs_get_equal_time_whatever_their_batches_cost_and_whenever_they_came():
    serve_hungry_jobs(scheduler := with_jobs(3), {0: 1.0}, 1000)
    served = serve_hungry_jobs(scheduler, {0: 1.0, 1: 1.0, 2: 5.0}, 1000)
    assert len(served) == 3 and max(served.values()) < 1.1 * min(served.values())


def test_equal_jobs_get_equal_samples_however_many_each_of_their_tasks_holds():
    sizes = {0: 100, 1: 140, 2: 180}
    served = serve_hungry_jobs(with_jobs(3), sizes, 600, samples=sizes)
    assert len(served) == 3 and max(served.values()) < 1.05 * min(served.values())


def test_equal_jobs_take_turns_and_not_runs_of_tasks():
    serve_hungry_jobs(scheduler := with_jobs(8), costs := dict.fromkeys(range(8), 1.0), 200)
    assert [len(serve_hungry_jobs(scheduler, costs, 8)) for _ in range(10)] == [8] * 10


def test_a_job_whose_samples_got_cheap_does_not_go_on_paying_the_old_price():
    serve_hungry_jobs(scheduler := with_jobs(2), {0: 1.0, 1: 1.0}, 100)
    served = serve_hungry_jobs(scheduler, {0: 1.0, 1: 1.0}, 200, samples={0: 50})
    assert len(served) == 2 and max(served.values()) < 1.2 * min(served.values())


def test_a_job_owes_newcomers_nothing_for_time_that_nobody_else_wanted():
    scheduler = with_jobs(3)
    scheduler.add_worker(1, 0, 1)
    scheduler.submit(Work(0, 0, b"", worker_number=1))  # a slow job, whose one task is never answered
    for slot in range(2 * WORKER_DEPTH):
        scheduler.submit(Work(1, slot, b""))
    serve_hungry_jobs(scheduler, {1: 1.0}, 500)
    served = serve_hungry_jobs(scheduler, {1: 1.0, 2: 1.0}, 200)
    assert len(served) == 2 and max(served.values()) < 1.2 * min(served.values())


def test_a_job_does_not_pay_for_the_time_that_its_worker_was_preempted():
    chance = random.Random(0)

    def delay():
        return chance.uniform(0, 2) + 50 * (chance.random() < 0.05)

    served = serve_hungry_jobs(with_jobs(8), dict.fromkeys(range(8), 1.0), 600, delay)
    assert len(served) == 8 and max(served.values()) < 1.2 * min(served.values())
