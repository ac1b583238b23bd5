"""Check encoded values as they are read, for what the index checks of files: one sample rate, and no surprises."""

from collections.abc import Callable

from loaderd.arrays.layout import Layout
from loaderd.formats.embedded import NAME, EmbeddedFile
from loaderd.formats.records import BadValue


class EmbeddedChecks:
    """Checks one field's values. `first` reads the first one, so that all workers expect the same rate."""

    def __init__(self, topic: str, warnings: dict[str, str], first: Callable[[], Layout]) -> None:
        self._topic, self._warnings, self._first = topic, warnings, first
        self._rate = 0

    def check(self, file: EmbeddedFile, describe: Callable[[], str]) -> None:
        """Note a value's warnings, and raise BadValue if it is a sound of another rate."""
        for topic, text in file.warnings.items():
            if (own := f"{topic} {self._topic}") not in self._warnings:
                self._warnings[own] = describe() + text.removeprefix(NAME)
        if file.rate and not self._rate:
            self._rate = self._first().rate or file.rate
        if file.rate != self._rate:
            cause = f"its sample rate is {file.rate} Hz, but that of the field's first sound is {self._rate} Hz"
            raise BadValue(cause, "Pass rate= to resample them all")
