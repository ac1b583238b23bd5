"""The interface of plans, which list the requests of an epoch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from loaderd.protocol.requests import Order
from loaderd_client.sampling.request_queue import PlannedRequest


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


@dataclass(frozen=True)
class Plan(ABC):
    """Lists this rank's requests for an epoch. A cursor says how far the list has got, in the plan's own unit."""

    shard: Shard
    is_pure: ClassVar[bool] = False  # it is one order for all ranks, which follows from the Order and the epoch alone
    is_stream: ClassVar[bool] = False  # it names no samples, so no batch can be asked for twice

    @abstractmethod
    def requests(self, order: Order, epoch: int, cursor: int, done: Collection[int] = ()) -> Iterator[PlannedRequest]:
        """Yield an epoch's requests from `cursor` on. `done` grows meanwhile, by each worker whose iterable ends."""

    @abstractmethod
    def cursor_after(self, order: Order, epoch: int, batches: int) -> int:
        """Return the cursor after so many batches of an epoch."""

    @abstractmethod
    def unit(self, shuffle: object) -> str:
        """Name what the cursor is a position in. A saved cursor means nothing in another unit."""

    @abstractmethod
    def length(self, order: Order, epoch: int) -> int:
        """Count the batches of a whole epoch. Raises TypeError if that is unknown."""

    def has_one_length(self) -> bool:
        """Say whether the epoch's number has no bearing on `length`."""
        return True

    def indices(self, order: Order, epoch: int) -> Iterator[int]:
        """Yield what `loader.sampler` lists. Beside a batch sampler that is every index, as under DataLoader."""
        return iter(range(order.size))

    def index_count(self, order: Order, epoch: int) -> int:
        return order.size

    def for_pass(self, source_epoch: int | None) -> Plan:
        """Return the plan for a pass whose dataset has been given this epoch."""
        return self

    def with_draws(self) -> tuple[Plan, Iterable[Any]]:
        """Return a plan for one pass, and a copy of what that pass draws from the user's sampler."""
        return self, ()

    def divides_samples(self) -> bool:
        """Say whether ranks get different samples, as far as can be told of a sampler."""
        return True

    def is_unrepeatable(self) -> bool:
        """Say whether the user's sampler is like torch's random ones, whose order no saved epoch can bring back."""
        return False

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
