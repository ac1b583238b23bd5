"""Seed, save and restore the global random generators of `random`, NumPy and torch."""

import pickle
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np


class GlobalGenerator(NamedTuple):
    """One library's global random generator."""

    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


SavedStates = dict[GlobalGenerator, Any]


def _seed_numpy(seed: int) -> None:
    seed = ~seed & 0xFFFFFFFF  # with torch's seed it would give torch's numbers
    bit_generator: Any = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if isinstance(bit_generator, np.random.MT19937):
        np.random.seed(seed)
    else:  # `np.random.seed` would keep the spare normal of a bit generator that the user has set
        np.random.set_state(type(bit_generator)(seed).state)


# The lambdas put off two imports: torch's, which is the user's to make, and NumPy's of `np.random`.
PYTHON = GlobalGenerator(random.seed, random.getstate, random.setstate)
NUMPY = GlobalGenerator(
    _seed_numpy,
    lambda: pickle.dumps(np.random.get_state(legacy=False)),  # `==` cannot compare a dict that holds arrays
    lambda state: np.random.set_state(pickle.loads(state)),
)
TORCH = GlobalGenerator(
    lambda seed: sys.modules["torch"].default_generator.manual_seed(seed & 0x7FFFFFFFFFFFFFFF),
    lambda: sys.modules["torch"].get_rng_state(),
    lambda state: sys.modules["torch"].set_rng_state(state),
)
# The generators that are slow to seed, and so worth watching for use, each with its quickest draw.
WATCHED: dict[GlobalGenerator, Callable[[], float]] = {PYTHON: random.random, NUMPY: lambda: np.random.random()}


def loaded_generators() -> list[GlobalGenerator]:
    return [PYTHON, NUMPY, TORCH] if "torch" in sys.modules else [PYTHON, NUMPY]


def save_states(generators: Iterable[GlobalGenerator]) -> SavedStates:
    return {generator: generator.get_state() for generator in generators}


def restore_states(states: SavedStates) -> None:
    for generator, state in states.items():
        generator.set_state(state)
