"""Make the batch that a request names: read, cast, transform, select the output fields, collate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from loaderd.batch.collate import Collator
from loaderd.batch.fetchers import BatchPlan, DeclaredFetcher, Fetcher, MapFetcher, describe_batch
from loaderd.batch.iterables import IterableFetcher
from loaderd.batch.length_rules import LengthRules
from loaderd.batch.sample_loop import CrashTracer, Gatherer
from loaderd.batch.seeding import IterableSeeder, Seeder, Stage, in_pass_of, seed_all, seed_at, worker_seed
from loaderd.batch.structures import select_output
from loaderd.batch.user_code import UserCode, note_origin
from loaderd.batch.vision.guard import guarded
from loaderd.errors import DataError
from loaderd.index.model import Index
from loaderd.protocol.requests import Report, Request, Settings, output_names
from loaderd.read.limit import ReadLimit
from loaderd.read.resources import Resources
from loaderd.read.sinks import PrivateSink, Sink, Stacked


class BatchMaker:
    """Makes one job's batches: `fetcher.plan` prepares a request, and `make` turns that plan into a batch.

    For declared and map-style data a batch is a pure function of its request, so any worker can make it.

    Args:
        settings: How samples become batches.
        index: The declared dataset's index, or None if the samples come from `code`.
        code: The user's dataset and functions, if any.
        resources: The open files, caches and I/O engines for reading declared data.
        worker: This worker's id, or None in the caller's own process.
    """

    def __init__(
        self, settings: Settings, index: Index | None, code: UserCode | None, resources: Resources, worker: int | None
    ) -> None:
        self._settings, self._code = settings, code
        self._unstarted_worker = worker
        transform, self._collate_fn = (code.transform, code.collate_fn) if code else (None, None)
        if code and transform is not None:
            transform = partial(guarded, transform, code.channels_first)
        self._transformed = code.transformed if code else []
        self._skippable = () if not settings.skip_errors else (Exception,) if code else (DataError,)
        self._is_declared = index is not None
        self._is_as_stored = self._is_declared and transform is None  # no user code changes the samples
        self._seeder = (IterableSeeder if code and code.is_stream else Seeder)(in_caller=worker is None)
        self.fetcher: Fetcher
        if index is not None:
            names = None
            if settings.output is not None and self._transformed is not None:
                names = output_names(settings.output) + self._transformed
            self.fetcher = DeclaredFetcher(index, resources, names, repeats_samples=settings.repeats_samples)
        elif code is None:
            raise ValueError("a job needs a declared dataset or user code")
        elif code.is_stream:
            self.fetcher = IterableFetcher(code, worker)
        else:
            fetch_only = transform is None and not settings.skip_errors
            self.fetcher = MapFetcher(code.dataset, self._seeder, batched=settings.batched, fetch_only=fetch_only)
        self._rules = LengthRules(settings, index.varying_axes if index else {}, self.fetcher.masks, self._transformed)
        seeder = self._seeder if code else None
        self._gatherer = Gatherer(self.fetcher, transform, seeder, self._skippable, substitutes=settings.substitutes)

    def make(self, plan: BatchPlan, sink: Sink, trace: CrashTracer | None = None) -> tuple[Any, Report]:
        """Make the batch, with its arrays in `sink`, and report what that took. The batch is None if no sample is left.

        With `trace`, samples are read one by one, so that a crash can be traced to one.
        """
        if self._code and self._unstarted_worker is not None:
            self._start_worker(self._code, self._unstarted_worker, plan.request, trace)
        plan.stats.resume()
        if self._reads_in_place(plan, trace):
            with suppress(*self._skippable):
                return self._read_in_place(plan, sink)

        if self._code:
            with in_pass_of(plan.request):
                indices, content = self._seeder.run(lambda: self._gather(plan, trace))
            plan.stats.charge_user_code()
        else:
            indices, content = self._gather(plan, trace)
        if not indices:
            return None, plan.stats.report(0, 0, is_exhausted=not plan.stats.skipped)
        if self._collate_fn is None:
            content = select_output(self._collate(indices, content, sink), self._settings.output)
            plan.stats.charge_collation()
        return content, plan.stats.report(len(indices), sink.nbytes)

    def read_early(self, plan: BatchPlan, sink: Sink, limit: ReadLimit) -> None:
        """Read declared data into the plan, ahead of `make`. Batches that are split from it share the cost of that."""
        if isinstance(self.fetcher, DeclaredFetcher):
            plan.stats.resume()
            in_place = self._reads_in_place(plan, None)
            sink = sink if in_place else PrivateSink()
            plan.columns = self.fetcher.columns(plan, sink, may_lend=in_place, limit=limit)

    def is_finished(self, plan: BatchPlan) -> bool:
        """Say whether `read_early` has left nothing to do, so that any batch split from the plan is just its rows."""
        if plan.columns is None or self._code or not self._settings.batched or self._settings.pad is not None:
            return False
        return all(isinstance(each, Stacked) and not self._rules.of(name).joins for name, each in plan.columns.items())

    def _start_worker(self, code: UserCode, worker: int, request: Request, trace: CrashTracer | None) -> None:
        """Seed this worker and run `worker_init_fn`. This needs the first request, for its seed and epoch."""
        if trace:
            trace("worker_init_fn", -1)
        seed_all(seed := worker_seed(request, code.rank, worker))
        code.start_worker(worker, seed)
        self._unstarted_worker = None

    def _reads_in_place(self, plan: BatchPlan, trace: CrashTracer | None) -> bool:
        traces_crashes = trace is not None or bool(plan.request.fatal)
        return self._is_as_stored and self._collate_fn is None and self._settings.batched and not traces_crashes

    def _read_in_place(self, plan: BatchPlan, sink: Sink) -> tuple[Any, Report]:
        """Read from the files straight into the batch, with no sample in between."""
        assert isinstance(self.fetcher, DeclaredFetcher)
        batch = self._collator(plan.indices, sink).fields(self.fetcher.columns(plan, sink, may_lend=True))
        plan.stats.charge_collation()
        return select_output(batch, self._settings.output), plan.stats.report(len(plan.indices), sink.nbytes)

    def _gather(self, plan: BatchPlan, trace: CrashTracer | None) -> tuple[list[Any], Any]:
        """Return the indices that are left after skipping, and their samples or what `collate_fn` made of those."""
        indices, samples = self._gatherer.gather(plan, trace)
        if trace:
            trace(f"collating {describe_batch(indices)}", -1)
        if indices and self._collate_fn is not None:
            return indices, self._call_collate_fn(self._collate_fn, plan.request, indices, samples)
        return indices, samples

    def _call_collate_fn(
        self, collate_fn: Callable[[Any], Any], request: Request, indices: list[Any], samples: Sequence[Any]
    ) -> Any:
        if self._settings.output is not None:
            samples = [select_output(sample, self._settings.output) for sample in samples]
        if reseed := self._seeder.for_batch():
            reseed(seed_at(request, Stage.COLLATE, request.start))
        try:
            return collate_fn(samples if self._settings.batched else samples[0])
        except Exception as error:
            note_origin(error, f"collate_fn for {describe_batch(indices)}")
            raise

    def _collate(self, indices: list[Any], samples: Sequence[Any], sink: Sink) -> Any:
        collator = self._collator(indices, sink)
        try:
            if not self._settings.batched:
                return collator.single(samples[0])
            if self._is_declared and self._transformed is not None:
                columns = {name: [sample[name] for sample in samples] for name in samples[0]}
                return collator.fields(columns, self._transformed)
            return collator.samples(samples)
        except Exception as error:
            note_origin(error, f"collating {describe_batch(indices)}")
            raise

    def _collator(self, indices: list[Any], sink: Sink) -> Collator:
        def describe(row: int, name: str) -> str:
            return self.fetcher.describe(indices[row], name)

        return Collator(
            sink,
            self._rules,
            describe,
            self.fetcher.optional,
            self.fetcher.images,
            keeps_text_lists=self._is_declared,
        )
