"""Seed `random`, NumPy and torch for each sample, so that results do not depend on which worker made it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from functools import lru_cache
from itertools import count
from typing import TypeVar

from loaderd.batch.random_state import (
    TORCH,
    WATCHED,
    GlobalGenerator,
    SavedStates,
    loaded_generators,
    restore_states,
    save_states,
)
from loaderd.order.epoch import Purpose
from loaderd.order.permutation import derive
from loaderd.protocol.requests import Request

# Seeding costs more than a tiny sample does. `random` and NumPy are only watched if this many leave them alone.
WARMUP_SAMPLES = 16
# NumPy and torch use 32 bits of a seed. Steps of an odd size give 2**32 positions in a row different ones.
SEED_STEP = 0x9E3779B9
_Batch = TypeVar("_Batch")


class Stage(IntEnum):
    """The kinds of user code, each of which has a sequence of seeds of its own."""

    SAMPLE = 0
    GETITEMS = 1
    COLLATE = 2
    WORKER = 3
    DATAPIPE = 4


# The seed and the epoch of the batch that user code is making, for a declared dataset that it indexes.
current_pass: ContextVar[tuple[int, int] | None] = ContextVar("current_pass", default=None)


@contextmanager
def in_pass_of(request: Request) -> Iterator[None]:
    token = current_pass.set((request.order.seed, request.epoch))
    try:
        yield
    finally:
        current_pass.reset(token)


def seed_at(request: Request, stage: Stage, position: int) -> int:
    """Return the seed for this stage and position, which otherwise depends only on the loader's seed and the epoch."""
    return _first_seed(request.order.seed, request.epoch, stage) + position * SEED_STEP


def sample_seeds(request: Request) -> Iterator[int]:
    """Yield the seed of each of the request's samples in turn, without end."""
    return count(seed_at(request, Stage.SAMPLE, request.start), request.step * SEED_STEP)


def worker_seed(request: Request, rank: int, worker: int) -> int:
    """Return the seed that a worker starts with.

    As under DataLoader, `seed - id` is the same in all workers: iterables use it to agree on a shuffle.
    """
    return seed_at(request, Stage.WORKER, rank) + worker


def seed_all(seed: int) -> None:
    for generator in loaded_generators():
        generator.seed(seed)


class Seeder:
    """Seeds the global generators that user code draws from.

    torch's is always seeded: that is quick, and draws under `fork_rng()` would not show in its state. Those of `random`
    and NumPy are seeded for the first `WARMUP_SAMPLES`, and then only if they were used. An unused one's state is
    compared before and after each batch. If it has changed, the batch is made again with that generator seeded too.
    With `in_caller`, the states are put back after each batch, since the caller's model draws from the same generators.
    """

    def __init__(self, *, in_caller: bool) -> None:
        self._in_caller = in_caller
        self._used = [TORCH] if "torch" in sys.modules else []
        self._unused = list(WATCHED)
        self._last: SavedStates = {}  # of the unused generators, after the last batch
        self._warmup_left = WARMUP_SAMPLES
        self._warmup_seed: int | None = None  # the last one that the unused generators got in this batch

    def seed(self, seed: int) -> None:
        """Seed the generators for the user code that runs next. Call it only inside `run`."""
        if self._warmup_left:
            self._warmup_left -= 1
            if self._warmup_seed is not None:
                self._mark_used(self._drawn_since(self._warmup_seed))
            self._warmup_seed = seed
            for generator in self._unused:
                generator.seed(seed)
        for generator in self._used:
            generator.seed(seed)

    def for_batch(self) -> Callable[[int], object] | None:
        """Return the quickest equivalent of `seed` for one batch, or None if there is nothing to seed."""
        if self._warmup_left or len(self._used) > 1:
            return self.seed
        return self._used[0].seed if self._used else None

    def run(self, make: Callable[[], _Batch]) -> _Batch:
        """Call `make`, and again if it drew from an unseeded generator. Only the last call's result or error counts."""
        # In a worker nothing draws between batches, so the states after the last one are those before this one.
        before = save_states(loaded_generators()) if self._in_caller else self._last or save_states(self._unused)
        self._warmup_seed, seeds_all = None, self._warmup_left > 0
        try:
            while True:
                try:
                    result = make()
                except Exception:
                    if self._check_seeded(before):
                        raise
                else:
                    if self._check_seeded(before):
                        return result
        finally:
            if self._in_caller:
                restore_states({each: state for each, state in before.items() if seeds_all or each in self._used})

    def _check_seeded(self, before: SavedStates) -> bool:
        """Mark the generators that the batch drew from as used, and say whether all of them had been seeded."""
        self._last = after = save_states(self._unused)
        if self._warmup_seed is None:
            drawn = [generator for generator, state in after.items() if state != before[generator]]
        else:
            drawn = self._drawn_since(self._warmup_seed)
            restore_states(after)
        self._mark_used(drawn)
        if "torch" in sys.modules and TORCH not in self._used:  # user code was the first to import it
            self._used.append(TORCH)
            return False
        return not drawn or self._warmup_left > 0

    def _drawn_since(self, seed: int) -> list[GlobalGenerator]:
        """Find the unused generators that have moved since they got `seed`. This spoils the states of all unused ones.

        NumPy takes 25 times as long to give its state as to be seeded, which is too long to spend on each sample.
        """
        drawn = []
        for generator in self._unused:
            found = WATCHED[generator]()
            generator.seed(seed)
            if found != WATCHED[generator]():
                drawn.append(generator)
        return drawn

    def _mark_used(self, generators: list[GlobalGenerator]) -> None:
        self._used += generators
        self._unused = [generator for generator in self._unused if generator not in generators]


class IterableSeeder(Seeder):
    """Keeps an iterable's random states apart from the caller's, and seeds nothing itself.

    `IterableFetcher` seeds once a pass: a batch cannot be redone, and seeding again could break the sharding.
    """

    def __init__(self, *, in_caller: bool) -> None:
        super().__init__(in_caller=in_caller)
        self._used, self._warmup_left = [], 0
        self._own: SavedStates = {}  # in the caller, the iterable's states between its batches

    def run(self, make: Callable[[], _Batch]) -> _Batch:
        if not self._in_caller:
            return make()
        callers = save_states(loaded_generators())
        restore_states(self._own)
        try:
            return make()
        finally:
            self._own = save_states(loaded_generators())
            restore_states(callers)


@lru_cache(maxsize=16)
def _first_seed(seed: int, epoch: int, stage: Stage) -> int:
    return int(derive(Purpose.USER_CODE, seed, epoch, stage)[0]) >> 2
