"""Choose a sample of the files that are named alike, which spares a bucket requests."""

import os
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

SAMPLED_FILES = 100  # of those that are named alike

_NUMBER = re.compile(r"[0-9a-f-]*[0-9][0-9a-f-]*")  # or a hash


def split_alike(paths: Sequence[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Group paths that differ only in numbers, and yield a sample of each group with the rest of it.

    A sample has the group's ends, since the last shard is often a shorter one.
    """
    groups = defaultdict(list)
    for path in paths:
        groups[_NUMBER.sub("0", os.path.splitext(path)[0]), os.path.splitext(path)[1]].append(path)
    for group in groups.values():
        by_number = sorted(group, key=lambda path: (len(path), path))
        drawn = {by_number[0], by_number[-1], *random.Random(0).sample(group, min(len(group), SAMPLED_FILES))}
        yield [path for path in group if path in drawn], [path for path in group if path not in drawn]
