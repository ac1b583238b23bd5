"""Which of the parts' samples a dataset holds after `+`, `subset`, `split`, `pack` and `ld.mix`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loaderd.index.model import Packing, PartIndex, runs_of_parts
from loaderd.index.runs import Runs
from loaderd.index.select.labels import Labels
from loaderd.index.select.packing import Packer
from loaderd.index.select.sources import mixture_of
from loaderd.index.select.splitting import split_part
from loaderd.order.mixing import Mixture
from loaderd.protocol.declaration import Concat, Declaration, Mix, Pack, Part, Split, Subset, steps_of


class SelectedSamples(NamedTuple):
    """What a declaration holds, as the fields of its Index."""

    samples: Runs  # among the parts laid end to end
    packing: Packing | None
    mixture: Mixture | None


def select(declaration: Declaration, parts: Sequence[PartIndex], labels: Labels) -> SelectedSamples:
    """Evaluate a declaration's steps to runs of numbers: those of samples, and after `pack` those of rows."""
    bounds = runs_of_parts(parts).bounds
    stack: list[Runs] = []
    first_parts: list[int] = []  # of each entry of the stack. The last entry has all that have been seen from there on
    packer, mixture, seen = None, None, 0
    for step in steps_of(declaration):
        if isinstance(step, Part):
            stack.append(Runs.of([bounds[seen]], [parts[seen].groups.count]))
            first_parts.append(seen)
            seen += 1
        elif isinstance(step, Concat):
            members = stack[-len(step.members) :]
            mixture = mixture_of(step, members, parts) if isinstance(step, Mix) else None
            stack[-len(members) :] = [Runs.joined(members)]
            del first_parts[len(stack) :]
        elif isinstance(step, Subset):
            stack[-1] = stack[-1].take(subset_places(step, stack[-1].count)).merged()
        elif isinstance(step, Split):
            stack[-1] = split_part(step, stack[-1], labels.for_split(step, slice(first_parts[-1], seen))).merged()
        elif isinstance(step, Pack):
            packer = packer or Packer(parts, step)
            stack[-1] = packer.add(step, stack[-1])
    held = stack.pop().merged()
    return (
        SelectedSamples(packer.selection, packer.finish(held), mixture)
        if packer
        else SelectedSamples(held, None, mixture)
    )


def subset_places(subset: Subset, count: int) -> Runs:
    """Turn a subset into runs of places among `count` samples. Raises IndexError if an index or mask does not fit."""
    if subset.mask_length not in (None, count):
        raise IndexError(f"subset got a mask of {subset.mask_length:,} for a dataset of {count:,} samples")
    starts = np.where(subset.starts < 0, subset.starts + count, subset.starts)
    for run in np.flatnonzero((starts < 0) | (starts + subset.lengths > count))[:1]:
        index = subset.starts[run] if starts[run] < 0 else max(starts[run], count)
        raise IndexError(f"subset got the index {index} for a dataset of {count:,} samples")
    return Runs.of(starts, subset.lengths)
