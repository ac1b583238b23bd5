"""The global random generators of `random`, NumPy and torch: seed one, see whether it was used, and put it back."""

from __future__ import annotations

import ctypes
import random
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np


@dataclass(slots=True)
class Look:
    """Reading a generator's state takes as long as a tiny batch does. Comparing its memory with a copy does not."""

    then: list[Any]
    now: list[Any]

    def is_stale(self) -> bool:
        return self.then != self.now


Saved = tuple[Look, Any]  # with the state


class Generator(ABC):
    _saved: Saved | None = None

    @abstractmethod
    def seed(self, seed: int) -> None: ...

    @abstractmethod
    def get_state(self) -> Any: ...

    @abstractmethod
    def set_state(self, state: Any) -> None: ...

    @abstractmethod
    def _memory(self) -> list[Any]:
        """Live views of everything that a draw can change."""

    def look(self) -> Look:
        parts = self._memory()
        return Look([part.copy() if isinstance(part, dict) else bytearray(part) for part in parts], parts)

    def save_afresh(self) -> Saved:
        return self.look(), self.get_state()

    def save(self) -> Saved:
        """For a state that has mostly not changed since the last call."""
        if (saved := self._saved) is None or saved[0].is_stale():
            saved = self._saved = self.save_afresh()
        return saved


class _Python(Generator):
    _own: Any = random.seed.__self__  # type: ignore[attr-defined]

    def seed(self, seed: int) -> None:
        random.seed(seed)

    def get_state(self) -> Any:
        return random.getstate()

    def set_state(self, state: Any) -> None:
        random.setstate(state)

    def _memory(self) -> list[Any]:
        return [vars(self._own), _body_of(self._own)]  # `gauss` keeps a spare number in an attribute


class _NumPy(Generator):
    _own: Any = np.random.normal.__self__  # type: ignore[attr-defined]

    def seed(self, seed: int) -> None:
        np.random.seed(~seed & 0xFFFFFFFF)  # with torch's seed it would give torch's numbers

    def get_state(self) -> Any:
        state: Any = np.random.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            state["state"]["key"] = state["state"]["key"].tolist()  # which set_state reads 15 times as fast
        return state

    def set_state(self, state: Any) -> None:
        np.random.set_state(state)

    def _memory(self) -> list[Any]:
        return [_body_of(self._own), _body_of(np.random.get_bit_generator())]  # type: ignore[attr-defined]


class _Torch(Generator):
    @cached_property
    def _own(self) -> Any:
        return sys.modules["torch"].default_generator

    def seed(self, seed: int) -> None:
        self._own.manual_seed(seed & 0x7FFFFFFFFFFFFFFF)

    def get_state(self) -> Any:
        return self._own.get_state()

    def set_state(self, state: Any) -> None:
        self._own.set_state(state)

    def _memory(self) -> list[Any]:
        address = self._own._cdata  # of the C++ object, whose size only the allocator knows
        return [_view(self._own, address, _allocated_size(address))]


PYTHON, NUMPY, TORCH = _Python(), _NumPy(), _Torch()
_allocated_size = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)(("malloc_usable_size", ctypes.CDLL(None)))


def loaded_generators() -> list[Generator]:
    return [PYTHON, NUMPY, TORCH] if "torch" in sys.modules else [PYTHON, NUMPY]


def _body_of(value: object) -> ctypes.Array[ctypes.c_char]:
    """An extension object's fields, without the reference count."""
    header = object.__basicsize__
    return _view(value, id(value) + header, type(value).__basicsize__ - header)


@lru_cache(maxsize=8)
def _view(owner: object, address: int, size: int) -> ctypes.Array[ctypes.c_char]:
    """It is only ever compared, and keeps its owner alive."""
    view = (ctypes.c_char * size).from_address(address)
    vars(view)["owner"] = owner
    return view
