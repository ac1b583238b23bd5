"""Seed `random`, NumPy and torch for each sample, so that results do not depend on which worker made it."""

from __future__ import annotations

import ctypes
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np

from loaderd.order.epoch import Purpose
from loaderd.order.permutation import derive
from loaderd.protocol.job import Request

# Seeding costs more than a tiny sample does. A generator that this many samples left alone is only watched.
TRIAL_SAMPLES = 16
# NumPy and torch use 32 bits of a seed. Steps of an odd size give 2**32 positions in a row different ones.
SEED_STEP = 0x9E3779B9
_Result = TypeVar("_Result")


class Stage(IntEnum):
    SAMPLE = 0
    GETITEMS = 1
    COLLATE = 2
    WORKER = 3


def seed_at(request: Request, stage: Stage, position: int) -> int:
    return _first_seed(request.order.seed, request.epoch, stage) + position * SEED_STEP


def worker_seed(request: Request, rank: int, worker: int) -> int:
    """As under DataLoader, `seed - id` is the same in all workers: iterables use it to agree on a shuffle."""
    return seed_at(request, Stage.WORKER, rank) + worker


def seed_all(seed: int) -> None:
    for generator in _generators():
        generator.seed(seed)


class Seeder:
    """Seeds the generators that user code draws from. If it draws from another after all, the batch is made again."""

    def __init__(self, *, in_caller: bool) -> None:
        """The caller's model draws from the same generators, and must not notice."""
        self._in_caller = in_caller
        self._all = _generators()
        self._used: list[_Generator] = []
        self._watched: dict[_Generator, object] = {}  # the others, each as it was last seen
        self._trials_left = TRIAL_SAMPLES

    @property
    def is_needed(self) -> bool:
        return bool(self._used or self._trials_left)

    def seed(self, seed: int) -> None:
        """For the user code that runs next, inside `run`."""
        if not self._trials_left:
            for generator in self._used:
                generator.seed(seed)
            return
        self._trials_left -= 1
        self._notice_use()
        for generator in self._all:
            generator.seed(seed)
        self._watch()

    def run(self, make: Callable[[], _Result]) -> _Result:
        """`make()`, from a call in which every generator that it drew from had been seeded."""
        self._watch()
        if not self._in_caller:
            return self._until_sound(make)
        callers = {generator: generator.state(self._watched.get(generator)) for generator in self._all}
        seeds_all = bool(self._trials_left)
        try:
            return self._until_sound(make)
        finally:
            for generator in callers if seeds_all else self._used:
                if generator in callers:
                    generator.restore(callers[generator])

    def _until_sound(self, make: Callable[[], _Result]) -> _Result:
        while True:
            try:
                result = make()
            except Exception:
                if self._was_sound():
                    raise
            else:
                if self._was_sound():
                    return result

    def _was_sound(self) -> bool:
        is_sound = not self._notice_use() or self._trials_left > 0
        if _TORCH not in self._all and "torch" in sys.modules:  # user code was the first to import it
            self._all.append(_TORCH)
            self._used.append(_TORCH)
            return False
        return is_sound

    def _watch(self) -> None:
        self._watched = {generator: generator.peek() for generator in self._all if generator not in self._used}

    def _notice_use(self) -> bool:
        used = [generator for generator, seen in self._watched.items() if generator.peek() != seen]
        for generator in used:
            del self._watched[generator]
            self._used.append(generator)
        return bool(used)


class StreamSeeder(Seeder):
    """An iterable is seeded once a pass: it cannot be redone, and seeding it again could break its sharding."""

    def __init__(self, *, in_caller: bool) -> None:
        super().__init__(in_caller=in_caller)
        self._trials_left = 0
        self._own: dict[_Generator, Any] = {}  # in the caller, the stream's states between its batches
        self._seen: dict[_Generator, object] = {}

    def run(self, make: Callable[[], _Result]) -> _Result:
        if not self._in_caller:
            return make()
        callers = {generator: generator.state() for generator in _generators()}
        _restore(self._own)
        try:
            return make()
        finally:
            seen = {generator: generator.peek() for generator in _generators()}
            self._own |= {g: g.read_state() for g, now in seen.items() if now != self._seen.get(g)}
            self._seen = seen
            _restore(callers)


class _Generator(ABC):
    """One library's global generator."""

    def __init__(self) -> None:
        self._last_read: tuple[object, Any] = None, None

    def state(self, seen: object = None) -> Any:
        """Reading one is slow, and mostly it is unchanged. `seen` is a current `peek`."""
        if (seen := seen or self.peek()) != self._last_read[0]:
            self._last_read = seen, self.read_state()
        return self._last_read[1]

    @abstractmethod
    def seed(self, seed: int) -> None: ...

    @abstractmethod
    def peek(self) -> object:
        """Something cheap that differs whenever the state does."""

    @abstractmethod
    def restore(self, state: Any) -> None: ...

    @abstractmethod
    def read_state(self) -> Any: ...


class _Python(_Generator):
    _own: Any = random.seed.__self__  # type: ignore[attr-defined]

    def seed(self, seed: int) -> None:
        random.seed(seed)

    def peek(self) -> object:
        return _body_of(self._own).raw, self._own.gauss_next

    def restore(self, state: Any) -> None:
        random.setstate(state)

    def read_state(self) -> Any:
        return random.getstate()


class _NumPy(_Generator):
    _own: Any = np.random.normal.__self__  # type: ignore[attr-defined]

    def seed(self, seed: int) -> None:
        np.random.seed(~seed & 0xFFFFFFFF)  # with torch's seed it would give torch's numbers

    def peek(self) -> object:
        return _body_of(self._own).raw, _body_of(np.random.get_bit_generator()).raw  # type: ignore[attr-defined]

    def restore(self, state: Any) -> None:
        np.random.set_state(state)

    def read_state(self) -> Any:
        state: Any = np.random.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            state["state"]["key"] = state["state"]["key"].tolist()  # which set_state reads 15 times as fast
        return state


class _Torch(_Generator):
    @cached_property
    def _own(self) -> Any:
        return sys.modules["torch"].default_generator

    def seed(self, seed: int) -> None:
        self._own.manual_seed(seed & 0x7FFFFFFFFFFFFFFF)

    def peek(self) -> object:
        return self._own.get_state().numpy().tobytes()

    def restore(self, state: Any) -> None:
        self._own.set_state(state)

    def read_state(self) -> Any:
        return self._own.get_state()


_PYTHON, _NUMPY, _TORCH = _Python(), _NumPy(), _Torch()


def _generators() -> list[_Generator]:
    return [_PYTHON, _NUMPY, _TORCH] if "torch" in sys.modules else [_PYTHON, _NUMPY]


def _restore(states: dict[_Generator, Any]) -> None:
    for generator, state in states.items():
        generator.restore(state)


@lru_cache(maxsize=8)
def _body_of(value: object) -> ctypes.Array[ctypes.c_char]:
    """An extension object's own memory, which is only ever compared. The cache keeps the object alive."""
    header = object.__basicsize__
    return (ctypes.c_char * (type(value).__basicsize__ - header)).from_address(id(value) + header)


@lru_cache(maxsize=16)
def _first_seed(seed: int, epoch: int, stage: Stage) -> int:
    return int(derive(Purpose.USER_CODE, seed, epoch, stage)[0]) >> 2
