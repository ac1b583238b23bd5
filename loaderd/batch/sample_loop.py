"""Gather a batch's samples: read and transform each, leave out those that fail, and replace a batch that all did."""

from collections.abc import Callable, Sequence
from typing import Any

from loaderd.batch.fetchers import BatchPlan, Fetcher, describe_batch
from loaderd.batch.field_transforms import UnfitTransformError
from loaderd.batch.seeding import Seeder, sample_seeds
from loaderd.batch.user_code import note_origin
from loaderd.errors import LoaderError
from loaderd.protocol.requests import Bundle, Request
from loaderd.system.shortage import shortage_behind

SUBSTITUTE_ATTEMPTS = 1000
CrashTracer = Callable[[str, int], None]  # tells the daemon what is about to be done, and for which position (or -1)


class Gatherer:
    """Fetches and transforms a batch's samples, and leaves out those that fail.

    Args:
        fetcher: Where the samples come from.
        transform: The user's function for each sample, if any.
        seeder: Seeds each sample's user code. None if there is no user code.
        skippable: The exceptions that skip a sample. Any other is raised, as is a shortage or an unfit transform.
        substitutes: Replace a batch that has lost all of its samples. Ignored for an iterable or a sampler's batch.
    """

    def __init__(
        self,
        fetcher: Fetcher,
        transform: Callable[[Any], Any] | None,
        seeder: Seeder | None,
        skippable: tuple[type[Exception], ...],
        *,
        substitutes: bool,
    ) -> None:
        self._fetcher, self._transform, self._seeder, self._skippable = fetcher, transform, seeder, skippable
        self._substitutes = substitutes and not fetcher.is_stream

    def gather(self, plan: BatchPlan, trace: CrashTracer | None) -> tuple[list[Any], Sequence[Any]]:
        """Return the indices that are left after skipping, and their samples. `trace` is called before each step."""
        plan.stats.forget_samples()  # the seeder may have asked for this batch before
        read = self._fetch_batch(plan, trace)
        if read is not None and self._transform is None:
            return plan.indices, read
        indices, samples = self._fetch_samples(plan, read, trace)
        # A sampler or weights may have left samples out on purpose, so only its loader can choose a substitute.
        if indices or not self._substitutes or plan.request.indices is not None:
            return indices, samples
        return self._substitute(plan, trace)

    def _fetch_batch(self, plan: BatchPlan, trace: CrashTracer | None) -> Sequence[Any] | None:
        """Fetch all samples at once. Returns None to have them fetched singly, so only culprits are blamed or lost."""
        if self._fetcher.is_stream:
            return self._fetcher.fetch_batch(plan)
        if plan.request.fatal or (trace and not self._fetcher.has_getitems):
            return None
        if trace:
            trace(describe_batch(plan.indices), -1)
        try:
            return self._fetcher.fetch_batch(plan)
        except self._skippable:
            return None

    def _fetch_samples(
        self, plan: BatchPlan, read: Sequence[Any] | None, trace: CrashTracer | None
    ) -> tuple[list[Any], list[Any]]:
        """Seed, fetch and transform each sample in turn. `read` holds the samples, if they are already fetched."""
        request, transform = plan.request, self._transform
        fetch = self._fetcher.sample_getter(plan) if read is None else None
        reseed = self._seeder.for_batch() if self._seeder else None
        traces_crashes = trace is not None or bool(request.fatal)
        indices, samples, seeds, position = [], [], sample_seeds(request), request.start - request.step
        for index, item in zip(plan.indices, range(len(plan.indices)) if read is None else read, strict=True):
            position, seed = position + request.step, next(seeds)
            if traces_crashes and not self._may_try(plan, index, position, trace):
                continue
            if reseed:
                reseed(seed)
            try:
                sample = item if fetch is None else fetch(item)
                samples.append(sample if transform is None else transform(sample))
                indices.append(index)
            except Exception as error:
                is_samples_fault = not (isinstance(error, UnfitTransformError) or shortage_behind(error))
                if not (is_samples_fault and isinstance(error, self._skippable)):
                    note_origin(error, self._fetcher.describe(index))
                    raise
                plan.stats.skip(self._fetcher.sample_id(index), f"{type(error).__name__}: {error}")
        return indices, samples

    def _may_try(self, plan: BatchPlan, index: Any, position: int, trace: CrashTracer | None) -> bool:
        """Skip a sample that keeps killing workers, or else tell the crash tracer that it comes next."""
        if position in plan.request.fatal:
            plan.stats.skip(self._fetcher.sample_id(index), f"{self._fetcher.describe(index)} keeps killing workers")
            return False
        if trace:
            trace(self._fetcher.describe(index), position)
        return True

    def _substitute(self, plan: BatchPlan, trace: CrashTracer | None) -> tuple[list[Any], list[Any]]:
        """Find one good sample for a batch that lost all of its own, so that every rank still takes this step."""
        request, size = plan.request, plan.request.order.size
        # Spread over the epoch, since the neighbours of a broken sample are likely to be broken too.
        for offset in range(0, size, max(1, size // SUBSTITUTE_ATTEMPTS)):
            position = (request.stop + offset) % size
            other = Request(request.order, request.epoch, position, position + 1, 1, fatal=request.fatal)
            indices, samples = self._fetch_samples(self._fetcher.plan(Bundle([other]), read_ahead=False), None, trace)
            if indices:
                plan.stats.substitute(self._fetcher.sample_id(indices[0]))
                return indices, samples
        raise LoaderError(f"every sample that was tried fails. The first: {plan.stats.skipped[0][1]}")
