"""Find out what a method of the user's assigns, without running it."""

import dis
import inspect
from collections.abc import Callable


def assigned_attributes(method: Callable[..., object]) -> set[str]:
    """Name the attributes that the method's own code assigns. There are none if it is not written in Python."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"} if code else set()
