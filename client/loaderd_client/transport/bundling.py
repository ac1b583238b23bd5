"""Ask for several quick batches as one, and cut them apart again. A request costs more than a small batch does."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from loaderd.errors import LoaderError
from loaderd.protocol.dtypes import TENSOR_ONLY
from loaderd.protocol.parcel import parcel_size
from loaderd.protocol.requests import NO_WORK, Identity, Report, Summary
from loaderd_client.devices.host import COPY_BYTES, Delivery, NumpyDelivery, TorchDelivery
from loaderd_client.sampling.request_queue import PlannedRequest, RequestQueue
from loaderd_client.transport.feed import DaemonFeed, Feed, JobSpec
from loaderd_client.transport.ring import Ring, Slot

# A bundle grows until it reaches one of these.
BUNDLE_S = 0.05  # of a worker's time; some twenty times the fixed cost of a request in block order
BUNDLE_BYTES = 32 * 2**20
BUNDLE_BATCHES = 64
# Larger slots cost as much to allocate as hundreds of requests do, so a short job does without them.
EARLY_BUNDLE_BYTES = {64: 2 * 2**20, 256: 8 * 2**20}  # until the job has made so many requests


def daemon_feed(job: JobSpec, delivery: Delivery) -> Feed:
    """Choose the feed. It bundles if a batch is exactly a slice of a larger one, and is handed out in host memory."""
    settings = job.settings
    is_sliceable = job.code is None and settings.batched and settings.pad is None and not settings.skip_errors
    if is_sliceable and not job.timeout_s and type(delivery) in (NumpyDelivery, TorchDelivery):
        return BundlingFeed(job, delivery)
    return DaemonFeed(job, delivery)


@dataclass(frozen=True)
class _RawBits:
    """The bits of an array of a type such as bfloat16, which NumPy has only through another package."""

    array: np.ndarray
    as_tensor: Callable[[np.ndarray], Any]


class _BundleDelivery(NumpyDelivery):
    """Delivers a bundle as NumPy arrays, which are quicker to slice than tensors."""

    def __init__(self, final: Delivery) -> None:
        self._torch = final if isinstance(final, TorchDelivery) else None
        self.received_bytes = 0  # of the last bundle; unlike its report, this counts text too

    def receive(self, ring: Ring, slot: Slot) -> tuple[Any, Report]:
        assert slot.memory is not None
        self.received_bytes = parcel_size(slot.memory)
        return super().receive(ring, slot)

    def stored_as(self, dtype: str) -> str:
        return self._torch.stored_as(dtype) if self._torch else dtype

    def convert(self, array: np.ndarray, dtype: str) -> Any:
        if self._torch and dtype in TENSOR_ONLY:
            return _RawBits(array, partial(self._torch.as_tensor, dtype=dtype))
        return array


class BundlingFeed:
    """A feed that merges neighbouring requests into bundles, gets those from a `DaemonFeed`, and slices them.

    After a bundle fails, the rest of the pass goes singly, so that an error comes with its own batch.
    """

    def __init__(self, job: JobSpec, delivery: Delivery) -> None:
        self._bundle_delivery, self._delivery, self._output = _BundleDelivery(delivery), delivery, job.settings.output
        self._inner = DaemonFeed(job, self._bundle_delivery, BUNDLE_BYTES)
        self._max_samples, self._max_batches = 0.0, BUNDLE_BATCHES  # in samples too, as a last batch may be short
        self._queue = self._bundles = RequestQueue(())  # the pass's, and the ring's: one merged request for each bundle
        self._runs: deque[list[PlannedRequest]] = deque()  # the pass's requests that each of `_bundles` stands for
        self._remaining: deque[PlannedRequest] = deque()  # what is left of the bundle in hand
        self._batch: Any = None
        self._row = self._requests = 0

    @property
    def summary(self) -> Summary | None:
        return self._inner.summary

    @property
    def identity(self) -> Identity | None:
        return self._inner.identity

    @property
    def worker_restarts(self) -> int:
        return self._inner.worker_restarts

    def get(self, head: PlannedRequest, queue: RequestQueue) -> tuple[Any, Report]:
        report = NO_WORK if self._remaining and self._remaining[0] == head else self._fetch(head, queue)
        rows = slice(self._row, self._row + len(head.request.positions))
        batch = self._delivery.to_device(self._cut(self._batch, self._output, rows))
        self._remaining.popleft()
        self._row, self._batch = rows.stop, self._batch if self._remaining else None
        return batch, report._replace(samples=rows.stop - rows.start)

    def end_pass(self) -> None:
        self._max_batches = BUNDLE_BATCHES  # what made a bundle fail may be over
        self._inner.end_pass()

    def close(self) -> None:
        self._remaining, self._batch = deque(), None
        self._inner.close()

    def _fetch(self, head: PlannedRequest, queue: RequestQueue) -> Report:
        """Get the bundle that begins with `head`, and return its report."""
        self._remaining, self._batch, self._queue = deque(), None, queue
        if not self._runs or self._runs[0][0] != head or self._bundles.is_broken:
            self._runs, self._bundles = deque(), RequestQueue(self._merge_runs())
        merged, bundle = self._bundles.peek(0), self._runs[0]
        assert merged is not None
        try:
            batch, report = self._inner.get(merged, self._bundles)
        except LoaderError:
            if len(bundle) == 1:
                raise
            batch = None  # the fault belongs to one of the batches, or to none: shapes may differ between them
        finally:
            self._runs.popleft()
            self._bundles.pop()
        # Within one batch the keys of dicts may agree, and then they are stacked.
        if len(bundle) > 1 and (batch is None or _lists_dicts(batch)):
            self._max_batches, self._runs = 1, deque()
            return self._fetch(head, queue)
        self._remaining, self._batch, self._row = deque(bundle), batch, 0
        self._resize_bundles(report)
        return report

    def _resize_bundles(self, last: Report) -> None:
        self._requests += 1
        early = (size for requests, size in EARLY_BUNDLE_BYTES.items() if self._requests < requests)
        most_bytes, seconds = min([self._inner.bundle_bytes, *early]), last.disk_s + last.decode_s
        growth = min(BUNDLE_S / max(seconds, 1e-9), most_bytes / self._bundle_delivery.received_bytes)
        self._max_samples = last.samples * growth

    def _merge_runs(self) -> Iterator[PlannedRequest]:
        """Yield one request for each run of neighbours in the pass's queue, behind those already bundled."""
        while first := self._queue.peek(start := sum(map(len, self._runs))):
            run = [first]
            while self._has_room(run) and (more := self._queue.peek(start + len(run))) and _continues(run[-1], more):
                run.append(more)
            self._runs.append(run)
            yield PlannedRequest(first.request._replace(stop=run[-1].request.stop), run[-1].cursor)

    def _has_room(self, run: list[PlannedRequest]) -> bool:
        """Say whether one more batch may join. A sampler's never does, since it must not be drawn from early."""
        last = run[-1].request
        fits = len(run) < self._max_batches and (len(run) + 1) * len(last.positions) <= self._max_samples
        return fits and last.indices is None

    def _cut(self, batch: Any, output: Any, rows: slice) -> Any:
        """Slice a batch out of a bundle. `output` tells the lists that arrange fields from those that hold values."""
        if isinstance(batch, np.ndarray):
            return self._delivery.wrap(_part(batch, rows))
        if isinstance(batch, _RawBits):
            return batch.as_tensor(_part(batch.array, rows))
        if isinstance(batch, dict):
            return {k: self._cut(v, output[k] if isinstance(output, dict) else None, rows) for k, v in batch.items()}
        if isinstance(output, tuple | list):
            return type(batch)(self._cut(value, inner, rows) for value, inner in zip(batch, output, strict=True))
        return self._wrapped(batch[rows])

    def _wrapped(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self._delivery.wrap(value)
        if isinstance(value, _RawBits):
            return value.as_tensor(value.array)
        if isinstance(value, dict):
            return {key: self._wrapped(item) for key, item in value.items()}
        return [self._wrapped(item) for item in value] if isinstance(value, list) else value


def _part(whole: np.ndarray, rows: slice) -> np.ndarray:
    """Slice or copy some rows. A view keeps its whole bundle alive, and only lent slots have a limit to that."""
    part = whole[rows]
    return part.copy() if len(part) < len(whole) and (part.nbytes <= COPY_BYTES or whole.flags.owndata) else part


def _lists_dicts(value: Any) -> bool:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return True
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return any(map(_lists_dicts, items))


def _continues(last: PlannedRequest, planned: PlannedRequest) -> bool:
    """Say whether `planned` takes up the same epoch's positions where `last` leaves off."""
    before, request = last.request, planned.request
    return before[:2] == request[:2] and before.positions[-1] + before.step == request.start
