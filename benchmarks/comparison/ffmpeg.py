"""The random resized crop and flip with SPDL's own decoder. Importing this fails without FFmpeg's libraries."""

import numpy as np
import spdl.io
import spdl.io.utils

from .augmentation import SIDE, halvings, random_box, random_flip

try:
    spdl.io.utils.get_ffmpeg_versions()
except RuntimeError as error:
    raise ImportError("SPDL finds no FFmpeg libraries: install ffmpeg") from error


def augmented(paths, demuxer):
    """A channels-first batch. Without a demuxer's name, FFmpeg probes each file for its format."""
    config = spdl.io.demux_config(format=demuxer)
    frames = [_decode(spdl.io.demux_image(path, demux_config=config)) for path in paths]
    return np.ascontiguousarray(spdl.io.to_numpy(spdl.io.convert_frames(frames)).transpose(0, 3, 1, 2))


def _decode(packets):
    """Decodes at the least scale that will do, and converts to RGB only after resizing."""
    box = random_box(packets.width, packets.height)
    lowres = halvings(box)
    left, top, width, height = (edge >> lowres for edge in box)
    filters = f"crop={width}:{height}:{left}:{top}:exact=1,scale={SIDE}:{SIDE}:flags=bilinear,format=rgb24"
    if random_flip():
        filters += ",hflip"
    config = spdl.io.decode_config(decoder_options={"lowres": str(lowres)})
    return spdl.io.decode_packets(packets, decode_config=config, filter_desc=filters)
