"""The type of an option or an argument that is a path or a URL."""

import posixpath
import re
from typing import Any

import click

from loaderd.protocol.urls import OBJECT_SCHEMES, bucket_of, plain_location, url_scheme

# A URL keeps the colons of its scheme, its port and an IPv6 address, and that of a password, which is to be refused.
_LISTED = re.compile(r"[A-Za-z][A-Za-z0-9+]*://(?:[^/]*@|[^/:]*:[^:/][^:]*@)?(?:\[.*?\]|[^/:]*)(?::\d+)?[^:]*|[^:]+")


class Location(click.Path):
    """Checks a path as click does. No message shows a URL, since it may hold credentials."""

    def split_envvar_value(self, rv: str) -> list[str]:
        return _LISTED.findall(rv)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        scheme = url_scheme(value.lower())
        if scheme and url_scheme(value) not in (*OBJECT_SCHEMES, "file"):
            known = ", ".join(f"{each}://" for each in OBJECT_SCHEMES)
            self.fail(f"loaderd cannot read {value[: len(scheme)]}:// URLs. Use one of {known}, or a path.", param, ctx)
        try:
            location = plain_location(value, credentials="the environment")
        except ValueError as error:
            self.fail(str(error), param, ctx)
        if bucket := bucket_of(location):
            return bucket + posixpath.normpath("/" + location.removeprefix(bucket).lstrip("/")).rstrip("/")
        return super().convert(location, param, ctx)
