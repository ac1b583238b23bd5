"""The global random generators of `random`, NumPy and torch: seed one, see whether it was used, and put it back."""

from __future__ import annotations

import ctypes
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np


class Generator(ABC):
    @abstractmethod
    def seed(self, seed: int) -> None: ...

    @abstractmethod
    def get_state(self) -> Any: ...

    @abstractmethod
    def set_state(self, state: Any) -> None: ...

    @abstractmethod
    def memory(self) -> list[Any]:
        """Live views of everything that a draw can change."""


class Watch:
    """Reading a generator's state takes as long as a tiny batch does. Comparing its memory with a copy does not."""

    def __init__(self, generators: Iterable[Generator] = ()) -> None:
        self._then: dict[Generator, list[Any]] = {}
        self._now: dict[Generator, list[Any]] = {}
        for generator in generators:
            self._look_at(generator)

    def changed(self) -> list[Generator]:
        if self._then == self._now:
            return []
        return [generator for generator, then in self._then.items() if then != self._now[generator]]

    def _look_at(self, generator: Generator) -> None:
        self._now[generator] = parts = generator.memory()
        self._then[generator] = [part.copy() if isinstance(part, dict) else bytearray(part) for part in parts]


class SavedStates(Watch):
    def __init__(self) -> None:
        super().__init__()
        self._states: dict[Generator, Any] = {}

    def update(self) -> None:
        loaded = loaded_generators()
        for generator in self.changed() if len(self._then) == len(loaded) else loaded:
            self._states[generator] = generator.get_state()
            self._look_at(generator)

    def restore(self, only: Container[Generator] | None = None) -> None:
        for generator, state in self._states.items():
            if only is None or generator in only:
                generator.set_state(state)


class _Python(Generator):
    _own: Any = random.seed.__self__  # type: ignore[attr-defined]

    def seed(self, seed: int) -> None:
        random.seed(seed)

    def get_state(self) -> Any:
        return random.getstate()

    def set_state(self, state: Any) -> None:
        random.setstate(state)

    def memory(self) -> list[Any]:
        return [vars(self._own), _body_of(self._own)]  # `gauss` keeps a spare number in an attribute


class _NumPy(Generator):
    @cached_property
    def _own(self) -> Any:
        return np.random.get_state.__self__  # type: ignore[attr-defined]

    def seed(self, seed: int) -> None:
        seed = ~seed & 0xFFFFFFFF  # with torch's seed it would give torch's numbers
        try:
            self._own.seed(seed)
        except TypeError:  # the user has set another bit generator, whose spare normal `np.random.seed` would keep
            self.set_state(type(np.random.get_bit_generator())(seed).state)  # type: ignore[attr-defined]

    def get_state(self) -> Any:
        state: Any = np.random.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            state["state"]["key"] = state["state"]["key"].tolist()  # which set_state reads 15 times as fast
        return state

    def set_state(self, state: Any) -> None:
        np.random.set_state(state)

    def memory(self) -> list[Any]:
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

    def memory(self) -> list[Any]:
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
