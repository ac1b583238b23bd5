"""Tell whether a sampler may be drawn from early.

How far bundles read ahead follows the clock. That must not show in a sampler that looks at the training, nor in a
random generator that outlives the pass.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

_SEQUENCES = list, tuple, range, np.ndarray
_SEQUENCE_ITERATORS = {type(iter(drawn)) for drawn in ([0], (0,), range(1), np.zeros(1))}
_TORCH_SAMPLERS = "torch.utils.data.sampler", "torch.utils.data.distributed"


def begin_draws(sampler: Iterable[Any]) -> tuple[Iterator[Any], bool]:
    """Return an iterator over the sampler's epoch, and whether that epoch is fixed, whenever it is drawn."""
    draws, inner = iter(sampler), sampler
    if type(draws) in _SEQUENCE_ITERATORS:
        return draws, True
    while _is_torchs(inner) and hasattr(inner, "sampler"):  # a BatchSampler
        inner = inner.sampler
    if not _is_torchs(inner):
        return draws, type(inner) in _SEQUENCES
    return _begin_torchs(draws, inner)


def _begin_torchs(draws: Iterator[Any], sampler: Any) -> tuple[Iterator[Any], bool]:
    """Like `begin_draws`, for one of torch's samplers.

    They use a given generator at their first draw, but a RandomSampler later too.
    """
    if getattr(sampler, "generator", None) is None or not hasattr(sampler, "data_source"):
        return draws, True
    if sampler.replacement or len(sampler) > len(sampler.data_source):
        return draws, False
    return iter(list(draws)), True  # it holds this permutation anyway, and would draw another at its end


def _is_torchs(sampler: object) -> bool:
    return getattr(getattr(type(sampler), "__iter__", None), "__module__", None) in _TORCH_SAMPLERS
