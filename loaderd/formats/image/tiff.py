"""What Pillow misreads, drops or cannot open in a TIFF file, as its tags tell."""

import math
import re
import struct
import warnings
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from PIL import TiffImagePlugin as tiff

from loaderd.formats.image.samples import Samples, as_decoded, raw_mode_of, set_raw_mode

Tags = Mapping[int, Any]

TO_NPY = "Read it with tifffile, and save the array as .npy"
OPTIONAL_CODECS = ("webp", "zstd", "lzma")  # of libtiff
_SUBFILE_TYPE, _IMAGE_DEPTH = 254, 32997
_REDUCED = 1  # a bit of the subfile type
_WHITE_IS_ZERO, _YCBCR = 0, 6
_PREMULTIPLIED_ALPHA = 1
_NUMBERS = {1: "unsigned", 2: "signed", 3: "floating-point"}
# libtiff hands these over in the machine's byte order, which Pillow would swap again.
_NATIVE = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}


def stored_size(tags: Tags) -> tuple[int, int]:
    """Return the height and the width, which Pillow may have swapped for the orientation."""
    return tags[tiff.IMAGELENGTH], tags[tiff.IMAGEWIDTH]


def needs_libtiff(image: tiff.TiffImageFile) -> bool:
    """Whether Pillow's own decoder would misread an uncompressed file: it knows only plain bytes in a plane."""
    tags = image.tag_v2
    if image.tile[0][0] == "libtiff":
        return False
    if tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == _YCBCR and _bands(tags) > 1:
        return _is_planar(tags) or image.mode != "YCbCr" or tags.get(tiff.YCBCRSUBSAMPLING, (1, 1)) != (1, 1)
    is_plain = image.mode in ("RGB", "RGBA", "CMYK") and _bits(tags) == 8 and _bands(tags) == len(image.mode)
    return _is_planar(tags) and (not is_plain or _PREMULTIPLIED_ALPHA in tags.get(tiff.EXTRASAMPLES, ()))


def mend_byte_order(image: tiff.TiffImageFile) -> None:
    if image.tile[0][0] == "libtiff" and (native := _NATIVE.get(raw_mode_of(image))):
        set_raw_mode(image, native)


def refusal(image: tiff.TiffImageFile) -> str:
    """Say why Pillow's pixels would not be the file's picture, or return ""."""
    tags = image.tag_v2
    if tags.get(_SUBFILE_TYPE, 0) & _REDUCED and tiff.SUBIFD in tags:
        return "Pillow would read only its preview, as in a camera's raw file"
    stack = re.match(r"ImageJ=.*?\nimages=(\d+)", str(tags.get(tiff.IMAGEDESCRIPTION)), re.DOTALL)
    if tags.get(_IMAGE_DEPTH, 1) != 1 or (stack and int(stack[1]) > 1):
        return "it holds a stack of images, of which Pillow would read only the first"
    is_misread = image.mode in ("LA", "La", "PA", "LAB") or (image.mode == "RGBA" and _bands(tags) > 4)
    if is_misread and _is_planar(tags):
        return f"it has a plane for each band, which Pillow misreads in mode {image.mode}"
    return ""


def has_only_overviews(image: tiff.TiffImageFile, stream: IO[bytes]) -> bool:
    """Whether each further page is a smaller copy of the first, as in a cloud-optimised GeoTIFF."""
    tags, seen = _directory(stream.read(16)), set()  # Pillow's `seek` would fail on pages that it cannot decode
    at, pixels = image.tag_v2.next, math.prod(image.size)
    while at and at not in seen:
        seen.add(at)
        stream.seek(at)
        tags.load(stream)
        if not tags.get(_SUBFILE_TYPE, 0) & _REDUCED or math.prod(stored_size(tags)) >= pixels:
            return False
        at = tags.next
    return True


def dropped_bands(image: tiff.TiffImageFile) -> int:
    """Count the bands that are neither colour nor alpha, such as infrared."""
    return max(0, _bands(image.tag_v2) - len(set(image.getbands()) - {"X"}))


def is_negative(image: tiff.TiffImageFile) -> bool:
    """Whether zero is white, and Pillow does not act on that, as it does up to 8 bits."""
    return image.tag_v2.get(tiff.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO and _bits(image.tag_v2) > 8


def tiff_samples(image: tiff.TiffImageFile) -> Samples:
    tags, decoded = image.tag_v2, as_decoded(image.mode)
    bits, number = _bits(tags), tags.get(tiff.SAMPLEFORMAT, (1,))[0]
    colour = tags.get(tiff.PHOTOMETRIC_INTERPRETATION, _WHITE_IS_ZERO)
    obstacles = {
        f"reads only some of its {_bands(tags)} bands": dropped_bands(image),
        f"cuts its {bits}-bit planes to 8 bits": bits > 8 and _is_planar(tags) and _bands(tags) > 1,
        "divides its colours by their alpha": _PREMULTIPLIED_ALPHA in tags.get(tiff.EXTRASAMPLES, ()),
        "converts its YCbCr to RGB": colour == _YCBCR and image.mode == "RGB" and "jpeg" not in _compression(tags),
    }
    return Samples(
        decoded.dtype if image.mode == "1" else np.dtype(f"{'uif'[number - 1]}{-(-bits // 8)}"),
        decoded.channels,
        maximum=2**bits - 1 if number == 1 and bits <= 16 else 0,
        stretched_to=255 if image.mode == "L" and bits < 8 else 0,
        is_inverted=colour == _WHITE_IS_ZERO and bits <= 8,
        obstacle=next((obstacle for obstacle, applies in obstacles.items() if applies), ""),
    )


def describe_if_whole(stream: IO[bytes], size: int) -> str:
    """Describe a TIFF file that Pillow cannot read. Returns "" if it is no TIFF, or lacks a part of its first image."""
    header = stream.read(16)
    try:
        tags = _directory(header)
        if header.startswith(b"MM\0+"):
            return "a big-endian BigTIFF file"
        stream.seek(tags.next)
        with warnings.catch_warnings(action="error"):  # which is how it reports a cut directory
            tags.load(stream)
        is_tiled = tiff.TILEOFFSETS in tags
        starts = tags[tiff.TILEOFFSETS if is_tiled else tiff.STRIPOFFSETS]
        lengths = tags[tiff.TILEBYTECOUNTS if is_tiled else tiff.STRIPBYTECOUNTS]
        if max(map(sum, zip(starts, lengths, strict=True))) > size:
            return ""
        number = _NUMBERS.get(tags.get(tiff.SAMPLEFORMAT, (1,))[0], "complex or untyped")
        return f"a TIFF file with {_bands(tags)} band(s) of {_bits(tags)}-bit {number} numbers ({_compression(tags)})"
    except (SyntaxError, LookupError, TypeError, ValueError, OverflowError, struct.error, UserWarning):
        return ""


def _directory(header: bytes) -> tiff.ImageFileDirectory_v2:
    return tiff.ImageFileDirectory_v2(header if header[2:3] == b"+" else header[:8])


def _bits(tags: Tags) -> int:
    return int(tags.get(tiff.BITSPERSAMPLE, (1,))[0])


def _bands(tags: Tags) -> int:
    return int(tags.get(tiff.SAMPLESPERPIXEL, 1))


def _is_planar(tags: Tags) -> bool:
    return bool(tags.get(tiff.PLANAR_CONFIGURATION) == 2)


def _compression(tags: Tags) -> str:
    number = tags.get(tiff.COMPRESSION, 1)
    return tiff.COMPRESSION_INFO.get(number, f"compression {number}")
