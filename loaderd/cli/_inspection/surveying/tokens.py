"""Guess whether files without a header hold tokens, and of which type."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from loaderd.errors import DataError
from loaderd.formats.file_kinds import kind_of
from loaderd.formats.opening import opened, reading
from loaderd.storage.registry import open_file

RAW = "raw"
EXTENSION = ".bin"
PROBE_BYTES = 2**16  # are looked at in each of a file's start, middle and end
VOCABULARY_LIMIT = 2**19  # twice that of the largest tokenizers in common use

_TYPES = ("int64", "uint32", "uint16", "uint8")  # wide tokens would also pass as narrow ones, so they come first
_LLM_C_TYPES = {20240520: "uint16", 20240801: "uint32"}  # by the number with which llm.c's header begins
_LLM_C_HEADER_BYTES = 1024
_NEEDS_BYTES = 8  # the widest type's


class TokenFormat(NamedTuple):
    """How files of tokens are to be read, and what is unsure about that, if anything."""

    dtype: str
    header_bytes: int = 0
    doubt: str = ""

    @property
    def options(self) -> dict[str, object]:
        return {"stored_dtype": self.dtype, "shape": (), "header_bytes": self.header_bytes}


class Vocabulary(NamedTuple):
    """The number of distinct tokens, and the file that states it."""

    size: int
    path: str


def vocabulary_in(root: str, files: Iterable[tuple[str, str]]) -> Vocabulary | None:
    """Find the first `vocab_size` in these files, which are given by path and format."""
    for path, format in files:
        with suppress(DataError), opened(format, os.path.join(root, path), {}) as source:
            stored = source.locate(("vocab_size",))
            if stored and not stored.layout.shape and stored.layout.dtype and stored.layout.dtype.kind in "iu":
                if stored.inlined is not None:
                    return Vocabulary(int(stored.inlined), path)
                if stored.offset is None:
                    return Vocabulary(int(source.read(("vocab_size",), ())), path)
                content = source.file.read(stored.offset, stored.layout.nbytes)
                return Vocabulary(np.frombuffer(content, stored.layout.dtype).item(), path)
    return None


def token_format(root: str, path: str, vocabulary: Vocabulary | None) -> TokenFormat | None:
    """Choose the widest type in which a file's numbers can be tokens. Returns None if it seems to hold other data."""
    with reading(RAW, full := os.path.join(root, path)), open_file(full) as file:
        size = file.stat.size
        places = {0, size // 2, max(0, size - PROBE_BYTES)}
        probes = [file.read(place - place % _NEEDS_BYTES, PROBE_BYTES) for place in sorted(places)]
        if dtype := _LLM_C_TYPES.get(int.from_bytes(probes[0][:4], "little")):
            return TokenFormat(dtype, _LLM_C_HEADER_BYTES)
        if (kind := kind_of(file)) and (kind.readers or not vocabulary):
            return None
    content = b"".join(probe[: len(probe) - len(probe) % _NEEDS_BYTES] for probe in probes)
    if not content or (not vocabulary and _are_floats(content)):
        return None
    limit = vocabulary.size if vocabulary else VOCABULARY_LIMIT
    largest = {
        dtype: int(np.frombuffer(content, f"<u{width}").max())
        for dtype in _TYPES
        if size % (width := np.dtype(dtype).itemsize) == 0
    }
    fitting = [dtype for dtype, top in largest.items() if top < limit and (vocabulary or dtype != "uint8")]
    if vocabulary:
        fitting = [dtype for dtype in fitting if limit <= np.iinfo(dtype).max + 1]
    if not fitting:
        return None
    usual = "uint16" if "uint16" in fitting else "uint32"
    dtype = usual if usual in fitting and not any(largest.values()) else fitting[0]  # zeros fit any type
    doubt = f"{path} has no header, so what it holds cannot be known. It is assumed to hold {dtype} tokens: "
    doubt += f"the largest of those looked at is then {largest[dtype]:,}"
    if vocabulary:
        doubt += f", and {vocabulary.path} gives a vocab_size of {vocabulary.size:,}"
    other = "uint32" if dtype == "uint16" else "uint16"
    return TokenFormat(dtype, 0, f'{doubt}. If it was written in another type, such as "{other}", give ld.raw that.')


def _are_floats(content: bytes) -> bool:
    """Whether nearly all of the numbers have the magnitudes of measurements when read as float32. Tokens do not."""
    numbers = np.frombuffer(content, "<u4")
    exponents = (numbers[numbers != 0] >> 23) & 0xFF
    return bool(len(exponents)) and np.mean((exponents > 127 - 20) & (exponents < 127 + 20)) > 0.95
