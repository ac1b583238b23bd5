"""List the members of a tar archive: ustar, GNU or PAX.

`tarfile` is several times as slow, and takes a truncated or damaged header for the archive's end.
"""

import re
import zlib

from loaderd.storage.archives.directory import Contents, Entry, Method
from loaderd.storage.archives.headers import HeaderReader
from loaderd.storage.archives.names import decoded
from loaderd.storage.file import File

BLOCK_BYTES = 512
END_BYTES, RECORD_BYTES = 2 * BLOCK_BYTES, 20 * BLOCK_BYTES  # the zeros that end an archive, and what they pad it to
RECORD_LIMIT = 4 * 2**20  # for the powers of two that 'tar -b' is given instead
EXTENSION_LIMIT = 16 * 2**20  # for a long name or a PAX header

# The fields of a header.
_NAME, _SIZE, _CHECKSUM, _TYPE = slice(0, 100), slice(124, 136), slice(148, 156), slice(156, 157)
_TARGET, _MAGIC, _PREFIX = slice(157, 257), slice(257, 263), slice(345, 500)
_SPARSE_CONTINUES, _SPARSE_CONTINUES_AGAIN = 482, 504  # in an old GNU header, and in each block that extends it
# Types of headers. Any that is not named here is a regular file's.
_HARD_LINK, _SYMBOLIC_LINK, _OLD_SPARSE, _CONTINUED = b"1", b"2", b"S", b"M"
_FOLDERS, _DEVICES, _WITHOUT_DATA = b"5D", b"346", b"123456"
_PAX, _LONG, _IGNORED = b"xX", {b"L": b"path", b"K": b"linkpath"}, b"gV"
_PAX_LENGTH = re.compile(rb"([0-9]{1,9}) ")
_ZEROS = bytes(BLOCK_BYTES)


def is_tar(head: bytes) -> bool:
    """Whether a file that begins with this block is a tar archive, perhaps an empty one."""
    return head == _ZEROS or (len(head) == BLOCK_BYTES and _is_sound(head))


def list_tar(file: File) -> Contents:
    """Walk from header to header. Raises ValueError if the archive is damaged or truncated."""
    reader, contents, size = HeaderReader(file), Contents(), file.stat.size
    offset = archive_start = 0
    extended: dict[bytes, bytes] = {}  # what earlier headers have said of the next member
    while len(header := reader.read(offset, BLOCK_BYTES)) == BLOCK_BYTES:
        if header == _ZEROS and not extended:
            if (offset := _skip_end(reader, offset, archive_start)) == size:
                return contents
            archive_start = offset
            continue
        if not _is_sound(header):
            raise ValueError(f"it has no valid header at byte {offset:,}, {_after(contents)}")
        kind, length, offset = header[_TYPE], _number(header[_SIZE]), offset + BLOCK_BYTES
        if kind in _PAX or kind in _LONG:
            if length > EXTENSION_LIMIT:
                raise ValueError(f"it has a header of {length:,} bytes {_after(contents)}")
            if len(data := reader.read(offset, length)) < length:
                break
            extended |= _pax_records(data) if kind in _PAX else {_LONG[kind]: data}
        elif kind not in _IGNORED:
            continues = kind == _OLD_SPARSE and header[_SPARSE_CONTINUES]
            while continues:
                continues, offset = any(reader.read(offset + _SPARSE_CONTINUES_AGAIN, 1)), offset + BLOCK_BYTES
            length = 0 if kind in _WITHOUT_DATA else _unsigned(extended.get(b"size") or length)
            name = _add(contents, header, extended, offset, length)
            if offset + length > size:
                raise ValueError(f"it ends at byte {size:,}, inside its member {decoded(name)}")
            extended = {}
        offset += -(-length // BLOCK_BYTES) * BLOCK_BYTES
    raise ValueError(f"it ends at byte {size:,}, {_after(contents)}, without the zeros that close a tar archive")


def _add(contents: Contents, header: bytes, extended: dict[bytes, bytes], offset: int, size: int) -> bytes:
    """Add the member that a header describes, and return its name."""
    kind, name = header[_TYPE], _text(extended.get(b"GNU.sparse.name") or extended.get(b"path") or _name(header))
    if kind in _FOLDERS or name.endswith(b"/"):
        contents.add_folder(name)
    elif kind in (_HARD_LINK, _SYMBOLIC_LINK):
        add_link = contents.add_hard_link if kind == _HARD_LINK else contents.add_symbolic_link
        add_link(name, _text(extended.get(b"linkpath") or header[_TARGET]))
    elif kind in _DEVICES or kind == _CONTINUED:
        contents.add(name, Entry.empty(Method.IRREGULAR))
    elif kind == _OLD_SPARSE or b"GNU.sparse.major" in extended or b"GNU.sparse.size" in extended:
        contents.add(name, Entry.empty(Method.SPARSE))
    else:
        contents.add(name, Entry(offset, size, size, 0, Method.STORED))
    return name


def _skip_end(reader: HeaderReader, start: int, archive_start: int) -> int:
    """Pass the zeros that end an archive. Returns where the file ends, or where a further archive begins."""
    offset = start
    while (block := reader.read(offset, BLOCK_BYTES)) and not block.strip(b"\0"):
        if (offset := offset + len(block)) - start > END_BYTES + RECORD_LIMIT:
            break
    # Other zeros stand for lost members, as in an unfinished download that has reserved its space.
    padding, length = offset - start - END_BYTES, offset - archive_start
    largest = RECORD_LIMIT if start > archive_start else RECORD_BYTES  # a file of nothing else has yet to be written
    record = max(RECORD_BYTES * (length % RECORD_BYTES == 0), min(length & -length, largest))
    if 0 <= padding < record or (not block and padding < RECORD_BYTES):
        return offset
    raise ValueError(f"it has zeros at byte {start:,}, where a member should begin")


def _is_sound(header: bytes) -> bool:
    """Compare a header's checksum with the sum of its bytes, in which the checksum's own count as spaces."""
    try:
        expected = _number(field := header[_CHECKSUM]) + sum(field) - sum(b" " * len(field))
    except ValueError:
        return False
    # Adler-32's lower half is that sum, as long as it is small, and takes a tenth of the time.
    total = zlib.adler32(header, 0) & 0xFFFF if header.isascii() else sum(header)
    return expected == total or expected == total - 256 * sum(byte > 127 for byte in header)  # old tars sum signed


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    """Parse records of the form "<length> <key>=<value>\\n"."""
    records, at = {}, 0
    while at < len(data) and data[at]:
        length = _PAX_LENGTH.match(data, at)
        key, equals, value = data[length.end() : (at := at + int(length[1]))].partition(b"=") if length else (b"",) * 3
        if not (equals and value.endswith(b"\n") and at <= len(data)):
            raise ValueError("one of its PAX headers is malformed")
        records[key] = value[:-1]
    return records


def _name(header: bytes) -> bytes:
    has_prefix = header[_PREFIX.start] and header[_MAGIC] == b"ustar\0"  # GNU keeps other things there
    return _text(header[_PREFIX]) + b"/" + header[_NAME] if has_prefix else header[_NAME]


def _number(field: bytes) -> int:
    """Parse a field in octal, or in base 256 as GNU writes sizes from 8 GiB on."""
    return int.from_bytes(field[1:]) if field[0] == 0x80 else _unsigned(int(_text(field).strip() or b"0", 8))


def _unsigned(number: bytes | int) -> int:
    if (value := int(number)) < 0:
        raise ValueError("one of its headers has a negative size")
    return value


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _after(contents: Contents) -> str:
    return f"after its member {decoded(next(reversed(contents.entries)))}" if contents.entries else "before any member"
