"""Still images through Pillow, as uint8 (height, width, channels). Content decides the format, not the name."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from loaderd.arrays.layout import Layout, Region
from loaderd.formats.source import Source, Stored
from loaderd.protocol.declaration import IMAGE_CHANNELS, Key
from loaderd.system.extras import require

if TYPE_CHECKING:
    from PIL import Image, UnidentifiedImageError
else:
    UnidentifiedImageError = require("PIL", extra="image").UnidentifiedImageError
    Image = require("PIL.Image", extra="image")

_PILLOW_PIXEL_BYTES = 4  # it pads pixels of two or three channels
_TIFF_BITS_PER_SAMPLE = 258
# Their further frames are a camera's previews and a picture's layers: the first is the whole picture.
_STILL_FORMATS = ("MPO", "PSD")


class ImageSource(Source):
    """One image, converted to the field's `mode` and resized to its `size`, if it has one."""

    scanned = False

    def open(self) -> None:
        self._mode: str = self.options.get("mode", "RGB")
        if self._mode not in IMAGE_CHANNELS:
            raise self.error(f"it cannot be read in mode {self._mode!r}", f"Pass one of {', '.join(IMAGE_CHANNELS)}")
        image = self._open_image()
        self._check_supported(image)
        height, width = self.options.get("size") or (image.height, image.width)
        self._shape = (height, width, IMAGE_CHANNELS[self._mode])
        self.check_decoded_size(max(image.height * image.width, height * width) * _PILLOW_PIXEL_BYTES)
        self._unread: Image.Image | None = image
        self._retained: np.ndarray | None = None

    def locate(self, key: Key) -> Stored:
        return Stored(Layout(np.dtype(np.uint8), self._shape))

    def read(self, key: Key, region: Region) -> np.ndarray:
        if self._retained is not None:
            return self._retained[region]
        pixels = self._decode()
        part = pixels[region]
        if part.size < math.prod(self._shape):  # the other parts are likely to be asked for too
            self._retained = pixels
            self.retained_bytes += pixels.nbytes
        return part

    def _open_image(self) -> Image.Image:
        try:
            return Image.open(self.file.stream())
        except UnidentifiedImageError:
            raise ValueError("Pillow does not recognise its format") from None
        except Image.DecompressionBombError as error:
            raise self.error(str(error).rstrip("."), "If the file is sound, store it smaller or in tiles") from None

    def _check_supported(self, image: Image.Image) -> None:
        if image.format == "EPS":
            raise self.error("it is PostScript, which only running it can turn into pixels", "Save it as PNG")
        if image.format not in _STILL_FORMATS and getattr(image, "is_animated", False):
            raise self.error("it holds several frames or pages", "Save each as its own image, or all as one array")
        if image.mode in ("I", "F") and not _deep_grey_bits(image):
            raise self.error(
                "its pixels are signed, 32-bit or floating-point, with no fixed range to scale to 8 bits",
                "Save it with 8 or 16 unsigned bits, or as an array",
            )
        if self._mode == "P" and image.mode not in ("P", "L"):
            raise self.error(f"it has no palette: its mode is {image.mode}", "Read it with mode='RGB' or mode='L'")

    def _decode(self) -> np.ndarray:
        # An image is loaded once only: after a failure, Pillow would hand out the part that it had decoded.
        image, self._unread = self._unread or self._open_image(), None
        if bits := _deep_grey_bits(image):
            image = _top_eight_bits(image, bits)
        elif image.mode == "P" and self._mode != "P" and "transparency" in image.info:
            image = image.convert("RGBA")  # the direct way gives the same pixels, with a warning
        if image.mode != self._mode:
            image = image.convert(self._mode)
        if self.options.get("size"):
            height, width, _ = self._shape
            image = image.resize((width, height), Image.Resampling.BILINEAR)  # Pillow never blends palette indices
        image.load()
        if (image.height, image.width) != self._shape[:2]:
            raise ValueError(f"it decodes to {image.width} x {image.height} pixels, which its header does not say")
        return np.asarray(image).reshape(self._shape)


def _deep_grey_bits(image: Image.Image) -> int | None:
    """Return the depth of unsigned grey beyond 8 bits, or None. Pillow scales deep colour, but would clip this."""
    if image.mode.startswith("I;16"):
        bits: int = getattr(image, "tag_v2", {}).get(_TIFF_BITS_PER_SAMPLE, (16,))[0]
        return bits
    return 16 if image.mode == "I" and image.format in ("PNG", "PPM") else None


def _top_eight_bits(image: Image.Image, bits: int) -> Image.Image:
    values = np.asarray(image)
    grey = Image.fromarray((values >> (bits - 8)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey
