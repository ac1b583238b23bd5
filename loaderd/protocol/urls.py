"""The URLs that may stand for a folder or a file."""

import re
from urllib.parse import unquote, urlsplit

OBJECT_SCHEMES = "s3", "gs", "az", "http", "https"
_URL = re.compile(r"([a-z][a-z0-9+]*)://[^/]*")


def url_scheme(path: str) -> str:
    """Return the "s3" of "s3://bucket/x", and "" for a path that is no URL."""
    return found[1] if (found := _URL.match(path)) else ""


def bucket_of(path: str) -> str:
    """Return the "s3://bucket" of "s3://bucket/x", and "" for a path that is no URL."""
    return found[0] if (found := _URL.match(path)) else ""


def plain_location(text: str) -> str:
    """Return a user's path or URL as stores take it: file:// as a path, and a web address without its escapes.

    Raises ValueError for a URL that may hold credentials, since paths appear in errors, logs and caches.
    """
    scheme, bucket = url_scheme(text), bucket_of(text)
    if scheme == "file":
        if urlsplit(text).netloc not in ("", "localhost"):
            raise ValueError(f"{text} names a host. Write file:// and then an absolute path, or the path alone.")
        return unquote(text.removeprefix(bucket), errors="surrogateescape") or "/"
    if scheme not in OBJECT_SCHEMES:
        return text
    is_web = scheme.startswith("http")
    if "@" in bucket or "?" in (text if is_web else bucket):
        raise ValueError(f"a {scheme}:// URL cannot have a user or a query. Pass credentials in storage_options.")
    if bucket.endswith("/"):
        raise ValueError(f"{text} names no {'host' if is_web else 'bucket'}")
    return unquote(text) if is_web else text
