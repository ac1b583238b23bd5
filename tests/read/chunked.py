"""Numbered data in HDF5 chunks."""

import h5py
import numpy as np

import loaderd as ld

COUNT, CHUNK, WIDTH = 2048, 64, 512


def compressed(folder, first=0, count=COUNT, chunk=CHUNK, **filters):
    """As `numbered`, in chunks. The file's size does not depend on `first` unless it is compressed."""
    numbers = np.arange(first, first + count)
    with h5py.File(folder / "all.h5", "w") as file:
        x = np.repeat(numbers, WIDTH).reshape(-1, WIDTH).astype("f4")
        file.create_dataset("x", data=x, chunks=(chunk, WIDTH), **filters or {"compression": "gzip"})
        file["y"] = numbers
    return ld.dataset(x=ld.h5("all.h5", "x").rows(), y=ld.h5("all.h5", "y").rows(), root=folder)
