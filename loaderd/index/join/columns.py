"""Fields whose values are placeholders or cells of the table."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from loaderd.arrays.casting import CastError, cast, delivered
from loaderd.errors import DataError, examples, printable
from loaderd.index.match.entries import OWN, TABLE_ROW
from loaderd.index.match.query import MatchContext
from loaderd.index.match.table import Table, is_blank
from loaderd.index.model import Column, Texts, narrowed
from loaderd.protocol.declaration import ColumnField, Null
from loaderd.protocol.dtypes import dtype_from_text, exact_array

# How R, NumPy, pandas, Excel and databases write a blank.
BLANK_SPELLINGS = {"NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}
_SLIPS = re.compile(r"(?<=\d)\.0+\Z|(?<=\w)\.\Z|[\u200b\ufeff]")  # zero decimals, a final period, invisible spaces


def group_columns(codes: dict[str, np.ndarray], context: MatchContext) -> dict[str, Column]:
    """Build a Column, with a value for each group, from every placeholder and every column of the table."""
    columns = {}
    for name, own in codes.items():
        if not name.startswith(OWN):
            columns[name] = Column(narrowed(own), Texts.of(context.vocabulary.texts(name)))
    for name, cells in context.table.columns.items():
        rows = codes[TABLE_ROW]
        if isinstance(cells, list) and all(isinstance(cell, str) for cell in cells):
            distinct: dict[str, int] = {}
            numbers = np.array([distinct.setdefault(cell, len(distinct)) for cell in cells])
            first_rows = np.unique(numbers, return_index=True)[1]
            columns[name] = Column(narrowed(numbers[rows]), Texts.of(distinct), narrowed(first_rows))
        else:
            columns[name] = Column(narrowed(rows), cells)
    return columns


def distinct_values(column: Column) -> list[Any]:
    """List the Python values that a column's codes stand for, in the order of the codes."""
    values = column.values
    if isinstance(values, Texts):
        return [values[code] for code in range(len(values))]
    return list(values.tolist() if isinstance(values, np.ndarray) else values)


def list_classes(name: str, uses: Sequence[tuple[ColumnField, Column]]) -> list[Any]:
    """List the classes of an encoded field: in the order of `classes=`, or else sorted.

    `uses` holds the field of every part, so that their numbers agree.
    """
    classes = uses[0][0].classes
    if any(spec.classes != classes for spec, _ in uses):
        raise ValueError(f"the datasets that were added give '{name}' different classes; pass the same classes= to all")
    if classes is not None:
        return list(classes)
    try:
        return sorted({value for _, column in uses for value in distinct_values(column) if not is_blank(value)})
    except TypeError as error:
        raise ValueError(f"the values of '{name}' have no order to number them in ({error})") from None


def class_numbers(name: str, uses: Sequence[tuple[ColumnField, Column]], warn: Callable[[str], None]) -> dict[Any, int]:
    """Map each class of an encoded field to its code, and warn of those that look like mistakes."""
    classes = list_classes(name, uses)
    if uses[0][0].classes is None and (doubt := _doubt_about([label for label in classes if isinstance(label, str)])):
        remedy = "Correct them, or list the classes in classes= if they are meant"
        warn(printable(f"'{name}' has classes that may be mistakes: {doubt}. {remedy}."))
    numbers = {value: number for number, value in enumerate(classes)}
    return {str(value): number for value, number in numbers.items()} | numbers  # CSV cells are text


def column_field(spec: ColumnField, column: Column, classes: dict[Any, int] | None, table: Table) -> Column:
    """Build an `ld.column` field's values: encode its classes, cast it, and fill its blanks.

    Raises DataError for a cell that is blank without a fill value, unlisted in `classes=`, or unfit for the dtype.
    """
    dtype = dtype_from_text(spec.dtype) if spec.dtype else None
    is_text = isinstance(column.values, Texts) and (dtype is None or dtype.kind == "U")
    if classes is None and spec.missing is None and is_text:
        return column
    origin = table.name
    try:
        if classes is None and isinstance(column.values, np.ndarray):
            return Column(column.codes, _with_nan_filled(column.values, spec.missing, dtype))
        values = distinct_values(column)
        blank = [_is_gap(value, spec, dtype if classes is None else None) for value in values]
        present = [value for value, is_gap in zip(values, blank, strict=True) if not is_gap]
        has_no_nan = classes is not None or dtype is not None or (present and all(isinstance(v, int) for v in present))
        if spec.missing is None and any(blank) and has_no_nan:
            cause = f"it has an empty cell in {_first_place(column, blank.index(True), table)}"
            raise DataError(origin, cause, "Fill it in, or give the field a missing= value", spec.name)
        if classes is not None and spec.classes is None:
            _check_visibly_distinct(classes, spec.name, origin)
        if classes is not None:
            present = _encoded(present, classes, spec.name, origin)
        return Column(column.codes, _with_blanks_filled(present, blank, spec.missing, dtype))
    except CastError as error:
        cause = str(error)
        if classes is None and spec.name in table.columns and (misfit := _first_misfit(spec, column, dtype)):
            cause = f"in {_first_place(column, misfit[0], table)}, {misfit[1]}"
        raise DataError(origin, cause, "Correct the value, or choose another dtype=", spec.name) from None


def _is_gap(value: Any, spec: ColumnField, dtype: np.dtype | None) -> bool:
    """Whether a cell counts as blank. Spaces and "NaN" may be a text or a class, but never a number or a time."""
    if dtype is None or dtype.kind in "SU" or not isinstance(value, str):
        return is_blank(value)
    return not (text := value.strip()) or (spec.missing is not None and text.lower() in ("nan", "nat"))


def _first_place(column: Column, code: int, table: Table) -> str:
    return table.place(code if column.first_rows is None else column.first_rows.item(code))


def _first_misfit(spec: ColumnField, column: Column, dtype: np.dtype | None) -> tuple[int, CastError] | None:
    """Find the code of the first cell that cannot be cast, and why. Bisection keeps that to about one more cast."""
    values = column.values if isinstance(column.values, np.ndarray) else distinct_values(column)

    def search(first: int, stop: int) -> tuple[int, CastError] | None:
        try:
            if isinstance(values, np.ndarray):
                _with_nan_filled(values[first:stop], None if spec.missing is None else 0, dtype)
            else:
                delivered([value for value in values[first:stop] if not _is_gap(value, spec, dtype)], dtype)
        except CastError as error:
            middle = (first + stop) // 2
            return (first, error) if middle == first else search(first, middle) or search(middle, stop)
        return None

    return search(0, len(values))


def _doubt_about(labels: list[str]) -> str:
    """Describe the classes that are probably none: a second spelling of another, or a word for a blank."""
    seen: dict[str, str] = {}
    doubts = []
    for label in labels:
        other = seen.setdefault(_loosely(label), label)
        if _as_seen(other) != _as_seen(label):
            doubts.append(f"{other!r} and {label!r} differ only in case or in a detail of typing")
        elif label in BLANK_SPELLINGS:
            doubts.append(f"{label!r} may stand for a blank")
    return examples(doubts, len(doubts))


def _loosely(label: str) -> str:
    return _SLIPS.sub("", " ".join(unicodedata.normalize("NFKC", label).casefold().split()))


def _as_seen(label: str) -> str:
    return unicodedata.normalize("NFC", label.strip())


def _check_visibly_distinct(classes: Iterable[Any], name: str, origin: str) -> None:
    """Raise DataError if two classes differ only in surrounding spaces or in how accents are encoded.

    Nobody sees that in a spreadsheet, yet it would make a class of its own.
    """
    seen: dict[str, str] = {}
    for label in classes:
        if not isinstance(label, str):
            continue
        if (other := seen.setdefault(_as_seen(label), label)) != label:
            cause = f"its classes {other!a} and {label!a} differ only in spaces, or in how accents are encoded"
            raise DataError(origin, cause, "Correct them, or list both in classes=", name)


def _encoded(values: list[Any], classes: dict[Any, int], name: str, origin: str) -> list[int]:
    if unknown := list(dict.fromkeys(value for value in values if value not in classes)):
        cause = f"it has values that classes= does not list: {examples(map(repr, unknown), len(unknown))}"
        raise DataError(origin, cause, "Add them to classes=, or select samples with a table", name)
    return [classes[value] for value in values]


def _with_nan_filled(values: np.ndarray, missing: Any, dtype: np.dtype | None) -> Any:
    """Cast a column of numbers or times, and put `missing` in its blanks, which are NaN or NaT."""
    blank = values != values
    if missing is None or not blank.any() or (isinstance(missing, Null) and values.ndim > 1):
        return delivered(values, dtype)
    if isinstance(missing, Null):
        return _interleaved(delivered(values[~blank], dtype), blank.tolist(), None)
    dtype = values.dtype if dtype is None else dtype
    present = cast(np.where(blank, np.zeros((), values.dtype), values), dtype)
    return delivered(np.where(blank, cast(np.array(missing), dtype), present))


def _with_blanks_filled(
    present: list[Any], blank: list[bool], missing: Any, dtype: np.dtype | None
) -> np.ndarray | list[Any]:
    converted: Any
    if dtype is not None and dtype.kind == "U" and all(isinstance(value, str) for value in present):
        converted = present  # an array would pad each to the longest, and drop trailing NULs
    elif dtype is not None or not all(isinstance(value, int | float) for value in present):
        converted = delivered(present, dtype)
    elif (converted := exact_array(present)) is None:
        raise CastError("no one type holds all of its numbers without rounding an integer")
    if not isinstance(converted, np.ndarray) or (isinstance(missing, Null) and any(blank)):
        return _interleaved(converted, blank, None if isinstance(missing, Null) else missing)
    filled = np.empty(len(blank), converted.dtype)
    filled[np.logical_not(blank)] = converted
    if any(blank):
        filled[blank] = cast(np.array(np.nan if missing is None else missing), converted.dtype)
    return filled


def _interleaved(present: Iterable[Any], blank: list[bool], fill: Any) -> list[Any]:
    remaining = iter(present)
    return [fill if is_gap else next(remaining) for is_gap in blank]
