"""Say why a file cannot be read, in its user's terms. Libraries often name the wrong cause."""

import errno
import os
from typing import NamedTuple

from loaderd.errors import DataError, ShortageError, printable
from loaderd.formats.file_kinds import NEEDS_PLUGIN, TEXT, Kind, kind_of
from loaderd.formats.registry import FORMATS, is_folder_format
from loaderd.storage.file import FETCH_AGAIN, File
from loaderd.storage.registry import open_file
from loaderd.system.causes import causes
from loaderd.system.shortage import can_allocate

DECODER_BYTES = 2**30  # enough to decode any usual sample
HEAD_BYTES = 64  # enough to recognise an impostor
POINTERS = _LFS, _ANNEX = b"version https://git-lfs", b"/annex/objects/"  # how files that stand in for data begin
_IMPOSTORS = (
    (_LFS, "it is a Git LFS pointer, not the data", "Run 'git lfs pull' in its repository"),
    (_ANNEX, "it is a git-annex pointer, not the data", "Run 'git annex get' in its repository"),
    (b"\x00\x05\x16\x07", "it is a macOS resource fork, not the data", "Delete it, or narrow the pattern"),
    (b"<!doctype html", "it is a web page, not the data", "Download it again, and check for a login page"),
    (b"<html", "it is a web page, not the data", "Download it again, and check for a login page"),
)
# What a file system says of a read, and no library says of a file's content.
_READ_ERRORS = (errno.EIO, errno.ESTALE, errno.EACCES, errno.EPERM, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN)
_CONVERT = "If it is of another format, which the command 'file' tells, convert it"
_BARE_ARRAY = "If np.memmap or tofile wrote it, it has no header: read it with ld.raw, giving its dtype and shape"


class Impostor(NamedTuple):
    cause: str
    remedy: str


class UnknownFormat(ValueError):
    """A library that reads many formats has found none of them in a file. `remedy` is for a file of no known kind."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.remedy = remedy


def diagnose(
    path: str, key: str, format: str, error: Exception, content: File | None = None
) -> DataError | ShortageError:
    """Explain an `error` that was raised while `path` was read as `format`, a name in FORMATS or "csv"."""
    try:
        if failure := _read_error_behind(error):
            raise OSError(failure, os.strerror(failure))
        if is_folder_format(format):
            return DataError(
                path, _cannot_be_read(format, error), f"It is damaged, or not supported. {FETCH_AGAIN}", key
            )
        with content or open_file(path) as file:
            head, kind = file.read(0, HEAD_BYTES), kind_of(file)
    except DataError as unreadable:
        return unreadable
    except OSError as failure_now:
        return DataError(path, f"it cannot be read: {failure_now.strerror}", "Check its disk and its file system", key)

    if not head:
        return DataError(path, "the file is empty", FETCH_AGAIN, key)
    if found := impostor(head):
        return DataError(path, found.cause, found.remedy, key)
    cause = _cannot_be_read(format, error)
    if kind and not _is_read_by(kind, format, error):
        # Text may be of the declared format after all, as an old pickle is. For any other kind, the detail misleads.
        if kind is not TEXT or "truncated" in str(error):
            cause = _cannot_be_read(format)
        may_be_numbers = format == "npy" and path.endswith(".npy") and kind is not TEXT  # that look like it by chance
        return DataError(path, f"it is {kind.name}, so {cause}", kind.remedy + f". {_BARE_ARRAY}" * may_be_numbers, key)
    # HDF5's filters and Pillow's decoders fail in the same words for lack of memory as for damage.
    if isinstance(error, OSError | RuntimeError) and not can_allocate(DECODER_BYTES):
        doubt = "Either it is damaged, or memory has run out: little is left. Raise the limit (ulimit -v) to find out."
        return ShortageError(printable(f"{path}: {cause}. {doubt}"))
    if kind:
        return DataError(path, cause, f"It is damaged or truncated. {FETCH_AGAIN}", key)
    remedy = (isinstance(error, UnknownFormat) and error.remedy) or (_BARE_ARRAY if format == "npy" else _CONVERT)
    return DataError(path, cause, f"{remedy}. Otherwise {FETCH_AGAIN.lower()}", key)


def impostor(content: bytes) -> Impostor | None:
    """Recognise what stands in for data, by how it begins."""
    head = content[:HEAD_BYTES].lstrip().lower()
    return next((Impostor(cause, remedy) for start, cause, remedy in _IMPOSTORS if head.startswith(start)), None)


def _cannot_be_read(format: str, error: Exception | None = None) -> str:
    cause = f"it cannot be read as {FORMATS[format].description if format in FORMATS else 'a CSV table'}"
    return f"{cause} ({str(error).rstrip('.') or type(error).__name__})" if error else cause


def _is_read_by(kind: Kind, format: str, error: Exception) -> bool:
    if kind.remedy == NEEDS_PLUGIN:
        return format == "image" and not isinstance(error, UnknownFormat)
    return ("npy" if format == "shard" else format) in kind.readers


def _read_error_behind(error: BaseException) -> int | None:
    """Find the errno of a failed read, which a library may have wrapped in a complaint about the content."""
    numbers = (cause.errno for cause in causes(error) if isinstance(cause, OSError))
    return next((number for number in numbers if number in _READ_ERRORS), None)
