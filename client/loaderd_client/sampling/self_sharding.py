"""Guess whether an iterable divides its samples among ranks. No rank can see what another gets."""

from __future__ import annotations

import inspect
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from numbers import Integral, Number
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

from loaderd.system.ranks import Ranks, task_ranks, torch_ranks

if TYPE_CHECKING:
    from loaderd.batch.user_code import UserCode

SEARCH_DEPTH, SEARCH_WIDTH, SEARCH_LIMIT = 8, 32, 2000  # references in a row, members of one container, all objects
FEW_NUMBERS = 4
_RANK_OF = (
    "global|local|world|node|host|process|proc|replica|worker|gpu|device|data|parallel|d?dp|dist|distributed|my|own"
)
_RANK = re.compile(rf"_*((\w*_)?({_RANK_OF})_)?(rank(_id)?|shard(_id)?|process_index)", re.IGNORECASE)
_WORLD = re.compile(r"(\w*_)?(world(_size)?|replicas|ranks|num_processes)", re.IGNORECASE)
_LOOKUP = re.compile(r"get_\w*(rank|world_size)|Get_rank|process_index|global_ordinal|(\w*_)?RANK|SLURM_PROCID")
# Their code is the same whether or not anything is divided, so only their objects' attributes count.
_GENERAL_LIBRARIES = {"datasets", "loaderd_client", "numpy", "torch", *sys.stdlib_module_names}


class ShardingCheck:
    """Warns once of an iterable that seems to ignore its rank. The ranks may be unknown until a pass starts."""

    def __init__(self, ranks: Ranks | None, *, is_needed: bool) -> None:
        self._ranks, self._is_needed = ranks, is_needed

    def run(self, code: UserCode | None, *, is_starting: bool) -> None:
        ranks = self._is_needed and (self._ranks or torch_ranks() or task_ranks())
        if not code or not ranks or ranks[1] == 1:
            return
        remedy = "Make it divide them, or pass distributed=False. If it does, give it a world_size attribute"
        if code.pipe and code.pipe.has_sharding_filter():
            code.pipe.join_process_group()
            if code.pipe.ranks or not is_starting:
                self._is_needed = not code.pipe.ranks
                return
            remedy = "Pass distributed=True to let its sharding_filter divide them, or distributed=False"
        self._is_needed = False
        if not _seems_to_shard([code.dataset, code.worker_init_fn], ranks):
            warnings.warn(
                f"a loader never divides an iterable among ranks, and this {type(code.dataset).__name__} shows no sign "
                f"of knowing its rank, so each of {ranks[1]} ranks may get the same samples. {remedy}.",
                stacklevel=3,
            )


def _seems_to_shard(owners: list[Any], ranks: Ranks) -> bool:
    """Say whether these objects, or what they refer to, hold the rank or the world size, or have code that asks.

    In settings, such as a program's arguments, only what some of that code names counts.
    """
    seen: dict[int, Any] = {}  # the values keep the ids in use
    settings: list[dict[str, Any]] = []
    named: set[str] = set()
    for _ in range(SEARCH_DEPTH):
        found: list[dict[str, Any]] = []
        for owner in owners:
            if id(owner) not in seen and len(seen) < SEARCH_LIMIT:
                seen[id(owner)] = owner
                with suppress(Exception):  # a proxy may fail on any look at it, and this is only a guess
                    if inspect.isfunction(owner) and not _is_general(owner):
                        if any(map(_LOOKUP.fullmatch, words := set(_words(owner.__code__)))):
                            return True
                        named.update(words, owner.__code__.co_varnames)
                    (settings if _is_settings(owner) else found).append(_members(owner))
        for members in settings:
            found.append({name: v for name, v in members.items() if name in named or issubclass(type(v), Iterable)})
        if any(_holds_ranks(members, *ranks) for members in found):
            return True
        owners = [v for members in found for v in members.values() if not issubclass(type(v), Number | str | None)]
    return False


def _is_settings(owner: Any) -> bool:
    """Say whether an object only holds values. Those of `datasets` are read by code that is not searched."""
    is_active = callable(owner) or isinstance(owner, Iterable) or hasattr(type(owner), "__getitem__")
    return isinstance(owner, Mapping) or not (is_active or type(owner).__module__.startswith("datasets."))


def _holds_ranks(members: dict[str, Any], rank: int, world_size: int) -> bool:
    numbers = {name: int(n) for name, n in members.items() if issubclass(type(n), Integral) and type(n) is not bool}
    if worlds := [number for name, number in numbers.items() if _WORLD.fullmatch(name)]:
        return max(worlds) > 1
    is_named = any(_RANK.fullmatch(name) and (n == rank or 0 < n < world_size) for name, n in numbers.items())
    # Under other names both must be there, and not just among many numbers or in a list of data.
    are_few = len(numbers) <= FEW_NUMBERS and not any(name.isdecimal() for name in numbers)
    return is_named or (are_few and {rank, world_size} <= {*numbers.values()})


def _members(owner: Any) -> dict[str, Any]:
    """Return what an object refers to, by name: its attributes and methods, its items, or its code's variables."""
    if isinstance(owner, ModuleType):
        return {}
    if isinstance(owner, type):
        return _class_members(owner)
    if inspect.isfunction(owner):
        return {} if _is_general(owner) else _variables(owner)
    if inspect.ismethod(owner):
        return {"self": owner.__self__, "function": owner.__func__}
    if isinstance(owner, partial):
        return {"function": owner.func, **{f"_{at}": value for at, value in enumerate(owner.args)}, **owner.keywords}
    if isinstance(owner, range):
        return {"start": owner.start, "step": owner.step}
    if type(owner) in (dict, list, tuple):
        items = owner.items() if isinstance(owner, dict) else enumerate(owner)
        return {str(key): value for (key, value), _ in zip(items, range(SEARCH_WIDTH), strict=False)}
    members = _class_members(type(owner))
    for name, slot in members.items():
        if inspect.ismemberdescriptor(slot):
            members[name] = getattr(owner, name, None)
    with suppress(TypeError):
        members |= vars(owner)
    return members


def _class_members(kind: type) -> dict[str, Any]:
    own = [base for base in kind.__mro__ if not _is_general(base)]
    found = [item for base in reversed(own) for item in vars(base).items() if not item[0].startswith("_abc")]
    members = {name: getattr(value, "fget", None) if isinstance(value, property) else value for name, value in found}
    return members | {"base classes": own[1:]}  # for the methods that were overridden


def _variables(function: Any) -> dict[str, Any]:
    """Return the globals that a function names, also inside modules, its closure, and the function that it wraps."""
    words = set(_words(function.__code__))
    found = {name: function.__globals__[name] for name in words & function.__globals__.keys()}
    for module in [value for value in found.values() if isinstance(value, ModuleType)]:
        found |= {name: vars(module)[name] for name in words & vars(module).keys()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            found[name] = cell.cell_contents
    return found


def _words(code: CodeType) -> Iterator[str]:
    """Yield the names and the strings in a function's code."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, str):
            yield constant


def _is_general(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in _GENERAL_LIBRARIES
