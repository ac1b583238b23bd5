"""Tell archives by their names, and spell the names of their members in one way."""

import re

# Compressed tars count, so that a path through one gets an error that says why it cannot be read.
_SUFFIX = r"\.(?:zip|tar|tgz|tbz2?|txz|tzst|tar\.(?:gz|bz2|xz|zst|zstd|lz4))"
INTO_ARCHIVE = re.compile(_SUFFIX + "/", re.IGNORECASE)  # where a path may enter one


def is_archive_name(name: str) -> bool:
    return INTO_ARCHIVE.search(name.rpartition("/")[2] + "/") is not None


def member_name(recorded: bytes) -> bytes:
    """Return the path that a member would be unpacked to: one without a leading slash, "." or ".."."""
    if recorded[:1] not in b"./" and b"/." not in recorded and b"//" not in recorded:
        return recorded
    kept = b"/".join(part for part in recorded.split(b"/") if part not in (b"", b".", b".."))
    return kept + b"/" if kept and recorded.endswith(b"/") else kept


def encoded(name: str) -> bytes:
    """Encode a name as UTF-8. Bytes that were none come back, as they do for the name of a file."""
    try:
        return name.encode(errors="surrogateescape")
    except UnicodeError:
        return name.encode(errors="surrogatepass")


def decoded(name: bytes) -> str:
    return name.decode(errors="surrogateescape")
