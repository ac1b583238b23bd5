"""Add to the index where files lie in their archives, so that no worker has to list one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from loaderd.errors import examples, printable
from loaderd.formats.registry import is_folder_format
from loaderd.index.model import NONE, FileTable, PartIndex
from loaderd.storage.archives.decompression import REPACK
from loaderd.storage.archives.directory import Directory, Method
from loaderd.storage.archives.file import RETAINED_BYTES, changed_archive
from loaderd.storage.archives.members import MemberFinder, Members
from loaderd.storage.archives.names import INTO_ARCHIVE
from loaderd.storage.registry import store_for
from loaderd.system.sizes import format_bytes


def with_members(parts: Sequence[PartIndex], warnings: list[str]) -> tuple[list[PartIndex], list[Directory]]:
    """Return the parts with each field's `members` filled in, and the directories of their archives."""
    finder, located = MemberFinder(), []
    for part in parts:
        tables = {name: replace(table, members=_members(table, finder)) for name, table in part.tables.items()}
        warnings += (text for name, table in tables.items() for text in _compression_warnings(name, table))
        located.append(replace(part, fields=part.fields | tables))
    if repeated := list(dict.fromkeys(finder.repeated)):
        surprise = f"{len(repeated):,} file(s) are in their archive more than once, and only the last of each is read"
        remedy = "If they are different samples, pack them again with a name of its own for each"
        warnings.append(printable(f"{surprise}: {examples(repeated, len(repeated))}. {remedy}."))
    return located, list(finder.directories.values())


def _members(table: FileTable, finder: MemberFinder) -> Members | None:
    files = table.files
    if is_folder_format(table.spec.format):  # its source opens the files below each folder by their paths
        finder.enter(store_for(files.prefix), files)
        return None
    if not INTO_ARCHIVE.search(files.prefix + str(files.blob.data, "latin-1")):
        return None
    if (members := finder.find(store_for(files.prefix), files)) and len(table.stamps):
        was_scanned = (table.stamps[:, 0] != NONE) & (members.entries["method"] != Method.ELSEWHERE)
        if (is_stale := was_scanned & (table.stamps[:, 1] != members.stamps[members.archive, 1])).any():
            raise changed_archive(files[int(is_stale.argmax())])
    return members


def _compression_warnings(name: str, table: FileTable) -> Iterator[str]:
    """Warn if a field's samples are small parts of compressed members that do not all stay in memory."""
    if table.members is None or not table.holds_many:
        return
    entries = table.members.entries
    if len(sizes := entries["size"][entries["method"] > Method.STORED]) > 1 and sizes.sum(dtype=float) > RETAINED_BYTES:
        yield (
            f"'{name}' takes many samples from each of {len(sizes):,} compressed files of about "
            f"{format_bytes(sizes.mean())}. Under a shuffle, each is decompressed again for nearly every batch. "
            f"{REPACK}."
        )
