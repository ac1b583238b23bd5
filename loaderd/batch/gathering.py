"""Gather a batch's samples: read and transform each, leave out those that fail, and replace a batch that all did."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from loaderd.batch.fetchers import BatchPlan, Fetcher, name_batch
from loaderd.batch.seeding import Seeder, sample_seeds
from loaderd.batch.user_code import explain
from loaderd.errors import LoaderError
from loaderd.protocol.job import Request
from loaderd.system.shortage import shortage_behind

SUBSTITUTE_ATTEMPTS = 1000
Announce = Callable[[str, int], None]  # what is about to be done, and for which position (or -1)


class Gatherer:
    def __init__(
        self,
        supply: Fetcher,
        transform: Callable[[Any], Any] | None,
        seeder: Seeder | None,
        skippable: tuple[type[Exception], ...],
        *,
        substitutes: bool,
    ) -> None:
        """Without user code there is no `seeder`."""
        self._supply, self._transform, self._seeder, self._skippable = supply, transform, seeder, skippable
        self._substitutes = substitutes and not supply.is_stream

    def gather(self, plan: BatchPlan, announce: Announce | None) -> tuple[list[Any], Sequence[Any]]:
        """The indices that are left after skipping, and their samples. `announce` precedes each step."""
        plan.meter.forget_samples()  # the seeder may have asked for this batch before
        read = self._read_together(plan, announce)
        if read is not None and self._transform is None:
            return plan.indices, read
        indices, samples = self._one_by_one(plan, read, announce)
        # A sampler may have left samples out on purpose, so only its loader can choose a substitute.
        if indices or not self._substitutes or plan.request.indices is not None:
            return indices, samples
        return self._substitute(plan, announce)

    def _read_together(self, plan: BatchPlan, announce: Announce | None) -> Sequence[Any] | None:
        """None if the samples are to be read one by one, so that only the culprits are blamed or lost."""
        if self._supply.is_stream:
            return self._supply.together(plan)
        if plan.request.fatal or (announce and self._supply.reads_alike):
            return None
        if announce:
            announce(name_batch(plan.indices), -1)
        try:
            return self._supply.together(plan)
        except self._skippable:
            return None

    def _one_by_one(
        self, plan: BatchPlan, read: Sequence[Any] | None, announce: Announce | None
    ) -> tuple[list[Any], list[Any]]:
        request, transform = plan.request, self._transform
        fetch = self._supply.reader(plan) if read is None else None
        reseed = self._seeder.for_batch() if self._seeder else None
        is_careful = announce is not None or bool(request.fatal)
        indices, samples, seeds, position = [], [], sample_seeds(request), request.start - request.step
        for index, item in zip(plan.indices, plan.indices if read is None else read, strict=True):
            position, seed = position + request.step, next(seeds)
            if is_careful and not self._may_try(plan, index, position, announce):
                continue
            if reseed:
                reseed(seed)
            try:
                sample = item if fetch is None else fetch(item)
                samples.append(sample if transform is None else transform(sample))
                indices.append(index)
            except Exception as error:
                if not isinstance(error, self._skippable) or shortage_behind(error):
                    explain(error, self._supply.describe(index))
                    raise
                plan.meter.skip(self._supply.identify(index), f"{type(error).__name__}: {error}")
        return indices, samples

    def _may_try(self, plan: BatchPlan, index: Any, position: int, announce: Announce | None) -> bool:
        if position in plan.request.fatal:
            plan.meter.skip(self._supply.identify(index), f"{self._supply.describe(index)} keeps killing workers")
            return False
        if announce:
            announce(self._supply.describe(index), position)
        return True

    def _substitute(self, plan: BatchPlan, announce: Announce | None) -> tuple[list[Any], list[Any]]:
        """One sound sample for a batch that lost all of its own, so that every rank still takes this step."""
        request, size = plan.request, plan.request.order.size
        # Spread over the epoch, since the neighbours of a broken sample are likely to be broken too.
        for offset in range(0, size, max(1, size // SUBSTITUTE_ATTEMPTS)):
            position = (request.stop + offset) % size
            other = Request(request.order, request.epoch, position, position + 1, 1, fatal=request.fatal)
            indices, samples = self._one_by_one(self._supply.plan(other, read_ahead=False), None, announce)
            if indices:
                plan.meter.substitute(self._supply.identify(indices[0]))
                return indices, samples
        raise LoaderError(f"every sample that was tried fails. The first: {plan.meter.skipped[0][1]}")
