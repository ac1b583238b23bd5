"""The benchmark's pictures, and its check of what a loader makes of them."""

import os
from contextlib import closing

import numpy as np
import pytest
from comparison import augmentation
from comparison.contestants import LOADERD, LOADERD_UNCACHED, STOCK
from comparison.turns import take
from comparison.workloads import Jpegs
from PIL import Image, JpegImagePlugin

COUNT = 96


@pytest.fixture(scope="module")
def jpegs(tmp_path_factory):
    workload = Jpegs(tmp_path_factory.mktemp("benchmark"), COUNT)
    workload.root.mkdir()
    workload.write(workload.root, np.random.default_rng(0))
    return workload


def test_the_pictures_are_stored_as_photographs_are(jpegs):
    assert 50_000 < np.mean([*map(os.path.getsize, jpegs.files())]) < 110_000
    with Image.open(jpegs.path(0)) as picture:
        assert (picture.size, JpegImagePlugin.get_sampling(picture)) == ((500, 375), 2)


@pytest.mark.torch
@pytest.mark.parametrize("contestant", [STOCK, LOADERD_UNCACHED, LOADERD], ids=lambda contestant: contestant.name)
def test_two_epochs_of_a_contestant_pass_the_check(jpegs, contestant):
    with closing(contestant.batches(jpegs, **contestant.in_memory[0])) as batches:
        assert take(batches, jpegs, 0, 2 * COUNT, starts_an_epoch=True)["samples"] == 2 * COUNT


@pytest.mark.parametrize("has_simd", [True, False])
def test_the_expert_gives_the_plain_pixels(jpegs, monkeypatch, has_simd):
    monkeypatch.setattr(augmentation, "random_box", lambda *size: (40, 30, 400, 310))
    monkeypatch.setattr(augmentation, "random_flip", lambda: True)
    if not has_simd:
        monkeypatch.setattr(augmentation, "simd", None)
    [x], _ = jpegs.read_batch([5])
    assert abs(x.astype(int) - jpegs[5][0]).mean() < 1


@pytest.mark.parametrize(
    ("part", "place", "source"),
    [(0, np.s_[0], np.s_[1]), (0, np.s_[0, :, -1], np.s_[1, :, -1]), (1, np.s_[0, 1], np.s_[2, 1])],
    ids=["another picture", "another picture's last row", "another label"],
)
def test_the_check_notices(jpegs, part, place, source):
    batch = jpegs.read_batch([3, 4, 90])
    assert jpegs.is_right(*batch)
    batch[part][place] = batch[part][source]
    assert not jpegs.is_right(*batch)


def test_the_check_notices_a_sample_that_comes_twice(jpegs):
    numbers = np.random.default_rng(0).permutation(COUNT)
    numbers[-1] = numbers[0]
    with pytest.raises(ValueError, match="an epoch holds a sample twice"):
        take([jpegs.read_batch(numbers)], jpegs, 0, COUNT, starts_an_epoch=True)
