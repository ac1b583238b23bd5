"""Apply a function to every tensor in a batch that was made in this process."""

from __future__ import annotations

import copy
from collections.abc import Callable, MutableMapping, MutableSequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any, _within: tuple[int, ...] = ()) -> Any:
    """Return `value` with `function` applied to each tensor in it.

    Containers and objects that hold tensors are copied; all else is kept.
    """
    if isinstance(value, torch.Tensor):
        return function(value)
    if id(value) in _within or callable(value):
        return value

    def changed(items: Any) -> dict[Any, Any]:
        mapped = ((key, item, map_tensors(function, item, (*_within, id(value)))) for key, item in items)
        return {key: new for key, old, new in mapped if new is not old}

    if isinstance(value, PackedSequence):  # its sizes must stay on the CPU
        return value._replace(**changed(item for item in value._asdict().items() if item[0] != "batch_sizes"))
    if isinstance(value, tuple):
        if not (changes := changed(enumerate(value))):
            return value
        items = [changes.get(at, item) for at, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, MutableMapping | MutableSequence):
        changes = changed(value.items() if isinstance(value, MutableMapping) else enumerate(value))
        clone = copy.copy(value) if changes else value
        for key, item in changes.items():
            clone[key] = item
        return clone
    if changes := changed(getattr(value, "__dict__", {}).items()):
        vars(value := copy.copy(value)).update(changes)
    return value
