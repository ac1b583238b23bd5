"""Make batches in the caller with the workers' own code, for `num_workers=0`."""

import sys
from typing import Any

from loaderd.batch import stacking
from loaderd.batch.maker import BatchMaker
from loaderd.index.build import outline_of
from loaderd.index.identity import identify
from loaderd.protocol.requests import Bundle, Outline, Report
from loaderd.read.resources import Resources
from loaderd.read.sinks import PrivateSink
from loaderd.read.stores import open_stores
from loaderd_client.devices.host import Delivery, TorchDelivery
from loaderd_client.in_process.dataset import index_here
from loaderd_client.sampling.request_queue import PlannedRequest, RequestQueue
from loaderd_client.transport.feed import JobSpec


class InProcessFeed:
    """A feed that makes each batch when it is asked for, and so reads none ahead."""

    workers = worker_restarts = 0

    def __init__(self, job: JobSpec, delivery: Delivery) -> None:
        index = None if job.declaration is None else index_here(job.declaration, shows_progress=job.shows_progress)
        self.summary = None if index is None else index.summary
        self.identity = identify(job.declaration, index) if index and job.declaration else None
        self.outline = (index and job.declaration and outline_of(job.declaration, index)) or Outline()
        self._delivery, self._resources = delivery, Resources(stores=open_stores(index, job.settings.disk_cache))
        self._converts_tensors = job.code is not None and not isinstance(delivery, TorchDelivery)
        self._maker = BatchMaker(job.settings, index, job.code, self._resources, worker=None)

    def get(self, head: PlannedRequest, queue: RequestQueue) -> tuple[Any, Report]:
        plan = self._maker.fetcher.plan(Bundle([head.request]), read_ahead=True)
        batch, report = self._maker.make(plan, PrivateSink(self._delivery.wrap))
        if self._converts_tensors and "torch" in sys.modules:
            from loaderd_client.devices.map_tensors import map_tensors

            batch = map_tensors(stacking.tensor_values, batch)
        return self._delivery.to_device(batch), report

    def end_pass(self) -> None:
        self._resources.close_files()

    def close(self) -> None:
        self._resources.close_files()
        if disk_cache := self._resources.stores.disk_cache:
            disk_cache.close()
