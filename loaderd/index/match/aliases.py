"""Notice files that a pattern matches twice, because a symbolic link gives them a second name."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from loaderd.errors import printable
from loaderd.index.match.entries import Entries
from loaderd.index.patterns.namespaces import Folders

Alias = tuple[str, str]  # two paths of one file


def find_aliases(folders: Folders, rows: Sequence[int], paths: Sequence[str]) -> list[Alias]:
    """List the matches that are the same file as an earlier one for their row of the table.

    Links to one file that is not matched itself do not count: git-annex and caches store equal files that way.
    """
    has_plain_files = folders.file_links and any(folders.path((path,)) not in folders.file_links for path in paths)
    if not (folders.has_folder_links or has_plain_files):
        return []
    resolve, aliases = cache(folders.resolve), []
    whole = [folders.path((path,)) for path in paths]
    firsts: dict[tuple[int, str], str] = {}
    for row, path in zip(rows, whole, strict=True):
        folder, name = os.path.split(path)
        if (first := firsts.setdefault((row, os.path.join(resolve(folder), name)), path)) != path:
            aliases.append((first, path))
    for (row, _), path in firsts.items() if has_plain_files else ():
        if path in folders.file_links and (target := firsts.get((row, folders.resolve(path)), path)) != path:
            aliases.append((target, path))
    return aliases


def alias_warnings(fields: Sequence[Entries], aliases: Mapping[str, list[Alias]]) -> Iterator[str]:
    """Warn if samples are repeated. They are not if another field, with as many files, tells them apart."""
    most = max((len(entries.files) for entries in fields), default=0)
    deciding = [entries for entries in fields if len(entries.files) == most]
    if deciding and all(aliases.get(entries.name) for entries in deciding):
        first, second = min(found := aliases[deciding[0].name])
        yield printable(
            f"the pattern '{deciding[0].spec.path}' matches {len(found):,} file(s) again through symbolic links, so "
            f"their samples are repeated: {first} is {second}. Narrow the pattern or root=. If the repeats are meant, "
            "list the files in a table."
        )
