"""The plan for the loader's own order, in which ranks take turns at the samples."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from loaderd.protocol.requests import Order, Request
from loaderd_client.sampling.plan import Plan, Shard
from loaderd_client.sampling.request_queue import PlannedRequest

POSITIONS_AT_ONCE = 8192  # working out an order has a fixed cost of some hundred NumPy calls


class SampleOrder(NamedTuple):
    """An order other than a shuffle: a mixture's, one by weights, or one in buckets."""

    name: str  # with a digest of whatever decides it
    samples_at: Callable[[Order, int, np.ndarray], np.ndarray]
    size: int  # of the epochs that it was made for
    is_sent: bool = True  # workers do not know it, so requests carry their indices

    def with_indices(self, planned: Iterable[PlannedRequest], shard: Shard) -> Iterator[PlannedRequest]:
        """Fill in the indices of one epoch's requests."""
        remaining, at_once = iter(planned), max(1, POSITIONS_AT_ONCE // (shard.batch_size * shard.world_size))
        while some := list(islice(remaining, at_once)):
            order, epoch = some[0].request[:2]
            if order.size != self.size:
                raise ValueError(
                    f"the dataset now has {order.size:,} samples, but its weights or lengths are those of "
                    f"{self.size:,}. Make a new Loader."
                )
            positions = np.concatenate([np.arange(*each.request[2:5]) for each in some])
            indices = iter(self.samples_at(order, epoch, positions).tolist())
            for each in some:
                own = list(islice(indices, len(each.request.positions)))
                yield each._replace(request=each.request._replace(indices=own))


@dataclass(frozen=True)
class ShardedPlan(Plan):
    """Divides an order among ranks: position p goes to rank (p - cursor) mod world_size.

    The cursor counts positions of the global order, which is a plain one unless its samples are `drawn`.
    """

    drawn: SampleOrder | None = None
    is_pure = True

    def requests(self, order: Order, epoch: int, cursor: int, done: Collection[int] = ()) -> Iterator[PlannedRequest]:
        planned = self._by_position(order, epoch, cursor)
        return self.drawn.with_indices(planned, self.shard) if self.drawn and self.drawn.is_sent else planned

    def cursor_after(self, order: Order, epoch: int, batches: int) -> int:
        return min(order.size, batches * self.shard.batch_size * self.shard.world_size)

    def unit(self, shuffle: object) -> str:
        kind = "blocks" if shuffle == "blocks" else "shuffle" if shuffle else "sequential"
        return f"{kind}, {self.drawn.name}" if self.drawn else kind

    def length(self, order: Order, epoch: int) -> int:
        return -(-len(self.positions(order.size, 0)) // self.shard.batch_size)

    def indices(self, order: Order, epoch: int) -> Iterator[int]:
        from loaderd.order.epoch import samples_at

        positions, order_of = self._listed(order), self.drawn.samples_at if self.drawn else samples_at
        for first in range(0, len(positions), POSITIONS_AT_ONCE):
            some = positions[first : first + POSITIONS_AT_ONCE]
            yield from order_of(order, epoch, np.arange(some.start, some.stop, some.step)).tolist()

    def index_count(self, order: Order, epoch: int) -> int:
        return len(self._listed(order))

    def positions(self, total: int, cursor: int) -> range:
        """Return this rank's positions from `cursor` on. With equal steps, the last may lie past `total` and wrap."""
        shard, left = self.shard, max(0, total - cursor)
        if not shard.equal_steps:
            own = len(range(shard.rank, left, shard.world_size))
        else:
            own = left // shard.world_size if shard.drop_last else -(-left // shard.world_size)
        own -= own % shard.batch_size if shard.drop_last else 0
        return range(cursor + shard.rank, cursor + shard.rank + own * shard.world_size, shard.world_size)

    def _listed(self, order: Order) -> range:
        """Return this rank's positions, even those that `drop_last` leaves out of a last batch."""
        return ShardedPlan(replace(self.shard, batch_size=1)).positions(order.size, 0)

    def _by_position(self, order: Order, epoch: int, cursor: int) -> Iterator[PlannedRequest]:
        size, world = self.shard.batch_size, self.shard.world_size
        own = self.positions(order.size, cursor)
        for start in own[::size]:
            cursor += size * world
            stop = min(start + size * world, own.stop) - world + 1
            yield PlannedRequest(Request(order, epoch, start, stop, world), cursor, -1, True)
