"""Hash what a fingerprint leaves out: the folders that the files lie in, and what they held when they were indexed.

Saved states hold the first three digests, so their recipes must not change.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from loaderd.errors import DataError
from loaderd.index.fingerprint import common_folder, digest
from loaderd.index.model import NONE, Column, FileTable, Index, PartIndex, Texts
from loaderd.protocol.declaration import Part
from loaderd.protocol.parcel import parcel_bytes
from loaderd.protocol.requests import Identity
from loaderd.storage.registry import open_file
from loaderd.system.shortage import wait_out

FILES_COMPARED = 4  # of a field, to tell whether another absolute folder holds the same data


def identify(declared: Sequence[Part], index: Index) -> Identity:
    """Compute a dataset's four digests.

    - `placement` covers the folders that relative patterns name, and the order of parts that differ only in root.
    - `folders` covers those that absolute patterns name. Another one may be other data, or the same data moved, so
    - `contents` covers a few of the files there. Both are empty if no pattern is absolute.
    - `values` covers, for each field, all that the index knows of its values. It must hold while a loader lives.
    """
    placements = [
        digest([fingerprint, *_placement(part)])
        for fingerprint, part in zip(index.summary.part_fingerprints, index.parts, strict=True)
    ]
    ranks = _ranks_among_twins(placements, [part.root for part in declared])
    tables = [table for part in index.parts for _, table in sorted(part.tables.items())]
    outside = [(folder, table) for table in tables if (folder := _folder(table.files)).startswith("/")]
    return Identity(
        digest([*placements, np.array(ranks)]),
        digest(folder for folder, _ in outside) if outside else "",
        digest(_checksums(table) for _, table in outside) if outside else "",
        {name: digest(_values(part.fields[name]) for part in index.parts) for name in index.parts[0].fields},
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


def _ranks_among_twins(placements: list[str], roots: list[str]) -> list[int]:
    """Rank the roots of the parts that are otherwise alike. Their last names count first, since a move keeps those."""
    twins: dict[str, set[str]] = {}
    for placement, root in zip(placements, roots, strict=True):
        twins.setdefault(placement, set()).add(root)
    ranks = {
        (placement, root): rank
        for placement, own in twins.items()
        for rank, root in enumerate(sorted(own, key=lambda root: root.split("/")[::-1]))
    }
    return [ranks[pair] for pair in zip(placements, roots, strict=True)]


def _checksums(table: FileTable) -> np.ndarray:
    """Return the sizes and checksums of a few files, from the first sample's to the last one's."""

    def of_file(path: str) -> tuple[int, int]:
        with suppress(DataError, OSError, EOFError), open_file(path) as file:  # reading will report it
            return file.stat.size, file.checksum()
        return 0, 0

    files = table.file[table.file != NONE]
    chosen = files[np.arange(FILES_COMPARED) * (len(files) - 1) // (FILES_COMPARED - 1)] if len(files) else files
    return np.array([wait_out(partial(of_file, table.files[number])) for number in dict.fromkeys(chosen.tolist())])


def _values(field: FileTable | Column) -> bytes:
    if isinstance(field, Column):
        return parcel_bytes(field)
    size, mtime, _, _, checksum = field.stamps.T  # the others change on a chmod or a remount
    others = [[*stamp[:2], stamp[-1]] for stamps in field.dependencies.values() for stamp in stamps.values()]
    places = field.layouts, field.layout, field.offset
    return parcel_bytes([field.files, size, mtime, checksum, others, *places, field.inlined])
