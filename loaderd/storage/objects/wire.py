"""What readers and their gateway say to each other, as frames of msgpack on a stream socket.

A connection begins with a `Greeting`. Each later frame is a call: the name of a method of `gateway.server.Session`, and
its arguments. All but `prefetch` get a `Reply`, and the bytes that were read follow it bare.
"""

import struct
from typing import Any, NamedTuple

import msgpack

LENGTH = struct.Struct("<I")


class Version(NamedTuple):
    """One state of an object."""

    size: int
    modified_s: int  # 0 if the server does not tell
    etag: str  # "" if the server does not tell

    def is_same(self, other: "Version") -> bool:
        """Compare versions, though a listing and a read may round the time or quote the ETag differently."""
        if self.etag and other.etag:
            return self.size == other.size and self.etag.strip('"') == other.etag.strip('"')
        return self[:2] == other[:2]


Range = tuple[str, Version, int, int]  # an object's key and version, a start and a stop


class Greeting(NamedTuple):
    """Says which bucket a connection is for."""

    secret: bytes  # which shows that the reader belongs to the gateway's family of processes
    url: str
    options: dict[str, Any]
    patience_s: float  # the longest that an outage may be waited out
    is_indexed: bool  # so the bucket has been reached before, and a failure is no mistake in its address


class Reply(NamedTuple):
    """The answer to a call, with the requests made for this connection since the last."""

    result: Any
    error: list[str] | None
    requests: int
    retries: int
    network_bytes: int


def frame(content: Any) -> bytes:
    packed = msgpack.packb(content, unicode_errors="surrogatepass")
    return LENGTH.pack(len(packed)) + packed


def parse(packed: bytes | bytearray) -> Any:
    """Decode a frame without its length. Sequences come as tuples, so that they can be keys."""
    return msgpack.unpackb(packed, use_list=False, unicode_errors="surrogatepass")
