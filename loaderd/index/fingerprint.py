"""Names a dataset by what its samples are, so that a saved position is never applied to other samples.

Saved states hold these fingerprints, so their recipe must not change. It leaves out what may change harmlessly: the
folder that the data lies in, the times of its files, and casts.
"""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from loaderd.index.columns import distinct_values
from loaderd.index.model import NONE, FileTable, PartIndex, Texts
from loaderd.index.runs import Runs
from loaderd.protocol.declaration import Rows, Windows


def part_fingerprint(part: PartIndex) -> str:
    return _digest(_ingredients(part))


def dataset_fingerprint(parts: Sequence[str], selection: Runs) -> str:
    return _digest([*parts, selection.starts, selection.bounds])


def _ingredients(part: PartIndex) -> Iterator[str | np.ndarray]:
    yield part.groups.bounds
    has_files = any(isinstance(field, FileTable) for field in part.fields.values())
    for name, field in sorted(part.fields.items()):
        yield name
        if isinstance(field, FileTable):
            yield np.where(field.file == NONE, NONE, _path_sums(field.files)[field.file])
            yield _sums(field.keys[key] for key in range(len(field.keys)))[field.key]
            yield field.first
            for step in field.spec.operations:
                if isinstance(step, Rows | Windows):
                    yield np.array([step.axis, *((step.length, step.stride or 0) if isinstance(step, Windows) else ())])
        elif not has_files:
            yield _sums(map(str, distinct_values(field)))[field.codes]


def _path_sums(files: Texts) -> np.ndarray:
    """Of each path below the folder that holds them all."""
    paths = [files[file] for file in range(len(files))]
    folder = min(paths).rfind("/", 0, _common_length(min(paths), max(paths))) + 1
    return _sums(path[folder:] for path in paths)


def _common_length(first: str, last: str) -> int:
    return next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def _sums(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter((zlib.crc32(text.encode(errors="surrogatepass")) for text in texts), np.int64)


def _digest(ingredients: Iterable[str | np.ndarray]) -> str:
    digest = hashlib.blake2b(digest_size=12)
    for item in ingredients:
        data = item.encode(errors="surrogatepass") if isinstance(item, str) else item.astype("<i8").tobytes()
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()
