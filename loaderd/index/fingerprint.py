"""Hash what a dataset's samples are, so that a saved position is never applied to other samples.

Saved states hold these fingerprints, so their recipe must not change. It leaves out the times and contents of files,
their casts, and the folder that they lie in, which `identity` covers.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from loaderd.index.join.columns import distinct_values
from loaderd.index.model import NONE, FileTable, PartIndex, Texts
from loaderd.index.runs import Runs
from loaderd.protocol.declaration import WITHIN_OPTION, DecodeAs, Operation, Pick, Rows, Windows


def part_fingerprint(part: PartIndex) -> str:
    """Hash a part's sample counts and its fields' names, paths, keys and operations; without files, its values."""
    return digest(_ingredients(part))


def dataset_fingerprint(parts: Sequence[str], selection: Runs) -> str:
    """Hash the parts' fingerprints together with the selection of their samples."""
    return digest([*parts, selection.starts, selection.bounds])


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
            yield from field.spec.options.get(WITHIN_OPTION, ())
            if field.records and field.records.row is not None:
                yield field.records.row
                yield from map(_operation, field.records.steps)
        elif not has_files:
            yield _sums(Texts.of(map(str, distinct_values(field))).encoded())[field.codes]


def _operation(step: Operation) -> str:
    if isinstance(step, Pick):
        return json.dumps(["index", step.index], default=_plain_index)
    if isinstance(step, Rows):
        return json.dumps(["rows", step.axis])
    if isinstance(step, Windows):
        return json.dumps(["windows", step.length, step.stride, step.shift, step.axis, step.edge])
    if isinstance(step, DecodeAs):
        return json.dumps(["decode", step.format])
    return json.dumps([type(step).__name__, {name: value for name, value in vars(step).items() if name != "filter"}])


def _plain_index(item: Any) -> Any:
    if isinstance(item, slice):
        return {"slice": [item.start, item.stop, item.step]}
    return "..." if item is ... else item.tolist()


def common_folder(files: Texts) -> bytes:
    """Return the folder that holds all of the files, with a final slash. It is absolute if any of their paths is."""
    files = _of_one_kind(files)
    first, starts = files.blob[: files.bounds[1]].tobytes(), files.bounds[:-1].astype(np.int64)
    shared, most = 0, min(first.rfind(b"/") + 1, np.diff(files.bounds).min())
    while shared < most and (files.blob[starts + shared] == first[shared]).all():
        shared += 1
    return first[: first.rfind(b"/", 0, shared) + 1]


def _of_one_kind(files: Texts) -> Texts:
    """Return the same files, with paths that are all relative or all absolute."""
    is_absolute = files.blob[files.bounds[:-1]] == ord("/")
    return files if is_absolute.all() or not is_absolute.any() else Texts.of(map(files.__getitem__, range(len(files))))


def _path_sums(files: Texts) -> np.ndarray:
    """Compute the CRC-32 of each path, relative to the folder that holds them all."""
    folder = len(common_folder(files))
    return _sums([path[folder:] for path in _of_one_kind(files).encoded()])


def _sums(texts: Iterable[bytes]) -> np.ndarray:
    return np.fromiter(map(zlib.crc32, texts), np.int64)


def digest(ingredients: Iterable[str | bytes | np.ndarray]) -> str:
    """Hash a sequence of texts, bytes and arrays of integers."""
    hashed = hashlib.blake2b(digest_size=12)
    for item in ingredients:
        data = item.astype("<i8").tobytes() if isinstance(item, np.ndarray) else item
        data = data.encode(errors="surrogatepass") if isinstance(data, str) else data
        hashed.update(len(data).to_bytes(8, "little"))
        hashed.update(data)
    return hashed.hexdigest()
