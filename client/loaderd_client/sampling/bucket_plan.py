"""The plan for batches of similar length, in which ranks take turns at the batches."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import cast

from loaderd.order.buckets import BucketOrder
from loaderd.protocol.requests import Order, Request
from loaderd_client.sampling.plan import Plan
from loaderd_client.sampling.request_queue import PlannedRequest
from loaderd_client.sampling.sharded_plan import SampleOrder

COUNTED_LIMIT = 10**7  # samples, whose sorting takes about ten seconds


@dataclass(frozen=True)
class BucketPlan(Plan):
    """Deals the global order's batches to the ranks, from the cursor on. The cursor is that order's."""

    buckets: BucketOrder
    samples: SampleOrder
    is_pure = True

    def requests(self, order: Order, epoch: int, cursor: int, done: Collection[int] = ()) -> Iterator[PlannedRequest]:
        return self.samples.with_indices(self._by_position(order, epoch, cursor), self.shard)

    def cursor_after(self, order: Order, epoch: int, batches: int) -> int:
        return self.buckets.cursor_after(order, epoch, batches * self.shard.world_size)

    def unit(self, shuffle: object) -> str:
        return f"{'shuffle' if shuffle else 'sorted'}, {self.samples.name}"

    def length(self, order: Order, epoch: int) -> int:
        if not self.has_one_length():
            _check_countable("this loader", order)
        shard, batches = self.shard, self.buckets.count(order, epoch)
        batches -= self._drops_incomplete and order.size % shard.batch_size > 0
        if not shard.equal_steps:
            return len(range(shard.rank, batches, shard.world_size))
        return batches // shard.world_size if shard.drop_last else -(-batches // shard.world_size)

    def has_one_length(self) -> bool:
        return self.buckets.has_one_count

    def indices(self, order: Order, epoch: int) -> Iterator[int]:
        return (index for each in self.requests(order, epoch, 0) for index in cast(list[int], each.request.indices))

    def index_count(self, order: Order, epoch: int) -> int:
        if self.buckets.is_drawn:
            _check_countable("this loader's sampler", order)
        return sum(len(each.request.positions) for each in self._by_position(order, epoch, 0))

    @property
    def _drops_incomplete(self) -> bool:
        return self.shard.drop_last and self.buckets.max_tokens is None

    def _by_position(self, order: Order, epoch: int, cursor: int) -> Iterator[PlannedRequest]:
        shard, batches = self.shard, self.buckets.batches(order, epoch, cursor)
        if self._drops_incomplete:
            batches = (batch for batch in batches if len(batch.positions) == shard.batch_size)
        while step := list(islice(batches, shard.world_size)):
            shares = [batch.positions for batch in step]
            if shard.equal_steps and len(shares) < shard.world_size:
                shares = [] if shard.drop_last else _divided(shares, shard.world_size)
            for own in shares[shard.rank : shard.rank + 1]:
                yield PlannedRequest(Request(order, epoch, own.start, own.stop, 1), step[-1].cursor, may_bundle=True)


def _check_countable(what: str, order: Order) -> None:
    if order.size > COUNTED_LIMIT:
        raise TypeError(
            f"{what} has no length, since that depends on how all of an epoch's {order.size:,} draws fall into "
            f"buckets, and at most {COUNTED_LIMIT:,} are counted"
        )


def _divided(batches: list[range], ranks: int) -> list[range]:
    """Halve an epoch's last batches until each rank has one. Samples come twice only if there are fewer than ranks."""
    while len(batches) < ranks and len(largest := max(batches, key=len)) > 1:
        at, half = batches.index(largest), len(largest) // 2
        batches[at : at + 1] = largest[:half], largest[half:]
    return list(islice(cycle(batches), ranks))
