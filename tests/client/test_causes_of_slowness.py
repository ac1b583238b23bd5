"""The rules that find what slows a loop, on simulated runs whose cause is known."""

import math
import random
import re
import warnings
from dataclasses import dataclass, field

import pytest

from loaderd.protocol.requests import Report
from loaderd.system.usage import Usage
from loaderd_client.diagnosis import monitor
from loaderd_client.diagnosis.process_tree import ProcessTree, TreeUsage
from loaderd_client.diagnosis.recorder import StatsRecorder

KIB, MIB, GIB = 2**10, 2**20, 2**30
TRAINER = 100


def of(value, batch):
    return value(batch) if callable(value) else value


@dataclass
class Run:
    """A loop. Each figure is one batch's, and is a number or a function of the batch's number."""

    batches: int = 3000
    length: int | None = 1000
    step_s: object = 0.02
    wait_s: object = 0.0
    elsewhere_s: object = 0.0  # in other loops
    queued_s: object = 0.0
    disk_s: object = 0.0
    decode_s: object = 0.0
    transform_s: object = 0.0
    used: object = MIB
    from_storage: object = 0
    by_calls: object = 0
    written: object = 0
    trainer: object = GIB  # its whole memory
    workers: list = field(default_factory=list)  # and each of theirs
    copied: object = 0
    are_persistent: bool = True
    available: int = 16 * GIB
    is_export: bool = False
    is_asked: bool = True


@pytest.fixture
def diagnose(monkeypatch):
    """Returns the findings of a run by their cause, and checks that each was warned of once."""

    def diagnose(**figures):
        run, recorder = Run(**figures), StatsRecorder(judges_idle_loops=figures.get("is_asked", True))
        history, totals = (
            recorder.history,
            dict.fromkeys(("step_s", "wait_s", "elsewhere_s", "queued_s", "by_calls", "written"), 0),
        )
        history.pass_length, history.is_export, history.available_bytes = (
            run.length,
            run.is_export,
            lambda: run.available,
        )

        def sample(_):
            lap, age = (0, batch) if run.are_persistent else divmod(batch, run.length)
            processes = {
                TRAINER: Usage("python", of(run.trainer, batch), 0, 0, 0, 0, totals["by_calls"], totals["written"])
            }
            for place, memory in enumerate(run.workers, 1):
                processes[TRAINER + 100 * lap + place] = Usage("worker", of(memory, age), 0, 0, 0, 0, 0, 0)
            copied = {max(processes): of(run.copied, age)} if run.workers else {}
            return TreeUsage(
                totals["step_s"] + totals["wait_s"] + totals["elsewhere_s"],
                TRAINER,
                processes,
                copied,
                totals["queued_s"],
            )

        monkeypatch.setattr(ProcessTree, "sample", sample)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            for batch in range(run.batches):
                recorder.check()
                work = run.disk_s, run.decode_s, run.transform_s, run.from_storage, run.used
                recorder.add_report(Report(8, *(of(figure, batch) for figure in work), [], [], False))
                is_first = not batch % (run.length or run.batches)
                recorder.add_step(None if is_first else of(run.step_s, batch), of(run.wait_s, batch))
                totals |= {name: total + of(getattr(run, name), batch) for name, total in totals.items()}
        findings = recorder.stats().findings
        assert [str(warning.message) for warning in warned] == list(findings.values())
        assert all(warning.filename == __file__ for warning in warned) and len(history.snapshots) < 300
        return findings

    monkeypatch.setattr(monitor, "thread_time", lambda: 0)
    return diagnose


def rising(per_batch, start=GIB, until=math.inf):
    return lambda batch: int(start + per_batch * min(batch, until))


def saturating(size, batches):
    """A cache whose samples are drawn with replacement."""
    return lambda batch: int(GIB + size * (1 - math.exp(-batch / batches)))


def staged(*values, every=1000):
    return lambda batch: values[batch // every]


DECODING = {"wait_s": 0.05, "decode_s": 0.14}
COMPUTING = {"wait_s": 0.05, "transform_s": 0.14}
READING = {"wait_s": 0.05, "disk_s": 0.1, "transform_s": 0.04, "from_storage": MIB}
HEALTHY = {
    "steady": {},
    "a warm-up": {"step_s": lambda n: 1 if n < 10 else 0.02, "trainer": rising(200 * MIB, until=10)},
    "validation inside passes": {"step_s": lambda n: 0.02 if n % 50 else 5},
    "layers that are unfrozen": {"step_s": staged(0.02, 0.1, 0.1)},
    "a machine that gets busy": {"step_s": staged(0.02, 0.035, 0.08), "queued_s": staged(0, 0.015, 0.06)},
    "threads that hold each other up": {"step_s": staged(0.04, 0.1, 0.4), "queued_s": staged(0.035, 0.09, 0.37)},
    "batches sorted by length": {"step_s": lambda n: 0.02 + n * 1e-4, "used": rising(5 * KIB, MIB)},
    "a GPU whose loader gets quicker": {
        "step_s": staged(0.003, 0.006, 0.012),
        "wait_s": staged(0.009, 0.006, 0),
        "disk_s": 1,
    },
    "steps too short to matter": {"step_s": lambda n: 1e-4 + n * 1e-6},
    "a cache": {"trainer": rising(MIB, until=1000)},
    "a cache under sampling with replacement": {"trainer": saturating(GIB, 1000), "batches": 8000},
    "a cache of whole files that are cropped": {
        "trainer": rising(6 * MIB, until=1000),
        "by_calls": staged(6 * MIB, 0, 0),
    },
    "a cache in each worker": {"workers": [saturating(GIB, 8000)] * 8, "batches": 40_000},
    "caches that end with each pass": {"workers": [rising(MIB / 2)] * 2, "are_persistent": False},
    "a cache under an endless generator": {"trainer": rising(MIB, until=1500), "length": None},
    "validation beside a cache": {"trainer": rising(MIB), "length": 10, "elsewhere_s": 0.04},
    "brief validation beside one": {"trainer": rising(8 * MIB), "length": 10, "elsewhere_s": 0.2},
    "memory that rises and falls": {"trainer": lambda n: GIB + n % 29 * 20 * MIB},
    "growth that would take weeks to matter": {"trainer": rising(8 * KIB), "step_s": 2, "batches": 50_000},
    "a cold first pass over data that fits": {**READING, "batches": 1000},
    "a cold memory map that fits": {**READING, "from_storage": 12 * MIB, "batches": 1000},
    "a disk that keeps up": {"from_storage": 40 * MIB, "disk_s": 0.01, "available": GIB // 2},
    "decoding into the cache": {**DECODING, "wait_s": staged(0.05, 0, 0)},
    "preparing samples to keep": {**COMPUTING, "wait_s": staged(0.05, 0, 0), "trainer": rising(MIB, until=1000)},
    "preparing samples to save": {**COMPUTING, "wait_s": staged(0.05, 0, 0), "written": staged(MIB, 0, 0)},
    "one long stall": {**COMPUTING, "wait_s": lambda n: 60 * (n == 500)},
    "a loader that is only being timed": {**COMPUTING, "step_s": 1e-6, "is_asked": False},
}
SLOW = {
    "a step that grows": ({"step_s": lambda n: 0.02 + n * 1e-4}, "step", "Your step keeps growing: from 2"),
    "one that grows by epochs": ({"step_s": staged(0.002, 0.01, 0.04)}, "step", "from 2.0 ms to 10.0 ms|to 40.0 ms"),
    "one on a busy machine": ({"step_s": lambda n: 0.02 + n * 1e-4, "queued_s": lambda n: 0.01 + n * 5e-5}, "step", ""),
    "a batch_fn that grows": ({"step_s": lambda n: 0.02 + n * 1e-4, "is_export": True}, "step", "Your batch_fn"),
    "a leak": ({"trainer": rising(5 * MIB), "batches": 60}, "memory", r"main process \(pid 100\).* 5.0 MiB a batch"),
    "a leak that speeds up": ({"trainer": lambda n: GIB + n * n * KIB}, "memory", "keeps every batch"),
    "batches that are kept": ({"trainer": rising(MIB)}, "memory", "1.0 MiB a batch.*keeps every batch"),
    "a small leak beside a cache": (
        {"trainer": lambda n: rising(MIB, until=1000)(n) + n * 100 * KIB},
        "memory",
        r"10\d\.\d KiB",
    ),
    "an export that keeps results": ({"trainer": rising(MIB / 2), "batches": 500, "is_export": True}, "memory", ""),
    "a cache that will not fit": ({"trainer": rising(MIB), "length": 10**5, "batches": 300}, "memory", "hold the data"),
    "an endless one": ({"trainer": rising(MIB), "length": None, "available": 2 * GIB}, "memory", "hold the data"),
    "workers that leak": (
        {"workers": [rising(3 * MIB), GIB, rising(2 * MIB)], "batches": 60},
        "worker memory",
        r"\(pid 101, worker\) and 1 more.* 5.0 MiB a batch",
    ),
    "a list that is copied": ({"workers": [GIB], "copied": rising(MIB, 0)}, "worker memory", "copies every page"),
    "data beyond memory": ({**READING, "length": 10**5, "batches": 300}, "page cache", "a pass reads about 97.7 GiB"),
    "endless data beyond memory": ({**READING, "length": None, "available": GIB}, "page cache", "have been read"),
    "scattered reads": ({**READING, "from_storage": 40 * MIB, "length": 10**5}, "read amplification", "40 times"),
    "whole files for a row": ({**COMPUTING, "by_calls": 100 * MIB}, "read amplification", "100 times.*whole file"),
    "whole files beyond memory, while memory drifts": (
        {**READING, "by_calls": 100 * MIB, "from_storage": 80 * MIB, "trainer": rising(MIB / 4), "batches": 250},
        "read amplification",
        "whole file",
    ),
    "big pictures": ({**COMPUTING, "by_calls": 10 * MIB}, "cpu", "10 times the bytes.*smaller files"),
    "a slow transform": ({**COMPUTING, "batches": 200}, "cpu", "waited for data 71%.* 140 ms of work.*your transform"),
    "one with tiny batches": ({**COMPUTING, "used": 8, "length": None, "trainer": rising(100)}, "cpu", ""),
    "decoding that no cache saves": (DECODING, "cpu", "work to decode"),
    "decoding beyond memory": ({**DECODING, "length": 10**5, "from_storage": MIB, "disk_s": 0.01}, "cpu", "decode"),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_draws_no_warning(diagnose, name):
    assert diagnose(**HEALTHY[name]) == {}


@pytest.mark.parametrize("name", SLOW)
def test_a_slow_run_gets_its_cause_and_no_other(diagnose, name):
    figures, cause, words = SLOW[name]
    findings = diagnose(**figures)
    assert list(findings) == [cause] and re.search(words, findings[cause])


@pytest.mark.parametrize("seed", range(20))
def test_noise_neither_makes_a_cause_nor_hides_one(diagnose, seed):
    noise = random.Random(seed)

    def step_s(_):
        return 0.02 * noise.lognormvariate(0, 0.5)

    def memory(_):
        return int(GIB + 100 * MIB * noise.random())

    assert diagnose(step_s=step_s, trainer=memory, workers=[memory] * 4) == {}
    findings = diagnose(step_s=lambda n: step_s(n) * (1 + n / 200), trainer=lambda n: memory(n) + n * 3 * MIB)
    assert findings.keys() == {"step", "memory"}
