"""Make the batch that a request names: read, cast, transform, arrange, collate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from loaderd.index.model import Index
from loaderd.protocol.errors import DataError, LoaderError
from loaderd.protocol.job import Report, Request, Settings, output_names
from loaderd.worker import supplies
from loaderd.worker.collate import Collator, arrange
from loaderd.worker.files import OpenFiles
from loaderd.worker.seeding import Seeder
from loaderd.worker.sinks import Sink
from loaderd.worker.supplies import Declared, Mapped, Plan, Streamed, Supply
from loaderd.worker.user_code import UserCode, call_explained, explain

SUBSTITUTE_ATTEMPTS = 1000
Announce = Callable[[str, int], None]  # what is about to be done, and for which position (or -1)


class BatchMaker:
    """For declared and map-style data a batch is a pure function of its request, so any worker can make it."""

    def __init__(
        self, settings: Settings, index: Index | None, code: UserCode | None, files: OpenFiles, worker: int | None
    ) -> None:
        """`worker` is None in the caller's own process."""
        self._settings, self._code = settings, code
        self._unstarted_worker = worker if code else None
        self._transform, self._collate_fn = (code.transform, code.collate_fn) if code else (None, None)
        self._skippable = () if not settings.skip_errors else (Exception,) if code else (DataError,)
        self.seeder = Seeder(may_redo=not (code and code.is_stream))
        self.supply: Supply
        if index is not None:
            is_narrowed = settings.output is not None and self._transform is None
            self.supply = Declared(index, files, output_names(settings.output) if is_narrowed else None)
        elif code is not None and code.is_stream:
            self.supply = Streamed(code, self.seeder, worker or 0)
        elif code is not None:
            self.supply = Mapped(code, self.seeder, batched=settings.batched)

    def make(self, plan: Plan, sink: Sink, announce: Announce | None = None) -> tuple[Any, Report]:
        """With `announce`, samples are read one by one, so that a crash can be traced to one."""
        self._start_worker(plan.request, announce)
        plan.meter.resume()
        is_untouched = self._transform is None and self._collate_fn is None and self._settings.batched
        if isinstance(self.supply, Declared) and is_untouched and not (announce or plan.request.fatal):
            with suppress(*self._skippable):
                batch = self._collator(plan.indices, sink).fields(self.supply.columns(plan, sink))
                return self._finish(plan, arrange(batch, self._settings.output), len(plan.indices), sink)

        while True:
            self.seeder.begin_batch()
            plan.meter.skipped.clear()
            indices, content = self._run_user_code(plan, announce)
            if self.seeder.was_sound():
                break
        if self._code:
            plan.meter.charge_user_code()
        if not indices:
            return None, plan.meter.report(0, 0, is_exhausted=not plan.meter.skipped)
        if self._collate_fn is None:
            content = arrange(self._collate(indices, content, sink), self._settings.output)
        return self._finish(plan, content, len(indices), sink)

    def _start_worker(self, request: Request, announce: Announce | None) -> None:
        if self._code and (worker := self._unstarted_worker) is not None:
            if announce:
                announce("worker_init_fn", -1)
            self.seeder.seed_all(seed := supplies.worker_seed(request, self._code.rank, worker))
            self._code.start_worker(worker, seed)
            self._unstarted_worker = None

    def _run_user_code(self, plan: Plan, announce: Announce | None) -> tuple[list[Any], Any]:
        """The indices that are left after skipping, and their samples or what `collate_fn` made of those."""
        is_streamed, together = isinstance(self.supply, Streamed), None
        if announce:
            announce(supplies.name_batch(plan.indices), -1)
        if not plan.request.fatal and not (announce and isinstance(self.supply, Declared)):
            with suppress(*() if is_streamed else self._skippable):  # one by one, only the culprits are lost
                together = self.supply.together(plan)

        if together is not None and self._transform is None:
            indices, samples = plan.indices[: len(together)] if is_streamed else plan.indices, together
        else:
            indices, samples = self._one_by_one(plan, together, announce)
            if not indices and not is_streamed:
                indices, samples = self._substitute(plan)
        if announce:
            announce(f"collating {supplies.name_batch(indices)}", -1)
        if not indices or (collate_fn := self._collate_fn) is None:
            return indices, samples
        if self._settings.output is not None:
            samples = [arrange(sample, self._settings.output) for sample in samples]

        def collate(argument: Any) -> Any:
            return call_explained(collate_fn, argument, lambda: f"collate_fn for {supplies.name_batch(indices)}")

        argument = samples if self._settings.batched else samples[0]
        return indices, self.seeder.run(supplies.batch_seed(plan.request, "collate"), collate, argument)

    def _one_by_one(
        self, plan: Plan, together: Sequence[Any] | None, announce: Announce | None
    ) -> tuple[list[Any], list[Any]]:
        def get(row: int) -> Any:
            sample = self.supply.one(plan, plan.indices[row]) if together is None else together[row]
            return sample if self._transform is None else self._transform(sample)

        indices, samples, positions = [], [], plan.request.positions
        seeds = supplies.sample_seeds(plan.request)
        for row in range(len(plan.indices) if together is None else len(together)):
            index = plan.indices[row]
            if plan.request.fatal and positions[row] in plan.request.fatal:
                plan.meter.skip(index, f"{self.supply.describe(index)} keeps killing workers")
                continue
            if announce:
                announce(self.supply.describe(index), positions[row])
            try:
                samples.append(self.seeder.run(seeds[row], get, row) if self._code else get(row))
                indices.append(index)
            except self._skippable as error:
                plan.meter.skip(index, f"{type(error).__name__}: {error}")
            except Exception as error:
                explain(error, f"sample {index!r}")
                raise
        return indices, samples

    def _substitute(self, plan: Plan) -> tuple[list[Any], list[Any]]:
        """One sound sample for a batch that lost all of its own, so that every rank still takes this step."""
        request = plan.request
        for attempt in range(min(SUBSTITUTE_ATTEMPTS, request.order.size)):
            # Spread over the epoch, since the neighbours of a broken sample are likely to be broken too.
            position = (request.stop + attempt * max(1, request.order.size // SUBSTITUTE_ATTEMPTS)) % request.order.size
            other = Request(request.order, request.epoch, position, position + 1, 1)
            indices, samples = self._one_by_one(self.supply.plan(other, read_ahead=False), None, None)
            if indices:
                text = f"every sample of a batch was skipped, so sample {indices[0]!r} is a substitute for them"
                plan.meter.warnings.append(("", text))
                return indices, samples
        raise LoaderError(f"every sample that was tried fails. The first: {plan.meter.skipped[0][1]}")

    def _collate(self, indices: list[Any], samples: Sequence[Any], sink: Sink) -> Any:
        collator = self._collator(indices, sink)
        if not self._settings.batched:
            return collator.single(samples[0])
        if isinstance(self.supply, Declared) and self._transform is None:
            return collator.fields({name: [sample[name] for sample in samples] for name in samples[0]})
        return collator.samples(samples)

    def _collator(self, indices: list[Any], sink: Sink) -> Collator:
        def describe(row: int, name: str) -> str:
            return self.supply.describe(indices[row], name)

        return Collator(sink, self._settings.pad, describe, keeps_text_lists=isinstance(self.supply, Declared))

    def _finish(self, plan: Plan, batch: Any, samples: int, sink: Sink) -> tuple[Any, Report]:
        plan.meter.charge_collation()
        return batch, plan.meter.report(samples, sink.nbytes)
