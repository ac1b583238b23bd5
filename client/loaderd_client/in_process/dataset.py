"""Index and read a dataset in the caller's own process, for `len`, `ds[i]` and `num_workers=0`."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from loaderd.batch.seeding import current_pass
from loaderd.errors import printable
from loaderd.index.build import build_index
from loaderd.index.join.columns import list_classes
from loaderd.index.lengths import FieldShapes
from loaderd.index.model import Column, Index, layout_from_text
from loaderd.index.scan.scanner import ScanRequest, ScanResult, scan_each
from loaderd.index.select.labels import Labels
from loaderd.index.select.steps import subset_places
from loaderd.protocol.declaration import ColumnField, Declaration, RandomFlip, RandomResizedCrop, Subset
from loaderd.protocol.messages import Progress
from loaderd.read.dataset_reader import DatasetReader
from loaderd.read.packed_reader import PackedReader, open_reader
from loaderd.read.resources import Resources
from loaderd.read.whole_field import read_field
from loaderd.storage.registry import using
from loaderd.system.sizes import format_bytes
from loaderd_client.progress import ProgressBar

SAMPLES_SHOWN = 3
_FROZEN_DRAWS = "under torch's DataLoader, random crops and flips are the same in every epoch. Use ld.Loader instead."

logger = logging.getLogger("loaderd")


class IndexedDataset:
    """A declared dataset with its index in this process, which answers for the public `Dataset`."""

    def __init__(self, declaration: Declaration) -> None:
        self.index = index_here(declaration)
        self._declaration = declaration
        self._warned: set[str] = set()
        # Crops and flips follow the pass even behind a wrapper, such as torch's Subset. Released programs that have
        # only random windows get those of seed 0 and epoch 0.
        steps = (step for part in self.index.parts for table in part.tables.values() for step in table.spec.operations)
        self._follows_pass = any(isinstance(step, RandomResizedCrop | RandomFlip) for step in steps)

    def sample(self, number: int) -> dict[str, Any]:
        known_pass = current_pass.get() if self._follows_pass else (0, 0)
        seed, epoch = known_pass or (0, 0)
        with self._reader() as reader:
            sample = reader.sample(number, seed, epoch)
        found = reader.take_warnings()
        if known_pass is None and (data := sys.modules.get("torch.utils.data")) and data.get_worker_info():
            found.append(("frozen", _FROZEN_DRAWS))
        for topic, text in found:
            if topic not in self._warned:
                self._warned.add(topic)
                warnings.warn(text, RuntimeWarning, stacklevel=3)
        return sample

    def column(self, name: str) -> np.ndarray:
        with using(self.index.buckets):
            labels = Labels(self._declaration, self.index.parts, read_field)
            runs, codes, values = labels.over(self.index.selection, name)
        return np.repeat((values if isinstance(values, np.ndarray) else _array_of(values))[codes], runs.lengths, axis=0)

    def classes(self, name: str, specs: Sequence[ColumnField]) -> list[Any]:
        """List the classes of an encoded field, given its declaration in each part."""
        uses = [(spec, part.columns[spec.name]) for spec, part in zip(specs, self.index.parts, strict=True)]
        return list_classes(name, uses)

    def lengths(self, name: str) -> np.ndarray:
        shapes = FieldShapes(self.index.parts, name)
        return shapes.lengths(shapes.numbers(self.index.selection)).astype(np.int64)

    def check(self, subset: Subset) -> None:
        """Raise if the subset does not fit this dataset."""
        subset_places(subset, self.index.summary.count)

    def describe(self) -> str:
        summary, fields = self.index.summary, self.index.parts[0].fields
        count, packing, mixture = self.index.samples.count, self.index.packing, self.index.mixture
        size = format_bytes(count * summary.sample_bytes)
        lines = [f"loaderd.Dataset of {count} {'packed rows' if packing else 'samples'}, about {size}"]
        if mixture:
            lines[0] += f", in {len(mixture.bounds) - 1} source(s) from which an epoch draws {summary.count}"
        for name, field in fields.items():
            if packing:
                step = layout_from_text(packing.steps[name])
                lines.append(f"  {name}: {step.dtype} {(packing.length, *step.shape)}")
            elif isinstance(field, Column):
                form = f"{field.values.dtype} {field.values.shape[1:]}" if isinstance(field.values, np.ndarray) else ""
                lines.append(f"  {name}: {form or 'text'}")
            else:
                example = field.delivered
                form = "objects" if example.dtype is None else f"{example.dtype.name} {example.shape}"
                lines.append(f"  {name}: {form} from {len(field.files)} file(s), {field.spec.path}")
        with self._reader() as reader:
            lines += [f"  {reader.describe(number, '')}" for number in range(min(SAMPLES_SHOWN, count))]
        return "\n".join(map(printable, lines))

    @contextmanager
    def _reader(self) -> Iterator[DatasetReader | PackedReader]:
        """Lend a reader. Nothing stays open: an HDF5 file would stay locked, and a fork would inherit it."""
        with using(self.index.buckets):
            resources = Resources()
            try:
                yield open_reader(self.index, resources)
            finally:
                resources.close_files()


def _array_of(values: list[Any]) -> np.ndarray:
    is_mixed = len(set(map(type, values))) > 1  # NumPy would turn numbers among text into text
    shapes = {getattr(value, "shape", ()) for value in values}
    is_ragged = len(shapes) > 1 or any(isinstance(value, list) for value in values)
    return np.fromiter(values, object) if is_mixed or is_ragged else np.array(values)


def index_here(declaration: Declaration, *, shows_progress: bool = True) -> Index:
    """Build a dataset's index in this process, with a progress bar, and log its warnings."""

    def scan(requests: Sequence[ScanRequest], label: str) -> Iterator[ScanResult]:
        bar.show(Progress(label, 0, len(requests)))
        for done, result in enumerate(scan_each(requests), 1):
            bar.show(Progress(label, done, len(requests)))
            yield result

    with closing(ProgressBar(is_wanted=shows_progress)) as bar:
        index = build_index(declaration, scan, read_field)
    for warning in index.summary.warnings:
        logger.warning("%s", warning)
    return index
