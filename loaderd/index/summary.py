"""Sum up an indexed dataset for its loader: its length, its fingerprints, and the sizes of its samples and blocks."""

from collections.abc import Sequence

import numpy as np

from loaderd.index.class_codes import encoded_alone
from loaderd.index.fingerprint import dataset_fingerprint, digest, part_fingerprint
from loaderd.index.model import NONE, FileTable, PartIndex, layout_from_text
from loaderd.index.select.steps import SelectedSamples
from loaderd.order.epoch import choose_blocks
from loaderd.protocol.declaration import PACKING_FIELDS, Part, Rows
from loaderd.protocol.requests import Summary


def summarise(
    declared: Sequence[Part],
    parts: Sequence[PartIndex],
    selection: SelectedSamples,
    size: int | None,
    warnings: list[str],
) -> Summary:
    """Summarise what is selected of these parts. An epoch takes `size` samples, or by default as many as there are."""
    samples, packing, mixture = selection
    fingerprints = [part_fingerprint(part) for part in parts]
    fingerprint = dataset_fingerprint(fingerprints, samples)
    # A part is recognised by the fingerprint that it has alone. Without files, that covers codes, which others shift.
    for number, part in enumerate(parts):
        if not part.tables and len(parts) > 1:
            fingerprints[number] = part_fingerprint(*encoded_alone([declared[number]], [part]))
    # Added datasets go by the first, since the released orders do.
    largest = max(parts if mixture else parts[:1], key=_stored_bytes)
    tables = list(largest.tables.values())
    sample_bytes = sum(table.delivered.nbytes or _record_bytes(table) for table in tables)
    chunk_length = _chunk_length(max(tables, key=_bytes_per_sample)) if tables else 1
    block_length, lane_blocks = choose_blocks(samples.count, _stored_bytes(largest), chunk_length)
    if packing:
        laid_out = packing.rows.starts, packing.rows.bounds, packing.samples, packing.places, packing.lengths
        fingerprint = digest([fingerprint, str(packing.length), *laid_out])
        step_bytes = sum(layout_from_text(step).nbytes for step in packing.steps.values()) + 4 * len(PACKING_FIELDS)
        sample_bytes, block_length = packing.length * step_bytes, 1  # neighbouring rows share no bytes
    if mixture:
        fingerprint = digest([fingerprint, mixture.bounds])
        lane_blocks = max(1, lane_blocks // (len(mixture.bounds) - 1))  # each source has its own lanes
    count = size or (packing.rows if packing else samples).count
    return Summary(
        count, fingerprint, fingerprints, sample_bytes, block_length, lane_blocks, list(dict.fromkeys(warnings))
    )


def _stored_bytes(part: PartIndex) -> int:
    return sum(map(_bytes_per_sample, part.tables.values()))


def _record_bytes(table: FileTable) -> int:
    return table.records.mean_bytes if table.records else 0


def _bytes_per_sample(table: FileTable) -> int:
    """Return how far apart neighbouring samples lie, which for overlapping windows is less than their size."""
    return int(table.step.max()) or layout_from_text(table.example).nbytes or _record_bytes(table)


def _chunk_length(table: FileTable) -> int:
    """How many neighbouring samples are decoded together."""
    if records := table.records:
        file = int(np.argmax(np.diff(records.bounds) > 0))
        if not (stream := records.stream_of(file)):
            return 1
        return int(np.count_nonzero(records.starts[: records.bounds[file + 1]] < stream.chunk_bytes)) or 1
    first, located = next(iter(table.spec.operations), None), table.layout[table.layout != NONE]
    chunks = layout_from_text(table.layouts[located.item(0)]).chunks if located.size else None
    return chunks[first.axis] if chunks and isinstance(first, Rows) else 1
