"""Find the user's code that a source may run, and the variables that it may read, without running it."""

import dis
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from numbers import Number
from types import CodeType, ModuleType
from typing import Any

SEARCH_DEPTH, SEARCH_WIDTH, SEARCH_LIMIT = 10, 32, 500  # references in a row, members of one list, all objects
_UNNAMED_METHODS = "__call__", "__getitem__", "__iter__", "__next__"
_LIBRARIES = {"keras", "loaderd", "loaderd_client", "numpy", "torch", *sys.stdlib_module_names} - {"__main__"}


class Reach:
    """What some functions, generators or objects lead to, by the names in their code. Libraries' code is left out.

    Attributes:
        codes: The instructions of each function.
        words: The names and strings in them.
        values: The variables, attributes and items that they name, by a path such as `config['level']`.
    """

    def __init__(self, *roots: Any) -> None:
        self.codes: dict[CodeType, list[dis.Instruction]] = {}
        self.words = set(_UNNAMED_METHODS)
        self.values: dict[str, Any] = {}
        self._packages = {str(getattr(root, "__module__", None)).partition(".")[0] for root in roots}
        owners = {id(root): (type(root).__name__, root) for root in roots}
        for _ in range(SEARCH_DEPTH):  # new words lead further from the objects that are already known
            known = len(owners), len(self.words)
            for path, owner in list(owners.values()):
                with suppress(Exception):  # a proxy may fail on any look at it
                    for name, value in self._members(path, owner):
                        self.values[name] = value
                        if len(owners) < SEARCH_LIMIT and not isinstance(value, Number | str | None):
                            owners.setdefault(id(value), (name, value))
            if known == (len(owners), len(self.words)):
                break

    def _members(self, path: str, owner: Any) -> Iterator[tuple[str, Any]]:
        if inspect.isfunction(owner):
            yield from self._variables(owner)
        elif inspect.isgenerator(owner):
            if (frame := owner.gi_frame) and self._is_users(frame.f_globals):
                yield from self._globals(frame.f_code, frame.f_globals)
                yield from frame.f_locals.items()
        elif inspect.ismethod(owner):
            yield from ((type(owner.__self__).__name__, owner.__self__), (owner.__qualname__, owner.__func__))
        elif isinstance(owner, partial):
            yield from ((f"{path}.func", owner.func), (f"{path}.args", owner.args), *owner.keywords.items())
        elif isinstance(owner, dict):
            yield from ((f"{path}[{word!r}]", dict.get(owner, word)) for word in self.words if word in owner)
        elif isinstance(owner, list | tuple):
            yield from ((f"{path}[{at}]", value) for at, value in enumerate(owner[:SEARCH_WIDTH]))
        elif not isinstance(owner, ModuleType) or self._is_users(vars(owner)):
            yield from self._attributes(path, owner)

    def _attributes(self, path: str, owner: Any) -> Iterator[tuple[str, Any]]:
        own = getattr(owner, "__dict__", {})
        yield from ((f"{path}.{name}", own[name]) for name in self.words & own.keys())
        for base in (owner if isinstance(owner, type) else type(owner)).__mro__:
            for name in self.words & vars(base).keys():
                member = vars(base)[name]
                member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                if name not in own:
                    yield f"{base.__name__}.{name}", member

    def _variables(self, function: Any) -> Iterator[tuple[str, Any]]:
        if wrapped := getattr(function, "__wrapped__", None):
            yield f"{function.__qualname__}.__wrapped__", wrapped
        if self._is_users(function.__globals__):
            yield from self._globals(function.__code__, function.__globals__)
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):  # not yet assigned
                    yield name, cell.cell_contents

    def _globals(self, code: CodeType, namespace: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        if code not in self.codes:
            self.codes[code] = list(dis.get_instructions(code))
            self.words.update(code.co_names, (constant for constant in code.co_consts if isinstance(constant, str)))
        for step in self.codes[code]:
            if step.opname == "LOAD_GLOBAL" and step.argval in namespace:
                yield step.argval, namespace[step.argval]
            elif isinstance(step.argval, CodeType):
                yield from self._globals(step.argval, namespace)

    def _is_users(self, namespace: dict[str, Any]) -> bool:
        """Say whether a module is not installed, or else belongs to the same package as a root."""
        package = str(namespace.get("__name__")).partition(".")[0]
        is_installed = "-packages/" in str(namespace.get("__file__"))
        return package not in _LIBRARIES and (package in self._packages or not is_installed)
