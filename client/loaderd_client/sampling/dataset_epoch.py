"""Pass the loader's epoch to a dataset's `set_epoch`, unless the program makes that call itself.

Under DataLoader it has to, and its count need not be the loader's: it may have resumed, or peeked at a batch.
"""

import functools
import inspect
import operator
import re
import warnings
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from loaderd_client.bytecode import assigned_attributes

_EPOCH_ATTRIBUTE = re.compile(r"_*((cur|curr|current|shared)_)?epoch")


@dataclass
class _Call:
    """The latest call of a dataset's `set_epoch`."""

    epoch: int | None  # None if the argument was something else
    held: int | None  # by the dataset's own attribute, afterwards
    is_programs: bool
    is_new: bool = True  # no pass has begun since


_calls: dict[int, _Call] = {}  # by id, since a dataset need not be hashable and may serve several loaders


class DatasetEpoch:
    """Decides, for a dataset that has `set_epoch`, whether the loader or the program sets the epoch of each pass.

    A map-style dataset's is always the program's, since its epoch may be meant to stay fixed, as for validation.
    """

    def __init__(self, dataset: Any, *, is_iterable: bool) -> None:
        self._dataset = getattr(dataset.set_epoch, "__self__", dataset)  # a wrapper may lend out another's method
        self._owner, self._is_iterable = dataset, is_iterable
        self._is_expected = self._has_warned = False
        self._watch()

    def request(self, epoch: int) -> None:
        """Pass on `Loader.set_epoch`, unless the program has already set the next pass's epoch on the dataset."""
        self._is_expected = True
        if self._is_iterable and not ((call := self._last_call()) and call.is_programs and call.is_new):
            self._set(epoch)

    def begin_pass(self, epoch: int) -> int | None:
        """Set the epoch, unless the program keeps it. Returns the one that the dataset was last given, if known."""
        call = self._last_call()
        if not self._is_iterable:
            if epoch and self._is_expected and not call:
                self._warn_of_map_style()
            return None
        if call is None:
            if not epoch and self._may_be_set():
                return None
            call = self._set(epoch)
        elif not call.is_programs and not (call.is_new and call.epoch == epoch):
            call = self._set(epoch)
        call.is_new = False
        return call.epoch

    def _warn_of_map_style(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"the loader has been given an epoch, but its {type(self._dataset).__name__} never has. As under "
                "DataLoader, a map-style dataset's set_epoch is yours to call: before each pass, or once to fix it.",
                stacklevel=5,
            )

    def _watch(self) -> None:
        """Note the program's calls from now on. No attribute would show one that repeats the loader's last epoch."""
        method = inspect.getattr_static(kind := type(self._dataset), "set_epoch", None)
        if not inspect.isfunction(method) or hasattr(method, "_is_watched"):
            return

        @functools.wraps(method)
        def set_epoch(dataset: Any, /, *arguments: Any, **keywords: Any) -> Any:
            result = method(dataset, *arguments, **keywords)
            _note(dataset, _first_number([*arguments, *keywords.values()]), is_programs=True)
            return result

        set_epoch._is_watched = True  # type: ignore[attr-defined]
        kind.set_epoch = set_epoch

    def _set(self, epoch: int) -> _Call:
        self._owner.set_epoch(epoch)
        return _note(self._dataset, epoch, is_programs=False)

    def _last_call(self) -> _Call | None:
        """Return the latest call. One that came before `_watch`, or an assignment, shows in the dataset's attribute."""
        call, held = _calls.get(id(self._dataset)), _held_epoch(self._dataset)
        if held != call.held if call else (held or 0) > 0:
            call = _note(self._dataset, held, is_programs=True)
            call.is_new = False  # it may be a constructor's default, which must not outrank `request`
        return call

    def _may_be_set(self) -> bool:
        """Say whether a call may have come before `_watch`, in a dataset that has no attribute for its epoch.

        None did if all that `set_epoch` assigns is still unset or zero.
        """
        if _held_epoch(self._dataset) is not None:
            return False
        assigned = (getattr(self._dataset, name, None) for name in assigned_attributes(self._owner.set_epoch))
        return any(value is not None and _first_number([value]) not in (0, -1) for value in assigned)


def takes_an_epoch(dataset: Any) -> bool:
    """Say whether the dataset has a `set_epoch` that can be called with an epoch alone."""
    try:
        inspect.signature(dataset.set_epoch).bind(0)
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def _note(dataset: Any, epoch: int | None, *, is_programs: bool) -> _Call:
    if id(dataset) not in _calls:
        with suppress(TypeError):  # its class has slots
            weakref.finalize(dataset, _calls.pop, id(dataset), None)
    _calls[id(dataset)] = call = _Call(epoch, _held_epoch(dataset), is_programs)
    return call


def _held_epoch(dataset: Any) -> int | None:
    names = filter(_EPOCH_ATTRIBUTE.fullmatch, ["epoch", *getattr(dataset, "__dict__", ())])
    return _first_number(getattr(dataset, name, None) for name in names)


def _first_number(values: Iterable[Any]) -> int | None:
    """Return the first integer among the values, also if it is in a tensor or a `multiprocessing.Value`."""
    for value in values:
        with suppress(TypeError):
            return operator.index(getattr(value, "value", value))
    return None
