"""Notice that the program has changed a variable of which a running worker has only the old copy."""

import warnings
from typing import Any

import numpy as np

from loaderd_client.keras.reach import Reach

COMPARED_BYTES = 2**16  # of one array; a larger one counts as changed only when it is replaced


class StaleCopyCheck:
    """Compares the variables that the workers' code reads with what they were when the workers began. It warns once."""

    def __init__(self, code: list[Any], *, is_needed: bool) -> None:
        self._code, self._is_needed = code, is_needed
        self._copied: dict[str, object] = {}

    def note_new_workers(self) -> None:
        if self._is_needed:
            self._copied = self._marks()

    def run(self) -> None:
        now = self._marks() if self._is_needed else {}
        if changed := [path for path, mark in now.items() if self._copied.get(path, mark) != mark]:
            self._is_needed = False
            warnings.warn(
                f"{changed[0]} has changed, but the worker that makes the batches goes on across epochs with its old "
                "copy. Pass num_workers=0 to ld.keras if it must see the change, or keep the value in a "
                "multiprocessing.Value.",
                stacklevel=2,
            )

    def _marks(self) -> dict[str, object]:
        return {path: _mark(value) for path, value in Reach(*self._code).values.items()}


def _mark(value: Any) -> object:
    """Return something that differs once the value has been changed or replaced."""
    if isinstance(value, np.ndarray) and value.flags.owndata and value.nbytes <= COMPARED_BYTES:
        return value.tobytes()  # an array that does not own its memory may share it with the worker
    if isinstance(value, int | float | str | np.generic):
        return str(value)  # NaN differs from itself
    return None if isinstance(value, dict | tuple) else id(value)  # their members are compared
