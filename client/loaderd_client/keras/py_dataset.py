"""The PyDataset behind `ld.keras`.

Keras asks for batches by number: in a random order in `fit`, and in order in `evaluate` and `predict`. A shuffled
loader can read ahead only in its own order, so inside an epoch it ignores the number. An unshuffled one always serves
the batch that was asked for, which keeps predictions aligned.

Keras also probes for shapes, and that must not use up an epoch. With B and E for `on_epoch_begin` and `on_epoch_end`:

    torch         B 4 E   B 2 3 5 0 4 1 E
    JAX             4 E   B 2 3 5 0 4 1 E
    TensorFlow    0 1 E   B 2 3 5 0 4 1 E

A probe can look just like an epoch of one or two batches. Only its E differs, which comes from the iterator's `reset`.
"""

from __future__ import annotations

import sys
import threading
import traceback
import warnings
from itertools import islice
from typing import Any, Self

import keras
import numpy as np

from loaderd.errors import LoaderError
from loaderd.protocol.requests import for_field
from loaderd_client.argument_checks import integer
from loaderd_client.iteration.iterator import LoaderIterator
from loaderd_client.iteration.loader_state import LoaderState, Position
from loaderd_client.keras.sources import Hooks
from loaderd_client.keras.stream import Stream
from loaderd_client.stats import Stats

CALLERS_SEARCHED = 5  # for `reset`, which calls through an adapter and perhaps a wrapper of the user's
_ENDED = object()


class KerasData(keras.utils.PyDataset):  # type: ignore[misc]
    """A loader's batches as a `keras.utils.PyDataset`. Make one with `ld.keras`.

    If it shuffles, it serves an epoch's batches in its own order, whichever numbers Keras asks for.
    """

    def __init__(
        self, state: LoaderState, steps: int, stream: Stream | None, hooks: Hooks, *, follows_length: bool
    ) -> None:
        """Serve `steps` batches an epoch, from `stream` if the source goes on across epochs, and call its `hooks`."""
        super().__init__()
        self._state, self._steps, self._stream = state, steps, stream
        self._hooks, self._follows_length = hooks, follows_length
        self._is_sequential = state.plan.unit(state.shuffle) == "sequential"
        self._epoch, self._is_in_epoch = 0, False
        self._asked: set[int] = set()  # the numbers, in this epoch
        self._asked_before: set[int] = set()  # and in the last
        self._pass: LoaderIterator | None = None
        self._next_number = 0  # of the batch that follows the last one served
        self._stopped_by: int | None = None  # the thread that ended the last epoch early

    def __len__(self) -> int:
        return self._steps

    def __getitem__(self, number: int) -> Any:
        """Return a batch of the current epoch, as NumPy arrays.

        Args:
            number: The batch's number. Inside an epoch, only an unshuffled loader obeys it.
        """
        if not -self._steps <= number < self._steps:
            raise IndexError(f"there is no batch {number} among {self._steps}")
        with self._state.lock:  # TensorFlow calls from threads of its own
            batch = self._serve(int(number) % self._steps)
        if keras.backend.backend() == "tensorflow":  # it takes no lists, which is how a sample's tuples arrive
            batch = keras.tree.lists_to_tuples(batch)
        # The other backends read ahead from NumPy's memory without keeping its owner alive.
        return batch if keras.backend.backend() == "torch" else keras.tree.map_structure(_copied, batch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def on_epoch_begin(self) -> None:
        """Start the current epoch from its first batch. Keras calls this."""
        _refuse_sharding_by_keras()
        with self._state.lock:
            self._call_hook("on_epoch_begin")
            self._rewind()
            self._is_in_epoch, self._stopped_by = True, None

    def on_epoch_end(self) -> None:
        """Go on to the next epoch, unless Keras has only probed for shapes. Keras calls this."""
        with self._state.lock:
            is_whole = len(self._asked) == self._steps
            is_epoch = (is_whole or self._is_in_epoch) and not _is_reset()
            is_continued = is_epoch and self._asked_before and self._asked.isdisjoint(self._asked_before)
            if is_epoch and self._asked:
                self._epoch, self._asked_before = self._epoch + 1, self._asked
                if self._stream:
                    self._stream.next_epoch(self._epoch, self._next_number if self._is_in_epoch else self._steps)
            if is_epoch and not is_whole:
                self._stopped_by = threading.get_ident()
            self._is_in_epoch = False
            self._call_hook("on_epoch_end")
            self._rewind()
        if is_continued and not self._stream:
            warnings.warn(
                f"Keras takes fewer than the {self._steps} batches of an epoch, so some samples are missed and others "
                "repeated. Leave out steps_per_epoch; for whole batches only, pass drop_last=True to ld.keras, and for "
                "shorter epochs, steps=.",
                stacklevel=2,
            )

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch to train on next.

        Args:
            epoch: The epoch, from 0. Give it `fit`'s `initial_epoch`, which Keras does not pass on.
        """
        with self._state.lock:
            self._epoch, self._asked_before = integer("epoch", epoch, least=0), set()
            if self._stream:
                self._stream.restart(self._epoch)
            self._rewind()

    def stats(self) -> Stats:
        """Return the figures of the run so far. Print them for the bottleneck and what to try."""
        return self._state.stats()

    def close(self) -> None:
        """End the workers and any private daemon."""
        self._state.close()

    def _call_hook(self, name: str) -> None:
        if hook := self._hooks.get(name):
            hook()
            if self._follows_length:
                self._steps = len(self._state)

    def _rewind(self) -> None:
        self._pass, self._next_number, self._asked = None, 0, set()
        if self._stream is None:
            self._state.plan.set_sampler_epoch(self._epoch)
            self._state.open_feed().end_pass()

    def _serve(self, number: int) -> Any:
        if self._stream and self._stopped_by not in (None, threading.get_ident()):
            # TensorFlow reads on after a short epoch, and may train on this batch in the next.
            batch = self._stream.batch(0)
            self._stream.next_epoch(self._epoch, 1)
            return batch
        self._asked.add(number)
        batch = self._batch(self._next_number if self._is_in_epoch and not self._is_sequential else number)
        is_probe = not self._is_in_epoch and number == 1
        if is_probe and keras.backend.backend() == "tensorflow" and self._state.job.settings.pad is not None:
            return self._padded_further(self._batch(0), batch)
        return batch

    def _batch(self, number: int) -> Any:
        if self._stream:
            self._next_number = number + 1
            return self._stream.batch(number)
        is_in_turn = number in (0, self._next_number)
        batches = self._pass if number == self._next_number else None
        if batches is None:
            start = self._state.position_after(self._epoch, number)
            batches = LoaderIterator(self._state, start, read_ahead=is_in_turn)
        self._pass, self._next_number = batches if is_in_turn else None, number + 1
        if (batch := next(batches, _ENDED)) is _ENDED and number and not self._state.plan.has_one_length():
            self._pass = LoaderIterator(self._state, Position(self._epoch, 0))  # a short epoch's first batches fill it
            batch = next(self._pass, _ENDED)
        if batch is _ENDED:
            raise LoaderError(f"the data ended after {number} of an epoch's {self._steps} batches. Lower steps=.")
        return batch

    def _padded_further(self, first: Any, second: Any) -> Any:
        """Pad the second probe further, since TensorFlow takes an axis on which its two probes agree to be fixed."""
        settings = self._state.job.settings

        def lengthened(name: str, other: Any, array: Any) -> Any:
            fill, step = for_field(settings.pad, name), settings.pad_multiple or 1
            if fill is None or name.endswith(("_length", "_mask")) or getattr(array, "ndim", 0) < 2:
                return array
            if isinstance(settings.ragged, dict) and name in settings.ragged:  # only its first axis varies
                return array
            padded = _padded_axes(other, fill) | _padded_axes(array, fill) or {1}
            more = [(0, step * (axis in padded and size == other.shape[axis])) for axis, size in enumerate(array.shape)]
            return np.pad(array, more, constant_values=fill)

        names = {name: name for name in second} if settings.output is None else settings.output
        return keras.tree.map_structure_up_to(names, lengthened, names, first, second)


def _is_reset() -> bool:
    """Say whether the caller is Keras's `EpochIterator.reset`, which ends a probe and never an epoch."""
    callers = islice(traceback.walk_stack(sys._getframe(1)), CALLERS_SEARCHED)
    return any(frame.f_code.co_qualname.endswith("EpochIterator.reset") for frame, _ in callers)


def _padded_axes(batch: np.ndarray, fill: Any) -> set[int]:
    """Find the axes along which some sample ends in nothing but padding."""
    is_fill = np.isnan(batch) if np.isnan(fill) else batch == fill
    samples = [sample for sample in is_fill if not sample.all()]
    return {axis for axis in range(1, batch.ndim) if any(sample.take(-1, axis - 1).all() for sample in samples)}


def _refuse_sharding_by_keras() -> None:
    """Raise if Keras would shard the batches among processes.

    It would ask each for other numbers, and a shuffled loader would give them all the same batches.
    """
    distribution = keras.distribution.distribution()
    if getattr(distribution, "auto_shard_dataset", False) and getattr(distribution, "num_data_shards", 1) > 1:
        raise ValueError(
            "only one layer may shard: give the Keras distribution auto_shard_dataset=False, "
            "and ld.keras this process's rank= and world_size="
        )


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value
