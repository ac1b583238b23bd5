"""The PyDataset behind `ld.keras`.

Keras asks for batches by number: in a random order in `fit`, in order in `predict`, and outside any epoch when it
probes shapes. A shuffled loader can read ahead only in its own order, so inside an epoch it ignores the number.
An unshuffled one always serves the batch that was asked for, which keeps predictions aligned.
"""

from __future__ import annotations

import threading
from typing import Any, Self

import keras
import numpy as np

from loaderd.protocol.errors import LoaderError
from loaderd_client.loader import Loader
from loaderd_client.passes import Pass
from loaderd_client.stats import Stats

_ENDED = object()


class KerasData(keras.utils.PyDataset):  # type: ignore[misc]
    def __init__(self, loader: Loader, steps: int) -> None:
        super().__init__()
        self.loader, self._steps = loader, steps
        self._lock = threading.Lock()  # TensorFlow calls from threads of its own
        self._is_in_epoch = False
        self._pass: Pass | None = None
        self._epoch: int | None = None  # of an unshuffled loader, once this one has been used
        self._last_asked = -1

    def __len__(self) -> int:
        return self._steps

    def __getitem__(self, number: int) -> Any:
        if not -self._steps <= number < self._steps:
            raise IndexError(f"there is no batch {number} among {self._steps}")
        with self._lock:
            batch = self._batch(number % self._steps)
        # The other backends read ahead from NumPy's memory without keeping its owner alive.
        return batch if keras.backend.backend() == "torch" else keras.tree.map_structure(_copied, batch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def on_epoch_begin(self) -> None:
        with self._lock:
            self._is_in_epoch, self._pass, self._epoch = True, None, None

    def on_epoch_end(self) -> None:
        with self._lock:
            self._is_in_epoch, self._pass, self._epoch = False, None, None

    def stats(self) -> Stats:
        return self.loader.stats()

    def close(self) -> None:
        self.loader.close()

    def _batch(self, number: int) -> Any:
        loader, is_in_turn = self.loader, number in (0, self._last_asked + 1)
        self._last_asked = number
        if self._is_in_epoch and loader._plan.unit(loader._shuffle) != "sequential":
            if self._pass is None:
                self._pass = Pass(loader)
            batches = self._pass
        else:
            if self._is_in_epoch and self._epoch is None:
                self._epoch, _ = loader._begin_pass(None)
            epoch = loader._next_start[0] if self._epoch is None else self._epoch
            batches = Pass(loader, (epoch, loader._plan.cursor_after(number)), read_ahead=is_in_turn)
        if (batch := next(batches, _ENDED)) is _ENDED:
            raise LoaderError(f"the data ended before the {self._steps} batches of an epoch; lower steps=")
        return batch


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value
