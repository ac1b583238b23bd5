"""Make test pictures: photo-like ones, and the kinds of PNG and TIFF file that Pillow cannot write."""

import struct
import zlib

import numpy as np
from PIL import Image

PHOTOMETRIC, EXTRA_SAMPLES = 262, 338


def chunk(name, data):
    return len(data).to_bytes(4) + name + data + zlib.crc32(name + data).to_bytes(4)


def png(values, bits=None):
    height, width, channels = values.shape
    if bits:
        rows = np.packbits(np.unpackbits(values.astype("u1"), axis=2)[..., -bits:].reshape(height, -1), axis=1)
    else:
        rows = values.astype(values.dtype.newbyteorder(">"))
    header = struct.pack(">IIBB3x", width, height, bits or 8 * values.itemsize, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def tiff(values, order="<", deflated=False, planar=False, tags=()):
    """The directory comes first, then the tags' longer lists, then a strip for each plane."""
    height, width, channels = values.shape
    stored = values.astype(values.dtype.newbyteorder(order))
    strips = [plane.tobytes() for plane in (np.moveaxis(stored, 2, 0) if planar else [stored])]
    strips = list(map(zlib.compress, strips)) if deflated else strips
    lengths, first_strip = list(map(len, strips)), 512
    entries = {
        256: [width],
        257: [height],
        258: [8 * values.itemsize] * channels,
        259: [8 if deflated else 1],
        PHOTOMETRIC: [1 if channels < 3 else 2],
        273: [first_strip + sum(lengths[:number]) for number in range(len(strips))],
        277: [channels],
        278: [height],
        279: lengths,
        284: [2 if planar else 1],
        339: ["uif".index(values.dtype.kind) + 1] * channels,
    }
    entries |= ({EXTRA_SAMPLES: [2]} if channels in (2, 4) else {}) | dict(tags)
    directory, lists = b"II" if order == "<" else b"MM", b""
    directory += struct.pack(order + "HIH", 42, 8, len(entries))
    for tag, items in sorted(entries.items()):
        packed = struct.pack(f"{order}{len(items)}H", *items)
        if len(packed) > 4:
            packed, lists = struct.pack(order + "I", 14 + 12 * len(entries) + len(lists)), lists + packed
        directory += struct.pack(order + "HHI4s", tag, 3, len(items), packed)
    return (directory + bytes(4) + lists).ljust(first_strip, b"\0") + b"".join(strips)


def photo(height, width, seed=0):
    """A picture with detail at every scale and some hard edges, as a photograph has."""
    rng, layers = np.random.default_rng(seed), np.full((height, width, 3), 128.0)
    for cell in (128, 32, 8, 2):
        coarse = Image.fromarray(rng.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8))
        layers += (np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC)) - 128.0) * cell**0.4 / 10
    for _ in range(12):
        (top, bottom), (left, right) = (sorted(rng.integers(0, side + 1, 2)) for side in (height, width))
        layers[top:bottom, left:right] += rng.integers(-50, 50, 3)
    return Image.fromarray(layers.clip(0, 255).astype(np.uint8))
