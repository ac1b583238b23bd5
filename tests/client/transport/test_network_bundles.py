"""Bundles of data from a network grow until its latency is hidden, and no further. All times are simulated."""

from collections import deque
from itertools import count

import pytest

from clocks import Clock
from loaderd.protocol.requests import NO_WORK, Bundle, Order, Request
from loaderd_client.sampling.request_queue import PlannedRequest, RequestQueue
from loaderd_client.transport import bundling

DEPTH = 3


@pytest.fixture
def last_bundle(monkeypatch):
    """Runs a ring with one worker, whose requests all share one line."""

    def run(latency_s, batch_s=0.0, step_s=0.0, timeout_s=0.0):
        clock, bundler = Clock().install(monkeypatch, bundling), bundling.Bundler(2**25, 8, timeout_s)
        queue = RequestQueue(PlannedRequest(Request(Order(2**40, 0), 0, n, n + 1, 1), n, -1, True) for n in count())
        asked, arrival, worker_free_at = deque(), 0.0, 0.0
        for _ in range(100):
            while len(asked) < DEPTH:
                batches, request = bundler.choose(queue, sum(len(own) for own, _, _ in asked), 2**25, DEPTH)
                arrival = max(arrival, clock.perf_counter() + latency_s) + batch_s * len(batches)
                asked.append((batches, arrival, arrival - max(worker_free_at, clock.perf_counter())))
                worker_free_at = arrival
            batches, ready_at, network_s = asked.popleft()
            clock.sleep(waited_s := max(0.0, ready_at - clock.perf_counter()))
            bundler.note_slot(batches, 8 * len(batches), waited_s)
            bundler.note_batch(NO_WORK._replace(decode_s=1e-4, traffic={"network_s": network_s}))
            for _ in batches:
                queue.pop()
                clock.sleep(step_s)
        return Bundle.from_bytes(request)

    return run


@pytest.mark.parametrize("latency_s", [0.03, 0.2, 1.0])
def test_latency_neither_stops_the_growth_nor_is_an_overrun(last_bundle, latency_s):
    bundle = last_bundle(latency_s)
    assert len(bundle.requests) == bundling.BUNDLE_BATCHES and bundle.overrun_s > 5 * latency_s


def test_a_full_line_bounds_the_time(last_bundle):
    assert 20 <= len(last_bundle(0.03, batch_s=0.02).requests) <= 25


def test_a_timeout_bounds_it_further(last_bundle):
    bundle = last_bundle(0.03, batch_s=0.02, timeout_s=2)
    assert 8 <= len(bundle.requests) <= 10 and bundle.overrun_s == 1


def test_a_slow_loop_is_not_read_ahead_for(last_bundle):
    assert len(last_bundle(0.2, step_s=0.1).requests) == 1
