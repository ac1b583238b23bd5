"""Find which way up an image is meant to be shown, as `ImageOps.exif_transpose` would."""

import re
import struct
from contextlib import suppress

from PIL import Image

_TAG = 0x0112
_ENTRY_BYTES = 12
_METADATA = frozenset({"exif", "Raw profile type exif", "XML:com.adobe.xmp", "xmp"})
_XMP = re.compile(rb'tiff:Orientation(?:="|>)(\d)')
# What makes an image upright, by its orientation. Any other number asks for nothing.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = range(5, 9)
INVERSES = {6: 8, 8: 6}  # the others undo themselves


def orientation_of(image: Image.Image) -> int:
    """Return the orientation in the metadata that Pillow has read so far: one of TURNS, or else 1."""
    if image.format != "TIFF" and _METADATA.isdisjoint(image.info):
        return 1
    found = image.getexif().get(_TAG) if image.format == "TIFF" else _from_exif(image)
    if found is None and (xmp := image.info.get("XML:com.adobe.xmp") or image.info.get("xmp")):
        match = _XMP.search(xmp.encode() if isinstance(xmp, str) else xmp)
        found = match and int(match[1])
    return int(found) if found and found in TURNS else 1


def _from_exif(image: Image.Image) -> int | None:
    """Read just that tag. Pillow's `getexif` takes many times as long, and warns of flaws in the other tags."""
    exif = image.info.get("exif")
    with suppress(struct.error, ValueError):
        if not exif and (text := image.info.get("Raw profile type exif")):  # ImageMagick's, in a PNG
            exif = bytes.fromhex("".join(text.split("\n")[3:]))
        if not isinstance(exif, bytes):
            return None
        while exif.startswith(b"Exif\0\0"):
            exif = exif[6:]
        order = "<" if exif.startswith(b"II") else ">"
        (directory,) = struct.unpack_from(f"{order}I", exif, 4)
        (count,) = struct.unpack_from(f"{order}H", exif, directory)
        for entry in range(directory + 2, directory + 2 + count * _ENTRY_BYTES, _ENTRY_BYTES):
            tag, kind = struct.unpack_from(f"{order}HH", exif, entry)
            if tag == _TAG:
                return int(struct.unpack_from(order + {1: "B", 4: "I", 9: "i"}.get(kind, "H"), exif, entry + 8)[0])
    return None
