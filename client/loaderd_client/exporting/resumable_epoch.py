"""The loader's side of an export: one epoch that can be continued, and what must not change in between."""

import dataclasses
import hashlib
import json
import warnings
from collections.abc import Generator, Iterable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from loaderd.errors import printable
from loaderd.protocol.declaration import FieldSpec, FileField, parts_of
from loaderd_client.dataset import Dataset
from loaderd_client.exporting.manifest import VERSION, ExportPosition, Manifest
from loaderd_client.iteration.iterator import LoaderIterator
from loaderd_client.iteration.state_dict import StateError
from loaderd_client.loader import Loader
from loaderd_client.sampling.plan import Shard

_FIELDS = "the digest of the fields"
_VALUES = "the values of {}"
_ADDED_SETTINGS = {"pad_multiple": "None", "ragged": "None"}  # what a manifest without them was begun with
_OTHER_FOLDER = "Export to another folder, or delete this one."


class ExportBatch(NamedTuple):
    """One of the loader's batches, with the position to commit once it is written."""

    content: Any
    samples: int  # 0 if it only stands in for skipped ones
    position: ExportPosition  # after it


class ResumableEpoch:
    """The one epoch that an export writes, with the settings that a continued export must share."""

    def __init__(self, loader: Loader, *, has_batch_fn: bool) -> None:
        self._loader, self._plan = loader, loader._state.plan
        if self._plan.is_pure and self._plan.shard.world_size > 1 and self._plan.shard.equal_steps:
            raise ValueError(
                "to give ranks equal steps this loader repeats or drops samples. "
                "Pass equal_steps=False, and export each rank to a folder of its own."
            )
        try:
            self.length: int | None = len(loader)
        except TypeError:
            self.length = None
        self.start = ExportPosition(loader.state_dict() | {"cursor": 0})
        self._required = _settings(loader, self._plan.shard)
        self._required |= {"batches": str(self.length), "batch_fn": "given" if has_batch_fn else "None"}
        identity = loader._state.open_feed().identity
        self._values = identity.values if identity else {}
        self.settings = self._required | {_VALUES.format(name): digest for name, digest in self._values.items()}
        self._folder = ""

    def continue_from(self, manifest: Manifest, folder: Path) -> None:
        """Put the loader at the manifest's position. Raises StateError if the export was begun with other settings."""
        self.start, self._folder = manifest.position, printable(str(folder))
        digest = _fields_digest(self._loader.dataset, manifest.version)
        for name, value in (self._required | {_FIELDS: str(digest)}).items():
            if (saved := (_ADDED_SETTINGS | manifest.settings).get(name, value)) != value:
                raise StateError(
                    f"{self._folder} was begun with other settings: {name} was {saved}, and is now {value}. "
                    + _OTHER_FOLDER
                )
        try:
            # Not load_state_dict, which warns of random samplers: their draws are checked here.
            self._loader._state.restore(self.start.state)
        except StateError as error:
            cause = str(error).rstrip(".")
            raise StateError(f"{self._folder} was begun with other settings: {cause}. {_OTHER_FOLDER}") from None
        changed = [
            repr(name) for name, now in self._values.items() if manifest.settings.get(_VALUES.format(name), now) != now
        ]
        if changed and not manifest.finished:  # no error, since mending a file is how an export gets past it
            warnings.warn(
                f"the data of {' and '.join(changed)} has changed since {self._folder} was begun, and its first "
                f"{manifest.samples:,} samples keep the old values. Unless only later samples were corrected, "
                "delete the folder and export again.",
                RuntimeWarning,
                stacklevel=3,
            )

    def batches(self) -> Generator[ExportBatch, None, None]:
        """Yield the rest of the epoch. Raises StateError if a sampler does not repeat its earlier draws."""
        plan, drawn = self._plan.with_draws()  # a sampler is drawn from once, for both the pass and the digest
        draws = _DrawsDigest(drawn)
        if draws.digest(self.start.state["cursor"]) != self.start.draws:
            raise StateError(
                f"{self._folder} was begun with a sampler that drew other indices, so samples would be lost or "
                f"doubled. A sampler needs a fixed seed to be continued; shuffle=True does not. {_OTHER_FOLDER}"
            )
        iterator = cast(LoaderIterator, iter(self._loader))
        iterator.plan = plan
        for number, content in enumerate(iterator, self.start.batches + 1):
            assert iterator.report is not None
            epoch, cursor = self._loader._state.position
            state, is_last = self.start.state | {"epoch": epoch, "cursor": cursor}, epoch != self.start.state["epoch"]
            position = ExportPosition(state, number, "" if is_last else draws.digest(cursor))
            yield ExportBatch(content, 0 if iterator.report.is_substitute else iterator.report.samples, position)


class _DrawsDigest:
    """A running hash of a sampler's draws. A cursor says how many there were, but not that they are the same again."""

    def __init__(self, draws: Iterable[Any]) -> None:
        self._draws, self._count, self._hash = iter(draws), 0, hashlib.blake2b(digest_size=12)

    def digest(self, cursor: int) -> str:
        """Return the hash of the first `cursor` draws. The cursor may only grow."""
        for draw in islice(self._draws, cursor - self._count):
            indices = draw if isinstance(draw, list) else [draw]
            self._hash.update(ascii([i.tolist() if hasattr(i, "tolist") else i for i in indices]).encode())
            self._count += 1
        return self._hash.hexdigest() if self._count else ""


def _settings(loader: Loader, shard: Shard) -> dict[str, str]:
    """List what decides the content of batches, beside what a loader's state checks. Code cannot be compared."""
    job = loader._state.job
    settings = {
        "batch_size": loader.batch_size and shard.batch_size,
        "drop_last": shard.drop_last,
        "rank": f"{shard.rank} of {shard.world_size}",
        "output": job.settings.output,
        "pad": job.settings.pad,
        "pad_multiple": job.settings.pad_multiple,
        "ragged": job.settings.ragged,
        "transform": "given" if job.code and job.code.transform else None,
        "collate_fn": "given" if loader.collate_fn else None,
        _FIELDS: _fields_digest(loader.dataset, VERSION),
    }
    return {name: str(value) for name, value in settings.items()}


def _fields_digest(dataset: Any, version: int) -> str | None:
    """Hash how a declared dataset's fields are read (casts, rates, sizes and classes), which a state leaves out."""
    if not isinstance(dataset, Dataset):
        return None
    fields = [
        (name, dataclasses.replace(spec, path="") if isinstance(spec, FileField) else spec)
        for part in parts_of(dataset._declaration)
        for name, spec in sorted(part.fields.items())
    ]
    if version == 1:
        text = ascii([(name, dataclasses.astuple(spec)) for name, spec in fields])
    else:
        text = json.dumps([[name, _as_set(spec)] for name, spec in fields], default=_jsonable, sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def _as_set(spec: FieldSpec) -> dict[str, Any]:
    """Describe a field by what is switched on in it, so that an option of a later release changes nothing."""
    # The key and the operations are in the state's fingerprint, and `trust` changes no value.
    settings = vars(spec)
    if isinstance(spec, FileField):
        settings = {"format": spec.format, "dtype": spec.dtype, **spec.options, **spec.decoding.options}
    switched_on = {name: value for name, value in settings.items() if name not in ("missing", "trust") and value}
    if settings.get("exif") is False:  # unlike leaving it out, that stops TIFF files from being turned
        switched_on["exif"] = False
    return switched_on | {"missing": getattr(spec, "missing", None)}


def _jsonable(value: Any) -> Any:
    """Spell a value out in full. An array's repr is cut short, and differs between NumPy's versions."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else ascii(value)
