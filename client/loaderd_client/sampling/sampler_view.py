"""What `loader.sampler` is when the user gave none. Training loops call its `set_epoch`, and some count or list it."""

from collections.abc import Callable, Iterator

from loaderd_client.iteration.loader_state import LoaderState


class EpochSetter:
    """The `loader.sampler` of an iterable, which has no indices and so only `set_epoch`."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self.set_epoch = set_epoch


class SamplerView(EpochSetter):
    """Lists this rank's indices in the next pass's epoch."""

    def __init__(self, set_epoch: Callable[[int], None], state: LoaderState) -> None:
        super().__init__(set_epoch)
        self._state = state

    def __len__(self) -> int:
        return self._state.plan.index_count(self._state.order(), self._state.next_epoch)

    def __iter__(self) -> Iterator[int]:
        return self._state.plan.indices(self._state.order(), self._state.next_epoch)
