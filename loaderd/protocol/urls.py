"""The URLs that may stand for a folder or a file."""

import os
import re
from urllib.parse import unquote, urlsplit

OBJECT_SCHEMES = "s3", "gs", "az", "http", "https"
_URL = re.compile(r"([a-z][a-z0-9+]*)://[^/]*")
_PASSWORD = re.compile(r"[^/]*//[^/\[]*:.*@")  # a secret key may well hold a slash
_MANGLED = re.compile(rf"\s*({'|'.join(OBJECT_SCHEMES)}):/", re.IGNORECASE)
_PORT = re.compile(r":\d+$")


def url_scheme(path: str) -> str:
    """Return the "s3" of "s3://bucket/x", and "" for a path that is no URL."""
    return found[1] if (found := _URL.match(path)) else ""


def bucket_of(path: str) -> str:
    """Return the "s3://bucket" of "s3://bucket/x", and "" for a path that is no URL."""
    return found[0] if (found := _URL.match(path)) else ""


def plain_location(text: str, credentials: str = "storage_options") -> str:
    """Return a user's path or URL as stores take it: file:// as a path, and a web address without its escapes.

    Raises ValueError for a URL that may hold credentials, since paths appear in errors, logs and caches. The error
    says that they belong in `credentials`.
    """
    scheme, bucket = url_scheme(text), bucket_of(text)
    if scheme == "file":
        if urlsplit(text).netloc not in ("", "localhost"):
            raise ValueError("this URL names a host. Write file:// and then an absolute path, or the path alone.")
        return unquote(text.removeprefix(bucket), errors="surrogateescape") or "/"
    if not scheme:
        if (mangled := _MANGLED.match(text)) and not os.path.exists(mangled[0]):
            remedy = f"Write it as text that begins with {mangled[1].lower()}://; a pathlib.Path drops a slash"
            raise ValueError(f"this looks like a URL, but is a relative path. {remedy}.")
        return text
    is_web = scheme.startswith("http")
    has_user = "@" in bucket or (_PASSWORD.match(text) and not (is_web and _PORT.search(bucket)))
    if has_user or "?" in (text if is_web else bucket):
        raise ValueError(f"a {scheme}:// URL cannot have a user or a query. Pass credentials in {credentials}.")
    if scheme in OBJECT_SCHEMES and bucket.endswith("/"):
        raise ValueError(f"{text} names no {'host' if is_web else 'bucket'}")
    return unquote(text) if is_web else text


def written_location(location: str) -> str:
    """Return the text of which `plain_location` makes this location."""
    return location.replace("%", "%25").replace("?", "%3F") if url_scheme(location).startswith("http") else location
