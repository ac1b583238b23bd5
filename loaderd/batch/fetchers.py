"""Fetch a batch's samples from a declared dataset or a map-style one. The fetcher for iterables is in `iterables`."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from numbers import Integral
from typing import Any

import numpy as np

from loaderd.batch.batch_stats import BatchStats
from loaderd.batch.positions import IndexResolver
from loaderd.batch.seeding import Seeder, Stage, sample_seeds, seed_at
from loaderd.batch.stacking import place
from loaderd.batch.user_code import note_origin
from loaderd.errors import ShortageError, examples
from loaderd.index.model import Index
from loaderd.order.epoch import samples_at
from loaderd.protocol.declaration import SOURCE_FIELD
from loaderd.protocol.parcel import ByteStrings
from loaderd.protocol.requests import Bundle, Request
from loaderd.read.dataset_reader import DatasetReader, is_wanted
from loaderd.read.limit import UNLIMITED, ReadLimit
from loaderd.read.located import Located
from loaderd.read.packed_reader import LocatedRows, PackedReader, open_reader
from loaderd.read.resources import Resources
from loaderd.read.sinks import PrivateSink, Sink, Stacked
from loaderd.storage.traffic import TrafficMeter
from loaderd.system.shortage import naming_shortages

NAMED_SAMPLES = 128  # of a batch that failed as a whole, so that the user can make it again
Columns = dict[str, Stacked | Sequence[Any]]


@dataclass
class BatchPlan:
    """A request with its dataset indices worked out. Declared data has also been located, and perhaps prefetched."""

    request: Request
    indices: list[Any]
    located: Located | LocatedRows | None = None  # the latter for a packed dataset
    stats: BatchStats = field(default_factory=BatchStats)
    columns: Columns | None = None  # its fields, if they have been read early

    def part(self, request: Request, first: int) -> BatchPlan:
        """Return the plan for the one of a bundle's requests that begins at this row. The first gets the statistics."""
        rows = slice(first, first + len(request.positions))
        columns = self.columns and {name: column[rows] for name, column in self.columns.items()}
        return BatchPlan(request, self.indices[rows], None, BatchStats() if first else self.stats, columns)


class Fetcher(ABC):
    """Reads samples from one kind of dataset, a batch at a time or one by one."""

    is_stream = False
    has_getitems = False  # if so, `fetch_batch` runs other code than `sample_getter`, and may give other samples
    masks: frozenset[str] = frozenset()  # the fields that say which part of a window is real
    optional: frozenset[str] = frozenset()  # those that may be None
    images: frozenset[str] = frozenset()  # those of `ld.image`

    @abstractmethod
    def plan(self, bundle: Bundle, *, read_ahead: bool) -> BatchPlan:
        """Work out a bundle's indices. With `read_ahead`, also ask the disk for their data, where that can be done."""

    @abstractmethod
    def fetch_batch(self, plan: BatchPlan) -> Sequence[Any] | None:
        """Return all of the plan's samples at once, or None if they are to be fetched one by one."""

    def sample_getter(self, plan: BatchPlan) -> Callable[[int], Any]:
        """Return the function from a row of the plan to its sample. An iterable has none."""
        raise NotImplementedError

    def sample_id(self, index: Any) -> int | str:
        """Return what the loader's statistics call this sample."""
        return int(index) if isinstance(index, Integral) else str(index)

    def describe(self, index: Any, name: str = "") -> str:
        """Name a sample, or its field `name`, for an error message."""
        return f"sample {index!r}" + f", field '{name}'" * bool(name)


class DeclaredFetcher(Fetcher):
    """Reads a declared dataset's files through its index: the fields in `names`, or all of them if that is None.

    With `repeats_samples`, random windows and crops go by position, so that each repeat gets its own.
    """

    def __init__(self, index: Index, resources: Resources, names: list[str] | None, *, repeats_samples: bool) -> None:
        self._stores, self._repeats_samples = resources.stores, repeats_samples
        with self._stores.active():
            self._reader = open_reader(index, resources, names)  # each kind takes what its own `locate` returns
        self._meter = TrafficMeter(self._stores.traffic, is_remote=bool(index.buckets))
        self._has_checked_amplification = False
        self._epoch_size, self._count = index.summary.count, index.samples.count
        self._resolver = IndexResolver(index.mixture.samples_at if index.mixture else samples_at, may_unpickle=False)
        self._sources = index.mixture if index.has_source_field and is_wanted(SOURCE_FIELD, names) else None
        self.masks = frozenset(f"{name}_mask" for name, table in index.parts[0].tables.items() if table.spec.masked)
        self.optional = frozenset(() if index.packing else index.optional)
        self.images = frozenset(
            name for name, table in index.parts[0].tables.items() if table.spec.decoding.format == "image"
        )

    def plan(self, bundle: Bundle, *, read_ahead: bool) -> BatchPlan:
        if (size := (request := bundle.joined()).order.size) != self._epoch_size:
            raise ValueError(f"a request for a dataset of {size:,} samples, which has {self._epoch_size:,}")
        (stats := BatchStats()).resume()
        indices = self._checked(self._resolver.indices(request))
        located = self._locate(indices, bundle.requests)
        if read_ahead:
            # Reading needs none of this.
            with suppress(ShortageError), naming_shortages("nothing is read ahead"), self._stores.active():
                self._read_ahead(located, request, stats)
        stats.charge_reading(self._meter.take(), decoded=False)
        return BatchPlan(request, indices.tolist(), located, stats)

    def columns(self, plan: BatchPlan, sink: Sink, *, may_lend: bool = False, limit: ReadLimit = UNLIMITED) -> Columns:
        """Read each field for the whole batch, as one array in `sink` where it can be, and else as a list of values.

        Pass `may_lend` only if the values will just be copied: they may then be read-only views of the decoded cache.
        """
        # Used only once: user code may have written to them, if the batch is being begun again.
        columns, plan.columns = plan.columns, None
        if columns is not None:
            sink.nbytes += sum(column.handle.nbytes for column in columns.values() if isinstance(column, Stacked))
            sink.nbytes += sum(column.content.nbytes for column in columns.values() if isinstance(column, ByteStrings))
            return columns
        located: Any = plan.located or self._locate(np.array(plan.indices), [plan.request])
        with self._stores.active():
            columns = self._reader.read(located, sink, may_lend=may_lend, limit=limit)
        if self._sources:
            columns[SOURCE_FIELD] = place(self._sources.sources_of(located.indices), sink)
        self._account(plan.stats)
        return columns

    def fetch_batch(self, plan: BatchPlan) -> Sequence[Any]:
        columns = self.columns(plan, PrivateSink())
        listed = [column.handle if isinstance(column, Stacked) else column for column in columns.values()]
        return list(map(dict, map(zip, repeat(list(columns)), zip(*listed, strict=True))))

    def sample_getter(self, plan: BatchPlan) -> Callable[[int], Any]:
        def read(row: int) -> Any:
            plan.stats.charge_user_code()
            request, index = plan.request, plan.indices[row]
            key = request.positions[row] if self._repeats_samples else None
            with self._stores.active():
                sample = self._reader.sample(index, request.order.seed, request.epoch, key)
            if self._sources:
                sample[SOURCE_FIELD] = self._sources.sources_of(np.array([index]))[0]
            self._account(plan.stats)
            return sample

        return read

    def describe(self, index: int, name: str = "") -> str:
        with self._stores.active():
            return self._reader.describe(index, name)

    def _locate(self, indices: np.ndarray, requests: list[Request]) -> Located | LocatedRows:
        keys = None
        if self._repeats_samples:
            keys = np.concatenate([np.arange(each.start, each.stop, each.step) for each in requests])
        return self._reader.locate(indices, requests[0].order.seed, requests[0].epoch, keys)

    def _account(self, stats: BatchStats) -> None:
        stats.charge_reading(self._meter.take(), decoded=self._reader.used_library())
        stats.warnings += self._reader.take_warnings()
        if disk_cache := self._stores.disk_cache:
            stats.warnings += disk_cache.take_warnings()

    def _read_ahead(self, located: Any, request: Request, stats: BatchStats) -> None:
        if request.is_in_blocks and isinstance(self._reader, DatasetReader):
            blocks = self._resolver.new_blocks(request, located.indices, self._count)
            self._reader.prefetch_blocks(located, blocks, request)
        else:
            self._reader.prefetch(located)
        is_scattered = request.order.shuffle or isinstance(self._reader, PackedReader)
        if is_scattered and not self._has_checked_amplification:
            room = self._stores.disk_cache.capacity if self._stores.disk_cache else 0
            stats.warnings = list(self._reader.amplification_warnings(located, request, room))
            self._has_checked_amplification = True

    def _checked(self, sampled: np.ndarray | list[Any]) -> np.ndarray:
        if isinstance(sampled, np.ndarray):
            return sampled
        indices = np.array(sampled, np.int64)
        for outside in indices[(indices < -self._count) | (indices >= self._count)][:1]:
            raise IndexError(f"the sampler gave the index {outside} for a dataset of {self._count:,} samples")
        return indices % self._count


class MapFetcher(Fetcher):
    """Fetches from a map-style dataset, through `__getitems__` if it has one and the loader is `batched`.

    `fetch_only` says that no sample is transformed or skipped, which allows a quicker loop.
    """

    def __init__(self, dataset: Any, seeder: Seeder, *, batched: bool, fetch_only: bool) -> None:
        self._dataset, self._seeder, self._resolver = dataset, seeder, IndexResolver(may_unpickle=True)
        self._getitems = _find_getitems(dataset) if batched else None
        self.has_getitems, self._fetch_only = self._getitems is not None, fetch_only

    def plan(self, bundle: Bundle, *, read_ahead: bool) -> BatchPlan:
        indices = self._resolver.indices(request := bundle.joined())
        return BatchPlan(request, indices if isinstance(indices, list) else indices.tolist())

    def fetch_batch(self, plan: BatchPlan) -> Sequence[Any] | None:
        if self._getitems is None:
            return self._fetch_each(plan) if self._fetch_only else None
        self._seeder.seed(seed_at(plan.request, Stage.GETITEMS, plan.request.start))
        try:
            return self._getitems(plan.indices.copy())
        except Exception as error:
            note_origin(error, f"__getitems__ for {describe_batch(plan.indices)}")
            raise

    def sample_getter(self, plan: BatchPlan) -> Callable[[int], Any]:
        return lambda row: self._dataset[plan.indices[row]]

    def _fetch_each(self, plan: BatchPlan) -> list[Any]:
        """Seed and fetch each sample in a bare loop, since the gatherer's costs more than a tiny sample does."""
        dataset, samples = self._dataset, []
        try:
            if reseed := self._seeder.for_batch():
                for index, seed in zip(plan.indices, sample_seeds(plan.request), strict=False):
                    reseed(seed)
                    samples.append(dataset[index])
            else:
                for index in plan.indices:
                    samples.append(dataset[index])
        except Exception as error:
            note_origin(error, self.describe(plan.indices[len(samples)]))
            raise
        return samples


def describe_batch(indices: Sequence[Any]) -> str:
    return f"the samples {examples(map(repr, indices), len(indices), NAMED_SAMPLES)}"


def _find_getitems(dataset: Any) -> Callable[[list[Any]], Sequence[Any]] | None:
    """Return the dataset's `__getitems__`, or None if it has none worth calling.

    torch's Subset always has one, but mostly just loops, which would hide the samples from seeding.
    """
    inner, torch = dataset, sys.modules.get("torch")
    while torch and getattr(type(inner), "__getitems__", None) is torch.utils.data.Subset.__getitems__:
        inner = inner.dataset
    return getattr(dataset, "__getitems__", None) if getattr(inner, "__getitems__", None) else None
