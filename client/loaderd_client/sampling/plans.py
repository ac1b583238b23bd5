"""Plans, which list the requests of an epoch: for the loader's own order, for a sampler, and for an iterable."""

import operator
import pickle
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from numbers import Integral
from typing import Any, NamedTuple

from loaderd.protocol.requests import Order, Request
from loaderd_client.sampling.early_draws import begin_draws
from loaderd_client.sampling.request_queue import PlannedRequest

_REPLICA_COUNTS = "num_replicas", "world_size", "num_processes"  # what samplers that shard call theirs
_WRAPPED_SAMPLERS = 4  # followed from the outermost


@dataclass(frozen=True)
class Shard:
    """This rank's part of each epoch, and how it is cut into batches."""

    batch_size: int
    drop_last: bool
    rank: int
    world_size: int
    equal_steps: bool


class SamplerSignature(NamedTuple):
    """What can be seen of a sampler without drawing from it. One rank's saved state must do for all ranks."""

    settings: str = ""
    length: int = 0  # in its current epoch; 0 if it has none
    is_sharded: bool = False  # then another rank's may be longer by one


class Plan(ABC):
    """Lists this rank's requests for an epoch. A cursor says how far the list has got, in the plan's own unit."""

    @abstractmethod
    def requests(self, order: Order, epoch: int, cursor: int, done: Collection[int] = ()) -> Iterator[PlannedRequest]:
        """Yield an epoch's requests from `cursor` on. `done` grows meanwhile, by each worker whose iterable ends."""

    @abstractmethod
    def cursor_after(self, batches: int) -> int:
        """Return the cursor after so many batches of an epoch."""

    @abstractmethod
    def unit(self, shuffle: object) -> str:
        """Name what the cursor is a position in. A saved cursor means nothing in another unit."""

    @abstractmethod
    def length(self, order: Order) -> int:
        """Count the batches of a whole epoch. Raises TypeError if that is unknown."""

    def sampler_epoch(self, epoch: int) -> int:
        """Return the epoch that the user's sampler is in, which loops may set without telling the loader."""
        return epoch

    def set_sampler_epoch(self, epoch: int) -> None:
        """Call the `set_epoch` of the user's sampler, if there is one."""
        return

    def has_epochs(self) -> bool:
        """Say whether the user's sampler has a `set_epoch`."""
        return False

    def sampler_signature(self) -> SamplerSignature:
        return SamplerSignature()


@dataclass(frozen=True)
class ShardedPlan(Plan):
    """The loader's own order, divided among ranks: position p goes to rank (p - cursor) mod world_size.

    The cursor counts positions of the global order.
    """

    shard: Shard

    def requests(self, order: Order, epoch: int, cursor: int, done: Collection[int] = ()) -> Iterator[PlannedRequest]:
        size, world = self.shard.batch_size, self.shard.world_size
        own = self.positions(order.size, cursor)
        for start in own[::size]:
            cursor += size * world
            stop = min(start + size * world, own.stop) - world + 1
            yield PlannedRequest(Request(order, epoch, start, stop, world), cursor, -1, True)

    def cursor_after(self, batches: int) -> int:
        return batches * self.shard.batch_size * self.shard.world_size

    def unit(self, shuffle: object) -> str:
        return "blocks" if shuffle == "blocks" else "shuffle" if shuffle else "sequential"

    def length(self, order: Order) -> int:
        return -(-len(self.positions(order.size, 0)) // self.shard.batch_size)

    def positions(self, total: int, cursor: int) -> range:
        """Return this rank's positions from `cursor` on. With equal steps, the last may lie past `total` and wrap."""
        shard, left = self.shard, max(0, total - cursor)
        if not shard.equal_steps:
            own = len(range(shard.rank, left, shard.world_size))
        else:
            own = left // shard.world_size if shard.drop_last else -(-left // shard.world_size)
        own -= own % shard.batch_size if shard.drop_last else 0
        return range(cursor + shard.rank, cursor + shard.rank + own * shard.world_size, shard.world_size)


@dataclass(frozen=True)
class SamplerPlan(Plan):
    """The batches that the user's sampler chooses. The cursor counts its indices, or a batch sampler's batches."""

    shard: Shard
    sampler: Iterable[Any]
    is_batched: bool
    needs_integers: bool

    def requests(self, order: Order, epoch: int, cursor: int, done: Collection[int] = ()) -> Iterator[PlannedRequest]:
        drawn, (draws, is_fixed) = 0, begin_draws(self.sampler)
        for number, indices in enumerate(self._batches(draws, cursor), 1):
            drawn += len(indices)
            # Positions only seed user code here. They must differ between ranks, whose seeds may not.
            first = drawn - len(indices) + (0 if self.is_batched else cursor)
            start, world = first * self.shard.world_size + self.shard.rank, self.shard.world_size
            request = Request(order, epoch, start, start + len(indices) * world, world, self._encode(indices))
            may_bundle = is_fixed and isinstance(request.indices, list)
            if not self.is_batched:
                yield PlannedRequest(request, cursor + drawn, may_bundle=may_bundle)
            elif number > cursor:
                yield PlannedRequest(request, number, may_bundle=may_bundle)

    def cursor_after(self, batches: int) -> int:
        return batches if self.is_batched else batches * self.shard.batch_size

    def unit(self, shuffle: object) -> str:
        return f"{'batch ' * self.is_batched}sampler for {self.shard.world_size} rank(s)"

    def length(self, order: Order) -> int:
        return _length(self.sampler) if self.is_batched else _batch_count(_length(self.sampler), self.shard)

    def sampler_epoch(self, epoch: int) -> int:
        own = (getattr(sampler, "epoch", None) for sampler in self._samplers())
        return next((number for number in own if type(number) is int and number >= 0), epoch)

    def set_sampler_epoch(self, epoch: int) -> None:
        for sampler in self._samplers():
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(epoch)

    def has_epochs(self) -> bool:
        return any(hasattr(sampler, "set_epoch") for sampler in self._samplers())

    def sampler_signature(self) -> SamplerSignature:
        found = []
        for sampler in self._nested_samplers():
            names = ["batch_size", *_REPLICA_COUNTS, *(("seed", "shuffle") if hasattr(sampler, "num_replicas") else ())]
            found += [f"{name}={v}" for name in names if isinstance(v := getattr(sampler, name, None), Integral)]
        length = 0
        with suppress(TypeError, NotImplementedError):
            length = len(self.sampler)  # type: ignore[arg-type]
        return SamplerSignature(", ".join(found), length, self.shards_itself() or self.shard.world_size > 1)

    def shards_itself(self) -> bool:
        """Say whether the sampler seems to divide the samples among ranks, as DistributedSampler does."""
        return any(hasattr(sampler, name) for sampler in self._nested_samplers() for name in _REPLICA_COUNTS)

    def is_unrepeatable(self) -> bool:
        """Say whether the sampler is like torch's random ones, whose order no saved epoch can bring back."""
        return any(hasattr(sampler, "generator") and not hasattr(sampler, "set_epoch") for sampler in self._samplers())

    def _samplers(self) -> tuple[Any, Any]:
        """Return the sampler, and the one that it wraps if it is a batch sampler."""
        return self.sampler, getattr(self.sampler, "sampler", None) if self.is_batched else None

    def _nested_samplers(self) -> list[Any]:
        nested: list[Any] = [self.sampler]
        while len(nested) <= _WRAPPED_SAMPLERS and (inner := getattr(nested[-1], "sampler", None)) is not None:
            nested.append(inner)
        return nested

    def _batches(self, draws: Iterator[Any], cursor: int) -> Iterator[list[Any]]:
        if self.is_batched:
            for batch in map(list, draws):
                if not batch:
                    raise ValueError("the batch_sampler gave an empty batch")
                yield batch
            return
        indices = islice(draws, cursor, None)
        while batch := list(islice(indices, self.shard.batch_size)):
            if len(batch) == self.shard.batch_size or not self.shard.drop_last:
                yield batch

    def _encode(self, indices: list[Any]) -> list[int] | bytes:
        if self.needs_integers:
            return list(map(operator.index, indices))
        return indices if set(map(type, indices)) == {int} and max(map(abs, indices)) < 2**63 else pickle.dumps(indices)


@dataclass(frozen=True)
class IterablePlan(Plan):
    """An iterable's batches: workers take turns until each has run out.

    The cursor counts turns. A saved one counts batches instead; see `IterablePass`.
    """

    shard: Shard
    workers: int
    source: object
    source_epoch: int | None = None  # what its `set_epoch` got for this pass, for workers that persist

    def requests(self, order: Order, epoch: int, cursor: int, done: Collection[int] = ()) -> Iterator[PlannedRequest]:
        size = self.shard.batch_size
        for turn in count(cursor):
            if len(done) == self.workers:
                return
            if (worker := turn % self.workers) not in done:
                start = turn // self.workers * size
                told = None if start or self.source_epoch is None else [self.source_epoch]
                yield PlannedRequest(Request(order, epoch, start, start + size, 1, told), turn + 1, worker)

    def cursor_after(self, batches: int) -> int:
        return batches

    def unit(self, shuffle: object) -> str:
        shard = self.shard
        return f"iterable in batches of {shard.batch_size} from {self.workers} worker(s) for {shard.world_size} rank(s)"

    def length(self, order: Order) -> int:
        return _batch_count(_length(self.source), self.shard)


def _length(source: object) -> int:
    message = f"this loader has no length, since its {type(source).__name__} has none"
    if not isinstance(source, Sized):
        raise TypeError(message)
    try:
        return len(source)
    except TypeError as error:  # some DataPipes raise one without a word
        raise TypeError(message + f": {error}" * bool(str(error))) from error


def _batch_count(samples: int, shard: Shard) -> int:
    return samples // shard.batch_size if shard.drop_last else -(-samples // shard.batch_size)
