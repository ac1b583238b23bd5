"""Decode JPEG with libjpeg-turbo, which can leave out detail to save time, and reports damage that Pillow hides."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from loaderd.system.extras import require

SHORTEST_REDUCED_SIDE = 64  # the scale is chosen by a size, to which other scales round below this
_COLOURSPACES = {"L": "GRAY", "RGB": "RGB", "CMYK": "CMYK"}
_START, _END = b"\xff\xd8", b"\xff\xd9"
HEAD_BYTES = 4096  # hold the headers of a file without metadata
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # its marker and its length
_FRAME = struct.Struct(">4xBHHB")  # bits, height, width, channels
_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME, _SCAN, _EXIF_OR_XMP = (0xC0, 0xC1), 0xC2, 0xDA, 0xE1
# libjpeg's complaints of the pixels' own data. Its others, as of a rare layout, are Pillow's to judge.
_DAMAGE = re.compile(r"premature end of data segment|bad \w+ code|instead of RST|progression sequence|extraneous bytes")


class Damaged(ValueError):
    """The compressed pixels do not add up to the picture. Pillow would fill in grey, or shift the rest."""


def plain_header(head: bytes) -> tuple[str, int, int] | None:
    """Return the mode, height and width of a grey or colour JPEG that states no orientation, and otherwise None.

    That is all there is to know of most files, and Pillow would take a sixth of a small one's decoding time.
    """
    segments = dict(_headers(head)) if head.startswith(_START) else {}
    frames = [place for marker, place in segments.items() if marker in (*_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME)]
    if _SCAN not in segments or _EXIF_OR_XMP in segments or len(frames) != 1 or len(head[frames[0]]) < _FRAME.size:
        return None
    bits, height, width, channels = _FRAME.unpack_from(head[frames[0]])
    is_usual = bits == 8 and height and width and channels in (1, 3)
    return ("L" if channels == 1 else "RGB", height, width) if is_usual else None


def decode(content: bytearray, mode: str, height: int, width: int, reduction: int) -> np.ndarray | None:
    """Return the pixels, at 1/`reduction` of the size, rounded up. Returns None if Pillow should try instead."""
    simplejpeg = require("simplejpeg", extra="image")
    shape = -(-height // reduction), -(-width // reduction)

    def attempt(data: bytearray) -> np.ndarray | None:
        smallest = {"min_height": shape[0], "min_width": shape[1]} if reduction > 1 else {}
        pixels: np.ndarray = simplejpeg.decode_jpeg(data, _COLOURSPACES[mode], **smallest)
        return pixels if pixels.shape[:2] == shape else None

    with suppress(ValueError):
        return attempt(content)
    mended, has_end = _without_quirks(content)  # it stops at its first complaint, so a harmless one hides the others
    try:
        pixels = attempt(mended)
    except ValueError as error:
        if _DAMAGE.search(str(error)):
            raise Damaged(error) from None
        return None
    return pixels if has_end else None  # it may have lost whole scans


def _without_quirks(content: bytearray) -> tuple[bytearray, bool]:
    """Mend what cameras and editors get wrong without harming the pixels, and say whether there was an end marker.

    That is stray bytes between headers, an unknown JFIF version, a blank spectral range, and zeros before the end.
    """
    headers, is_sequential = bytearray(_START), False
    for marker, place in _headers(content):
        segment = content[place]
        is_sequential |= marker in _SEQUENTIAL_FRAMES
        if segment.startswith(b"JFIF\0", 4):
            segment[9:10] = b"\1"
        if marker == _SCAN and is_sequential:
            segment[-3:] = b"\0\x3f\0"
        headers += segment
        if marker == _SCAN:
            scans, end, _ = content[place.stop :].partition(_END)
            return headers + scans[: len(scans.rstrip(b"\0")) + 1] + _END, bool(end)  # one zero stays: it may be data
    return content, False


def _headers(content: bytes | bytearray) -> Iterator[tuple[int, slice]]:
    """Yield the marker and the place of each segment, up to the header of the first scan."""
    at, marker = len(_START), 0
    while marker != _SCAN and (found := _SEGMENT.search(content, at)):
        at, marker = found.end(1) + int.from_bytes(found[2]), found[1][0]
        yield marker, slice(found.start(), at)
