"""Say when a field's layout makes an exact shuffle read or decode many times the bytes that it uses."""

from __future__ import annotations

import math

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


def waste_warning(name: str, field: Field, pick: Pick, count: int) -> str | None:
    """Judged by one of the dataset's `count` samples."""
    table, group = field.table, pick[0]
    used = layout_from_text(table.example).nbytes
    if table.layout[group] == NONE or table.is_held[group] or not used:
        return None
    layout, regions = layout_from_text(table.layouts[table.layout.item(group)]), field.single.regions(pick)
    if table.offset[group] != NONE:
        pieces = (piece for region in regions for _, piece in Extent.of(layout, 0, region).pieces())
        spent, share = sum(piece.span + SECTOR_BYTES[0] for piece in pieces), field.routes.passing_share()
        verb, fix = "reads", "or store each sample's bytes together"
    else:
        has_rows = any(isinstance(step, Rows) for step in table.spec.operations)
        spent = sum(_chunk_bytes(layout, region) for region in regions) if layout.chunks or has_rows else 0
        share = 1 - field.decoder.kept_share()
        verb = "decodes"
        fix = "give cache= (and a shared daemon's --cache) room for all of it, or store a sample in each chunk"
    if share * spent < FACTOR_MATTERS * used or share * spent * count < EPOCH_BYTES_MATTER:
        return None
    return (
        f"an exact shuffle of the field '{name}' {verb} {share * spent / used:,.0f} times the bytes that it uses: "
        f"a sample of {format_bytes(used)} in {field.single.path(group)} costs {format_bytes(spent)}. "
        f"Pass shuffle='blocks', {fix}. Block order and the cache need num_workers above 0."
    )


def _chunk_bytes(layout: Layout, region: Region) -> int:
    assert layout.dtype is not None
    chunks = layout.chunks or layout.shape
    touched = (((part.stop - 1) // n - part.start // n + 1) * n for part, n in zip(region, chunks, strict=True))
    return math.prod(touched) * layout.dtype.itemsize
