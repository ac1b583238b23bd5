"""Decide how many batches go into each request. A request costs more than a small batch does."""

import math
from collections.abc import Sequence
from time import perf_counter

from loaderd.protocol.messages import SLOT_HEADROOM
from loaderd.protocol.requests import Bundle, Report
from loaderd_client.sampling.request_queue import PlannedRequest, RequestQueue

# A bundle grows until it reaches one of these.
BUNDLE_S = 0.05  # of a worker's time, and of the trainer's: a slow loop gains nothing from reading further ahead
# Waits for the network overlap, so a bundle may wait longer: it grows until the latency is hidden or the line is full.
NETWORK_BUNDLE_S = 0.5
NETWORK_TIMEOUT_SHARE = 0.1  # a bundle may have to wait for those beside it too
BUNDLE_BYTES = 32 * 2**20
BUNDLE_BATCHES = 128
BUNDLE_SAMPLES = 2**16  # keeps a sampler's indices far below the limit of a message
# A worker cuts short a bundle that turns out to be this much slower or larger.
OVERRUN_TIME, OVERRUN_BYTES = 20, 1.25
# New memory is slow to touch, so a token bucket limits how fast slots grow. Each request adds a little more to it than
# the last did, since a job that has gone on for long is likely to repay larger slots.
FIRST_TOKEN_BYTES, REFILL_STEP_BYTES, MOST_REFILL_BYTES = 8 * 2**20, 8 * 2**10, 2 * 2**20
SLOT_DIVISORS = 64, 16, 4, 1  # of the largest size; few steps, since each replaces the slot's memory
SHORTAGE_REQUESTS = 4096  # no slot grows for at least so many, after memory was short


class Bundler:
    """Chooses the neighbouring requests that share a slot, from what the latest batches cost.

    Args:
        most_bytes: What the daemon has reserved for each slot. With 0, every batch goes singly.
        sample_bytes: The stored size of a sample, if it is known. A worker reads a whole bundle before it transforms.
        timeout_s: The limit for one batch, or 0. The daemon applies it to a whole request.
        client_widens: What every request says in its `Bundle`.
    """

    def __init__(self, most_bytes: int, sample_bytes: int, timeout_s: float, *, client_widens: bool = False) -> None:
        self._most_bytes, self._sample_bytes, self._client_widens = most_bytes, sample_bytes, client_widens
        self._timeout_s = timeout_s or math.inf
        self._seconds = min(BUNDLE_S, self._timeout_s / (2 * OVERRUN_TIME))
        self._overrun_s = OVERRUN_TIME * self._seconds
        self._sizes = [most_bytes // divisor for divisor in SLOT_DIVISORS]
        self._token_bytes, self._refill_bytes = FIRST_TOKEN_BYTES, 0
        self._requested = 0  # batches, since the last start; negative while some must go singly
        self._samples = self._bytes = self._worker_s = self._trainer_s = 0.0  # sums in which older slots count less
        self._network_s = self._waited_s = 0.0  # likewise: the workers' wait for the network, and the trainer's
        self._taken_at = perf_counter()

    def choose(self, queue: RequestQueue, at: int, slot_size: int, depth: int) -> tuple[list[PlannedRequest], bytes]:
        """Return the requests from place `at` on that a slot of this size gets, and what to send for them.

        There are none at the queue's end. Bundles start small, so that all `depth` slots get a part of a short pass.
        """
        room = min(self._most_bytes, int(slot_size / SLOT_HEADROOM))
        grown = next((size for size in self._sizes if size >= 2 * room), room)
        most_samples = self._samples_within(grown if grown <= self._token_bytes else room)
        if not (run := _neighbours(queue, at, min(BUNDLE_BATCHES, self._requested // depth), most_samples)):
            return [], b""
        self._requested += len(run)
        self._refill_bytes = min(self._refill_bytes + REFILL_STEP_BYTES, MOST_REFILL_BYTES)
        self._token_bytes = min(self._token_bytes + self._refill_bytes, self._most_bytes)
        if len(run) > 1 and _count_samples(run) > self._samples_within(room):
            needed = math.ceil(_count_samples(run) * self._bytes_per_sample)
            room = min(self._most_bytes, max(2 * room, needed))  # not all of `grown`: unused memory costs as much
            self._token_bytes -= room
        limits = int(OVERRUN_BYTES * self._most_bytes), self._overrun_s
        return run, Bundle([planned.request for planned in run], room, *limits, self._client_widens).to_bytes()

    def note_slot(self, run: Sequence[PlannedRequest], used_bytes: int, waited_s: float) -> None:
        """Count a filled slot that the trainer has come to, after waiting for so long."""
        elapsed_s, self._taken_at = (now := perf_counter()) - self._taken_at, now
        self._samples = self._samples / 2 + _count_samples(run)
        self._bytes, self._trainer_s = self._bytes / 2 + used_bytes, self._trainer_s / 2 + elapsed_s
        self._worker_s, self._network_s = self._worker_s / 2, self._network_s / 2
        self._waited_s = self._waited_s / 2 + waited_s

    def note_batch(self, report: Report) -> None:
        self._worker_s += report.disk_s + report.decode_s + report.transform_s
        if report.traffic and (network_s := report.traffic.get("network_s")):
            self._network_s += network_s
            self._overrun_s = min(OVERRUN_TIME * NETWORK_BUNDLE_S, self._timeout_s / 2)

    def start_over(self, singly: int = 0, *, is_short_of_memory: bool = False) -> None:
        """Begin with small bundles again, after so many batches that go singly."""
        self._requested = min(self._requested, -singly)
        if is_short_of_memory:
            self._token_bytes = -SHORTAGE_REQUESTS * MOST_REFILL_BYTES

    def _samples_within(self, size: int) -> float:
        """Estimate how many samples a bundle of `size` bytes may have."""
        if not self._samples:
            return 0
        return min(BUNDLE_SAMPLES, size / self._bytes_per_sample, self._samples * self._seconds / self._spent_s())

    def _spent_s(self) -> float:
        """Return the worker's time or the trainer's, whichever is longer. Waits for the network count less."""
        if not self._network_s:
            return max(self._worker_s, self._trainer_s)
        weight = self._seconds / min(NETWORK_BUNDLE_S, NETWORK_TIMEOUT_SHARE * self._timeout_s)
        waited_for_network_s = self._waited_s * self._network_s / (self._network_s + self._worker_s)
        return max(self._worker_s + weight * self._network_s, self._trainer_s - (1 - weight) * waited_for_network_s)

    @property
    def _bytes_per_sample(self) -> float:
        return max(self._sample_bytes, self._bytes / self._samples)


def _neighbours(queue: RequestQueue, at: int, most_batches: int, most_samples: float) -> list[PlannedRequest]:
    """Return the request at place `at`, and those that follow it in its epoch, within the limits.

    A request is looked at only if it is likely to fit, since that draws from the sampler.
    """
    if (first := queue.peek(at)) is None:
        return []
    run, samples, (order, epoch, start, _, step, _, _) = [first], len(first.request.positions), first.request
    for count in range(1, most_batches if first.may_bundle else 1):
        if samples + samples / count > most_samples or (planned := queue.peek(at + count)) is None:
            break
        request = planned.request
        follows = request.indices is not None or request.start == start + samples * step
        if request[:2] != (order, epoch) or not (follows and planned.may_bundle):
            break
        run.append(planned)
        samples += len(request.positions)
    return run


def _count_samples(run: Sequence[PlannedRequest]) -> int:
    if run[0].request.indices is not None:  # their positions may lie anywhere
        return sum([len(planned.request.positions) for planned in run])
    return len(range(run[0].request.start, run[-1].request.stop, run[0].request.step))
