"""Undo the codecs that turn bytes into bytes, without trusting the sizes that those bytes claim.

Each function takes the size of its result if that is known, and raises for anything larger.
"""

import bz2
import lzma
import multiprocessing
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import deflate
import numpy as np

from loaderd.system.extras import require
from loaderd.system.sizes import DECODED_LIMIT, format_bytes

numcodecs = require("numcodecs", extra="zarr")
_crc32c_of = require("google_crc32c", extra="zarr").value

Decompress = Callable[[bytes, int | None], Any]  # gives any buffer

CRC_BYTES = 4
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_BLOCK_BYTES = 128 * 2**10  # the most that a block decodes to
_BLOSC_HEADER = struct.Struct("<4xI4xI")  # the decoded size, and its own


def _blosc_codec() -> Any:
    """Return Blosc, once its first call has made its lock in a way that leaves nothing behind.

    That would otherwise fix the program's start method. Under any but "fork", as from Python 3.14 on, it would also
    start a process that tracks the lock, and complains when a worker is killed.
    """
    codec, chosen = numcodecs.Blosc(), multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    try:
        codec.encode(b"\1")
    finally:
        multiprocessing.set_start_method(chosen, force=True)
    return codec


_ZSTD, _BLOSC, _LZ4 = numcodecs.Zstd(), _blosc_codec(), numcodecs.LZ4()
_ZSTD_ONE = _ZSTD.encode(b"\1")


def decompressor(name: str, configuration: dict[str, Any]) -> Decompress | None:
    """Return the function for a codec, or None if there is none here."""
    if name == "lzma":
        options = configuration.get("format", lzma.FORMAT_XZ), None, configuration.get("filters")
        return lambda data, size: _streamed(lzma.LZMADecompressor(*options), data, size)
    if name == "crc32c" and configuration.get("location") not in (None, "end"):
        return None
    return _DECOMPRESSORS.get(name)


def _zstd(data: bytes, size: int | None) -> Any:
    declared, _ = _zstd_header(data, 0)
    if size is not None and declared == size:
        return _ZSTD.decode(data, np.empty(size, np.uint8))
    _check_size(declared or 0, size)
    _check_size(_zstd_bound(data), None)
    return _ZSTD.decode(data)


def decompress_all(step: Decompress, chunks: Sequence[bytes], size: int) -> Any:
    """Decompress chunks of `size` bytes each, and join them. One call for all takes half the time for small ones."""
    if step is _zstd and all(_zstd_header(chunk, 0)[0] == size for chunk in chunks):
        out = np.zeros(len(chunks) * size + 1, np.uint8)
        _ZSTD.decode(b"".join([*chunks, _ZSTD_ONE]), out)
        if out[-1]:  # numcodecs does not say how much it has written
            return out[:-1]
    results = [step(chunk, size) for chunk in chunks]
    if any(len(result) != size for result in results):
        raise ValueError("a chunk is too short")
    return b"".join(results)


def _zstd_header(data: bytes, at: int) -> tuple[int | None, int]:
    """Return the size that the frame at `at` declares, if it does, and where its blocks begin (RFC 8878)."""
    if data[at : at + 4] != _ZSTD_MAGIC:
        raise ValueError("it is no Zstandard frame")
    flags = data[at + 4]
    is_one_segment = flags >> 5 & 1
    start, width = at + 6 - is_one_segment + (0, 1, 2, 4)[flags & 3], (is_one_segment, 2, 4, 8)[flags >> 6]
    size = int.from_bytes(data[start : start + width], "little") + 256 * (width == 2)
    return size if width else None, start + width


def _zstd_bound(data: bytes) -> int:
    """Return the most that all frames can decode to. Writers that stream declare no size."""
    at = bound = 0
    while at < len(data):
        (declared, block), blocks, is_last = _zstd_header(data, at), 0, 0
        while not is_last:
            if block + 3 > len(data):
                raise ValueError("it is truncated")
            header = int.from_bytes(data[block : block + 3], "little")
            is_last, is_one_byte = header & 1, header >> 1 & 3 == 1
            block, blocks = block + 3 + (1 if is_one_byte else header >> 3), blocks + 1
        at = block + (data[at + 4] & 4)  # its checksum
        bound += max(declared or 0, blocks * _ZSTD_BLOCK_BYTES)
    return bound


def _blosc(data: bytes, size: int | None) -> Any:
    if len(data) < _BLOSC_HEADER.size or (header := _BLOSC_HEADER.unpack_from(data))[1] > len(data):
        raise ValueError("it is truncated, or not compressed with Blosc")  # which would read on past the end
    _check_size(header[0], size)
    return _BLOSC.decode(data)


def _lz4(data: bytes, size: int | None) -> Any:
    _check_size(int.from_bytes(data[:4], "little"), size)
    return _LZ4.decode(data)


def _gzip(data: bytes, size: int | None) -> Any:
    return deflate.gzip_decompress(data, size) if size else _streamed(zlib.decompressobj(16 + zlib.MAX_WBITS), data)


def _zlib(data: bytes, size: int | None) -> Any:
    return deflate.zlib_decompress(data, size) if size else _streamed(zlib.decompressobj(), data)


def _bz2(data: bytes, size: int | None) -> Any:
    return _streamed(bz2.BZ2Decompressor(), data, size)


def without_crc32c(data: bytes, size: int | None = None) -> bytes:
    content = data[:-CRC_BYTES]
    if _crc32c_of(content).to_bytes(CRC_BYTES, "little") != data[-CRC_BYTES:]:
        raise ValueError("its CRC-32C is wrong")
    return content


def _streamed(stream: Any, data: bytes, size: int | None = None) -> Any:
    result = stream.decompress(data, (size or DECODED_LIMIT) + 1)
    _check_size(len(result), size)
    if not stream.eof:
        raise ValueError("it is truncated")
    return result


def _check_size(claimed: int, size: int | None) -> None:
    if size is not None and claimed > size:
        raise ValueError(f"it holds more than the {size:,} bytes of a chunk")
    if claimed > DECODED_LIMIT:
        raise ValueError(f"decoding it would take more than the limit of {format_bytes(DECODED_LIMIT)}")


_DECOMPRESSORS: dict[str, Decompress] = {
    "zstd": _zstd,
    "blosc": _blosc,
    "lz4": _lz4,
    "gzip": _gzip,
    "zlib": _zlib,
    "bz2": _bz2,
    "crc32c": without_crc32c,
}
