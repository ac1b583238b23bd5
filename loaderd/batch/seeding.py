"""Seed `random`, NumPy and torch for each sample, so that results do not depend on which worker made it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import lru_cache
from itertools import count
from typing import TypeVar, TypeVarTuple

from loaderd.batch.random_state import TORCH, Generator, SavedStates, Watch, loaded_generators
from loaderd.order.epoch import Purpose
from loaderd.order.permutation import derive
from loaderd.protocol.job import Request

# Seeding costs more than a tiny sample does. A generator that this many samples left alone is only watched.
TRIAL_SAMPLES = 16
# NumPy and torch use 32 bits of a seed. Steps of an odd size give 2**32 positions in a row different ones.
SEED_STEP = 0x9E3779B9
_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class Stage(IntEnum):
    SAMPLE = 0
    GETITEMS = 1
    COLLATE = 2
    WORKER = 3


def seed_at(request: Request, stage: Stage, position: int) -> int:
    return _first_seed(request.order.seed, request.epoch, stage) + position * SEED_STEP


def sample_seeds(request: Request) -> Iterator[int]:
    """For its positions in turn."""
    return count(seed_at(request, Stage.SAMPLE, request.start), request.step * SEED_STEP)


def worker_seed(request: Request, rank: int, worker: int) -> int:
    """As under DataLoader, `seed - id` is the same in all workers: iterables use it to agree on a shuffle."""
    return seed_at(request, Stage.WORKER, rank) + worker


def seed_all(seed: int) -> None:
    for generator in loaded_generators():
        generator.seed(seed)


class Seeder:
    """Seeds the generators that user code draws from. If it draws from another after all, the batch is made again."""

    def __init__(self, *, in_caller: bool) -> None:
        """The caller's model draws from the same generators, and must not notice."""
        self._callers = SavedStates() if in_caller else None
        self._all = loaded_generators()
        self._used: list[Generator] = []
        self._watched = Watch()  # at least the others, each as it was last seen
        self._trials_left = TRIAL_SAMPLES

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

    def for_batch(self) -> Callable[[int], None] | None:
        """The quickest way to `seed` throughout one batch. None if there is nothing to do."""
        if self._trials_left or len(self._used) > 1:
            return self.seed
        return self._used[0].seed if self._used else None

    def run(self, make: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        """`make(*arguments)`, from a call in which every generator that it drew from had been seeded."""
        callers, seeds_all = self._callers, self._trials_left
        if callers:
            callers.update()
            self._watched = callers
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
            if callers and (seeds_all or self._used):
                callers.restore(None if seeds_all else self._used)

    def _was_sound(self) -> bool:
        is_sound = not self._notice_use() or self._trials_left > 0
        if TORCH not in self._all and "torch" in sys.modules:  # user code was the first to import it
            self._all.append(TORCH)
            self._used = [*dict.fromkeys([*self._used, TORCH])]
            return False
        return is_sound

    def _watch(self) -> None:
        self._watched = Watch(generator for generator in self._all if generator not in self._used)

    def _notice_use(self) -> bool:
        is_noticed = False
        for generator in self._watched.changed():
            if generator not in self._used:
                self._used.append(generator)
                is_noticed = True
        return is_noticed


class StreamSeeder(Seeder):
    """An iterable is seeded once a pass: it cannot be redone, and seeding it again could break its sharding."""

    def __init__(self, *, in_caller: bool) -> None:
        super().__init__(in_caller=in_caller)
        self._trials_left = 0
        self._own = SavedStates()  # in the caller, the stream's states between its batches

    def run(self, make: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        if not self._callers:
            return make(*arguments)
        self._callers.update()
        self._own.restore()
        try:
            return make(*arguments)
        finally:
            self._own.update()
            self._callers.restore()


@lru_cache(maxsize=16)
def _first_seed(seed: int, epoch: int, stage: Stage) -> int:
    return int(derive(Purpose.USER_CODE, seed, epoch, stage)[0]) >> 2
