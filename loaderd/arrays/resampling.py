"""Crop and resize an image of `(height, width, channels)` as Pillow does, but with vector instructions."""

import math
import platform
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from loaderd.arrays.lazy import LazyArray, LazyImage, loaded
from loaderd.protocol.declaration import Filter
from loaderd.system.extras import require


class CropAxis(NamedTuple):
    """One axis of a crop: the pixels from `start` to `stop` are resized to `scaled`, of which `length` are kept.

    Those begin at `first`. If that is negative, zeros surround the resized pixels.
    """

    start: int
    stop: int
    scaled: int
    first: int
    length: int

    @property
    def step(self) -> float:
        """The image's pixels for each of the result's."""
        return (self.stop - self.start) / self.scaled

    @property
    def kept(self) -> range:
        """The resized pixels that are in the result."""
        return range(max(self.first, 0), min(self.first + self.length, self.scaled))

    @property
    def unscaled(self) -> slice:
        """The image's pixels that are kept, if the step is 1."""
        return slice(self.start + self.kept.start, self.start + self.kept.stop)

    @property
    def padding(self) -> tuple[int, int]:
        return self.kept.start - self.first, self.first + self.length - self.kept.stop


class Box(NamedTuple):
    """A rectangle whose edges may lie inside pixels."""

    left: float
    top: float
    right: float
    bottom: float


def resample(
    image: LazyArray | np.ndarray, rows: CropAxis, columns: CropAxis, filter: Filter, reducing_gap: float = math.inf
) -> np.ndarray:
    """Return the crop, resized. The bilinear filters are antialiased, and take uint8.

    The image is loaded at a reduced size where that leaves the filter a factor of `reducing_gap` or more.
    """
    if rows.step == columns.step == 1:
        result: np.ndarray = loaded(image[rows.unscaled, columns.unscaled])
    elif filter == "nearest":
        result = loaded(image).take(_nearest(rows), axis=0).take(_nearest(columns), axis=1)
    else:
        spare = min(rows.step, columns.step) / reducing_gap
        pixels, reduction = image.load_reduced(spare) if isinstance(image, LazyImage) else (loaded(image), 1)
        (along_rows, top, bottom), (along_columns, left, right) = _reach(rows, reduction), _reach(columns, reduction)
        size, has_alpha = (len(columns.kept), len(rows.kept)), filter == "premultiplied"
        result = _bilinear(pixels[along_rows, along_columns], Box(left, top, right, bottom), size, has_alpha)
    is_whole = result.shape[:2] == (rows.length, columns.length)
    return result if is_whole else np.pad(result, (rows.padding, columns.padding, (0, 0)))


def _nearest(span: CropAxis) -> np.ndarray:
    """List the pixel under each kept one's centre. Pillow too adds up its steps, which decides the ties."""
    steps = np.full(span.kept.stop, span.step)
    steps[0] /= 2
    places: np.ndarray = span.start + steps.cumsum()[span.kept.start :].astype(np.intp)
    return places.clip(max=span.stop - 1)


def _reach(span: CropAxis, reduction: int) -> tuple[slice, float, float]:
    """Return the pixels that the filter touches, and where among them the kept part begins and ends."""
    start, stop, step = span.start / reduction, span.stop / reduction, span.step / reduction
    begin, end, radius = start + span.kept.start * step, min(start + span.kept.stop * step, stop), max(step, 1)
    first, last = math.floor(max(start, begin - radius)), math.ceil(min(stop, end + radius))
    return slice(first, last), begin - first, end - first


def _with_cykooz(pixels: np.ndarray, box: Box, size: tuple[int, int], has_alpha: bool) -> np.ndarray:
    cykooz, resizer, bilinear = _cykooz()
    height, width, channels = pixels.shape
    pixel_type = cykooz.PixelType[f"U8x{channels}".removesuffix("x1")]
    source, target = cykooz.ImageData(width, height, pixel_type, pixels.tobytes()), cykooz.ImageData(*size, pixel_type)
    # It adds these up again, and refuses a sum that rounding has carried past the edge.
    extent = (math.nextafter(box.right - box.left, 0), math.nextafter(box.bottom - box.top, 0))
    resizer.resize(source, target, cykooz.ResizeOptions(bilinear, has_alpha, cykooz.CropBox(*box[:2], *extent)))
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(*size[::-1], channels)


@cache
def _cykooz() -> tuple[Any, Any, Any]:
    cykooz = require("cykooz_resizer", extra="image")
    return cykooz, cykooz.Resizer(), cykooz.ResizeAlg.convolution(cykooz.FilterType.bilinear)


def _with_pillow(pixels: np.ndarray, box: Box, size: tuple[int, int], has_alpha: bool) -> np.ndarray:
    pillow = require("PIL.Image", extra="image")
    height, width, channels = pixels.shape
    if channels == 2 and not has_alpha:  # it has no such mode
        return np.dstack([_with_pillow(pixels[..., [channel]], box, size, has_alpha) for channel in range(channels)])
    mode = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA" if has_alpha else "CMYK"}[channels]
    resized = pillow.frombytes(mode, (width, height), pixels.tobytes()).resize(size, pillow.Resampling.BILINEAR, box)
    return np.asarray(resized).reshape(*size[::-1], channels)


_bilinear = _with_cykooz if platform.machine() == "x86_64" else _with_pillow  # cykooz has no other wheels for Linux
