"""A seed or a saved state must mean the same samples in every release. If one of these fails, mend the code."""

import zlib

import numpy as np
import pytest

import loaderd as ld
from loaderd.order.epoch import samples_at
from loaderd.protocol.requests import Order
from support import numbered, numbers_in

HERE = {"num_workers": 0, "framework": "numpy"}
STATE = {"version": 1, "dataset": "9bfa9d5d0e30f4ab5e5aaa54", "samples": 3001, "seed": 5, "epoch": 2, "cursor": 400}
STATE |= {"sampler": "", "sampler_length": 0, "sampler_epoch": 2}


@pytest.mark.parametrize(
    ("order", "first", "checksum"),
    [
        (Order(10, 0, True), [8, 3, 9, 1], 0xC24ACEEF),
        (Order(10**9 + 7, 2**64 - 1, True), [793014540, 118682689, 274450578, 710235810], 0x277AC8F4),
        (Order(3001, 5, True, 11, 16), [2954, 704, 495, 897], 0xE1D7417C),
        (Order(1_000_003, 5, True, 85, 16), [853131, 346469, 434652, 768393], 0xF7C76DE5),
        (Order(1_000_003, 5, True, 64, 4), [314754, 283705, 53068, 223710], 0xC60249EA),
        (Order(10**12, 5, True, 2048, 16), [124567502341, 577232672824, 674352548493, 979628294188], 0xCE94DDAE),
    ],
)
def test_the_shuffles(order, first, checksum):
    samples = samples_at(order, 2, np.arange(0, order.size, max(1, order.size // 5000)))
    assert (samples[:4].tolist(), zlib.crc32(samples.astype("<i8").tobytes())) == (first, checksum)


@pytest.mark.parametrize(
    ("shuffle", "order", "batch"),
    [
        (True, {"order": "shuffle", "block_length": 1, "lane_blocks": 1}, [2298, 2058, 2394, 2742]),
        ("blocks", {"order": "blocks", "block_length": 11, "lane_blocks": 16}, [2055, 78, 2208, 1755]),
    ],
)
def test_a_state_of_version_1(tmp_path, shuffle, order, batch):
    with ld.Loader(numbered(tmp_path, 3001), 4, shuffle, **HERE) as loader:
        loader.load_state_dict(STATE | order)
        assert numbers_in([next(iter(loader))]) == batch


def test_a_state_outranks_this_releases_choice_of_blocks(tmp_path):
    with ld.Loader(numbered(tmp_path, 3001), 4, "blocks", **HERE) as loader:
        loader.load_state_dict(STATE | {"order": "blocks", "block_length": 5, "lane_blocks": 2})
        assert numbers_in(loader) == samples_at(Order(3001, 5, True, 5, 2), 2, np.arange(400, 3001)).tolist()


def test_the_blocks_of_a_map_style_dataset():
    with ld.Loader(range(100_000), 4, "blocks", seed=5, **HERE) as loader:
        assert next(iter(loader)).tolist() == [30751, 17919, 50808, 61128]


def test_a_split(tmp_path):
    part, _ = numbered(tmp_path, 20).split(0.25, seed=3)
    assert [int(part[at]["y"]) for at in range(len(part))] == [2, 3, 5, 13, 16]


@pytest.fixture
def clips(tmp_path):
    for number in range(8):
        np.save(tmp_path / f"{number}.npy", np.arange(1000))
    return ld.dataset(x=ld.npy("{n}.npy").random_window(4), root=tmp_path)


def test_a_split_by_groups(clips):
    assert list(clips.split(0.5, seed=3, by="n")[0].column("n")) == ["2", "3", "5", "6"]


def test_random_windows(clips):
    with ld.Loader(clips, 8, seed=5, output="x", **HERE) as loader:
        starts = [next(iter(loader))[:, 0].tolist() for _ in range(2)]
    assert starts == [[831, 538, 656, 667, 737, 502, 996, 313], [777, 934, 985, 824, 597, 982, 523, 197]]
