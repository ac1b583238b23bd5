"""Warn of read amplification: a layout that makes a shuffle read or decode many times the bytes that it uses."""

import mmap
from collections.abc import Callable
from typing import NamedTuple

from loaderd.arrays.extents import Extent
from loaderd.formats.source import RECENT_BYTES
from loaderd.index.model import NONE, layout_from_text
from loaderd.protocol.declaration import Rows
from loaderd.read.field_reader import FieldReader
from loaderd.read.open_sources import RETAINED_BYTES, SOURCE_LIMIT
from loaderd.read.value_reader import SampleRef
from loaderd.storage.local.direct import SECTOR_BYTES
from loaderd.system.sizes import format_bytes

FACTOR_MATTERS = 4
EPOCH_BYTES_MATTER = 256 * 2**20
REQUEST_BYTES = 128 * 2**10  # bringing this much takes no longer than making one more request to a bucket
_BLOCKS_OR = "shuffle='blocks', or "


class BlockOrder(NamedTuple):
    """What block order does for a field, or would do."""

    is_on: bool
    is_possible: bool  # not with packing, weights or buckets
    samples_per_load: int  # that one decoding serves, given a shuffle buffer
    buffer_places: Callable[[float], int]  # that it gets if this share of the samples is in no cache


class _Cost(NamedTuple):
    """The bytes that one sample uses, and those spent on it when it is read apart from its neighbours."""

    used: int
    spent: int
    uncached_share: float  # of the samples, which no cache keeps
    is_decoded: bool
    is_request: bool = False  # the bytes beyond those used stand for the cost of a request


def amplification_warning(
    name: str, field: FieldReader, ref: SampleRef, count: int, blocks: BlockOrder, disk_cache_bytes: int
) -> str | None:
    """Return a warning if the field's read amplification is high enough to matter.

    It is judged by `ref`, one of the dataset's `count` samples.
    """
    cost = _cost(field, ref)
    if cost is None or (blocks.is_on and not cost.is_decoded):  # the page cache can stand in for a shuffle buffer
        return None
    if cost.is_request:
        cost = cost._replace(uncached_share=max(0, 1 - disk_cache_bytes / (cost.used * count)))
    is_buffered = blocks.is_on and blocks.buffer_places(cost.uncached_share)
    spent = cost.uncached_share * cost.spent / (blocks.samples_per_load if is_buffered else 1)
    if spent < FACTOR_MATTERS * cost.used or spent * count < EPOCH_BYTES_MATTER:
        return None
    if cost.is_decoded and _is_decoded_once(field, ref[0]):
        return None
    if cost.is_request:
        return (
            f"an exact shuffle of the field '{name}' makes a request for each sample of {format_bytes(cost.used)} "
            f"in {field.one_by_one.path(ref[0])}. Pass {_BLOCKS_OR * blocks.is_possible}a disk_cache= with room for it."
        )
    could_buffer = blocks.is_possible and not is_buffered and blocks.samples_per_load >= FACTOR_MATTERS
    order, verb = "block order" if blocks.is_on else "an exact shuffle", "decodes" if cost.is_decoded else "reads"
    return (
        f"{order} of the field '{name}' {verb} {spent / cost.used:,.0f} times the bytes that it uses: a sample of "
        f"{format_bytes(cost.used)} in {field.one_by_one.path(ref[0])} costs {format_bytes(cost.spent)}. "
        f"{_remedy(cost, blocks, could_buffer=could_buffer)}. "
        "Block order and the cache need num_workers above 0."
    )


def _remedy(cost: _Cost, blocks: BlockOrder, *, could_buffer: bool) -> str:
    if not cost.is_decoded:
        if not blocks.is_possible:
            return "Store each sample's bytes together. For packed rows, ld.export does that"
        return "Pass shuffle='blocks', or store each sample's bytes together"
    room = "cache= (and a shared daemon's --cache) room for all of it, or store a sample in each chunk"
    if not could_buffer:
        return f"Give {room}"
    if blocks.is_on:
        return f"Give {room}. Memory for the shuffle buffer would also help (a shared daemon's --memory)"
    return f"Pass shuffle='blocks', give {room}"


def _cost(field: FieldReader, ref: SampleRef) -> _Cost | None:
    table, group = field.table, ref[0]
    used = layout_from_text(table.example).nbytes
    if field.records and field.records.are_in(group):
        return _record_cost(field, group)
    if table.layout[group] == NONE or table.is_inlined[group] or not used:
        return None
    layout, regions = table.layout_of(group), field.one_by_one.regions(ref)
    if table.offset[group] != NONE:
        pieces = (piece for region in regions for _, piece in Extent.of(layout, 0, region).pieces())
        return _plain_cost(field, used, sum(piece.span + SECTOR_BYTES[0] for piece in pieces))
    has_rows = any(isinstance(step, Rows) for step in table.spec.operations)
    spent = sum(layout.decoded_bytes(region) for region in regions) if layout.chunks or has_rows else 0
    return _Cost(used, spent, 1 - field.decoder.cacheable_share(), True)


def _record_cost(field: FieldReader, group: int) -> _Cost | None:
    records = field.table.records
    if not (records and (used := records.mean_bytes)):
        return None
    if stream := records.stream_of(field.table.file.item(group)):
        return _Cost(used, stream.chunk_bytes, 1 - field.decoder.cacheable_share(), True)
    return _plain_cost(field, used, used + mmap.PAGESIZE)


def _plain_cost(field: FieldReader, used: int, spent: int) -> _Cost:
    if field.storage.files.store.is_remote and field.table.holds_many:
        return _Cost(used, used + REQUEST_BYTES, 1.0, False, is_request=True)
    return _Cost(used, spent, field.storage.bypass_share(), False)


def _is_decoded_once(field: FieldReader, group: int) -> bool:
    """Return whether the field escapes repeated decoding even without the cache.

    Open files keep some of what they have decoded, and a row can be read alone from a value without filters.
    """
    table, layout = field.table, field.table.layout_of(group)
    kept = RECENT_BYTES if layout.chunks else RETAINED_BYTES
    if len(table.files) <= SOURCE_LIMIT and len(table.files if table.records else table.file) * layout.nbytes <= kept:
        return True
    has_whole_rows = layout.chunks is None or layout.chunks[1:] == layout.shape[1:]
    return has_whole_rows and not field.decoder.is_packed(group)
