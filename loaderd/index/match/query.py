"""What a field's patterns ask for, and what the fields of one part share while they are matched."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from loaderd.formats.registry import source_type
from loaderd.index.match.aliases import Alias
from loaderd.index.match.entries import Vocabulary
from loaderd.index.match.table import Table
from loaderd.index.patterns.syntax import Pattern
from loaderd.index.scan.scanner import Executor
from loaderd.protocol.declaration import FileField, Operation, Rows, Windows


@dataclass
class MatchContext:
    """What the fields of one part share while they are matched."""

    root: str
    table: Table
    executor: Executor
    measured: Collection[str] = ()  # the fields of which the index must know every sample's shape
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    warnings: list[str] = field(default_factory=list)
    near_misses: dict[str, str] = field(default_factory=dict)  # paths, each with the pattern that passed over it
    aliases: dict[str, list[Alias]] = field(default_factory=dict)  # by field


@dataclass(frozen=True)
class FieldQuery:
    """One field's parsed path and key patterns, with the table's cells that fill their placeholders."""

    name: str
    spec: FileField
    path: Pattern
    key: Pattern
    cells: dict[str, list[str]]  # for each placeholder that is a column of the table
    row_steps: tuple[Operation, ...] | None = None  # if given, each record's shape after them is wanted

    @staticmethod
    def of(name: str, spec: FileField, table: Table) -> FieldQuery:
        cells = {column: table.texts(column) for column in names_in(spec) if column in table.columns}
        return FieldQuery(name, spec, *patterns_of(spec), cells)

    @property
    def free_in_path(self) -> list[str]:
        """The placeholders that take their values from file names."""
        return [name for name in self.path.names if name not in self.cells]

    @property
    def free_in_key(self) -> list[str]:
        """The placeholders that take their values from the keys inside a file."""
        return [name for name in self.key.names if name not in self.cells and name not in self.path.names]

    @property
    def needs_shapes(self) -> bool:
        """Whether the index must know the values' shapes, to cut them into rows or windows."""
        return any(isinstance(step, Rows | Windows) for step in self.spec.operations)

    def cells_of(self, row: int) -> dict[str, str]:
        return {name: cells[row] for name, cells in self.cells.items()}


def patterns_of(spec: FileField) -> tuple[Pattern, Pattern]:
    """Parse a field's path and key."""
    key_splits = source_type(spec.format).keys_are_paths
    return Pattern.parse(spec.path.split("/"), splits=True), Pattern.parse(spec.key, splits=key_splits)


def names_in(spec: FileField) -> list[str]:
    """The placeholders of a field, named rows included."""
    path, key = patterns_of(spec)
    rows = [step.name for step in spec.operations if isinstance(step, Rows) and step.name]
    return list(dict.fromkeys([*path.names, *key.names, *rows]))
