"""Seed `random`, NumPy and torch for each sample, so that results do not depend on which worker made it."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

# Seeding costs more than a tiny sample does. A generator that this many samples left alone is only watched.
TRIAL_SAMPLES = 64
_WATCH_SEED = 0


class _Generator(NamedTuple):
    seed: Callable[[int], object]
    mark: Callable[[], object]  # differs once the generator has been used; may itself use it
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def _generators() -> list[_Generator]:
    found = [
        _Generator(random.seed, random.random, random.getstate, random.setstate),
        # One 32-bit word would give two of 100,000 samples the same stream.
        _Generator(
            lambda seed: np.random.seed([seed >> 32, seed & 0xFFFFFFFF]),
            np.random.random,
            np.random.get_state,
            np.random.set_state,
        ),
    ]
    if torch := sys.modules.get("torch"):
        own = torch.default_generator
        found.append(_Generator(own.manual_seed, lambda: torch.rand(2).tolist(), own.get_state, own.set_state))
    return found


class Seeder:
    """Seeds the generators that user code draws from. If it draws from another after all, the batch must be redone."""

    def __init__(self, *, may_redo: bool) -> None:
        """What cannot be redone is a stream, which `seed_all` seeds once."""
        self._all = _generators()
        self._seeded = list(self._all) if may_redo else []
        self._on_trial = list(self._seeded)
        self._may_redo = may_redo
        self._own_states: list[Any] = []  # only a stream carries random state from batch to batch
        self._trials = 0
        self._watched: dict[_Generator, object] = {}  # each with its mark when unused

    def seed_all(self, seed: int) -> None:
        for generator in self._all:
            generator.seed(seed)

    def run(self, seed: int, function: Callable[[Any], Any], argument: Any) -> Any:
        for generator in self._seeded:
            generator.seed(seed)
        result = function(argument)
        if self._on_trial:
            self._on_trial = [generator for generator in self._on_trial if _is_unused(generator, seed)]
            self._trials += 1
        return result

    def begin_batch(self) -> None:
        if self._on_trial and self._trials >= TRIAL_SAMPLES:
            for generator in self._on_trial:
                generator.seed(_WATCH_SEED)
                self._watched[generator] = generator.mark()
                self._seeded.remove(generator)
            self._on_trial = []
        for generator in self._watched:
            generator.seed(_WATCH_SEED)

    def was_sound(self) -> bool:
        """Whether every generator that the batch drew from had been seeded for it. If not, it is from now on."""
        used = [generator for generator, unused in self._watched.items() if generator.mark() != unused]
        for generator in used:
            del self._watched[generator]
            self._seeded.append(generator)
        return not used

    @contextmanager
    def apart(self) -> Iterator[None]:
        """For the caller's process, whose model draws from the same generators and must not notice."""
        callers = self._swap(self._own_states)
        try:
            yield
        finally:
            self._own_states = self._swap(callers, keep=not self._may_redo)

    def _swap(self, states: list[Any], keep: bool = True) -> list[Any]:
        replaced = [generator.get_state() for generator in self._all] if keep else []
        for generator, state in zip(self._all, states, strict=False):
            generator.set_state(state)
        return replaced


def _is_unused(generator: _Generator, seed: int) -> bool:
    mark = generator.mark()
    generator.seed(seed)
    return generator.mark() == mark
