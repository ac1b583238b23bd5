"""Which of the parts' samples a dataset holds after `+`, `subset` and `split`."""

from collections.abc import Sequence

import numpy as np

from loaderd.index.labels import Labels
from loaderd.index.model import PartIndex
from loaderd.index.runs import Runs
from loaderd.index.splitting import split_part
from loaderd.protocol.declaration import Concat, Declaration, Part, Split, Subset, steps_of


class Selector:
    """Evaluates `+`, `subset` and `split` to runs of sample numbers.

    Samples are numbered through the parts laid end to end, and so are groups.
    """

    def __init__(self, parts: Sequence[PartIndex], labels: Labels) -> None:
        self._parts, self._labels = parts, labels
        self.part_runs = Runs.end_to_end([part.groups.count for part in parts])

    def select(self, declaration: Declaration) -> Runs:
        """Return the samples that a declaration holds, in its order."""
        stack: list[Runs] = []
        whole_parts = zip(self.part_runs.starts, self.part_runs.lengths, strict=True)
        for step in steps_of(declaration):
            if isinstance(step, Part):
                start, count = next(whole_parts)
                stack.append(Runs.of([start], [count]))
            elif isinstance(step, Concat):
                members = stack[-len(step.members) :]
                starts, lengths = zip(*((member.starts, member.lengths) for member in members), strict=True)
                stack[-len(members) :] = [Runs.of(np.concatenate(starts), np.concatenate(lengths))]
            elif isinstance(step, Subset):
                stack[-1] = stack[-1].take(subset_places(step, stack[-1].count)).merged()
            elif isinstance(step, Split):
                stack[-1] = split_part(step, stack[-1], self._labels).merged()
        return stack.pop()


def subset_places(subset: Subset, count: int) -> Runs:
    """Turn a subset into runs of places among `count` samples. Raises IndexError if an index or mask does not fit."""
    if subset.mask_length not in (None, count):
        raise IndexError(f"subset got a mask of {subset.mask_length:,} for a dataset of {count:,} samples")
    starts = np.where(subset.starts < 0, subset.starts + count, subset.starts)
    for run in np.flatnonzero((starts < 0) | (starts + subset.lengths > count))[:1]:
        index = subset.starts[run] if starts[run] < 0 else max(starts[run], count)
        raise IndexError(f"subset got the index {index} for a dataset of {count:,} samples")
    return Runs.of(starts, subset.lengths)
