"""Carry user code's objects from a forked worker to its own trainer, with their arrays left in the slot."""

from __future__ import annotations

import dataclasses
import io
import pickle
import sys
import traceback
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from loaderd.batch import stacking
from loaderd.errors import LoaderError
from loaderd.protocol.dtypes import is_number
from loaderd.protocol.parcel import ByteStrings, Placed, portable
from loaderd.read.sinks import SlotSink

INLINE_ARRAY_BYTES = 1024  # a smaller NumPy array is quicker to pickle than to place
_CUDA_ADVICE = (
    "CUDA cannot be used in a forked worker. Return CPU data and let the Loader's device= move it, "
    "or pass multiprocessing_context='spawn' or num_workers=0."
)


@portable
@dataclass(frozen=True)
class Pickled:
    """A batch or an exception from user code, pickled, with its arrays beside it in the slot.

    Receiving one runs nothing. A feed calls `load` only if its job has user code, and so a private daemon.
    """

    data: bytes
    arrays: list[Any]
    is_error: bool = False

    @staticmethod
    def of(batch: Any, sink: SlotSink) -> Pickled:
        """Pickle a batch. Its plain tensors and larger arrays go into `sink` instead of the pickle."""
        pickler = _Pickler(stream := io.BytesIO(), sink)
        try:
            pickler.dump(batch)
        except Exception as error:
            error.add_note("Raised by pickling a batch, which is how all but its arrays leave a worker.")
            raise
        return Pickled(stream.getvalue(), pickler.arrays)

    @staticmethod
    def of_error(error: Exception) -> Pickled:
        """Pickle an exception as its own type, with the worker's traceback as a note.

        Many cannot be rebuilt from their args, so each way is tried here first. The last resort is a `LoaderError`.
        """
        notes = getattr(error, "__notes__", [])
        if "CUDA" in str(error) and ("fork" in str(error) or "initialization" in str(error)):
            notes = [*notes, _CUDA_ADVICE]
        error.__notes__ = []
        notes = [*notes, "In the worker:\n" + "".join(traceback.format_exception(error)).rstrip()]
        bare = _Call(_bare_error, type(error), error.args, vars(error))
        as_text = _Call(_bare_error, type(error), (str(error),), {})
        for candidate in (error, bare, as_text):
            try:
                _Pickler(stream := io.BytesIO(), None).dump((candidate, notes))
                if str(pickle.loads(stream.getvalue())[0]) == str(error) or candidate is as_text:
                    return Pickled(stream.getvalue(), [], is_error=True)
            except Exception:
                continue
        return Pickled(pickle.dumps((LoaderError(f"{type(error).__name__}: {error}"), notes)), [], is_error=True)

    def load(self) -> Any:
        """Return the batch, or raise what the worker raised."""
        content = _Unpickler(io.BytesIO(self.data), self.arrays).load()
        if not self.is_error:
            return content
        error, error.__notes__ = content
        raise error


class _Pickler(pickle.Pickler):
    """Pickles an array as its number in `arrays`, and a class that cannot be imported as its address."""

    def __init__(self, stream: io.BytesIO, sink: SlotSink | None) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._sink = sink
        self.arrays: list[Placed | ByteStrings] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and not _is_importable(value):
            return _inherited_class, (id(value), value.__qualname__)
        if stacking.is_packed_sequence(value):
            return _packed_sequence, (type(value), value.data, value.batch_sizes.tolist(), *value[2:])
        if (placed := self._placed(value)) is None:
            return NotImplemented
        self.arrays.append(placed)
        return _array, (len(self.arrays) - 1,)

    def _placed(self, value: Any) -> Any:
        if isinstance(value, Placed | ByteStrings):
            return value
        if self._sink is None:
            return None
        if type(value) is np.ndarray and is_number(value.dtype) and value.nbytes > INLINE_ARRAY_BYTES:
            return dataclasses.replace(stacking.place(value, self._sink).handle, stays_numpy=True)
        if stacking.is_plain_tensor(value):
            placed = stacking.place(stacking.tensor_bits(value), self._sink).handle
            return dataclasses.replace(placed, bits_of=name) if (name := stacking.tensor_only_name(value)) else placed
        return None


class _Unpickler(pickle.Unpickler):
    """Turns the array numbers that `_Pickler` wrote back into arrays."""

    def __init__(self, stream: io.BytesIO, arrays: list[Any]) -> None:
        super().__init__(stream)
        self._arrays = arrays

    def find_class(self, module: str, name: str) -> Any:
        return self._arrays.__getitem__ if (module, name) == (__name__, "_array") else super().find_class(module, name)


class _Call:
    """An object that unpickles as `function(*arguments)`."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


def _packed_sequence(kind: Any, data: Any, batch_sizes: list[int], *indices: Any) -> Any:
    """Rebuild a PackedSequence. Its sizes must stay on the CPU, wherever the batch's tensors are moved."""
    return kind._make((data, sys.modules["torch"].tensor(batch_sizes, device="cpu"), *indices))


def _array(number: int) -> Any:
    raise NotImplementedError("_Unpickler stands in for this")


def _bare_error(kind: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


@lru_cache(maxsize=256)
def _is_importable(kind: type) -> bool:
    module: object = sys.modules.get(kind.__module__)
    found = reduce(lambda owner, name: getattr(owner, name, None), kind.__qualname__.split("."), module)
    return found is kind or kind.__module__ == "builtins"


@lru_cache(maxsize=256)
def _inherited_class(address: int, name: str) -> type:
    """Find a class by its address, which a fork keeps: one defined in a function, or defined again in a notebook."""
    pending, seen = [object], set()
    while pending:
        if id(kind := pending.pop()) == address and kind.__qualname__ == name:
            return kind
        if id(kind) not in seen:
            seen.add(id(kind))
            pending += type.__subclasses__(kind)
    raise LoaderError(f"the class {name} was made inside a worker, so its objects cannot leave it. Define it earlier.")
