"""Choose the part of an image that a crop takes, and whether it is flipped, as torchvision does.

Resumed runs repeat these choices, so their recipe must not change.
"""

import math
from collections.abc import Iterator

from loaderd.arrays.resampling import CropAxis
from loaderd.order.permutation import uniforms
from loaderd.protocol.declaration import CenterCrop, Crop, RandomFlip, RandomResizedCrop

ATTEMPTS = 10  # at a box that fits into the image
# These keep a reduced decoding within a grey level of the full one on average. The error is largest right at the gap,
# which few random boxes meet, but all centre crops of a folder may.
REDUCING_GAPS = {RandomResizedCrop: 2, CenterCrop: 4}


class Draws:
    """Decides one field's crops and flips of a sample. Every field's n-th of a kind gets the same numbers."""

    def __init__(self, draw: int) -> None:
        self._draw = draw
        self._streams: dict[type, int] = {RandomResizedCrop: 0, RandomFlip: 1}  # the last that each kind has used

    def flips(self, flip: RandomFlip) -> bool:
        return next(self._uniforms(RandomFlip)) < flip.p

    def spans(self, crop: Crop, height: int, width: int) -> tuple[CropAxis, CropAxis]:
        """Return the rows and the columns that a crop takes of an image."""
        if isinstance(crop, CenterCrop):
            return _center_spans(crop, height, width)
        return _random_spans(crop, height, width, self._uniforms(RandomResizedCrop))

    def _uniforms(self, kind: type) -> Iterator[float]:
        """Return the numbers of the next operation of this kind."""
        self._streams[kind] += len(self._streams)
        return uniforms(self._draw, self._streams[kind])


def _random_spans(
    crop: RandomResizedCrop, height: int, width: int, draws: Iterator[float]
) -> tuple[CropAxis, CropAxis]:
    down, across = next(draws), next(draws)
    if size := _box_size(crop, height, width, draws):
        box_height, box_width = size
        top, left = int(down * (height - box_height + 1)), int(across * (width - box_width + 1))
    else:
        box_height, box_width = _largest_box(crop, height, width)
        top, left = (height - box_height) // 2, (width - box_width) // 2
    rows, columns = crop.size
    return CropAxis(top, top + box_height, rows, 0, rows), CropAxis(left, left + box_width, columns, 0, columns)


def _center_spans(crop: CenterCrop, height: int, width: int) -> tuple[CropAxis, CropAxis]:
    def span(side: int, length: int) -> CropAxis:
        scaled = side if crop.resize is None else crop.resize * side // min(height, width)
        first = round((scaled - length) / 2) if scaled >= length else -((length - scaled) // 2)
        return CropAxis(0, side, scaled, first, length)

    return span(height, crop.size[0]), span(width, crop.size[1])


def _box_size(crop: RandomResizedCrop, height: int, width: int, draws: Iterator[float]) -> tuple[int, int] | None:
    """Return the height and the width of the first drawn box that fits, if any does."""
    (least, most), (narrowest, widest) = crop.scale, crop.ratio
    for _ in range(ATTEMPTS):
        area = height * width * (least + next(draws) * (most - least))
        ratio = narrowest * (widest / narrowest) ** next(draws)
        box_height, box_width = math.sqrt(area / ratio), math.sqrt(area * ratio)
        # Compared before rounding, so that a mask of a lower resolution accepts the same attempt as its image.
        if box_height <= height and box_width <= width:
            return max(1, round(box_height)), max(1, round(box_width))
    return None


def _largest_box(crop: RandomResizedCrop, height: int, width: int) -> tuple[int, int]:
    narrowest, widest = crop.ratio
    return max(1, min(height, round(width / narrowest))), max(1, min(width, round(height * widest)))
