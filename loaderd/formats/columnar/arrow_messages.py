"""List the messages of an Arrow IPC file or stream, without reading their bodies.

    stream:  │ schema │ dictionaries and record batches ... │ end marker │
    file:    │ ARROW1 │ a stream │ footer: the schema, and each message's offset │ its length │ ARROW1 │

pyarrow's readers tell no offsets, read all columns of a stream, and start threads for a file.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from loaderd.errors import DataError
from loaderd.formats.columnar.flatbuffers import FlatTable
from loaderd.formats.source import truncated
from loaderd.storage.file import FETCH_AGAIN, File

MAGIC, FEATHER_1_MAGIC = b"ARROW1", b"FEA1"
SCHEMA, DICTIONARY_BATCH, RECORD_BATCH = 1, 2, 3
METADATA_LIMIT = 2**28
_CONTINUATION = b"\xff" * 4  # before a message's length, since Arrow 0.15
_TRAILER = struct.Struct("<i6s")


class IpcMessage(NamedTuple):
    """One message's metadata, and where its body lies."""

    kind: int
    version: int
    header: FlatTable
    body: range


class IpcContents(NamedTuple):
    """What a file or a stream holds."""

    schema: pa.Schema
    fields: list[FlatTable]  # the same columns, with the ids of their dictionaries
    messages: list[IpcMessage]  # each record batch comes after its dictionaries


def read_contents(file: File) -> IpcContents:
    head = file.read(0, len(MAGIC))
    if head.startswith(FEATHER_1_MAGIC):
        remedy = "Read it with pyarrow.feather.read_table, and write it again as version 2"
        raise DataError(file.path, "it is a Feather file of version 1, which is no Arrow IPC file", remedy)
    schema, messages = _from_footer(file) if head == MAGIC else _from_stream(file)
    if schema.header.number(0, "h"):
        raise DataError(file.path, "its numbers are big-endian", "Read it with pyarrow, and write it again")
    return IpcContents(pa.ipc.read_schema(pa.py_buffer(_encapsulated(schema))), schema.header.tables(1), messages)


def _from_footer(file: File) -> tuple[IpcMessage, list[IpcMessage]]:
    end = max(0, file.stat.size - _TRAILER.size)
    length, magic = _TRAILER.unpack(file.read(end, _TRAILER.size).ljust(_TRAILER.size))
    if magic != MAGIC:
        raise DataError(file.path, "the file is truncated: it lacks Arrow's footer", FETCH_AGAIN)
    if not 0 < length < min(end, METADATA_LIMIT):
        raise ValueError("its footer has no valid length")
    footer = FlatTable(file.read(end - length, length))
    if (schema := footer.table(1)) is None:
        raise ValueError("its footer has no schema")
    messages = []
    for field, kind in (2, DICTIONARY_BATCH), (3, RECORD_BATCH):
        blocks = list(footer.structs(field, "qi4xq"))
        for offset, metadata_size, _ in blocks:
            if 0 <= offset < offset + metadata_size <= end:
                file.prefetch(offset, min(metadata_size, METADATA_LIMIT))
        for offset, metadata_size, body_size in blocks:
            message, body = _read_message(file, offset)[0], offset + metadata_size
            if message is None or (message.kind, message.body.start) != (kind, body) or len(message.body) > body_size:
                raise ValueError(f"its footer lists a batch at byte {offset:,}, where there is none")
            messages.append(message)
    return IpcMessage(SCHEMA, footer.number(0, "h"), schema, range(0)), messages


def _from_stream(file: File) -> tuple[IpcMessage, list[IpcMessage]]:
    messages = list(_walk(file))
    if [message.kind == SCHEMA for message in messages] != [True] + [False] * (len(messages) - 1):
        raise ValueError("it must have one schema, at its beginning")
    return messages[0], messages[1:]


def _walk(file: File) -> Iterator[IpcMessage]:
    offset = 0
    while offset < file.stat.size:
        message, offset = _read_message(file, offset)
        if message is None:
            if offset < file.stat.size:
                cause = f"its stream ends at byte {offset:,} of {file.stat.size:,}"
                raise DataError(
                    file.path, cause, f"If it holds several streams, give each a file. Otherwise {FETCH_AGAIN.lower()}"
                )
            return
        yield message
    if offset:
        raise DataError(
            file.path, "the file is truncated: its stream has no end marker", f"{FETCH_AGAIN}, and close the writer"
        )


def _read_message(file: File, offset: int) -> tuple[IpcMessage | None, int]:
    """Read the message at `offset`, or None for an end marker. Also returns the offset of the next."""
    prefix = file.read(offset, 8) if offset >= 0 else b""
    is_modern = prefix.startswith(_CONTINUATION)
    start = offset + (8 if is_modern else 4)
    length = int.from_bytes(prefix[4:] if is_modern else prefix[:4], "little")
    if not offset and not is_modern and not 0 < length < file.stat.size:
        raise ValueError("it does not begin like one")
    if length > METADATA_LIMIT or offset < 0:
        raise ValueError(f"its message at byte {offset:,} has no valid length")
    if start + length > file.stat.size:
        raise truncated(file.path, file.stat.size, start + length)
    if not length:
        return None, start
    root = FlatTable(file.read(start, length))
    kind, header, body_size = root.number(1, "B"), root.table(2), root.number(3, "q")
    if header is None or body_size < 0 or kind not in (SCHEMA, DICTIONARY_BATCH, RECORD_BATCH):
        raise ValueError(f"its message at byte {offset:,} is no schema, dictionary or record batch")
    if (end := start + length + body_size) > file.stat.size:
        raise truncated(file.path, file.stat.size, end)
    return IpcMessage(kind, root.number(0, "h"), header, range(start + length, end)), end


def _encapsulated(schema: IpcMessage) -> bytes:
    """Wrap a schema in a message of its own, which is how pyarrow takes one. A footer holds it bare."""
    vtable = struct.pack("<5H2x", 10, 12, 8, 10, 4)  # the sizes of it and of the table, and where the fields lie
    table = struct.pack("<iIhB5x", len(vtable), 12 + schema.header.position, schema.version, SCHEMA)
    metadata = struct.pack("<I", 4 + len(vtable)) + vtable + table + schema.header.data
    metadata += bytes(-len(metadata) % 8)
    return _CONTINUATION + struct.pack("<i", len(metadata)) + metadata
