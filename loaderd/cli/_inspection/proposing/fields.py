"""Write a series as the call that declares it, and name it."""

import keyword
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from loaderd.cli._inspection.grouping.series import Series
from loaderd.cli._inspection.snippet import FieldCall, MethodCall
from loaderd.cli._inspection.surveying.tokens import RAW
from loaderd.storage.archives.names import INTO_ARCHIVE

_RESERVED = ("table", "root", "pair", "fields", *keyword.kwlist)
_NAME_PART = re.compile(r"[A-Za-z0-9]+")


def call_of(series: Series, path: str, methods: tuple[MethodCall, ...] = ()) -> FieldCall:
    """Declare a series' values in the files at `path`, cut by `methods`. Rows that are files are decoded."""
    arguments, sample = (unexpanded(path), *_key_of(series)), series.rows or series
    keywords = _keywords(sample) | ({"missing": None} if series.traits["nulls"] else {})
    if sample.files.format == series.files.format:
        return FieldCall(series.files.format, arguments, keywords, methods)
    return FieldCall(sample.files.format, (FieldCall(series.files.format, arguments, {}, methods),), keywords)


def unexpanded(path: str) -> str:
    """Protect a leading tilde, which would be taken for a home folder."""
    return f"./{path}" if path.startswith("~") else path


def names_of(chosen: Sequence[Series], defaults: Sequence[str]) -> Iterator[str]:
    """Name each series by the words that set it apart from the others. A column keeps its own name."""
    shared = set.intersection(*(set(_spelled(series)) for series in chosen))
    for series, default in zip(chosen, defaults, strict=True):
        yield series.key[0] if series.key and series.has_named_key else _distinct_words(series, shared) or default


def name_of_sidecar(series: Series, lead: Series) -> str:
    default = "label" if series.is_number else series.files.format
    return "_".join(series.key) or _distinct_words(series, set(_spelled(lead))) or default


def identifiers(names: Iterable[str]) -> Iterator[str]:
    taken = set(_RESERVED)
    for name in names:
        identifier = "_".join(_NAME_PART.findall(name))
        if not identifier.isidentifier():
            identifier = f"field_{identifier}".rstrip("_")
        while identifier in taken:
            identifier += "_"
        taken.add(identifier)
        yield identifier


def _distinct_words(series: Series, shared: set[str]) -> str:
    return "_".join(word for word in _spelled(series) if word not in shared)


def _spelled(series: Series) -> list[str]:
    return list(dict.fromkeys(_NAME_PART.findall(INTO_ARCHIVE.sub("/", series.literal_text))))


def _key_of(series: Series) -> tuple[object, ...]:
    if series.files.format == RAW:
        return (str(series.layouts[0].dtype),)
    if series.files.format == "h5":
        return ("/".join(series.key).replace("@", "@@"),)
    if series.files.format == "zarr" and series.key:
        return ("/".join(series.key),)
    return (series.key,) if len(series.key) > 1 else series.key


def _keywords(series: Series) -> dict[str, object]:
    """Choose the field's keyword arguments that let the values of a series stack into a batch."""
    if series.files.format == RAW:
        header = next(iter(series.kinds)).header_bytes
        return {"header_bytes": header} if header else {}
    if series.files.format == "audio":
        rates = Counter(value.layout.rate for value in series.kinds.elements())
        channels = {layout.shape[0] for layout in series.layouts}
        may_differ = len(rates) > 1 or (series.whole and series.whole.traits["sampled"])
        resampled: dict[str, object] = {"rate": rates.most_common()[0][0]} if may_differ else {}
        return resampled | ({"mono": True} if len(channels) > 1 or channels == {1} else {})
    if series.traits["packed"]:
        return {"unpack": True}
    dtypes = {layout.dtype for layout in series.layouts}
    numbers = [dtype for dtype in dtypes if dtype is not None and dtype.kind in "biufc"]
    needs_cast = len(dtypes) > 1 or series.files.format == "text"
    return {"dtype": np.result_type(*numbers).name} if len(numbers) == len(dtypes) and needs_cast else {}
