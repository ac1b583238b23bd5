"""Notice an iterable that gives every worker the same samples."""

import io
import pickle
import warnings
import zlib
from collections.abc import Sized
from contextlib import suppress
from typing import Any

BATCHES_COMPARED = 2  # of each of the first two workers


class OverlapCheck:
    """Compares the first batches of two workers, and the first pass's samples with the length. It warns once."""

    def __init__(self, source: object, workers: int) -> None:
        self._source, self._workers = source, workers
        self.is_done = workers < 2
        self.begin_pass()

    def begin_pass(self) -> None:
        self._checksums: tuple[list[int | None], ...] = [], []
        self._samples = self._ended = 0

    def add(self, worker: int, batch: Any, samples: int, *, is_exhausted: bool) -> None:
        self._samples, self._ended = self._samples + samples, self._ended + is_exhausted
        if worker < 2 and len(own := self._checksums[worker]) < BATCHES_COMPARED and (samples or is_exhausted):
            own.append(None if is_exhausted else _checksum(batch, otherwise=-1 - worker))
            if self._checksums[0] == self._checksums[1] and len(set(own)) > 1:  # constant data proves nothing
                self._warn("its workers begin with the same batches")
        if self._ended == self._workers and not self.is_done:
            self.is_done, length = True, 0
            with suppress(TypeError, NotImplementedError):
                length = len(self._source) if isinstance(self._source, Sized) else 0
            if self._samples == length * self._workers != 0:
                self._warn(f"it gave {self._samples:,} samples, though its length is {length:,}")

    def _warn(self, evidence: str) -> None:
        self.is_done = True
        warnings.warn(
            f"the {type(self._source).__name__} seems to give each of {self._workers} workers every sample: "
            f"{evidence}. Divide it by torch's get_worker_info() or a sharding_filter(), or pass num_workers=1.",
            stacklevel=6,
        )


class _ValuePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Write a tensor's values alone, since its own pickle holds an address."""
        from loaderd.batch import stacking

        if stacking.is_tensor(value):
            return list, ([stacking.tensor_values(value.detach().cpu())],)
        return NotImplemented


def _checksum(batch: Any, otherwise: int) -> int:
    try:
        _ValuePickler(written := io.BytesIO()).dump(batch)
    except Exception:
        return otherwise
    return zlib.crc32(written.getbuffer())
