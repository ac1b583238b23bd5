"""Say why a file cannot be read, in its user's terms. Libraries often name the wrong cause."""

from loaderd.errors import DataError, ShortageError, printable
from loaderd.formats.registry import FORMATS, format_beginning_with
from loaderd.storage.registry import open_file
from loaderd.system.shortage import can_allocate

DECODER_BYTES = 2**30  # enough to decode any usual sample
_FETCH_AGAIN = "Copy, download or write it again"
POINTERS = _LFS, _ANNEX = b"version https://git-lfs", b"/annex/objects/"  # how files that stand in for data begin
_IMPOSTORS = (
    (_LFS, "it is a Git LFS pointer, not the data", "Run 'git lfs pull' in its repository"),
    (_ANNEX, "it is a git-annex pointer, not the data", "Run 'git annex get' in its repository"),
    (b"\x00\x05\x16\x07", "it is a macOS resource fork, not the data", "Delete it, or narrow the pattern"),
    (b"<!doctype html", "it is a web page, not the data", "Download it again, and check for a login page"),
    (b"<html", "it is a web page, not the data", "Download it again, and check for a login page"),
)
# What no one format of the registry claims.
_OTHER_KINDS = (
    (b"MATLAB 5.0", "a MATLAB file older than v7.3", "Save it again with -v7.3, and read it with ld.h5"),
    (b"PK\x03\x04", "a zip archive", "Read a .npz file with ld.npz and a PyTorch file with ld.pt, or unpack it"),
    (b"\x1f\x8b", "gzip-compressed", "Decompress it first"),
)


def diagnose(path: str, key: str, description: str, error: Exception) -> DataError | ShortageError:
    """Explain an `error` that was raised while `path` was read as `description`."""
    try:
        with open_file(path) as file:
            head = file.read(0, 64)
    except DataError as unreadable:
        return unreadable
    except OSError as failure:
        return DataError(path, f"it cannot be read: {failure.strerror}", "Check its disk and its file system", key)

    if not head:
        return DataError(path, "the file is empty", _FETCH_AGAIN, key)
    for start, cause, remedy in _IMPOSTORS:
        if head.lstrip().lower().startswith(start):
            return DataError(path, cause, remedy, key)
    cause = f"it cannot be read as {description} ({str(error).rstrip('.') or type(error).__name__})"
    kinds = [(looks_like, remedy) for start, looks_like, remedy in _OTHER_KINDS if head.startswith(start)]
    if other := format_beginning_with(head, certainly=True):
        kinds.append((FORMATS[other].description, f"Read it with ld.{other}"))
    for looks_like, remedy in kinds:
        if looks_like not in description:
            return DataError(path, f"it is {looks_like}, so {cause}", remedy, key)
    # HDF5's filters and Pillow's decoders fail in the same words for lack of memory as for damage.
    if isinstance(error, OSError | RuntimeError) and not can_allocate(DECODER_BYTES):
        doubt = "Either it is damaged, or memory has run out: little is left. Raise the limit (ulimit -v) to find out."
        return ShortageError(printable(f"{path}: {cause}. {doubt}"))
    return DataError(path, cause, f"It is damaged, truncated or of another format. {_FETCH_AGAIN}", key)
