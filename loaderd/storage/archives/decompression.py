"""Decompress a zip member, or say why a member cannot be read. `zipfile` puts no bound on what one expands to."""

import zlib
from functools import cache
from importlib import import_module
from types import ModuleType

from loaderd.errors import DataError
from loaderd.storage.archives.directory import Entry, Method
from loaderd.system.sizes import DECODED_LIMIT, format_bytes

REPACK = "Unpack the archive, or pack it again without compression, as with 'zip -0'"
_MODULES: dict[int, str] = {Method.DEFLATE: "zlib", Method.BZIP2: "bz2", Method.LZMA: "lzma"}
_OTHER_METHODS = {9: "Deflate64", 93: "Zstandard", 95: "xz", 98: "PPMd"}
_UNREADABLE: dict[int, tuple[str, str]] = {
    Method.ENCRYPTED: ("it is encrypted", "Unpack the archive with its password, or pack it again without one"),
    Method.SPARSE: ("it is stored as a sparse file", "Unpack the archive, or pack it again without --sparse"),
    Method.IRREGULAR: ("it is not a regular file", "Narrow the pattern so that it matches only data files"),
    Method.LOST_LINK: ("it is a hard link to a file that is not in the archive", "Pack the archive again"),
}


def check_readable(path: str, entry: Entry) -> None:
    """Raise DataError unless `decompress` can be tried on this member."""
    if entry.method in _UNREADABLE:
        raise DataError(path, *_UNREADABLE[entry.method])
    if entry.method not in _MODULES:
        method = _OTHER_METHODS.get(entry.method, f"method {entry.method}")
        raise DataError(path, f"it is compressed with {method}, and not with deflate, bzip2 or LZMA", REPACK)
    if entry.size > DECODED_LIMIT:
        cause = f"decoding it would take {format_bytes(entry.size)}, over the limit of {format_bytes(DECODED_LIMIT)}"
        raise DataError(path, cause, REPACK)


def decompress(path: str, entry: Entry, packed: bytes | memoryview) -> bytes:
    """Return a member's content, which has proved to have its size and its checksum."""
    try:
        library = _library(entry.method)
    except ImportError:
        cause = f"it is compressed, and this Python was built without {_MODULES[entry.method]}"
        raise DataError(path, cause, REPACK) from None
    try:
        if entry.method == Method.DEFLATE:
            decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
        elif entry.method == Method.BZIP2:
            decompressor = library.BZ2Decompressor()
        else:
            decompressor, packed = (
                library.LZMADecompressor(library.FORMAT_ALONE),
                _as_lzma_file(packed, entry.size),
            )
        content = decompressor.decompress(packed, entry.size) if entry.size else b""  # to zlib, 0 is no limit
    except (zlib.error, getattr(library, "LZMAError", OSError)) as error:
        raise _damaged(path, str(error)) from None
    if len(content) != entry.size or zlib.crc32(content) != entry.crc:
        raise _damaged(path, "it does not have the size and checksum that the archive lists")
    return content


@cache
def _library(method: int) -> ModuleType:
    return import_module(_MODULES[method])


def _as_lzma_file(packed: bytes | memoryview, size: int) -> bytes:
    """Replace zip's header by that of a .lzma file: the properties, a dictionary that fits, and an unknown size."""
    dictionary_bytes = min(int.from_bytes(packed[5:9], "little"), size)
    return bytes(packed[4:5]) + dictionary_bytes.to_bytes(4, "little") + b"\xff" * 8 + packed[9:]


def _damaged(path: str, detail: str) -> DataError:
    return DataError(path, f"its compressed data is damaged ({detail})", "Copy, download or write the archive again")
