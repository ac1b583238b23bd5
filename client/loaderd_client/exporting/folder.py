"""The folder of a running export.

A commit syncs the shard's files, then their names, and only then replaces the manifest, which holds the loader's
position as well. Whenever the process or the machine stops, the manifest therefore names whole shards and the position
right after them. Files of the shard after those are leftovers.
"""

import dataclasses
import errno
import fcntl
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from loaderd.errors import LoaderError, examples, printable
from loaderd.formats.export_shard import DECODERS, index_path
from loaderd.protocol.dtypes import dtype_from_text
from loaderd.system.descriptors import closing_fd
from loaderd.system.shortage import shortage_behind
from loaderd_client.exporting.columns import ExportColumn
from loaderd_client.exporting.manifest import (
    NAME,
    ExportPosition,
    FieldSchema,
    Manifest,
    new_stem,
    shard_label,
    shard_name,
)
from loaderd_client.exporting.shard_writer import ShardWriter, write_at

LOCK_NAME, DRAFT_NAME = "export.lock", "export.draft"
SHARD_BYTES = 256 * 2**20
SHARD_SAMPLES = 2**18  # their shapes wait in memory
# A crash loses at most this share of the run so far, within these bounds. A fixed short time would make a long run's
# shards too many, and a fixed long one would lose all of a short run.
REDO_SHARE, LEAST_REDO_S, MOST_REDO_S = 0.25, 1.0, 60.0

# The kernel's record locks are not inherited by workers, but neither do they exclude another thread.
_claims: dict[tuple[int, str], object] = {}


class FolderError(LoaderError, ValueError):
    """A folder is not this export's to write to."""


class WriteError(LoaderError, OSError):
    """The disk is full, or refuses writes."""


class ExportFolder:
    """Appends batches to the open shard, and commits it when it is full or has been open for long enough."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest  # as committed
        self.fields = dict(manifest.fields)
        self._position = manifest.position
        self._writers: dict[str, ShardWriter] = {}
        self._samples = self._bytes = 0  # of the open shard
        self._is_partial = False  # the open shard may not end at `_position`
        self._began = self._committed_at = time.monotonic()

    def append(self, columns: Mapping[str, ExportColumn], position: ExportPosition) -> None:
        fields = _widened(self.fields, columns) if columns else self.fields
        self._is_partial = True
        self.fields, self._position = fields, position
        with _writing(self.path):
            for name, column in columns.items():
                if name not in self._writers:
                    file = shard_name(fields[name].stem, shard_label(self.manifest.shards))
                    self._writers[name] = ShardWriter(self.path / file, fields[name])
                self._writers[name].append(column)
        self._bytes += sum(column.data.nbytes for column in columns.values())
        self._samples += max((len(column.shapes) for column in columns.values()), default=0)
        self._is_partial = False
        redo_s = min(max(REDO_SHARE * (self._committed_at - self._began), LEAST_REDO_S), MOST_REDO_S)
        is_full = self._bytes >= SHARD_BYTES or self._samples >= SHARD_SAMPLES
        if is_full or time.monotonic() - self._committed_at >= redo_s:
            self.commit()

    def commit(self, *, finished: bool = False) -> None:
        """Finish the open shard, and publish a manifest that includes it."""
        before = self.manifest
        after = dataclasses.replace(
            before,
            position=self._position,
            # After its last batch a loader stands in the next epoch, which must not be taken for more work.
            finished=finished or before.finished or self._position.state["epoch"] != before.position.state["epoch"],
            samples=before.samples + self._samples,
            shards=before.shards + bool(self._samples),
            fields=self.fields,
        )
        self._is_partial = True
        with _writing(self.path):
            for writer in self._writers.values():
                writer.finish()
            _publish(self.path, after)
        self.manifest, self._writers, self._samples, self._bytes = after, {}, 0, 0
        self._is_partial, self._committed_at = False, time.monotonic()

    def salvage(self) -> None:
        """Keep the whole batches after an error or Ctrl-C, or else give their space back."""
        with suppress(OSError):  # the error that led here is the one to report
            if not self._is_partial and self._position is not self.manifest.position:
                self.commit()
        with suppress(OSError, LoaderError):
            saved = Manifest.read(self.path)  # an interrupted commit may have got as far as the disk
            _remove_leftovers(self.path, saved)
            if not saved.samples:  # so that the user may correct the settings
                (self.path / NAME).unlink()


@contextmanager
def claimed(path: Path, fresh: Manifest) -> Iterator[ExportFolder]:
    """Lock a folder against other exports, and open it with its own manifest or else with `fresh`."""
    with _writing(path):
        _make(path)
        names = sorted(set(os.listdir(path)) - {LOCK_NAME, DRAFT_NAME, "lost+found"})
    if NAME in names:
        Manifest.read(path)  # it may be someone else's file, and then not even a lock belongs here
    elif names:
        found = examples(names, len(names))
        raise FolderError(printable(f"{path} is not an export, and holds {found}. Name a new or empty folder."))
    with _locked(path):
        with _writing(path):
            if not (path / NAME).exists():
                _publish(path, fresh)
            _remove_leftovers(path, manifest := Manifest.read(path))
        yield ExportFolder(path, manifest)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    remedy = "Wait for it, or give each export and rank its own folder"
    busy = FolderError(printable(f"another export is writing to {path}. {remedy}."))
    key, claim = (os.getpid(), os.path.realpath(path)), object()
    if _claims.setdefault(key, claim) is not claim:
        raise busy
    try:
        with _writing(path):
            fd = os.open(path / LOCK_NAME, os.O_WRONLY | os.O_CREAT, 0o666)
        with closing_fd(fd):
            try:
                fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise busy from None
            except OSError as error:  # without a lock, two exports could mix their samples
                cause = f"{path} cannot be locked against other exports: {error.strerror}"
                remedy = "Export to a local folder and move it afterwards, or mount this file system with locks"
                raise WriteError(error.errno, printable(f"{cause}. {remedy}.")) from None
            yield
    finally:
        del _claims[key]


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Turn an OSError into a WriteError that says what to do."""
    try:
        yield
    except OSError as error:
        if shortage := shortage_behind(error, f"cannot write to {path}"):
            raise WriteError(error.errno, f"{shortage} Then run the same export again to continue it.") from None
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "The disk is full or at a limit: make room" if is_full else "Check the folder and its permissions"
        text = f"cannot write to {path}: {error.strerror}. {remedy}, then run the same export again to continue it."
        raise WriteError(error.errno, printable(text)) from None


def _make(path: Path) -> None:
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in new:
        _sync(folder.parent)


def _publish(path: Path, manifest: Manifest) -> None:
    (draft := path / DRAFT_NAME).unlink(missing_ok=True)
    write_at(draft, manifest.to_bytes(), 0, sync=True)
    _sync(path)
    draft.replace(path / NAME)
    _sync(path)


def _sync(folder: Path) -> None:
    with closing_fd(fd := os.open(folder, os.O_RDONLY | os.O_DIRECTORY)):
        os.fsync(fd)


def _remove_leftovers(path: Path, manifest: Manifest) -> None:
    # Until the first commit, the manifest does not know the fields.
    for stem in [] if manifest.finished else [schema.stem for schema in manifest.fields.values()] or ["*"]:
        shard = shard_name(stem, shard_label(manifest.shards))
        for file in (*path.glob(shard), *path.glob(index_path(shard))):
            file.unlink()


def _widened(fields: Mapping[str, FieldSchema], columns: Mapping[str, ExportColumn]) -> dict[str, FieldSchema]:
    """Return the fields as they are once they hold these samples too. Only the lengths of axes may change."""
    if fields and fields.keys() != columns.keys():
        raise ValueError(f"this batch has the fields {list(columns)}, but earlier ones had {list(fields)}")
    widened = dict(fields)
    for name, column in columns.items():
        bounds = zip(column.shapes.min(axis=0).tolist(), column.shapes.max(axis=0).tolist(), strict=True)
        shape = tuple(least if least == most and column.type not in DECODERS else None for least, most in bounds)
        schema = fields.get(name) or FieldSchema(new_stem(name, [f.stem for f in widened.values()]), column.type, shape)
        if (schema.type, len(schema.shape)) != (column.type, len(shape)):
            raise ValueError(
                f"the samples of '{name}' are {_describe(column.type, shape)} in this batch, but were "
                f"{_describe(schema.type, schema.shape)} in earlier ones. Convert them to that in batch_fn."
            )
        common = tuple(old if old == new else None for old, new in zip(schema.shape, shape, strict=True))
        widened[name] = FieldSchema(schema.stem, schema.type, common)
    return widened


def _describe(type: str, shape: tuple[int | None, ...]) -> str:
    return type if type in DECODERS else f"{dtype_from_text(type).name} of shape {shape}"
