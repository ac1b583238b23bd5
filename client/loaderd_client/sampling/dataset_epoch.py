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
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from loaderd_client.bytecode import assigned_attributes

_EPOCH_ATTRIBUTE = re.compile(r"_*((cur|curr|current|shared)_)?epoch")
FORWARDS_FOLLOWED = 3  # from one `set_epoch` to the next
LIKELY_EPOCHS = 10_000  # a number further off than this is a seed


@dataclass
class _Call:
    """The latest call of a dataset's `set_epoch`."""

    epoch: int | None  # None if the argument was something else
    held: int | None  # by the dataset's own attribute, afterwards
    is_programs: bool
    is_new: bool = True  # no pass has begun since
    replaced: int | None = None  # what the attribute held before a call of the loader's
    number: int = field(default_factory=count().__next__)  # orders the calls on a dataset and on its parts


_calls: dict[int, _Call] = {}  # by id, since a dataset need not be hashable and may serve several loaders


class DatasetEpoch:
    """Decides, for a dataset that has `set_epoch`, whether the loader or the program sets the epoch of each pass.

    A map-style dataset's is always the program's, since its epoch may be meant to stay fixed, as for validation.
    """

    def __init__(self, dataset: Any, *, is_iterable: bool) -> None:
        self._dataset = getattr(dataset.set_epoch, "__self__", dataset)  # a wrapper may lend out another's method
        self._owner, self._is_iterable = dataset, is_iterable
        self._is_expected = self._has_warned = False
        self._first_numbers: dict[str, int] = {}  # what `set_epoch` assigns, as it was before a pass that left it alone
        for part in _parts(self._dataset):
            _watch(part)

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
                self._warn(
                    f"the loader has been given an epoch, but its {type(self._dataset).__name__} never has. As under "
                    "DataLoader, a map-style dataset's set_epoch is yours to call: before each pass, or once to fix it."
                )
            return None
        if call is None:
            if not epoch and self._may_be_set():
                self._first_numbers = self._first_numbers or self._assigned_numbers()
                return None
            call = self._set(epoch)
            self._warn_if_set_back(epoch)
        elif not call.is_programs and not (call.is_new and call.epoch == epoch):
            call = self._set(epoch)
        call.is_new = False
        return call.epoch

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, stacklevel=5)

    def _warn_if_set_back(self, epoch: int) -> None:
        """Warn if the loader's first call has undone what looks like an earlier one. It may be a constructor's seed."""
        for name, number in self._assigned_numbers().items():
            first = self._first_numbers.get(name, 0)
            if number > 0 and (0 < first - number < LIKELY_EPOCHS or first == number == epoch):
                self._warn(
                    f"the loader calls set_epoch before each pass, which replaces the {first} that was in "
                    f"{type(self._dataset).__name__}.{name}. To keep an epoch, call the dataset's set_epoch after "
                    "making the loader. To leave it to the loader, call loader.set_epoch(0) first."
                )

    def _set(self, epoch: int) -> _Call:
        replaced = {id(part): _held_epoch(part) for part in _parts(self._dataset)}
        self._owner.set_epoch(epoch)
        for part in _parts(self._dataset):
            call = _note(part, epoch, is_programs=False)
            call.replaced = replaced.get(id(part))
        return call

    def _last_call(self) -> _Call | None:
        """Return the latest call, on the dataset or on a part that it passes its epoch on to."""
        calls = filter(None, map(self._last_call_on, _parts(self._dataset)))
        return max(calls, key=lambda call: call.number, default=None)

    def _last_call_on(self, part: Any) -> _Call | None:
        """Return a part's latest call. One from before `_watch`, or an assignment, shows in its attribute."""
        call, held = _calls.get(id(part)), _held_epoch(part)
        if held != call.held if call else (held or 0) > 0:
            if call and held is not None and held == call.replaced and not self._is_expected:
                self._warn(
                    f"the epoch of a {type(part).__name__} was assigned {held} again, but the last pass had "
                    f"{call.held}: the loader cannot see an assignment that changes nothing. It leaves the epoch to "
                    "you from now on. Call the dataset's set_epoch to have that from the start."
                )
            call = _note(part, held, is_programs=True)
            call.is_new = False  # it may be a constructor's default, which must not outrank `request`
        return call

    def _assigned_numbers(self) -> dict[str, int]:
        names = assigned_attributes(self._owner.set_epoch)
        return {name: n for name in names if (n := _first_number([getattr(self._dataset, name, None)])) is not None}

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


def _parts(dataset: Any, depth: int = FORWARDS_FOLLOWED) -> list[Any]:
    """List the samplers and datasets whose `set_epoch` the dataset's own seems to call, and last the dataset."""
    names = getattr(getattr(inspect.unwrap(getattr(dataset, "set_epoch", dataset)), "__code__", None), "co_names", ())
    parts = []
    for name in names if depth and "set_epoch" in names else ():
        held: Any = getattr(dataset, "__dict__", {}).get(name)
        for inner in held.values() if type(held) is dict else held if type(held) in (list, tuple) else [held]:
            if not hasattr(type(inner), "set_epoch"):
                break  # so that a long list of data costs nothing
            parts += _parts(inner, depth - 1)
    return [*parts, dataset]


def _watch(part: Any) -> None:
    """Note the program's calls from now on. No attribute would show one that repeats the loader's last epoch."""
    method = inspect.getattr_static(kind := type(part), "set_epoch", None)
    if not inspect.isfunction(method) or hasattr(method, "_is_watched"):
        return

    @functools.wraps(method)
    def set_epoch(dataset: Any, /, *arguments: Any, **keywords: Any) -> Any:
        result = method(dataset, *arguments, **keywords)
        _note(dataset, _first_number([*arguments, *keywords.values()]), is_programs=True)
        return result

    set_epoch._is_watched = True  # type: ignore[attr-defined]
    kind.set_epoch = set_epoch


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
