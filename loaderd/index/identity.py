"""Hash what a fingerprint leaves out: the folders that the files lie in, and what they held when they were indexed.

Saved states hold the first four digests and exports the fifth, so their recipes must not change.
"""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from loaderd.errors import DataError
from loaderd.formats.registry import is_folder_format
from loaderd.index.fingerprint import common_folder, digest, part_fingerprint
from loaderd.index.model import NONE, Column, FileTable, Index, PartIndex, Texts
from loaderd.protocol.declaration import Declaration, PathField, parts_of
from loaderd.protocol.parcel import parcel_bytes
from loaderd.protocol.requests import Identity
from loaderd.storage.registry import open_file, using
from loaderd.system.shortage import wait_out

FILES_COMPARED = 4  # of a field
PIECES_COMPARED = 5  # of each such file, and not just its ends: those of masks and of sounds are often all zeros
PIECE_BYTES = 16 * 2**10


def identify(declaration: Declaration, index: Index) -> Identity:
    """Compute a dataset's digests.

    - `placement` covers the folders that relative patterns name.
    - `folders` covers those that absolute patterns name, and the order of the roots of parts that are otherwise alike.
      Either may change because the data is another or because it has moved, so
    - `contents` covers a few files of each part, and `unordered_contents` does so whatever the order of the parts.
    - `values` covers what is known of each field's values, wherever they lie.
    - `versions` adds their paths and times. It must hold while a loader lives.
    - `groupings` covers each part's columns that it is split by.
    """
    declared, names = parts_of(declaration), index.parts[0].fields
    roots = [part.root for part in declared]
    placements = [  # a part without files goes by its codes in this dataset, and not by those that it has alone
        digest([fingerprint if part.tables else part_fingerprint(part), *_placement(part)])
        for fingerprint, part in zip(index.summary.part_fingerprints, index.parts, strict=True)
    ]
    folders = [_folder(table.files) for part in index.parts for _, table in sorted(part.tables.items())]
    with using(index.buckets):
        checks = [{name: _spot_check(table) for name, table in sorted(part.tables.items())} for part in index.parts]
    contents = [digest([placement, *own.values()]) for placement, own in zip(placements, checks, strict=True)]
    values = {
        name: digest(
            digest([own.get(name, ""), *_values(indexed.fields[name])])
            for part, indexed, own in zip(declared, index.parts, checks, strict=True)
            if not isinstance(part.fields[name], PathField)
        )
        for name in names
    }
    return Identity(
        digest(placements),
        digest([*(folder for folder in folders if folder.startswith("/")), _ranks_among_twins(placements, roots)]),
        digest([*contents, _ranks_among_twins(contents, roots)]),
        digest(sorted(contents)),
        values,
        {name: digest([values[name], *(_version(part.fields[name]) for part in index.parts)]) for name in names},
        index.groupings,
    )


def _placement(part: PartIndex) -> Iterator[str | np.ndarray]:
    for _, table in sorted(part.tables.items()):
        yield "/" if (folder := _folder(table.files)).startswith("/") else folder
        yield repr(table.spec.options.get("attribute"))
        yield table.repeat


def _folder(files: Texts) -> str:
    """Return the folder that holds all of the files, relative to the root unless a path is absolute."""
    folder = common_folder(files).decode(errors="surrogatepass")
    return "/" * folder.startswith("/") + "/".join(name for name in folder.split("/") if name not in ("", "."))


def _ranks_among_twins(digests: Sequence[str], roots: Sequence[str]) -> np.ndarray:
    """Rank the roots of the parts that have one digest. Their last names count first, since a move keeps those."""
    pairs = list(zip(digests, roots, strict=True))
    ranks, twins = {}, Counter[str]()
    for shared, root in sorted(set(pairs), key=lambda pair: pair[1].split("/")[::-1]):
        ranks[shared, root] = twins[shared]
        twins[shared] += 1
    return np.array([ranks[pair] for pair in pairs])


def _spot_check(table: FileTable) -> np.ndarray:
    """Return the sizes and checksums of a few files, from the first sample's to the last one's."""
    files = table.file[table.file != NONE]
    chosen = files[_spread(FILES_COMPARED, len(files) - 1)].tolist() if len(files) else []
    if is_folder_format(table.spec.format):
        stamps = (stamp for number in chosen for stamp in table.dependencies.get(table.files[number], {}).values())
        return np.array([(stamp[0], stamp[-1]) for stamp in stamps])
    return np.array([wait_out(partial(_check_file, table.files[number])) for number in dict.fromkeys(chosen)])


def _check_file(path: str) -> tuple[int, int]:
    with suppress(DataError, OSError, EOFError), open_file(path) as file:  # reading will report it
        file.expect_random_reads()
        if (size := file.stat.size) <= PIECES_COMPARED * PIECE_BYTES:
            return size, zlib.crc32(file.read(0, size))
        pieces = (file.read(start, PIECE_BYTES) for start in _spread(PIECES_COMPARED, size - PIECE_BYTES))
        return size, zlib.crc32(b"".join(pieces))
    return 0, 0


def _spread(count: int, last: int) -> list[int]:
    return [at * last // (count - 1) for at in range(count)]


def _values(field: FileTable | Column) -> list[bytes | np.ndarray]:
    if isinstance(field, Column):
        return [field.codes, parcel_bytes(field.values)]
    size, _, _, _, checksum = field.stamps.T
    return [size, checksum, field.inlined.tobytes()]


def _version(field: FileTable | Column) -> bytes:
    if isinstance(field, Column):
        return b""
    _, mtime, _, _, _ = field.stamps.T  # ctime and serial change on a chmod or a remount
    others = [[*stamp[:2], stamp[-1]] for stamps in field.dependencies.values() for stamp in stamps.values()]
    return parcel_bytes([field.files, mtime, others, field.layouts, field.layout, field.offset])
