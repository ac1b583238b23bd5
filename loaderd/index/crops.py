"""Choose the part of an image that a crop takes, and whether it is flipped, as torchvision does.

Resumed runs repeat these choices, so their recipe must not change.
"""

import hashlib
import math
import struct

from loaderd.arrays.resampling import Span
from loaderd.protocol.declaration import CenterCrop, Crop, RandomFlip, RandomResizedCrop

ATTEMPTS = 10  # at a box that fits into the image
# These keep a reduced decoding within a grey level of the full one on average. The error is largest right at the gap,
# which few random boxes meet, but all centre crops of a folder may.
REDUCING_GAPS = {RandomResizedCrop: 2, CenterCrop: 4}


class Draws:
    """Decides one field's crops and flips of a sample. Every field's n-th of a kind gets the same numbers."""

    def __init__(self, draw: int) -> None:
        self._draw, self._counts = draw, {"crop": 0, "flip": 0}

    def flips(self, flip: RandomFlip) -> bool:
        return self._uniforms("flip", 1)[0] < flip.p

    def spans(self, crop: Crop, height: int, width: int) -> tuple[Span, Span]:
        """Return the rows and the columns that a crop takes of an image."""
        if isinstance(crop, CenterCrop):
            return _center_spans(crop, height, width)
        return _random_spans(crop, height, width, self._uniforms("crop", 2 + 2 * ATTEMPTS))

    def _uniforms(self, kind: str, count: int) -> list[float]:
        """Return numbers in [0, 1) for the next operation of this kind."""
        words = hashlib.shake_128(f"{kind} {self._counts[kind]} {self._draw}".encode()).digest(4 * count)
        self._counts[kind] += 1
        return [word / 2**32 for word in struct.unpack(f"<{count}I", words)]


def _random_spans(crop: RandomResizedCrop, height: int, width: int, uniforms: list[float]) -> tuple[Span, Span]:
    down, across, *attempts = uniforms
    box_height, box_width = _box_size(crop, height, width, attempts)
    if not box_height:
        box_height, box_width = _largest_box(crop, height, width)
        top, left = (height - box_height) // 2, (width - box_width) // 2
    else:
        top, left = int(down * (height - box_height + 1)), int(across * (width - box_width + 1))
    rows, columns = crop.size
    return Span(top, top + box_height, rows, 0, rows), Span(left, left + box_width, columns, 0, columns)


def _center_spans(crop: CenterCrop, height: int, width: int) -> tuple[Span, Span]:
    def span(side: int, length: int) -> Span:
        scaled = side if crop.resize is None else crop.resize * side // min(height, width)
        first = round((scaled - length) / 2) if scaled >= length else -((length - scaled) // 2)
        return Span(0, side, scaled, first, length)

    return span(height, crop.size[0]), span(width, crop.size[1])


def _box_size(crop: RandomResizedCrop, height: int, width: int, attempts: list[float]) -> tuple[int, int]:
    """Return the height and the width of the first drawn box that fits, or zeros."""
    (least, most), (narrowest, widest) = crop.scale, crop.ratio
    for for_area, for_ratio in zip(attempts[::2], attempts[1::2], strict=True):
        area = height * width * (least + for_area * (most - least))
        ratio = narrowest * (widest / narrowest) ** for_ratio
        box_height, box_width = math.sqrt(area / ratio), math.sqrt(area * ratio)
        # Compared before rounding, so that a mask of a lower resolution accepts the same attempt as its image.
        if box_height <= height and box_width <= width:
            return max(1, round(box_height)), max(1, round(box_width))
    return 0, 0


def _largest_box(crop: RandomResizedCrop, height: int, width: int) -> tuple[int, int]:
    narrowest, widest = crop.ratio
    return max(1, min(height, round(width / narrowest))), max(1, min(width, round(height * widest)))
