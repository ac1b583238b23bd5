"""Batches made in the caller by the workers' own code, for `num_workers=0`."""

from __future__ import annotations

import sys
from typing import Any

from loaderd.protocol.job import Report
from loaderd.worker import stacking
from loaderd.worker.batches import BatchMaker
from loaderd.worker.files import OpenFiles
from loaderd.worker.means import Means
from loaderd.worker.sinks import PrivateSink
from loaderd_client.delivery import Delivery, TorchDelivery
from loaderd_client.feed import Job
from loaderd_client.local_view import index_here
from loaderd_client.ring import Following, Step


class LocalFeed:
    worker_restarts = 0

    def __init__(self, job: Job, delivery: Delivery) -> None:
        index = None if job.declaration is None else index_here(job.declaration)
        self.summary = None if index is None else index.summary
        self._delivery, self._files = delivery, OpenFiles()
        self._converts_tensors = job.code is not None and not isinstance(delivery, TorchDelivery)
        self._maker = BatchMaker(job.settings, index, job.code, Means(self._files), worker=None)

    def get(self, step: Step, following: Following) -> tuple[Any, Report]:
        plan = self._maker.supply.plan(step.request, read_ahead=True)
        batch, report = self._maker.make(plan, PrivateSink(self._delivery.wrap))
        if self._converts_tensors and "torch" in sys.modules:
            from loaderd_client.trees import map_tensors

            batch = map_tensors(stacking.tensor_values, batch)
        return self._delivery.move(batch), report

    def end_pass(self) -> None:
        self._files.close()

    def close(self) -> None:
        self._files.close()
