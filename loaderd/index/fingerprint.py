"""Hash what a dataset's samples are, so that a saved position is never applied to other samples.

Saved states hold these fingerprints, so their recipe must not change. It leaves out what may change harmlessly: the
folder that the data lies in, the times and the contents of its files, and their casts.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from loaderd.index.join.columns import distinct_values
from loaderd.index.model import NONE, FileTable, PartIndex, Texts
from loaderd.index.runs import Runs
from loaderd.protocol.declaration import Operation, Pick, Rows


def part_fingerprint(part: PartIndex) -> str:
    """Hash a part's sample counts and its fields' names, paths, keys and operations; without files, its values."""
    return _digest(_ingredients(part))


def dataset_fingerprint(parts: Sequence[str], selection: Runs) -> str:
    """Hash the parts' fingerprints together with the selection of their samples."""
    return _digest([*parts, selection.starts, selection.bounds])


def _ingredients(part: PartIndex) -> Iterator[str | np.ndarray]:
    yield part.groups.bounds
    has_files = any(isinstance(field, FileTable) for field in part.fields.values())
    for name, field in sorted(part.fields.items()):
        yield name
        if isinstance(field, FileTable):
            yield np.where(field.file == NONE, NONE, _path_sums(field.files)[field.file])
            yield _sums(field.keys.encoded())[field.key]
            yield field.first
            yield from map(_operation, field.spec.operations)
        elif not has_files:
            yield _sums(Texts.of(map(str, distinct_values(field))).encoded())[field.codes]


def _operation(step: Operation) -> str:
    if isinstance(step, Pick):
        return json.dumps(["index", step.index], default=_plain_index)
    if isinstance(step, Rows):
        return json.dumps(["rows", step.axis])
    return json.dumps(["windows", step.length, step.stride, step.shift, step.axis, step.edge])


def _plain_index(item: Any) -> Any:
    if isinstance(item, slice):
        return {"slice": [item.start, item.stop, item.step]}
    return "..." if item is ... else item.tolist()


def _path_sums(files: Texts) -> np.ndarray:
    """Compute the CRC-32 of each path, relative to the folder that holds them all."""
    paths, prefix = files.encoded(), files.prefix.encode(errors="surrogatepass")
    if (files.blob[files.bounds[:-1]] == ord("/")).any():  # otherwise all share the prefix, so it would be cut anyway
        paths = [path if path.startswith(b"/") else prefix + path for path in paths]
    common = os.path.commonprefix(paths) or b""  # noqa: RUF071  (it is cut back to a whole folder)
    folder = common.rfind(b"/") + 1
    return _sums([path[folder:] for path in paths])


def _sums(texts: Iterable[bytes]) -> np.ndarray:
    return np.fromiter(map(zlib.crc32, texts), np.int64)


def _digest(ingredients: Iterable[str | np.ndarray]) -> str:
    digest = hashlib.blake2b(digest_size=12)
    for item in ingredients:
        data = item.encode(errors="surrogatepass") if isinstance(item, str) else item.astype("<i8").tobytes()
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()
