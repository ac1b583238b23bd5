"""What `loader.sampler` is when the user gave none. Training loops call its `set_epoch`, and some count or list it."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from loaderd_client.iteration.loader_state import LoaderState
from loaderd_client.sampling.plans import Shard, ShardedPlan

INDICES_AT_ONCE = 8192


class EpochSetter:
    """The `loader.sampler` of an iterable, which has no indices and so only `set_epoch`."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self.set_epoch = set_epoch


class SamplerView(EpochSetter):
    """Lists this rank's indices in the next pass's epoch, even those that `drop_last` leaves out of a last batch."""

    def __init__(self, set_epoch: Callable[[int], None], state: LoaderState, shard: Shard) -> None:
        super().__init__(set_epoch)
        self._state, self._plan = state, ShardedPlan(replace(shard, batch_size=1))

    def __len__(self) -> int:
        return self._plan.length(self._state.order())

    def __iter__(self) -> Iterator[int]:
        from loaderd.order.epoch import samples_at

        order, epoch = self._state.order(), self._state.next_epoch
        positions = self._plan.positions(order.size, 0)
        for first in range(0, len(positions), INDICES_AT_ONCE):
            some = positions[first : first + INDICES_AT_ONCE]
            yield from samples_at(order, epoch, np.arange(some.start, some.stop, some.step)).tolist()
