"""Hints stop once the data has proved to be cached, and come back when waiting costs more than they would."""

import pytest

from clocks import Clock
from loaderd.storage.ranges import cache_probe

ROWS = 500


@pytest.mark.parametrize(
    ("quick_batches", "wait_s", "needs_hints"),
    [(20, 0, False), (20, 1e-4, False), (20, 5e-3, True), (5, 1e-6, True), (9, 1e-4, True)],
)
def test_only_a_stray_page_of_cached_data_is_forgiven(monkeypatch, quick_batches, wait_s, needs_hints):
    clock, probe = Clock().install(monkeypatch, cache_probe), cache_probe.CacheHitProbe()
    for _ in range(quick_batches):
        with probe.watching(ROWS):
            clock.compute(0.01)
    with probe.watching(ROWS):
        clock.compute(0.01)
        if wait_s:
            clock.sleep(wait_s)
    assert probe.is_proven != needs_hints
    assert (probe.trusted_rows == 0) == needs_hints
