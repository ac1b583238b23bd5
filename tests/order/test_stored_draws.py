"""A state of a mixture, of weights, of buckets or of packed rows must mean the same samples in every release.

If one of these fails, mend the code.
"""

import zlib

import numpy as np
import pytest

import loaderd as ld
from loaderd.order.buckets import BucketOrder
from loaderd.order.mixing import Mixture
from loaderd.order.packing import pack
from loaderd.order.weights import Weights
from loaderd.protocol.requests import Order

LENGTHS = (np.arange(30_000) ** 3 % 10_007) ** 2 // 200_000
MIXTURE = Mixture.of([7, 20_000, 9993], [0.5, 7, 3])


def pinned(*arrays):
    numbers = np.concatenate(arrays).astype("<i8")
    return numbers[:4].tolist(), zlib.crc32(numbers.tobytes())


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        (Order(1000, 5), ([1339, 20578, 1340, 1341], 0x7901EF26)),
        (Order(10**12, 5, True), ([501, 13029, 26123, 15418], 0xFBD74A14)),
        (Order(10**9 + 7, 2**64 - 1, True, 11, 4), ([10792, 26710, 10373, 4104], 0x9FAE7790)),
    ],
)
def test_a_mixture(order, expected):
    assert pinned(MIXTURE.samples_at(order, 2, np.arange(0, order.size, max(1, order.size // 4999)))) == expected


def test_weights():
    expected = ([16618, 9397, 2727, 23333], 0xA3562282)
    assert pinned(Weights(LENGTHS / 7).samples_at(Order(30_000, 5, True), 2, np.arange(30_000))) == expected


@pytest.mark.parametrize(
    ("shuffle", "max_tokens", "draw", "expected"),
    [
        (True, None, None, ([8772, 3352, 28773, 17955], 0xFDD61EAB)),
        (False, 1000, None, ([146, 509, 896, 1055], 0x295BCFF1)),
        (True, 1000, None, ([19394, 17996, 7531, 27545], 0x1D7BE139)),
        (True, None, MIXTURE.samples_at, ([12547, 17326, 26434, 27987], 0x84C37B2C)),
        (True, 1000, MIXTURE.samples_at, ([3098, 8251, 3, 4], 0xE0EFD88E)),
    ],
)
def test_buckets(shuffle, max_tokens, draw, expected):
    order, buckets = Order(30_000, 5, shuffle), BucketOrder(LENGTHS, 13, max_tokens, draw)
    positions, cursors = zip(*buckets.batches(order, 2, 0), strict=True)
    samples = buckets.samples_at(order, 2, np.concatenate(positions))
    assert pinned(samples, list(map(len, positions)), cursors) == expected


@pytest.mark.parametrize(
    ("split", "expected"),
    [(True, ([6634, 232, 29532, 6859], 0xFD3DA9E0)), (False, ([3720, 26829, 5124, 2634], 0xDD9F69AF))],
)
def test_packing(split, expected):
    samples, places, rows = pack(LENGTHS, 512, 5, split=split)
    assert pinned(samples, places, [rows]) == expected


LOADERS = {
    "packed mixture": lambda a, b: (ld.mix([a.pack(6), b.pack(6, split=False, seed=1)], [7, 3], size=10**9), {}),
    "mixture in blocks": lambda a, b: (ld.mix({"a": a, "b": b}, [1, 2]), {"shuffle": "blocks"}),
    "weights": lambda a, b: (a + b, {"weights": np.arange(1200) / 3}),
    "buckets": lambda a, b: (a + b, {"bucket_by": "x", "max_tokens": 12}),
    "buckets of a mixture": lambda a, b: (ld.mix([a, b], [1, 2], size=10**9), {"bucket_by": "x"}),
}
STATE = {"version": 2, "seed": 5, "epoch": 2, "cursor": 40, "sampler": "", "sampler_length": 0, "sampler_epoch": 2}
STATE |= dict.fromkeys(["placement", "folders", "contents", "unordered_contents"], "")
STATES = {
    "packed mixture": (
        {
            "dataset": "974e25780f20014ca08d6869",
            "samples": 1000000000,
            "order": "shuffle, mixed by weights 989add1dde016941",
            "block_length": 1,
            "lane_blocks": 1,
        },
        [563, 587, 77, 436],
    ),
    "mixture in blocks": (
        {
            "dataset": "cd699538948d74d9df4d007c",
            "samples": 1200,
            "order": "blocks, mixed by weights 0a2dad39cdccf5b3",
            "block_length": 4,
            "lane_blocks": 8,
        },
        [484, 948, 550, 528],
    ),
    "weights": (
        {
            "dataset": "23f8d0573cd32bda91b7a4f1",
            "samples": 1200,
            "order": "shuffle, drawn by weights 1a2acdf6fdf46b95",
            "block_length": 1,
            "lane_blocks": 1,
        },
        [603, 1120, 123, 1135],
    ),
    "buckets": (
        {
            "dataset": "23f8d0573cd32bda91b7a4f1",
            "samples": 1200,
            "order": "shuffle, buckets by lengths dd57774006e3d8da, batch_size=4, max_tokens=12",
            "block_length": 1,
            "lane_blocks": 1,
        },
        [489, 444],
    ),
    "buckets of a mixture": (
        {
            "dataset": "cd699538948d74d9df4d007c",
            "samples": 1000000000,
            "order": "shuffle, mixed by weights 0a2dad39cdccf5b3, "
            "buckets by lengths dd57774006e3d8da, batch_size=4, max_tokens=None",
            "block_length": 1,
            "lane_blocks": 1,
        },
        [1079, 1034, 624, 909],
    ),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_saved_state(tmp_path, name):
    for source, numbers in ("a", range(500)), ("b", range(500, 1200)):
        (tmp_path / f"{source}.jsonl").write_text("".join(f"{[number] * (1 + number % 5)}\n" for number in numbers))
    dataset, keywords = LOADERS[name](*(ld.dataset(x=ld.jsonl(f"{n}.jsonl").rows(), root=tmp_path) for n in "ab"))
    state, batch = STATES[name]
    keywords = {"shuffle": True, "rank": 1, "world_size": 3, "num_workers": 0, "framework": "numpy"} | keywords
    with ld.Loader(dataset, 4, pad=0, output="x", **keywords) as loader:
        loader.load_state_dict(STATE | state)
        assert next(iter(loader))[:, 0].tolist() == batch
