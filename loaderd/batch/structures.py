"""Arrange the fields of a batch or a sample: as `output=` asks, or in the user's own kinds of container."""

import copy
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any


def select_output(batch: Any, output: Any) -> Any:
    """Pick the fields that `output=` names from a batch or a sample, in the structure that it gives."""
    if output is None:
        return batch
    if not isinstance(batch, Mapping):
        raise TypeError(f"output picks fields by name, so samples must be dicts, not {type(batch).__name__}")
    if isinstance(output, str):
        if output not in batch:
            raise ValueError(f"output names {output!r}, but there are only {list(batch)}")
        return batch[output]
    if isinstance(output, dict):
        return {key: select_output(batch, inner) for key, inner in output.items()}
    return type(output)(select_output(batch, inner) for inner in output)


def like_mapping(example: Mapping[Any, Any], content: dict[Any, Any]) -> Any:
    """Return `content` in the type of `example`, or as a dict if that type cannot be built."""
    try:
        if type(example) is dict:
            return content
        if isinstance(example, MutableMapping):  # a copy keeps whatever else the object carries
            clone = copy.copy(example)
            clone.update(content)
            return clone
        return type(example)(content)  # type: ignore[call-arg]
    except TypeError:
        return content


def like_sequence(example: Any, content: list[Any]) -> Any:
    """Return `content` in the type of `example`, or as a list for a plain tuple or a type that cannot be built."""
    if isinstance(example, tuple) and hasattr(example, "_fields"):
        return type(example)(*content)
    try:
        if isinstance(example, tuple) or type(example) is list:
            return content
        if isinstance(example, MutableSequence):
            clone = copy.copy(example)
            for at, item in enumerate(content):
                clone[at] = item
            return clone
        return type(example)(content)
    except TypeError:
        return content


def is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
