"""Change Pillow's settings for the time that one image is opened or decoded."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import import_module
from typing import Any

from loaderd.protocol.pillow_settings import DEFAULTS


def applied(settings: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Apply settings inside a block only: they are global, and a shared daemon's worker serves several programs."""
    return _applied(settings) if settings else nullcontext()


@contextmanager
def _applied(settings: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as restoring:
        for setting in settings.keys() & DEFAULTS.keys():
            module_name, name = setting.split(".")
            module = import_module(f"PIL.{module_name}")
            if (before := getattr(module, name, DEFAULTS[setting])) != settings[setting]:
                restoring.callback(setattr, module, name, before)
                setattr(module, name, settings[setting])
        yield
