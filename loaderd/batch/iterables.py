"""Fetch samples from an `IterableDataset` or a generator function, which can only go forwards."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from loaderd.batch.fetchers import BatchPlan, Fetcher
from loaderd.batch.seeding import seed_all, worker_seed
from loaderd.batch.user_code import UserCode, note_origin
from loaderd.errors import DaemonError
from loaderd.protocol.requests import Bundle, Order, Request


class IterableFetcher(Fetcher):
    """Takes each batch from this worker's own iterator, which starts again at position 0.

    A request's positions count this worker's samples only. Requests must follow each other without a gap.
    In place of indices, the first may hold the epoch for the iterable's `set_epoch`.
    """

    is_stream = True

    def __init__(self, code: UserCode, worker: int | None) -> None:
        self._code, self._worker = code, worker or 0
        self._is_seeded = worker is not None  # a worker's start does it, and worker_init_fn may then seed anew
        self._stream: Iterator[Any] = iter(())
        self._expected: tuple[Order, int, int] | None = None  # the order, epoch and start of the request that follows

    def plan(self, bundle: Bundle, *, read_ahead: bool) -> BatchPlan:
        return BatchPlan(request := bundle.joined(), list(request.positions))

    def fetch_batch(self, plan: BatchPlan) -> Sequence[Any]:
        """Take the next samples. At the iterable's end, the plan is shortened to those that there are."""
        request, samples, wanted = plan.request, list[Any](), len(plan.indices)
        # Starting again and skipping ahead would double or lose samples, unless the iterable repeats itself exactly.
        if request.start and request[:3] != self._expected:
            raise DaemonError(
                "the iterable's place was lost: its worker or daemon died, it was interrupted, or another pass over "
                "this loader began. An iterable's batches cannot be redone, so this pass cannot go on."
            )
        self._expected = request.order, request.epoch, request.stop
        try:
            if not request.start:
                self._restart(request)
            samples.extend(islice(self._stream, wanted))
        except Exception as error:
            note_origin(error, f"the iterable, for {self.describe(request.start + len(samples))}")
            raise
        if len(samples) < wanted:
            self._stream = iter(())  # some iterators start again when they are asked after their end
            if self._code.drop_last:
                samples.clear()
            del plan.indices[len(samples) :]
        return samples

    def sample_id(self, index: Any) -> int | str:
        return int(index) if self._code.workers <= 1 else f"{index} of worker {self._worker}"

    def describe(self, index: Any, name: str = "") -> str:
        return f"sample {self.sample_id(index)}" + f", field '{name}'" * bool(name)

    def _restart(self, request: Request) -> None:
        if not self._is_seeded:
            seed_all(worker_seed(request, self._code.rank, self._worker))
        self._is_seeded = False
        self._stream = iter(())  # if what follows raises, the last pass's samples must not go on
        if request.indices and request.indices[0] != self._code.epoch:  # this worker persists from an earlier pass
            self._code.dataset.set_epoch(request.indices[0])
            self._code.epoch = request.indices[0]
        if self._code.pipe:
            self._code.pipe.seed(request)
        self._stream = self._code.stream()
