"""Make the batches of one request in a slot, each with its own report or error."""

import os
import sys
from contextlib import suppress
from itertools import accumulate, groupby
from time import perf_counter
from typing import Any

from loaderd.batch.fetchers import BatchPlan
from loaderd.batch.maker import BatchMaker
from loaderd.batch.pickling import Pickled
from loaderd.batch.sample_loop import CrashTracer
from loaderd.batch.user_code import UserCode
from loaderd.protocol.parcel import ParcelWriter
from loaderd.protocol.requests import Bundle, Report
from loaderd.read.limit import ReadLimit
from loaderd.read.sinks import SlotSink
from loaderd.system.shortage import shortage_behind
from loaderd.worker.memory_growth import MemoryGrowth


class SlotFiller:
    """Writes one job's batches into slots. `growth` watches the worker's memory after each batch of user `code`.

    `tells_traffic` must be False if the client may be of the first release.
    """

    def __init__(
        self, maker: BatchMaker, code: UserCode | None, growth: MemoryGrowth | None, *, tells_traffic: bool
    ) -> None:
        self.maker, self._code, self._growth, self._tells_traffic = maker, code, growth, tells_traffic
        self.is_ending = False  # the worker has been stopped or has grown too much, so it begins no further batch

    def fill(self, bundle: Bundle, whole: BatchPlan, writer: ParcelWriter, trace: CrashTracer | None) -> list[Report]:
        """Write the bundle's batches, which `whole` plans as one, and return their reports.

        It stops before a batch that fails, and once the bundle overruns; the client asks for the rest again. So only
        the first batch's error is raised.
        """
        plans = [(whole, 0)] if len(bundle.requests) == 1 else self._read_together(bundle, whole, writer)
        reports: list[Report] = []
        deadline = perf_counter() + bundle.overrun_s
        for plan, repeats in plans:
            try:
                batch, report = self._make(bundle, plan, writer, trace)
                writer.add([batch, report.to_list(with_traffic=self._tells_traffic)], repeats)
            except Exception:
                if not reports:
                    raise
                break
            reports += [report] * (1 + repeats)
            if self.is_ending or writer.end > bundle.overrun_bytes or perf_counter() > deadline:
                break
        writer.close()
        if self._code:
            for stream in (sys.stdout, sys.stderr):  # a worker that is killed would lose the user's prints
                with suppress(AttributeError, OSError, ValueError):
                    stream.flush()
        return reports

    def _read_together(self, bundle: Bundle, whole: BatchPlan, writer: ParcelWriter) -> list[tuple[BatchPlan, int]]:
        """Read all batches' samples at once. If that fails or overruns, each batch will read its own.

        Returns the plans to make, each with the number of following batches that differ from it only in their rows.
        """
        writer.reserve(bundle.slot_bytes - (start := writer.end))
        limit = ReadLimit(bundle.overrun_bytes, perf_counter() + bundle.overrun_s)
        try:
            self.maker.read_early(whole, SlotSink(writer, client_widens=bundle.client_widens), limit)
        except Exception:
            writer.end = start
        runs = [[request] for request in bundle.requests]
        if self.maker.is_finished(whole):  # the first one's report is its own
            runs[1:] = (list(run) for _, run in groupby(bundle.requests[1:], lambda request: len(request.positions)))
        rows = accumulate((len(run) * len(run[0].positions) for run in runs), initial=0)
        return [(whole.part(run[0], row), len(run) - 1) for run, row in zip(runs, rows, strict=False)]

    def _make(
        self, bundle: Bundle, plan: BatchPlan, writer: ParcelWriter, trace: CrashTracer | None
    ) -> tuple[Any, Report]:
        """Make one batch. User code's exception takes the batch's place."""
        sink = SlotSink(writer, client_widens=bundle.client_widens)
        if self._code is None:
            return self.maker.make(plan, sink, trace)
        try:
            batch, report = self.maker.make(plan, sink, trace)
            batch, report = Pickled.of(batch, sink), report._replace(bytes_used=sink.nbytes)
        except Exception as error:
            if len(bundle.requests) > 1 and shortage_behind(error):  # alone, the batch may fit
                raise
            batch, report = Pickled.of_error(error), plan.stats.report(0, 0)
        if self._growth and (grown := self._growth.after_batch(report.samples)):
            is_stream = self._code.is_stream
            self.is_ending |= not is_stream
            action = "An iterable's worker cannot be replaced" if is_stream else "Such workers are replaced"
            report.warnings.append(("growth", f"{grown}. {action}; max_worker_growth= sets the limit."))
        if self._growth:
            report = report._replace(memory=(os.getpid(), self._growth.resident_bytes))
        return batch, report
