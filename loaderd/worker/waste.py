"""Say when a field's layout makes a shuffle read or decode many times the bytes that it uses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from loaderd.formats.ranges import Extent
from loaderd.formats.source import Layout, Region
from loaderd.index.model import NONE, layout_from_text
from loaderd.protocol.declaration import Rows
from loaderd.protocol.machine import format_bytes
from loaderd.worker.field import Field
from loaderd.worker.routes import SECTOR_BYTES
from loaderd.worker.values import Pick

FACTOR_MATTERS = 4
EPOCH_BYTES_MATTER = 256 * 2**20


class _Cost(NamedTuple):
    """In bytes, for one sample that is read apart from its neighbours."""

    used: int
    spent: int
    share: float  # of the samples, which no cache keeps
    is_decoded: bool


def shuffle_warning(name: str, field: Field, pick: Pick, count: int) -> str | None:
    """Judged by one of the dataset's `count` samples."""
    if (cost := _wasteful_cost(field, pick, count)) is None:
        return None
    fix = (
        "give cache= (and a shared daemon's --cache) room for all of it, or store a sample in each chunk"
        if cost.is_decoded
        else "or store each sample's bytes together"
    )
    return (
        f"an exact shuffle of the field '{name}' {_describe(cost, field, pick)}. "
        f"Pass shuffle='blocks', {fix}. Block order and the cache need num_workers above 0."
    )


def blocks_warning(name: str, field: Field, pick: Pick, count: int, has_window: Callable[[float], bool]) -> str | None:
    """`has_window` says whether there is room for that share of the blocks. Plain bytes have the page cache."""
    if (cost := _wasteful_cost(field, pick, count)) is None or not cost.is_decoded or has_window(cost.share):
        return None
    return (
        f"nothing holds the blocks that are being mixed, so the field '{name}' {_describe(cost, field, pick)}. "
        "Use num_workers above 0, and free memory for the block window (on a shared daemon, raise its --memory)."
    )


def _wasteful_cost(field: Field, pick: Pick, count: int) -> _Cost | None:
    table, group = field.table, pick[0]
    used = layout_from_text(table.example).nbytes
    if table.layout[group] == NONE or table.is_held[group] or not used:
        return None
    layout, regions = layout_from_text(table.layouts[table.layout.item(group)]), field.single.regions(pick)
    if is_decoded := table.offset.item(group) == NONE:
        has_rows = any(isinstance(step, Rows) for step in table.spec.operations)
        spent = sum(_chunk_bytes(layout, region) for region in regions) if layout.chunks or has_rows else 0
        share = 1 - field.decoder.kept_share()
    else:
        pieces = (piece for region in regions for _, piece in Extent.of(layout, 0, region).pieces())
        spent, share = sum(piece.span + SECTOR_BYTES[0] for piece in pieces), field.routes.passing_share()
    matters = share * spent >= FACTOR_MATTERS * used and share * spent * count >= EPOCH_BYTES_MATTER
    return _Cost(used, spent, share, is_decoded) if matters else None


def _describe(cost: _Cost, field: Field, pick: Pick) -> str:
    verb, factor = "decodes" if cost.is_decoded else "reads", cost.share * cost.spent / cost.used
    return (
        f"{verb} {factor:,.0f} times the bytes that it uses: "
        f"a sample of {format_bytes(cost.used)} in {field.single.path(pick[0])} costs {format_bytes(cost.spent)}"
    )


def _chunk_bytes(layout: Layout, region: Region) -> int:
    assert layout.dtype is not None
    chunks = layout.chunks or layout.shape
    touched = (((part.stop - 1) // n - part.start // n + 1) * n for part, n in zip(region, chunks, strict=True))
    return math.prod(touched) * layout.dtype.itemsize
