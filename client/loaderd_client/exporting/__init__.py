"""Write a loader's batches to a folder that survives crashes, and read that folder as a dataset.

Start at `export`, below. It takes batches from `resumable_epoch.py` and splits them with `columns.py`. `folder.py`
commits them, through `shard_writer.py` and `manifest.py`.
"""

import logging
import os
from collections.abc import Callable
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from loaderd.errors import DataError, printable
from loaderd.protocol.declaration import FileField
from loaderd.protocol.urls import plain_location, url_scheme, written_location
from loaderd.storage.registry import reaching, store_for
from loaderd.system.paths import absolute
from loaderd_client import progress
from loaderd_client.dataset import Dataset, dataset
from loaderd_client.exporting.columns import ColumnSplitter
from loaderd_client.exporting.folder import ExportFolder, claimed
from loaderd_client.exporting.manifest import Manifest, shard_label, shard_name
from loaderd_client.exporting.resumable_epoch import ResumableEpoch
from loaderd_client.field_operations import Field
from loaderd_client.fields import PathLike
from loaderd_client.loader import Loader

logger = logging.getLogger("loaderd")


def export(loader: Loader, folder: PathLike, batch_fn: Callable[[Any], Any] | None = None) -> None:
    """Write one epoch of a loader to a folder of .npy shards. Run again, it continues where it stopped.

    Args:
        loader: The `ld.Loader` to export. On continuing, the saved seed, epoch and position are loaded into it.
        folder: A new or empty folder, or that of the export to continue. Each rank needs its own.
        batch_fn: Turns each batch into what is written, in this process. It returns an array or a tensor with a row for
            each sample, or a dict or tuple of those or of lists. A field with a `<field>_length` beside it is stored
            unpadded, and one that `ragged` has joined is split again. docs/export.md has the details.
    """
    if not isinstance(loader, Loader):
        raise TypeError(f"export takes an ld.Loader, not a {type(loader).__module__}.{type(loader).__name__}")
    if batch_fn is not None and not callable(batch_fn):
        raise TypeError(f"batch_fn must be callable, not a {type(batch_fn).__name__}")
    epoch, splitter = ResumableEpoch(loader, has_batch_fn=batch_fn is not None), ColumnSplitter(loader, batch_fn)
    with claimed(_absolute(folder), Manifest(epoch.settings, epoch.start)) as target:
        epoch.continue_from(target.manifest, target.path)
        if target.manifest.finished:
            logger.warning("%s is already a finished export, so nothing was written", printable(str(target.path)))
        else:
            loader._state.recorder.history.is_export = True
            try:
                _write(epoch, splitter, target, shows_progress=loader._state.job.shows_progress)
            finally:
                loader._state.recorder.history.is_export = False


def exported(folder: PathLike) -> Dataset:
    """Open a finished export as a dataset, with its samples in the order in which they were written.

    Args:
        folder: The folder that `ld.export` wrote, or the URL of a copy of it. This process must be able to see it.
            Credentials come from the environment.
    """
    if not url_scheme(path := plain_location(os.fsdecode(folder), credentials="the environment")):
        path = str(_absolute(path))
    with reaching(path):
        _check_whole(path, manifest := Manifest.read(path))
    fields = {}
    for name, field in manifest.fields.items():
        options: dict[str, Any] = {"type": field.type, "shape": field.shape}
        if field.type == "json" and manifest.version > 1:  # programs may rely on version 1's NumPy scalars
            options["verbatim"] = True
        fields[name] = Field(FileField("shard", shard_name(field.stem, "{shard}"), (), options, None, None)).rows()
    # With a table, and not a bare pattern, a shard that is lost later is an error too.
    table = {"shard": list(map(shard_label, range(manifest.shards)))}
    return dataset(table, root=written_location(path), fields=fields)


def _check_whole(path: str, manifest: Manifest) -> None:
    if not manifest.finished:
        cause = f"the export is unfinished, with {manifest.samples:,} samples so far"
        raise DataError(path, cause, "Wait for it, or run the same ld.export again to continue it")
    if not manifest.samples:
        raise DataError(path, "the export has no samples", "Check what its loader and batch_fn gave")
    if not (store := store_for(path)).can_list:
        return  # indexing will name a missing shard
    present = set(chain(*store.list(path) or ()))
    for number in range(manifest.shards):
        for field in manifest.fields.values():
            if (name := shard_name(field.stem, shard_label(number))) not in present:
                remedy = "Restore it, or delete the folder and export again"
                raise DataError(os.path.join(path, name), "this shard of the export is missing", remedy)


def _write(epoch: ResumableEpoch, splitter: ColumnSplitter, target: ExportFolder, *, shows_progress: bool) -> None:
    done = target.manifest.position.batches
    bar = progress.bar(f"exporting {target.path.name}", epoch.length, "batch", done, is_wanted=shows_progress)
    with closing(bar), closing(epoch.batches()) as batches:
        try:
            for batch, count, position in batches:
                target.append(splitter.columns(batch, count, target.fields) if count else {}, position)
                bar.update()
        except BaseException:
            target.salvage()
            raise
        target.commit(finished=True)


def _absolute(folder: PathLike) -> Path:
    if url_scheme(os.fsdecode(folder)):  # it is not shown, since it may hold credentials
        raise ValueError("an export is written to a local folder, and this is a URL. Upload the folder afterwards.")
    return Path(absolute(os.path.expanduser(folder)))
