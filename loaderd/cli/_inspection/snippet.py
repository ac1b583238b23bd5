"""A declaration and its Loader, which can be both printed and tried, so that what is tried is what is printed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import Any

import loaderd as ld
from loaderd.protocol.urls import written_location

BATCH_SIZE = 32


@dataclass(frozen=True)
class MethodCall:
    """An operation on a field, such as `.rows()`."""

    name: str
    arguments: tuple[object, ...] = ()
    keywords: Mapping[str, object] = field(default_factory=dict)

    def apply(self, owner: Any) -> Any:
        arguments = (given.build() if isinstance(given, FieldCall) else given for given in self.arguments)
        return getattr(owner, self.name)(*arguments, **self.keywords)

    def __str__(self) -> str:
        given = [*map(_literal, self.arguments), *(f"{name}={_literal(v)}" for name, v in self.keywords.items())]
        return f".{self.name}({', '.join(given)})"


@dataclass(frozen=True)
class FirstChannel(MethodCall):
    """The index that leaves `(height, width)` of a picture."""

    name: str = "__getitem__"
    arguments: tuple[object, ...] = ((..., 0),)

    def __str__(self) -> str:
        return "[..., 0]"


@dataclass(frozen=True)
class FieldCall:
    """The call that declares a field or a table, such as `ld.npy(path).rows()`. It can be printed or made."""

    function: str
    arguments: tuple[object, ...]
    keywords: Mapping[str, object] = field(default_factory=dict)
    methods: tuple[MethodCall, ...] = ()

    def build(self) -> Any:
        built: Any = ld
        for call in self._calls:
            built = call.apply(built)
        return built

    def __str__(self) -> str:
        return "ld" + "".join(map(str, self._calls))

    @property
    def _calls(self) -> tuple[MethodCall, ...]:
        return MethodCall(self.function, self.arguments, self.keywords), *self.methods


@dataclass(frozen=True)
class LoaderCall:
    """The arguments of the proposed Loader."""

    batch_size: int | None
    shuffle: bool
    pads: bool
    skips: bool
    has_torch: bool

    @property
    def keywords(self) -> dict[str, object]:
        keywords: dict[str, object] = {"batch_size": self.batch_size, "shuffle": self.shuffle}
        if self.pads and self.batch_size:
            keywords["pad"] = 0
        if self.skips:
            keywords["on_error"] = "skip"
        return keywords if self.has_torch else keywords | {"framework": "numpy"}

    def __str__(self) -> str:
        return f"ld.Loader(ds, {', '.join(f'{name}={_literal(value)}' for name, value in self.keywords.items())})"


@dataclass(frozen=True)
class Doubt:
    """A reason why a snippet may be wrong, with the fields and the length of the other reading, if there is one."""

    reason: str
    fields: Mapping[str, FieldCall] = field(default_factory=dict)
    samples: int = 0


@dataclass(frozen=True)
class Snippet:
    """A proposed declaration. `lines` gives its source code, and `build` the dataset that this code makes."""

    root: str
    table: str | FieldCall | None
    parts: list[dict[str, FieldCall]]  # the fields of datasets that are added together
    samples: int  # how many the survey leads one to expect
    notes: list[str]
    optional: str  # names the table or the sidecars that a later snippet does without, if any
    loader: LoaderCall
    doubts: list[Doubt]
    cuts: bool  # whether a value holds several samples
    read_bytes: int  # about the most that one sample costs

    def narrowed(self, count: int) -> "Snippet":
        """Keep at most `count` fields, from both ends: a table's labels are often its last columns."""
        names = list(self.parts[0])
        kept = {*names[: count // 2], *names[-(count // 2) :]}
        return replace(self, parts=[{name: part[name] for name in names if name in kept} for part in self.parts])

    def build(self) -> ld.Dataset:
        fields = ({name: call.build() for name, call in part.items()} for part in self.parts)
        table = self.table.build() if isinstance(self.table, FieldCall) else self.table
        return reduce(add, (ld.dataset(table, root=written_location(self.root), fields=own) for own in fields))

    def lines(self) -> Iterator[str]:
        yield from ("import loaderd as ld", "")
        yield from (f"# {note}" for note in self.notes)
        for number, part in enumerate(self.parts):
            yield ") + ld.dataset(" if number else "ds = ld.dataset("
            if self.table is not None:
                yield f"    {_literal(self.table)},"
            yield from (f"    {name}={call}," for name, call in part.items())
            yield f"    root={_literal(written_location(self.root))},"
        yield from (")", f"loader = {self.loader}")


def _literal(value: object) -> str:
    """Write a value as Python source, in double quotes where that needs no further escapes."""
    if isinstance(value, FieldCall):
        return str(value)
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))})"
    text = repr(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value else text
