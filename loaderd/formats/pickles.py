"""Pickles and joblib files. From protocol 3 on, and from Python 2, an array's bytes lie in them unbroken."""

from __future__ import annotations

import pickle
from importlib import import_module
from typing import Any

from loaderd.formats.containers.blobs import Blob
from loaderd.formats.containers.compression import PADDING, decompressed
from loaderd.formats.source import Stored
from loaderd.formats.unpickling.recorder import Recorder
from loaderd.formats.unpickling.source import PickleTree, TreeSource
from loaderd.formats.unpickling.tensors import LEGACY_MAGIC
from loaderd.protocol.declaration import Key

PADDING_BYTES = 4096  # editors add a newline to a text pickle, and some writers fill their last block with zeros


class PickleSource(TreeSource):
    """A pickle or joblib file, compressed or not. Several dumps, one after another, are read as a list of them."""

    def record(self) -> PickleTree:
        content = decompressed(Blob.of_file(self))
        recorder = Recorder(content)
        dumps = self._all_dumps(recorder)
        self._dumps = len(dumps)

        def load() -> Any:
            stream = content.stream()
            if recorder.uses_joblib:
                return _one_or_all([import_module("joblib").load(stream) for _ in dumps])
            # Latin-1 is the one encoding under which NumPy's arrays from Python 2 load.
            return _one_or_all([pickle.load(stream, encoding="latin1") for _ in dumps])

        return PickleTree(self, _one_or_all(dumps), recorder.calls, load)

    def locate(self, key: Key) -> Stored | None:
        if self._dumps > 1 and key and not key[0].removeprefix("-").isdecimal():
            raise self.error(
                f"it holds {self._dumps:,} dumps, one after another, so it is read as a list of them",
                f"Begin the key with a dump's number, as in {(0, *key)}, or with a placeholder for all of them",
                key,
            )
        return super().locate(key)

    def _all_dumps(self, recorder: Recorder) -> list[Any]:
        dumps = [recorder.load()]
        if dumps[0] == LEGACY_MAGIC:
            raise self.error("it was written by torch.save", "Read it with ld.pt")
        while not _is_padding(recorder.rest):
            try:
                dumps.append(recorder.load())
            except ValueError as error:
                raise ValueError(f"more follows dump {len(dumps):,}, but {error}") from error
        return dumps


def _is_padding(rest: Blob) -> bool:
    return rest.size <= PADDING_BYTES and not rest.load().strip(PADDING)


def _one_or_all(dumps: list[Any]) -> Any:
    return dumps[0] if len(dumps) == 1 else dumps
