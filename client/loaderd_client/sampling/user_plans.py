"""The plans that follow the user's own order: a sampler's, or an iterable's."""

import operator
import pickle
from collections.abc import Collection, Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, islice, tee
from numbers import Integral
from typing import Any

from loaderd.protocol.requests import Order, Request
from loaderd_client.sampling.early_draws import begin_draws
from loaderd_client.sampling.plan import Plan, SamplerSignature, Shard
from loaderd_client.sampling.request_queue import PlannedRequest

_REPLICA_COUNTS = "num_replicas", "world_size", "num_processes"  # what samplers that shard call theirs
_WRAPPED_SAMPLERS = 4  # followed from the outermost


@dataclass(frozen=True)
class SamplerPlan(Plan):
    """The batches that the user's sampler chooses. The cursor counts its indices, or a batch sampler's batches."""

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

    def cursor_after(self, order: Order, epoch: int, batches: int) -> int:
        return batches if self.is_batched else batches * self.shard.batch_size

    def unit(self, shuffle: object) -> str:
        return f"{'batch ' * self.is_batched}sampler for {self.shard.world_size} rank(s)"

    def length(self, order: Order, epoch: int) -> int:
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
        return SamplerSignature(", ".join(found), length, self.divides_samples() or self.shard.world_size > 1)

    def divides_samples(self) -> bool:
        return any(hasattr(sampler, name) for sampler in self._nested_samplers() for name in _REPLICA_COUNTS)

    def is_unrepeatable(self) -> bool:
        return any(hasattr(sampler, "generator") and not hasattr(sampler, "set_epoch") for sampler in self._samplers())

    def with_draws(self) -> tuple[Plan, Iterable[Any]]:
        own, others = tee(map(list, self.sampler) if self.is_batched else islice(self.sampler, None))
        return replace(self, sampler=own), others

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

    workers: int
    source: object
    source_epoch: int | None = None  # what its `set_epoch` got for this pass, for workers that persist
    is_stream = True

    def requests(self, order: Order, epoch: int, cursor: int, done: Collection[int] = ()) -> Iterator[PlannedRequest]:
        size = self.shard.batch_size
        for turn in count(cursor):
            if len(done) == self.workers:
                return
            if (worker := turn % self.workers) not in done:
                start = turn // self.workers * size
                told = None if start or self.source_epoch is None else [self.source_epoch]
                yield PlannedRequest(Request(order, epoch, start, start + size, 1, told), turn + 1, worker)

    def cursor_after(self, order: Order, epoch: int, batches: int) -> int:
        return batches

    def unit(self, shuffle: object) -> str:
        shard = self.shard
        return f"iterable in batches of {shard.batch_size} from {self.workers} worker(s) for {shard.world_size} rank(s)"

    def length(self, order: Order, epoch: int) -> int:
        return _batch_count(_length(self.source), self.shard)

    def for_pass(self, source_epoch: int | None) -> Plan:
        return replace(self, source_epoch=source_epoch)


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
