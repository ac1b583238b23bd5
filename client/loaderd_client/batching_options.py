"""Check the Loader's arguments that shape a batch: `output`, `pad`, `pad_multiple`, `ragged` and `collate_fn`."""

import warnings
from dataclasses import replace
from typing import Any

from loaderd.protocol.declaration import FileField, Pack, parts_of
from loaderd.protocol.requests import Settings, for_field, output_names
from loaderd_client.argument_checks import check_fills, check_named_fields, integer, one_of
from loaderd_client.dataset import Dataset

MULTIPLE_LIMIT = 2**24
_ADDED_BY = {"pad": "length", "ragged": "offsets"}


def checked_batching(dataset: Any, settings: Settings, transform: Any, collate_fn: Any) -> Settings:
    """Check these settings against each other and against a declared dataset's fields. Returns them in plain types."""
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError(f"collate_fn must be callable, not a {type(collate_fn).__name__}")
    for keyword in _ADDED_BY:
        if getattr(settings, keyword) is not None and (collate_fn is not None or not settings.batched):
            raise ValueError(f"{keyword} is part of the default collation, so it needs a batch_size and no collate_fn")
    if settings.pad is not None:
        check_fills(settings.pad)
    _check_ragged(settings.ragged, settings.pad)
    if settings.pad_multiple is not None:
        if settings.pad is None:
            raise ValueError("pad_multiple rounds up the axes that pad fills, so it needs a fill value, such as pad=0")
        multiple = integer("pad_multiple", settings.pad_multiple, least=1, most=MULTIPLE_LIMIT)
        settings = replace(settings, pad_multiple=multiple)
    wanted = [] if settings.output is None else output_names(settings.output)
    if isinstance(dataset, Dataset) and not callable(transform):  # else only the first sample will tell its names
        _check_names(dataset._names(), wanted, settings)
        if packed := dataset._pack_step():
            _check_packed(packed, list(parts_of(dataset._declaration)[0].fields), settings)
    return settings


def fields_to_measure(dataset: Dataset, settings: Settings, transform: Any) -> list[str]:
    """List the fields of which the index must find out which axes vary. That scans all of their files."""
    parts = parts_of(dataset._declaration)
    wanted = None if settings.output is None or callable(transform) else {*output_names(settings.output)}

    def is_needed(name: str) -> bool:
        if wanted is not None and wanted.isdisjoint([name, *(f"{name}_{added}" for added in _ADDED_BY.values())]):
            return False
        if all(isinstance(spec := part.fields[name], FileField) and _needs_no_scan(spec) for part in parts):
            return False
        if for_field(settings.pad, name) is None:
            return isinstance(settings.ragged, str)
        return settings.pad_multiple is not None and name not in _named(settings.ragged)

    return list(filter(is_needed, parts[0].fields))


def _needs_no_scan(spec: FileField) -> bool:
    return spec.has_picture_size or (spec.decoding.format in ("binary", "text") and spec.dtype is None)


def _check_packed(packed: Pack, names: list[str], settings: Settings) -> None:
    """Packed rows have one length, so the Loader's padding does nothing to them."""
    if packed.length % (settings.pad_multiple or 1):
        raise ValueError(
            f"packed rows all have the length {packed.length:,}, which is no multiple of {settings.pad_multiple}. "
            "Give pack a length that is, and leave out pad_multiple."
        )
    if unused := [
        name for name in names if for_field(settings.pad, name) not in (None, for_field(packed.pad, name) or 0)
    ]:
        warnings.warn(f"pack has already padded {unused} with another value. Give pad= to pack instead.", stacklevel=4)


def _check_ragged(ragged: Any, pad: Any) -> None:
    if ragged is None:
        return
    for how in ragged.values() if isinstance(ragged, dict) else [ragged]:
        one_of("ragged", how, ("concat",))
    if isinstance(ragged, str) and pad is not None and not isinstance(pad, dict):
        raise ValueError(
            "pad and ragged would both apply to every field. Name the fields of one of them, as in pad={'y': 0} or "
            "ragged={'x': 'concat'}, and the other takes the rest."
        )
    if both := _named(ragged) & _named(pad):
        raise ValueError(f"both pad and ragged name {sorted(both)}, but a field is either padded or joined")


def _check_names(names: list[str], wanted: list[str], settings: Settings) -> None:
    for keyword in _ADDED_BY:
        check_named_fields(keyword, getattr(settings, keyword), names)
    added = [
        f"{name}_{suffix}"
        for keyword, suffix in _ADDED_BY.items()
        for name in names
        if for_field(getattr(settings, keyword), name) is not None
    ]
    for name in wanted:
        if name not in names + added:
            raise ValueError(f"output names {name!r}, but the dataset's fields are {names}")


def _named(option: Any) -> set[Any]:
    return set(option) if isinstance(option, dict) else set()
