"""Match each field of a part against the files and keys that its patterns name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from loaderd.formats import source_type
from loaderd.index.contents import look_inside
from loaderd.index.entries import LIST_ROW, STARS, Entries
from loaderd.index.finding import find_files
from loaderd.index.model import NONE, layout_from_text
from loaderd.index.sought import Context, Sought, names_in
from loaderd.protocol.declaration import FileField, Pick, Rows


def match_fields(specs: Mapping[str, FileField], context: Context, *, by_name: bool) -> list[Entries]:
    """Fields that are paired by name share the names of their rows: the user's, and those that lists bring."""
    if not by_name:
        return [_match(name, spec, context) for name, spec in specs.items()]
    named = [step.name for spec in specs.values() for step in spec.operations if isinstance(step, Rows) and step.name]
    found = [_match(name, _with_rows_named(spec, named), context) for name, spec in specs.items()]
    listed = [name for entries in found for name in entries.codes if name.startswith(LIST_ROW)]
    return [replace(entries, spec=_with_rows_named(entries.spec, listed)) for entries in found]


def _match(name: str, spec: FileField, context: Context, *, may_be_empty: bool = False) -> Entries:
    """An operation that steps into a dict or a list becomes part of the key, so the arrays there are located too."""
    sought = Sought.of(name, spec, context.table)
    entries = find_files(sought, context)
    if source_type(spec.format).scanned or sought.needs_shapes:
        entries = look_inside(entries, sought, context, may_be_empty=may_be_empty)

    containers = [layout for layout in map(layout_from_text, entries.layouts) if layout.dtype is None]
    first = next(iter(spec.operations), None)
    if containers and isinstance(first, Pick) and isinstance(first.index, str | int):
        literal = str(first.index).replace("{", "{{").replace("}", "}}")
        return _match(name, _stepped_into(spec, literal), context, may_be_empty=may_be_empty)
    if any(any(layout.shape) for layout in containers) and isinstance(first, Rows) and first.axis == 0:
        placeholder = first.name or f"{LIST_ROW}{sum(LIST_ROW in segment for segment in spec.key) or ''}"
        items = _match(name, _stepped_into(spec, f"{{{placeholder}}}"), context, may_be_empty=True)
        _check_no_file_is_lost(entries, items)
        return items
    return _with_stars_as_placeholders(entries, sought, context)


def _stepped_into(spec: FileField, segment: str) -> FileField:
    return replace(spec, key=(*spec.key, segment), operations=spec.operations[1:])


def _check_no_file_is_lost(lists: Entries, items: Entries) -> None:
    """Only an empty list may have no items. An array among lists has rows, but no key reaches them."""
    is_empty = np.array([*(layout_from_text(text).shape[:1] == (0,) for text in lists.layouts), True])
    is_lost = ~is_empty[lists.layout] & ~np.isin(lists.file, items.file)
    if is_lost.any() and (items.spec.missing is None or NONE not in items.file):
        cause = "its rows do not fit those of the field's other files, which hold lists"
        raise lists.error(int(is_lost.argmax()), cause, "Declare the two kinds of file apart, and add the datasets")


def _with_stars_as_placeholders(entries: Entries, sought: Sought, context: Context) -> Entries:
    """Identical patterns get the same placeholder, which pairs them by file or by key."""
    codes = dict(entries.codes)
    for role, pattern, texts, numbers in (
        ("path", sought.path, entries.files, entries.file),
        ("key", sought.key, entries.keys, entries.key),
    ):
        if pattern.has_stars:
            name = f"{STARS}{role} {pattern.text({})}"
            matched = (texts[number].removeprefix(texts.prefix).replace("\0", "/") for number in range(len(texts)))
            codes[name] = context.vocabulary.encode(name, matched)[numbers]
    return replace(entries, codes=codes)


def _with_rows_named(spec: FileField, names: Iterable[str]) -> FileField:
    """Unnamed rows take, in order, the names that the field does not use yet."""
    spare = (name for name in dict.fromkeys(names) if name not in names_in(spec))
    steps = list(spec.operations)
    for at, step in enumerate(steps):
        if isinstance(step, Rows) and not step.name:
            steps[at] = Rows(step.axis, next(spare, None))
        elif not isinstance(step, Pick | Rows):
            break
    return replace(spec, operations=tuple(steps))
