"""How a file stores the samples of its pixels, and how to get them back from what Pillow makes of them.

Pillow decodes for display: it stretches few bits to 8, cuts 16-bit colour to 8, and inverts white-is-zero.
"""

import re
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from PIL import ImageFile, ImageMode

from loaderd.storage.file import File

_HEAD_BYTES = 2**16
# Those in which `samples_of` knows what Pillow does. For the others, mode=None would be a guess.
_KNOWN_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "GIF", "BMP", "TGA", "QOI", "PCX")
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class Samples(NamedTuple):
    """The stored samples of an image. A field that is left out says that Pillow changes nothing."""

    dtype: np.dtype
    channels: int
    maximum: int = 255  # the largest that can be stored; 0 if the type has no range that stands for black to white
    stretched_to: int = 0  # what Pillow makes of the maximum
    is_inverted: bool = False  # by Pillow
    obstacle: str = ""  # why the stored values cannot be had: completes "Pillow ..."

    @property
    def bits(self) -> int:
        return self.maximum.bit_length()


@cache
def as_decoded(mode_name: str) -> Samples:
    """Describe the samples of one of Pillow's modes."""
    mode = ImageMode.getmode(mode_name)
    dtype = np.dtype(mode.typestr).newbyteorder("=")
    return Samples(dtype, len(mode.bands), {"b": 1, "u": 256**dtype.itemsize - 1}.get(dtype.kind, 0))


def samples_of(image: ImageFile.ImageFile, file: File) -> Samples:
    """Describe an image that is not yet loaded, and no TIFF."""
    samples, format = as_decoded(image.mode), image.format
    if format == "PPM":
        codec, _, _, arguments = image.tile[0]
        if image.mode in ("1", "F") or arguments == image.mode:
            return samples
        maximum = 65535 if codec == "raw" else int(arguments[-1])  # type: ignore[index]
        is_lost = maximum > 255 and samples.channels > 1 and codec != "ppm"
        samples = _unsigned(samples, maximum, 65535 if image.mode == "I" else 255)
        return samples._replace(obstacle="cuts colour that is stored as text to 8 bits" * is_lost)
    if format in _KNOWN_FORMATS:
        raw_mode = raw_mode_of(image)
        if format == "PNG" and ";16" in raw_mode:
            return _unsigned(samples, 65535)._replace(channels=len(raw_mode.partition(";")[0]))
        if format == "PNG" and raw_mode in ("L;2", "L;4"):
            return _unsigned(samples, 2 ** int(raw_mode[-1]) - 1, 255)
        return samples._replace(obstacle="stretches its 5-bit colours to 8 bits") if ";1" in raw_mode[3:] else samples
    head = file.read(0, _HEAD_BYTES)
    if format == "JPEG2000" and (size := re.search(rb"\xff\x4f\xff\x51.{38}(.)", head, re.DOTALL)):
        is_signed, bits = size[1][0] >> 7, (size[1][0] & 0x7F) + 1
        maximum, unused_bits = 2**bits - 1, 8 * samples.dtype.itemsize - bits
        if is_signed or unused_bits < 0:
            kind = "signed" if is_signed else f"{bits}-bit"
            return _unsigned(samples, maximum)._replace(obstacle=f"rescales its {kind} values")
        return _unsigned(samples, maximum, maximum << unused_bits)
    if format == "AVIF" and not re.search(rb"av1C\x81.[\x40-\x7f\xc0-\xff]", head, re.DOTALL):  # of 8 bits
        return samples
    if format == "SGI":
        return samples if head[3] == 1 else _unsigned(samples, 65535)._replace(obstacle="cuts its 16 bits to 8")
    return samples._replace(obstacle=f"may rescale the values of {format} files")


def stored_values(samples: Samples, decode: Callable[[Callable[[Any], None] | None], np.ndarray]) -> np.ndarray:
    """Undo Pillow's changes. `decode(prepare)` returns its pixels, after `prepare` has seen the unloaded image."""
    if samples.bits > 8 and samples.channels > 1:  # it keeps one byte of each sample, so decode once for each
        if samples.channels == 2:  # a PNG's grey and alpha are four bytes, which fit a single pixel
            return decode(lambda image: set_raw_mode(image, "RGBA")).view(">u2").astype(np.uint16)
        values: np.ndarray = decode(_keep_high_bytes).astype(np.uint16) << 8 | decode(_keep_low_bytes)
        return values
    values = decode(None)
    if values.dtype == bool:
        values = values.view(np.uint8) != 0  # Pillow's True is 255
    if samples.is_inverted:
        values = ~values
    if samples.stretched_to not in (0, samples.maximum):
        values = np.rint(values * (samples.maximum / samples.stretched_to))
    return values.astype(samples.dtype, copy=False)


def raw_mode_of(image: ImageFile.ImageFile) -> str:
    """Return Pillow's name for the layout of the bytes that it will unpack, or "" if the decoder takes none."""
    arguments = image.tile[0][3] if image.tile else None
    first = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return first if isinstance(first, str) else ""


def set_raw_mode(image: ImageFile.ImageFile, raw_mode: str) -> None:
    """Make Pillow unpack the image's bytes in another way."""
    for at, (codec, box, offset, arguments) in enumerate(image.tile):
        rest = arguments[1:] if isinstance(arguments, tuple) and codec != "ppm" else ()
        tile = "raw" if codec == "ppm" else codec, box, offset, (raw_mode, *rest)
        make: Any = getattr(image.tile[at], "_make", tuple)  # a named tuple, in a recent Pillow
        image.tile[at] = make(tile)


def _keep_high_bytes(image: ImageFile.ImageFile) -> None:
    if image.format == "PPM":  # its own decoder would scale them
        set_raw_mode(image, "RGB;16B")


def _keep_low_bytes(image: ImageFile.ImageFile) -> None:
    _keep_high_bytes(image)
    raw_mode = raw_mode_of(image)
    set_raw_mode(image, raw_mode[:-1] + _OTHER_BYTE[raw_mode[-1]])


def _unsigned(samples: Samples, maximum: int, stretched_to: int = 0) -> Samples:
    return Samples(np.min_scalar_type(maximum), samples.channels, maximum, stretched_to)
