"""A seed must mean the same parts of a split in every release. If one of these fails, mend the code."""

import zlib

import numpy as np
import pytest

import loaderd as ld
from every_route import save

N = np.arange(1003)
COLUMNS = {"n": N, "who": N * N % 101, "label": N * N % 101 % 13, "rare": [f"c{n * 7 % 400}" for n in N]}


def checksum(*arrays):
    return zlib.crc32(np.concatenate(arrays).astype("<i8").tobytes())


@pytest.mark.parametrize(
    ("fraction", "options", "sizes", "expected"),
    [
        ([0.8, 0.1, 0.1], {}, [803, 100, 100], 0xA0B17099),
        (0.7, {"stratify": "label"}, [702, 301], 0x248485A8),
        ([0.8, 0.1, 0.1], {"stratify": "rare"}, [803, 100, 100], 0x29B79A69),
        ([0.2] * 5, {"stratify": "label"}, [201, 201, 201, 200, 200], 0xFCB0054D),
        ([0.8, 0.1, 0.1], {"by": "who"}, [793, 100, 110], 0x6965AE52),
        ([0.6, 0.3, 0.1], {"by": "who", "stratify": "label"}, [596, 297, 110], 0x9C3C7403),
    ],
)
def test_the_parts(fraction, options, sizes, expected):
    parts = ld.dataset(COLUMNS, n=ld.column("n")).split(fraction, seed=3, **options)
    assert (list(map(len, parts)), checksum(*(part.column("n") for part in parts))) == (sizes, expected)


def test_a_part_that_is_dealt_in_runs(tmp_path):
    for n in range(3):
        with open(tmp_path / f"{n}.bin", "wb") as file:
            file.truncate(1_400_001)
        save(tmp_path, {f"{n}.npy": n % 2})
    dataset = ld.dataset(x=ld.raw("{n}.bin", "uint8").rows(), y=ld.npy("{n}.npy"), root=tmp_path)
    runs = dataset.split([0.98, 0.01, 0.01], seed=3, stratify="y")[1]._local().index.selection
    assert (runs.count, checksum(runs.starts, runs.bounds)) == (42000, 0xAF1E367D)
