"""The peers' random resized crop and flip of a JPEG file: as torchvision does it, and as an expert would."""

import math
import random
from pathlib import Path

import numpy as np
from PIL import Image

try:
    import cykooz_resizer as simd
except ImportError:  # it has no wheels for ARM
    simd = None

SIDE = 224
SCALE, RATIO, ATTEMPTS = (0.08, 1.0), (3 / 4, 4 / 3), 10


def random_box(width, height):
    """Draws left, top, width and height from the distribution of torchvision's RandomResizedCrop."""
    for _ in range(ATTEMPTS):
        area = width * height * random.uniform(*SCALE)
        ratio = math.exp(random.uniform(*map(math.log, RATIO)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            return random.randint(0, width - across), random.randint(0, height - down), across, down
    across, down = min(width, round(height * RATIO[1])), min(height, round(width / RATIO[0]))
    return (width - across) // 2, (height - down) // 2, across, down


def random_flip():
    return random.random() < 0.5


def halvings(box):
    """How often a decoder may halve the picture, and still leave the box as many pixels as the result has."""
    return min(3, max(0, int(math.log2(min(box[2:]) / SIDE))))


def plainly(path):
    """Makes the calls of ImageFolder, RandomResizedCrop, RandomHorizontalFlip and PILToTensor."""
    with open(path, "rb") as file:
        picture = Image.open(file).convert("RGB")
    left, top, width, height = random_box(*picture.size)
    picture = picture.crop((left, top, left + width, top + height)).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    if random_flip():
        picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.array(picture).transpose(2, 0, 1)


def expertly(path, out):
    """Decodes at the least scale that will do, and resizes with vector instructions."""
    import simplejpeg

    stored = Path(path).read_bytes()
    height, width, *_ = simplejpeg.decode_jpeg_header(stored)
    box = random_box(width, height)
    factor = 2 ** halvings(box)
    least = {"min_height": math.ceil(height / factor), "min_width": math.ceil(width / factor)}
    pixels = _resized(simplejpeg.decode_jpeg(stored, **least), *(edge / factor for edge in box))
    out[:] = (pixels[:, ::-1] if random_flip() else pixels).transpose(2, 0, 1)


def _resized(pixels, left, top, width, height):
    if not simd:
        corners = left, top, left + width, top + height
        return np.asarray(Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.BILINEAR, corners))
    source = simd.ImageData(pixels.shape[1], pixels.shape[0], simd.PixelType.U8x3, pixels.tobytes())
    result = simd.ImageData(SIDE, SIDE, simd.PixelType.U8x3)
    bilinear = simd.ResizeAlg.convolution(simd.FilterType.bilinear)
    simd.Resizer().resize(source, result, simd.ResizeOptions(bilinear, crop_box=simd.CropBox(left, top, width, height)))
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(SIDE, SIDE, 3)
