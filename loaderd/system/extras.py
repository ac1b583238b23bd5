"""Optional libraries, imported when they are first needed."""

from importlib import import_module
from typing import Any

from loaderd.errors import LoaderError


def require(module: str, *, extra: str) -> Any:
    """Import an optional module. If it is not installed, raise a LoaderError that names the `extra` which has it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise LoaderError(
            f"this needs the module {error.name}, which is not installed. "
            f"Install loaderd with its '{extra}' extra: loaderd[{extra}]."
        ) from None
