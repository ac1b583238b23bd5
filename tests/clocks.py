"""Time that passes only when a test says so, and threads that overlap however they are scheduled."""

import threading
from resource import RUSAGE_THREAD
from types import SimpleNamespace

BLOCK_BYTES = 512  # the unit of ru_inblock
PATIENCE_S = 20  # only a failing test waits this long


class Clock(threading.local):
    """Stands in for the modules `time` and `resource`. Each thread has its own time, and a fork inherits it."""

    RUSAGE_THREAD = RUSAGE_THREAD

    def __init__(self):
        self._now = self._cpu_s = 0.0
        self._sleeps = self._blocks = 0

    def install(self, monkeypatch, *modules):
        """Make these modules read this clock, under whichever names they have imported the real ones."""
        fakes = {"time": self, "resource": self, "perf_counter": self.perf_counter, "getrusage": self.getrusage}
        for module in modules:
            names = fakes.keys() & vars(module).keys()
            assert names, f"{module.__name__} reads no clock"
            for name in names:
                monkeypatch.setattr(module, name, fakes[name])
        return self

    def compute(self, seconds):
        self._now += seconds
        self._cpu_s += seconds

    def sleep(self, seconds):
        self._now += seconds
        self._sleeps += 1

    def read_storage(self, size, seconds):
        self.sleep(seconds)
        self._blocks += size // BLOCK_BYTES

    def perf_counter(self):
        return self._now

    monotonic = perf_counter

    def thread_time(self):
        return self._cpu_s

    def getrusage(self, who):
        assert who == RUSAGE_THREAD
        return SimpleNamespace(
            ru_utime=self._cpu_s, ru_stime=0.0, ru_nvcsw=self._sleeps, ru_nivcsw=0, ru_inblock=self._blocks
        )


class Gate:
    """Holds back the threads of a pool until `count` of them wait at once, and then stays open.

    A pool starts a thread only while its others are busy. A sleep would keep them busy only on an idle machine.
    """

    def __init__(self, count):
        self._count, self._arrived, self._is_open = count, set(), threading.Event()

    def pass_through(self):
        if threading.current_thread() is threading.main_thread():
            return
        self._arrived.add(threading.get_ident())
        if len(self._arrived) < self._count:
            self._is_open.wait(PATIENCE_S)
        self.open()

    def open(self):
        self._is_open.set()
