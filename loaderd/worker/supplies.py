"""The three places that samples come from: a declared dataset, a map-style one, and an iterable."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from loaderd.index.model import Index
from loaderd.order.epoch import Purpose
from loaderd.order.permutation import derive
from loaderd.protocol.errors import examples
from loaderd.protocol.job import Request
from loaderd.worker.files import OpenFiles
from loaderd.worker.meter import Meter
from loaderd.worker.positions import Positions
from loaderd.worker.reader import DatasetReader, Located
from loaderd.worker.seeding import Seeder
from loaderd.worker.sinks import PrivateSink, Sink, Stacked
from loaderd.worker.user_code import UserCode, call_explained


@dataclass
class Plan:
    """A request whose samples are known, and whose data has been asked for."""

    request: Request
    indices: list[Any]
    located: Located | None = None
    meter: Meter = field(default_factory=Meter)


class Supply(ABC):
    @abstractmethod
    def plan(self, request: Request, *, read_ahead: bool) -> Plan: ...

    @abstractmethod
    def together(self, plan: Plan) -> Sequence[Any] | None:
        """All of the plan's samples at once, where that is quicker or the only way."""

    def one(self, plan: Plan, index: Any) -> Any:
        raise NotImplementedError

    def describe(self, index: Any, name: str = "") -> str:
        return f"sample {index!r}" + f", field '{name}'" * bool(name)


class Declared(Supply):
    def __init__(self, index: Index, files: OpenFiles, names: list[str] | None) -> None:
        self._reader = DatasetReader(index, files, names)
        self._count, self._positions = index.summary.count, Positions(may_unpickle=False)

    def plan(self, request: Request, *, read_ahead: bool) -> Plan:
        meter, indices = Meter(), self._checked(self._positions.indices(request))
        located = self._reader.locate(indices, request.order.seed, request.epoch)
        if read_ahead:
            in_blocks = request.order.block_length > 1 and request.indices is None
            if in_blocks and (blocks := self._positions.new_blocks(request, indices)).count:
                self._reader.advise_runs(blocks)
            self._reader.advise(located, runs_are_advised=in_blocks)
        meter.charge_reading(decoded=False)
        return Plan(request, indices.tolist(), located, meter)

    def columns(self, plan: Plan, sink: Sink) -> dict[str, Stacked | list[Any]]:
        assert plan.located is not None
        columns = self._reader.read(plan.located, sink)
        plan.meter.charge_reading(decoded=self._reader.used_library())
        return columns

    def together(self, plan: Plan) -> Sequence[Any]:
        columns = self.columns(plan, PrivateSink())
        listed = [column.handle if isinstance(column, Stacked) else column for column in columns.values()]
        return [dict(zip(columns, values, strict=True)) for values in zip(*listed, strict=True)]

    def one(self, plan: Plan, index: int) -> Any:
        sample = self._reader.sample(index, plan.request.order.seed, plan.request.epoch)
        plan.meter.charge_reading(decoded=self._reader.used_library())
        return sample

    def describe(self, index: int, name: str = "") -> str:
        return self._reader.describe(index, name)

    def _checked(self, chosen: np.ndarray | list[Any]) -> np.ndarray:
        if isinstance(chosen, np.ndarray):
            return chosen
        indices = np.array(chosen, np.int64)
        for outside in indices[(indices < -self._count) | (indices >= self._count)][:1]:
            raise IndexError(f"the sampler gave the index {outside} for a dataset of {self._count:,} samples")
        return indices % self._count


class Mapped(Supply):
    def __init__(self, code: UserCode, seeder: Seeder, *, batched: bool) -> None:
        self._dataset, self._seeder, self._positions = code.dataset, seeder, Positions(may_unpickle=True)
        self._get_many = _batch_getter(code.dataset) if batched else None

    def plan(self, request: Request, *, read_ahead: bool) -> Plan:
        indices = self._positions.indices(request)
        return Plan(request, indices if isinstance(indices, list) else indices.tolist())

    def together(self, plan: Plan) -> Sequence[Any] | None:
        if (get_many := self._get_many) is None:
            return None

        def get(indices: list[Any]) -> Any:
            return call_explained(get_many, indices, lambda: f"__getitems__ for {name_batch(indices)}")

        samples: Sequence[Any] = self._seeder.run(batch_seed(plan.request, "getitems"), get, plan.indices)
        return samples

    def one(self, plan: Plan, index: Any) -> Any:
        return self._dataset[index]


class Streamed(Supply):
    """A request's positions count this worker's own samples. It is seeded once: reseeding could break its sharding."""

    def __init__(self, code: UserCode, seeder: Seeder, worker: int) -> None:
        self._code, self._seeder, self._worker = code, seeder, worker
        self._stream: Iterator[Any] = iter(())
        self._epoch: tuple[int, int] | None = None
        self._drawn = 0

    def plan(self, request: Request, *, read_ahead: bool) -> Plan:
        return Plan(request, list(request.positions))

    def together(self, plan: Plan) -> Sequence[Any]:
        request = plan.request
        samples: list[Any] = call_explained(
            self._draw, request, lambda: f"the iterable, for {self.describe(self._drawn)}"
        )
        return [] if self._code.drop_last and len(samples) < len(request.positions) else samples

    def describe(self, index: Any, name: str = "") -> str:
        return f"{super().describe(index, name)} of worker {self._worker}"

    def _draw(self, request: Request) -> list[Any]:
        if self._epoch != (request.order.seed, request.epoch) or request.start < self._drawn or not request.start:
            self._seeder.seed_all(worker_seed(request, self._code.rank, self._worker))
            self._epoch, self._drawn = (request.order.seed, request.epoch), 0
            self._stream = self._code.stream()
        samples = []
        for sample in islice(self._stream, request.stop - self._drawn):
            if self._drawn >= request.start:
                samples.append(sample)
            self._drawn += 1
        if self._drawn < request.stop:
            self._stream = iter(())  # some iterators start again when they are asked after their end
        return samples


def sample_seeds(request: Request) -> list[int]:
    base = derive(Purpose.USER_CODE, request.order.seed, request.epoch, 0)
    seeds: list[int] = derive(base, np.arange(request.start, request.stop, request.step)).tolist()
    return seeds


def batch_seed(request: Request, stage: str) -> int:
    stream = 1 + ("getitems", "collate").index(stage)
    return int(derive(Purpose.USER_CODE, request.order.seed, request.epoch, stream, request.start)[0])


def worker_seed(request: Request, rank: int, worker: int) -> int:
    return int(derive(Purpose.USER_CODE, request.order.seed, request.epoch, 3, rank, worker)[0]) >> 1


def name_batch(indices: Sequence[Any]) -> str:
    return f"the samples {examples(map(repr, indices), len(indices))}"


def _batch_getter(dataset: Any) -> Callable[[list[Any]], Any] | None:
    """torch's Subset always has `__getitems__`, but mostly just loops, which would hide the samples from seeding."""
    inner, torch = dataset, sys.modules.get("torch")
    while torch and getattr(type(inner), "__getitems__", None) is torch.utils.data.Subset.__getitems__:
        inner = inner.dataset
    return getattr(dataset, "__getitems__", None) if getattr(inner, "__getitems__", None) else None
