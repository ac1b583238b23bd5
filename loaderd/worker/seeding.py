"""Seed `random`, NumPy and torch for each sample, so that results do not depend on which worker made it."""

from __future__ import annotations

import ctypes
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Any, TypeVar, TypeVarTuple

import numpy as np

from loaderd.order.epoch import Purpose
from loaderd.order.permutation import derive
from loaderd.protocol.job import Request

# Seeding costs more than a tiny sample does. A generator that this many samples left alone is only watched.
TRIAL_SAMPLES = 16
# NumPy and torch use 32 bits of a seed. Steps of an odd size give 2**32 positions in a row different ones.
SEED_STEP = 0x9E3779B9
_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")
_Mark = tuple[object, Any]  # how a generator looked, and its state if that was read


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
        self._watched: dict[_Generator, _Mark] = {}  # at least the others, each as it was last seen
        self._trials_left = TRIAL_SAMPLES
        self.is_needed = True

    def seed(self, seed: int) -> None:
        """For the user code that runs next, inside `run`."""
        if not self._trials_left:
            for generator in self._used:
                generator.seed(seed)
            return
        self._trials_left -= 1
        self._notice_use()
        self.is_needed = bool(self._used or self._trials_left)
        for generator in self._all:
            generator.seed(seed)
        self._watch()

    def run(self, make: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        """`make(*arguments)`, from a call in which every generator that it drew from had been seeded."""
        callers, seeds_all = {}, self._trials_left
        if self._in_caller:
            self._watched = callers = {generator: generator.save() for generator in self._all}
        else:
            self._watch()
        try:
            while True:
                try:
                    result = make(*arguments)
                except Exception:
                    if self._was_sound():
                        raise
                else:
                    if self._was_sound():
                        return result
        finally:
            for generator in callers if seeds_all else self._used:
                if generator in callers:
                    generator.restore(callers[generator])

    def _was_sound(self) -> bool:
        is_sound = not self._notice_use() or self._trials_left > 0
        if _TORCH not in self._all and "torch" in sys.modules:  # user code was the first to import it
            self._all.append(_TORCH)
            self._use(_TORCH)
            return False
        return is_sound

    def _watch(self) -> None:
        self._watched = {generator: generator.mark() for generator in self._all if generator not in self._used}

    def _notice_use(self) -> bool:
        is_noticed = False
        for generator, mark in self._watched.items():
            if generator not in self._used and generator.has_left(mark):
                self._use(generator)
                is_noticed = True
        return is_noticed

    def _use(self, generator: _Generator) -> None:
        self._used.append(generator)
        self.is_needed = True


class StreamSeeder(Seeder):
    """An iterable is seeded once a pass: it cannot be redone, and seeding it again could break its sharding."""

    def __init__(self, *, in_caller: bool) -> None:
        super().__init__(in_caller=in_caller)
        self._trials_left, self.is_needed = 0, False
        self._own: dict[_Generator, _Mark] = {}  # in the caller, the stream's states between its batches

    def run(self, make: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        if not self._in_caller:
            return make(*arguments)
        callers = {generator: generator.save() for generator in _generators()}
        _restore(self._own)
        try:
            return make(*arguments)
        finally:
            for generator in _generators():
                if generator not in self._own or generator.has_left(self._own[generator]):
                    self._own[generator] = generator.save_afresh()
            _restore(callers)


@lru_cache(maxsize=8)
def _body_of(value: object) -> ctypes.Array[ctypes.c_char]:
    """An extension object's own memory, which is only ever compared. The cache keeps the object alive."""
    header = object.__basicsize__
    return (ctypes.c_char * (type(value).__basicsize__ - header)).from_address(id(value) + header)


class _Generator(ABC):
    """One library's global generator."""

    @abstractmethod
    def seed(self, seed: int) -> None: ...

    @abstractmethod
    def mark(self) -> _Mark:
        """Cheap, and only for `has_left`."""

    @abstractmethod
    def has_left(self, mark: _Mark) -> bool: ...

    @abstractmethod
    def save_afresh(self) -> _Mark:
        """A mark that can also be restored."""

    @abstractmethod
    def save(self) -> _Mark:
        """The same, for a state that has mostly not changed since the last call."""

    @abstractmethod
    def restore(self, saved: _Mark) -> None: ...


class _SlowToRead(_Generator):
    """A look at its memory tells whether its state has changed, in a hundredth of the time that reading that takes."""

    _saved: _Mark = None, None

    def mark(self) -> _Mark:
        return self._look(), None

    def has_left(self, mark: _Mark) -> bool:
        return bool(self._look() != mark[0])

    def save_afresh(self) -> _Mark:
        return self._look(), self._read()

    def save(self) -> _Mark:
        if self._look() != self._saved[0]:
            self._saved = self.save_afresh()
        return self._saved

    @abstractmethod
    def _look(self) -> object: ...

    @abstractmethod
    def _read(self) -> Any: ...


class _Python(_SlowToRead):
    _own: Any = random.seed.__self__  # type: ignore[attr-defined]
    _body = _body_of(_own)

    def seed(self, seed: int) -> None:
        random.seed(seed)

    def restore(self, saved: _Mark) -> None:
        random.setstate(saved[1])

    def _look(self) -> object:
        return self._body.raw, self._own.gauss_next

    def _read(self) -> Any:
        return random.getstate()


class _NumPy(_SlowToRead):
    _body = _body_of(np.random.normal.__self__)  # type: ignore[attr-defined]

    def seed(self, seed: int) -> None:
        np.random.seed(~seed & 0xFFFFFFFF)  # with torch's seed it would give torch's numbers

    def restore(self, saved: _Mark) -> None:
        np.random.set_state(saved[1])

    def _look(self) -> object:
        return self._body.raw, _body_of(np.random.get_bit_generator()).raw  # type: ignore[attr-defined]

    def _read(self) -> Any:
        state: Any = np.random.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            state["state"]["key"] = state["state"]["key"].tolist()  # which set_state reads 15 times as fast
        return state


class _Torch(_Generator):
    @cached_property
    def _own(self) -> Any:
        return sys.modules["torch"].default_generator

    @cached_property
    def _bytes_at(self) -> Callable[[int], ctypes.Array[ctypes.c_char]]:
        size: int = self._own.get_state().nbytes
        return (ctypes.c_char * size).from_address

    def seed(self, seed: int) -> None:
        self._own.manual_seed(seed & 0x7FFFFFFFFFFFFFFF)

    def mark(self) -> _Mark:
        state = self._own.get_state()
        return self._bytes_at(state.data_ptr()).raw, state  # bytes compare far faster than tensors

    save = save_afresh = mark

    def has_left(self, mark: _Mark) -> bool:
        return self.mark()[0] != mark[0]

    def restore(self, saved: _Mark) -> None:
        self._own.set_state(saved[1])


_PYTHON, _NUMPY, _TORCH = _Python(), _NumPy(), _Torch()


def _generators() -> list[_Generator]:
    return [_PYTHON, _NUMPY, _TORCH] if "torch" in sys.modules else [_PYTHON, _NUMPY]


def _restore(states: dict[_Generator, _Mark]) -> None:
    for generator, state in states.items():
        generator.restore(state)


@lru_cache(maxsize=16)
def _first_seed(seed: int, epoch: int, stage: Stage) -> int:
    return int(derive(Purpose.USER_CODE, seed, epoch, stage)[0]) >> 2
