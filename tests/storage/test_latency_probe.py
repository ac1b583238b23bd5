"""When the worker leaves its reads to threads: for storage on which calls keep waiting, and not for a busy disk."""

from types import SimpleNamespace

import pytest

from clocks import Clock
from loaderd.storage.ranges import latency_probe

ROWS, ROW_BYTES = 12, 2**16
LOCAL_FILES = SimpleNamespace(store=SimpleNamespace(is_remote=False))


@pytest.fixture
def batch(monkeypatch):
    """Takes a batch on storage that was quick at first, given each call's wait. Returns the worker's own rows."""
    clock, probe = Clock().install(monkeypatch, latency_probe), latency_probe.LatencyProbe()
    monkeypatch.setattr(latency_probe, "_is_slow", lambda *_: False)

    def take(hints_s=(), reads_s=()):
        own = min(ROWS, probe.own_rows(LOCAL_FILES, range(ROWS)))
        for is_reading, waits in (False, hints_s), (True, reads_s):
            with probe.watching(own, ROW_BYTES, is_reading=is_reading):
                for seconds in waits[:own]:
                    clock.sleep(seconds)
        return own

    return take


def test_waits_in_the_queue_of_a_busy_disk_start_no_threads(batch):
    assert {batch(reads_s=[0.04] if number % 20 < 3 else []) for number in range(400)} == {ROWS}


@pytest.mark.parametrize("call", ["hints_s", "reads_s"])
@pytest.mark.parametrize("wait_s", [0.001, 0.005])
def test_storage_that_turns_slow_is_left_to_threads_until_it_recovers(batch, call, wait_s):
    own = [batch(**{call: [wait_s] * ROWS}) for _ in range(400)]
    turn = own.index(0)
    assert turn * ROWS * wait_s < 1
    assert sum(own[turn:]) < 0.03 * ROWS * len(own[turn:])
    assert [batch() for _ in range(latency_probe.THREADED_BATCHES + 5)][-1] == ROWS
