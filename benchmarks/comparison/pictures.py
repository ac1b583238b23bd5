"""Synthetic photographs, which compress and decode as real ones do, and which any crop of theirs identifies.

Each is a window on one scene of overlapping textured discs: the "dead leaves" model, which has the edges and the 1/f
spectrum of natural images. The scene's colours run from orange to blue. That leaves the axis from green to magenta
for a tint, which is the same all over a picture and so survives cropping, resizing and flipping.
"""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SCENE_SIZE = (2560, 1920)
LEAVES, LEAST_RADIUS, GREATEST_RADIUS = 100_000, 5, 400
LUMA, WARMTH = (45, 210), (114, 142)  # so narrow that no tint takes a channel out of range
TEXTURE, GRAIN = 28, 1.2  # deviations in grey levels: of the roughest leaf's surface, and of the sensor's noise
TINTS, TINT_STEP = 9, 3
RGB_TO_TINT = np.array([0.1656, -0.375, 0.2094], np.float32)  # the mean of JPEG's Cb and Cr


class Scene:
    """The planes from which pictures are cut."""

    def __init__(self, random):
        self._random = random
        brightness, warmth, roughness = np.moveaxis(np.asarray(_leaves(random), np.float32) / 255, 2, 0)
        texture = _pink_noise(random, brightness.shape) * roughness**2
        grain = random.standard_normal(brightness.shape, np.float32)
        self._luma = _plane(LUMA, brightness, TEXTURE * texture + GRAIN * grain)
        self._warmth = _plane(WARMTH, warmth, TEXTURE / 8 * texture + GRAIN * grain[::-1])

    def photograph(self, path, size, quality, number):
        """Saves a random window as a baseline 4:2:0 JPEG, in the tint of this number."""
        left, top = (self._random.integers(whole - part + 1) for whole, part in zip(SCENE_SIZE, size, strict=True))
        box = left, top, left + size[0], top + size[1]
        tint, warmth = int(tint_of(number)), self._warmth.crop(box)
        blue, red = warmth.point(lambda level: 256 - level + tint), warmth.point(lambda level: level + tint)
        picture = Image.merge("YCbCr", (self._luma.crop(box), blue, red))
        picture.save(path, "JPEG", quality=quality, subsampling="4:2:0")


def tint_of(numbers):
    return (numbers % TINTS - TINTS // 2) * TINT_STEP


def have_tints_of(numbers, crops):
    """Whether the first and the last row of each channels-first crop have its number's tint. It costs little time."""
    rows = crops[:, :, :: crops.shape[2] - 1]
    tints = RGB_TO_TINT @ rows.sum(axis=3, dtype=np.uint32) / rows.shape[3]
    return bool((abs(tints - tint_of(numbers)[:, None]) < TINT_STEP / 2).all())


def _leaves(random):
    """An image whose channels are each leaf's brightness, warmth and roughness."""
    # Radii as frequent as 1 / r^3 make the scene look the same at every scale.
    radii = random.uniform(GREATEST_RADIUS**-2, LEAST_RADIUS**-2, (LEAVES, 1)) ** -0.5
    centres, reach = random.uniform(0, SCENE_SIZE, (LEAVES, 2)), radii * random.uniform(0.6, 1.6, (LEAVES, 2))
    boxes, colours = np.hstack([centres - reach, centres + reach]), random.integers(256, size=(LEAVES, 3))
    canvas = Image.new("RGB", SCENE_SIZE, (128, 128, 128))
    pen = ImageDraw.Draw(canvas)
    for box, colour in zip(boxes.tolist(), colours.tolist(), strict=True):
        pen.ellipse(box, tuple(colour))
    return canvas.filter(ImageFilter.GaussianBlur(0.7))  # as a lens does


def _pink_noise(random, shape):
    frequency = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1])).astype(np.float32)
    spectrum = np.fft.rfft2(random.standard_normal(shape, np.float32)) / np.maximum(frequency, 0.01)
    noise = np.fft.irfft2(spectrum, shape)
    return noise / noise.std()


def _plane(limits, shares, detail):
    levels = np.interp(shares, (0, 1), limits) + detail
    return Image.fromarray(np.rint(levels).clip(*limits).astype(np.uint8))
