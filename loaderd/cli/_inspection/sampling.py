"""Spare a bucket requests: open a sample of the files that are named alike, and fetch their headers side by side."""

import os
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from loaderd.errors import DataError
from loaderd.storage.objects.file import LEAST_WINDOW_BYTES
from loaderd.storage.registry import open_file

SAMPLED_FILES = 100  # of those that are named alike
PREFETCHED_FILES = 128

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


def prefetch_headers(root: str, paths: Sequence[str]) -> None:
    for path in paths:
        with suppress(DataError), open_file(os.path.join(root, path)) as file:  # reading will report it
            file.prefetch(0, min(LEAST_WINDOW_BYTES, file.stat.size))
