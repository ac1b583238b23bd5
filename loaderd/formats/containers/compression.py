"""Files that are compressed as a whole, as by joblib.dump(compress=...) or gzip.open."""

import io
import zlib
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from loaderd.formats.containers.blobs import Blob

CHUNK_BYTES = 2**20
PADDING = b"\0\r\n "  # the bytes that may follow data without being any
# These formats do not declare their size. Beyond this much, a first pass only measures, so a bomb allocates nothing.
UNMEASURED_BYTES = 256 * 2**20

_MODULES = {b"\x78": "zlib", b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma", b"\x5d\x00": "lzma"}
_UNSUPPORTED = {b"\x04\x22\x4d\x18": "LZ4", b"\x28\xb5\x2f\xfd": "Zstandard", b"ZF0x": "a joblib older than 0.10"}


def decompressed(file: Blob) -> Blob:
    """What `file` holds once it is decompressed: itself, if it is not compressed."""
    head = file.head(8)
    for magic, method in _UNSUPPORTED.items():
        if head.startswith(magic):
            raise file.source.error(f"it is compressed with {method}", "Save it uncompressed, or with gzip")
    for magic, module in _MODULES.items():
        if head.startswith(magic):
            data = _expand(file, module)
            file.source.retained_bytes += len(data)
            return Blob.holding(file.source, data)
    return file


def _expand(file: Blob, module: str) -> bytes:
    data, size = io.BytesIO(), 0
    for chunk in _chunks(file, module):
        size += len(chunk)
        file.source.check_decoded_size(size)
        if size <= UNMEASURED_BYTES:
            data.write(chunk)
    if size > UNMEASURED_BYTES:
        data.seek(0)
        data.writelines(_chunks(file, module))
    return data.getvalue()


def _chunks(file: Blob, module: str) -> Iterator[bytes]:
    if module == "zlib":
        yield from _zlib_chunks(file.stream())
        return
    try:
        library = import_module(module)
    except ImportError:
        raise file.source.error(
            f"it is compressed, and this Python was built without {module}",
            "Use a Python that has that module, or save the file uncompressed or with gzip",
        ) from None
    if module != "gzip":
        yield from _stream_chunks(
            file, module, library.BZ2Decompressor if module == "bz2" else library.LZMADecompressor
        )
        return
    with library.open(file.stream()) as stream:
        while chunk := stream.read(CHUNK_BYTES):
            yield chunk


def _stream_chunks(file: Blob, module: str, new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Decompress each of a bz2 or xz file's streams. Python's file readers end silently at one that is damaged."""
    magics = tuple(magic for magic, its_module in _MODULES.items() if its_module == module)
    stream = file.stream()
    while _skip_padding(stream):
        if not (rest := file.part(stream.tell(), file.size - stream.tell())).head(8).startswith(magics):
            surprise = f"{rest.size:,} bytes follow its compressed data, and are ignored"
            file.source.warn("surplus", surprise, "If they are further dumps, compress all of them in one way")
            return
        decompressor = new_decompressor()
        while not decompressor.eof:
            packed = stream.read(CHUNK_BYTES) if decompressor.needs_input else b""
            if decompressor.needs_input and not packed:
                raise ValueError("it is truncated inside its compressed data")
            yield decompressor.decompress(packed, CHUNK_BYTES)
        stream.seek(-len(decompressor.unused_data), io.SEEK_CUR)


def _skip_padding(stream: io.BufferedReader) -> bool:
    """Move past any padding, and return whether something else follows."""
    while (ahead := stream.peek(1)) and (size := len(ahead) - len(ahead.lstrip(PADDING))):
        stream.read(size)
    return bool(ahead)


def _zlib_chunks(stream: io.BufferedReader) -> Iterator[bytes]:
    """Inflate zlib data, for which Python has no file reader. As with gzip, several streams may follow each other."""
    pending = b""
    while pending or stream.peek(1):
        inflater = zlib.decompressobj()
        while not inflater.eof:
            packed = pending or stream.read(CHUNK_BYTES)
            chunk = inflater.decompress(packed, CHUNK_BYTES)
            if not packed and not chunk:
                raise ValueError("it is truncated inside its compressed data")
            pending = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            yield chunk
