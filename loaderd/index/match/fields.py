"""Match each field of a part against the files and keys that its patterns name."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from loaderd.formats.registry import source_type
from loaderd.index.match.aliases import alias_warnings
from loaderd.index.match.entries import LIST_ROW, STARS, Entries
from loaderd.index.match.keys import look_inside
from loaderd.index.match.paths import find_files
from loaderd.index.match.query import FieldQuery, MatchContext, names_in
from loaderd.index.match.records import steps_to_parse
from loaderd.index.model import NONE, key_from_text
from loaderd.protocol.declaration import FileField, Key, Pick, Rows, Windows


def match_fields(specs: Mapping[str, FileField], context: MatchContext, *, by_name: bool) -> list[Entries]:
    """Return each field's entries.

    Fields that are paired `by_name` share the names of their rows: the user's, and those that lists bring.
    """
    named = [step.name for spec in specs.values() for step in spec.operations if isinstance(step, Rows) and step.name]
    found = [_match(name, _with_rows_named(spec, named) if by_name else spec, context) for name, spec in specs.items()]
    context.warnings += alias_warnings(found, context.aliases)
    if not by_name:
        return found
    listed = [name for entries in found for name in entries.codes if name.startswith(LIST_ROW)]
    spare = ([name for name in listed if name not in entries.codes] for entries in found)
    return [replace(own, spec=_with_rows_named(own.spec, names)) for own, names in zip(found, spare, strict=True)]


def _match(name: str, spec: FileField, context: MatchContext) -> Entries:
    """Find one field's entries.

    An operation that steps into a dict or a list becomes part of the key, so the arrays there are located too.
    """
    query = FieldQuery.of(name, spec, context.table)
    entries = files = find_files(query, context)
    if source_type(spec.format).scanned or query.needs_shapes or name in context.measured:
        entries = look_inside(files, query, context, may_be_empty=False)
    if name in context.measured and (steps := steps_to_parse(entries)) is not None:
        entries = look_inside(files, replace(query, row_steps=steps), context, may_be_empty=False)
    entries = _with_stars_as_placeholders(entries, query, context)
    while entries.records is None:
        containers = [layout for layout in entries.layouts.values() if layout.dtype is None]
        first = next(iter(entries.spec.operations), None)
        if containers and isinstance(first, Pick) and isinstance(first.index, str | int):
            entries = _members(entries, str(first.index), context)
        elif any(any(layout.shape) for layout in containers) and isinstance(first, Rows) and first.axis == 0:
            entries = _list_items(entries, first.name, context)
        else:
            break
    return entries


def _members(parents: Entries, name: str, context: MatchContext) -> Entries:
    """Replace each entry by what it holds under `name`."""
    found = _one_level_down(parents, name.replace("{", "{{").replace("}", "}}"), context)
    number_of = {place: number for number, place in enumerate(_places(found))}
    numbers = np.array([number_of.get((file, (*key, name)), NONE) for file, key in _places(parents)])
    if parents.spec.missing is None and NONE in numbers:
        remedy = "Check the index, or give the field a missing= value"
        raise parents.error(int(numbers.argmin()), f"it has no item {name!r}", remedy)
    has_items = np.array([*(any(layout.shape[:1]) for layout in parents.layouts.values()), False])
    if not name.lstrip("-").isdecimal() and (is_misplaced := (numbers == NONE) & has_items[parents.layout]).any():
        cause = f"it is a list or an array, where a dict with the key {name!r} is expected"
        raise parents.error(int(is_misplaced.argmax()), cause, "Check the index, or declare such values apart")
    return replace(found.taken(numbers), codes=parents.codes)


def _list_items(lists: Entries, name: str | None, context: MatchContext) -> Entries:
    """An entry for each item of each list, with its place as the placeholder `name`."""
    name = name or f"{LIST_ROW}{sum(LIST_ROW in segment for segment in lists.spec.key) or ''}"
    items = _one_level_down(lists, f"{{{name}}}", context)
    places = _places(lists)
    number_of = {place: number for number, place in enumerate(places)}
    owners = [number_of.get((file, key[:-1]), NONE) for file, key in _places(items)]
    # Only an empty list may have no items. An array among lists has rows, but no key reaches them.
    is_empty = np.array([*(layout.shape[:1] == (0,) for layout in lists.layouts.values()), True])
    is_lost = ~is_empty[lists.layout] & ~np.isin([number_of[place] for place in places], owners)
    if is_lost.any() and NONE not in items.file:
        cause = "its rows do not fit the field's other values, which are lists"
        raise lists.error(int(is_lost.argmax()), cause, "Declare the two kinds apart, and add the datasets")
    stars = {star: codes[owners] for star, codes in lists.codes.items() if star.startswith(STARS)}
    outer = {other: items.codes[other] for other in lists.codes if other not in stars}
    return replace(items, codes=outer | stars | items.codes)  # in this order they sort the samples


def _one_level_down(parents: Entries, segment: str, context: MatchContext) -> Entries:
    spec = replace(parents.spec, key=(*parents.spec.key, segment), operations=parents.spec.operations[1:])
    query = FieldQuery.of(parents.name, spec, context.table)
    return look_inside(find_files(query, context), query, context, may_be_empty=True)


def _places(entries: Entries) -> list[tuple[int, Key]]:
    keys = [key_from_text(entries.keys[number]) for number in range(len(entries.keys))]
    return [(file, keys[key]) for file, key in zip(entries.file.tolist(), entries.key.tolist(), strict=True)]


def _with_stars_as_placeholders(entries: Entries, query: FieldQuery, context: MatchContext) -> Entries:
    """Add a placeholder for what each pattern's stars matched. Identical patterns share it, which pairs them."""
    codes = dict(entries.codes)
    for role, pattern, texts, numbers in (
        ("path", query.path, entries.files, entries.file),
        ("key", query.key, entries.keys, entries.key),
    ):
        if pattern.has_stars:
            name = f"{STARS}{role} {pattern.text({})}"
            matched = (texts[number].removeprefix(texts.prefix).replace("\0", "/") for number in range(len(texts)))
            codes[name] = context.vocabulary.encode(name, matched)[numbers]
    return replace(entries, codes=codes)


def _with_rows_named(spec: FileField, names: Iterable[str]) -> FileField:
    """Give the field's unnamed rows, in order, those of `names` that it does not use yet."""
    spare = (name for name in dict.fromkeys(names) if name not in names_in(spec))
    steps = list(spec.operations)
    for at, step in enumerate(steps):
        if isinstance(step, Rows) and not step.name:
            steps[at] = Rows(step.axis, next(spare, None))
        elif isinstance(step, Windows):
            break
    return replace(spec, operations=tuple(steps))
