"""Recognize a PyDataset that keeps its own place in the data. Each worker would go on from a copy of that place."""

import dis
import inspect
from collections.abc import Iterator, MutableSequence
from io import IOBase
from itertools import pairwise
from numbers import Integral
from typing import Any

from loaderd_client.keras.reach import Reach

_TAKEN_BY: dict[type, set[str]] = {
    Iterator: {"next", "__next__", "get_next"},
    IOBase: {"read", "readline"},
    MutableSequence: {"pop", "popleft"},
}


def keeps_own_place(dataset: Any) -> bool:
    """Say whether `__getitem__` ignores its index and moves something on. Drawing batches at random moves nothing."""
    code = getattr(inspect.unwrap(type(dataset).__getitem__), "__code__", None)
    if not code or code.co_argcount < 2 or _uses(code.co_varnames[1], list(dis.get_instructions(code))):
        return False
    reach = Reach(dataset)
    steps = [step for own in reach.codes.values() for step in own]
    held = {path.rpartition(".")[2]: value for path, value in reach.values.items()}
    return _takes_from_stored(steps, reach.words, held) or _moves_a_number(steps, held)


def _uses(name: str, steps: list[dis.Instruction]) -> bool:
    """Say whether a variable is read, other than in a comparison that leads to a branch or in raising an error."""
    tests = [step for step, then in pairwise(steps) if step.opname == "COMPARE_OP" and "JUMP" in then.opname]
    aside = tests + [step for step in steps if step.opname == "RAISE_VARARGS"]
    # Newer Pythons load two variables in one step.
    loads = [step for step in steps if "LOAD_" in step.opname and step.opcode in (*dis.haslocal, *dis.hasfree)]
    loads = [step for step in loads if name in (step.argval if isinstance(step.argval, tuple) else [step.argval])]
    return any(not any(_is_inside(load, outer) for outer in aside) for load in loads)


def _is_inside(inner: dis.Instruction, outer: dis.Instruction) -> bool:
    if not inner.positions or not outer.positions or None in (*inner.positions, *outer.positions):
        return False
    return outer.positions[::2] <= inner.positions[::2] and inner.positions[1::2] <= outer.positions[1::2]


def _takes_from_stored(steps: list[dis.Instruction], words: set[str], held: dict[str, Any]) -> bool:
    """Look for `next(self.batches)` and `self.queue.pop()`, or for reading a stored file without a seek."""
    for kind, verbs in _TAKEN_BY.items():
        if words & verbs and "seek" not in words and any(isinstance(value, kind) for value in held.values()):
            return True
    # The iterator may not have been made yet.
    calls = zip(steps, steps[1:], steps[2:], steps[3:], strict=False)
    return any(
        (call.opname, call.argval, name.opname) == ("LOAD_GLOBAL", "next", "LOAD_ATTR")
        and owner.opname.startswith("LOAD_FAST")
        and "CALL" in then.opname
        and held.get(name.argval) is None
        for call, owner, name, then in calls
    )


def _moves_a_number(steps: list[dis.Instruction], held: dict[str, Any]) -> bool:
    """Look for an integer that is assigned, and read for more than a counter's `+=`."""
    loads = [(before, step) for before, step in pairwise(steps) if step.opname in ("LOAD_ATTR", "LOAD_GLOBAL")]
    added_to = {step.argval for before, step in loads if before.opname == "COPY"}
    read = {step.argval for before, step in loads if before.opname != "COPY"}
    assigned = {step.argval for step in steps if step.opname in ("STORE_ATTR", "STORE_GLOBAL")}
    integers = {name for name, value in held.items() if isinstance(value, Integral) and not isinstance(value, bool)}
    return bool(assigned & read & (integers | added_to))
