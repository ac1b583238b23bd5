"""Decoded pictures are kept although the index has not opened them, and never served for a file that has changed."""

import os
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import loaderd as ld
from formats.pictures import photo
from loaderd.formats.image.source import ImageSource
from loaderd.read.cache import pictures
from loaderd.storage.registry import store_for
from support import Served, wait_until
from watching import die_once, spy

COUNT = 12


def photos(folder, height=60, width=80, count=COUNT, **options):
    for number in range(count):
        photo(height + number, width, number).save(folder / f"{number:02}.jpg", **options)
    settle(folder)
    return ld.image("{n}.jpg")


def settle(folder):
    """Wait until the files are old enough to be cached."""
    for path in folder.glob("*.jpg"):
        wait_until(lambda path=path: store_for(str(path)).stat(str(path)).is_settled)


def epochs(loader, count):
    with loader:
        return [np.concatenate([batch["x"] for batch in loader]) for _ in range(count)]


def uncached(data, count):
    return epochs(ld.Loader(data, 4, seed=3, framework="numpy", num_workers=0), count)


@pytest.fixture
def decodings(tmp_path, monkeypatch):
    """Counts how often each file has been decoded at each reduction."""
    notes = spy(monkeypatch, tmp_path, ImageSource, "read_picture", lambda own, _, by: f"{own.path} {by}")
    return lambda: Counter(tuple(line.split()) for line in notes.read())


def test_later_epochs_get_new_crops_without_decoding(tmp_path, forked, decodings):
    data = ld.dataset(x=photos(tmp_path).random_resized_crop(40).random_flip().channels_first(), root=tmp_path)
    cached = epochs(forked(data, 4, False, num_workers=1), 3)
    assert list(decodings().values()) == [1] * COUNT
    np.testing.assert_array_equal(cached, uncached(data, 3))
    assert not np.array_equal(cached[1], cached[2])


def test_a_large_photo_is_decoded_once_at_each_reduction(tmp_path, forked, decodings):
    data = ld.dataset(x=photos(tmp_path, 200, 260, 4).random_resized_crop(16, scale=(0.01, 0.6)), root=tmp_path)
    cached = epochs(forked(data, 4, False, num_workers=1), 10)
    assert set(decodings().values()) == {1} and {by for _, by in decodings()} == {"1", "2", "4"}
    np.testing.assert_array_equal(cached, uncached(data, 10))


def test_a_transform_may_overwrite_a_cached_picture(tmp_path, decodings):
    def invert(sample):
        np.invert(sample["x"], out=sample["x"])
        return sample

    photos(tmp_path)
    data = ld.dataset(x=ld.image("{n}.jpg", size=(9, 9))[:5], root=tmp_path)
    cached = epochs(ld.Loader(data, 4, transform=invert, framework="numpy", num_workers=1), 3)
    assert list(decodings().values()) == [1] * COUNT
    np.testing.assert_array_equal(cached, np.invert(uncached(data, 3)))


def test_a_changed_file_is_decoded_again(tmp_path, address):
    data = ld.dataset(x=photos(tmp_path).center_crop(32), root=tmp_path)
    with ld.Loader(data, 4, framework="numpy", address=address) as keeper:
        list(keeper)
        before = (path := tmp_path / "05.jpg").stat()
        photo(50, 50, 99).save(path)
        os.truncate(path, before.st_size)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        settle(tmp_path)
        again = epochs(ld.Loader(data, 4, framework="numpy", address=address), 2)
    np.testing.assert_array_equal(again, uncached(data, 2))


def test_a_full_cache_keeps_a_part(tmp_path):
    data = ld.dataset(x=photos(tmp_path, 200, 300).random_resized_crop(128), root=tmp_path)
    with (
        Served(tmp_path / "daemon", tmp_path, "--cache", "1MiB") as served,
        ld.Loader(data, 4, seed=3, output="x", framework="numpy", address=served.address) as loader,
    ):
        np.testing.assert_array_equal([np.concatenate(list(loader)) for _ in range(3)], uncached(data, 3))
        assert 0.5 < served.status()["memory"]["cache_bytes"] / 2**20 < 1.5


def test_pictures_that_outgrow_the_estimate_are_still_read(tmp_path, address):
    for number in range(64):
        side = 2000 if number in (1, 3, 5) else 4  # which the index does not look at
        Image.new("RGB", (side, side), (number, 0, 0)).save(tmp_path / f"{number:02}.jpg")
    settle(tmp_path)
    data = ld.dataset(x=ld.image("{n}.jpg").center_crop(4), root=tmp_path)
    np.testing.assert_array_equal(epochs(ld.Loader(data, 8, framework="numpy", address=address), 2), uncached(data, 2))


def test_a_few_pictures_leave_a_shared_daemons_cache_to_others(tmp_path):
    few = ld.dataset(x=photos(tmp_path, 200, 300).center_crop(8), root=tmp_path).subset([0, 1])
    with (
        Served(tmp_path / "daemon", tmp_path, "--cache", "8MiB") as served,
        ld.Loader(few, 2, framework="numpy", address=served.address) as loader,
    ):
        list(loader)
        assert served.status()["memory"]["cache_reserved_bytes"] < 2**20


def test_a_file_that_crashes_its_decoder_is_named_and_skipped(tmp_path, forked, monkeypatch):
    data, real = ld.dataset(x=photos(tmp_path).center_crop(8), root=tmp_path), ImageSource.open
    monkeypatch.setattr(
        ImageSource, "open", lambda own: os.kill(os.getpid(), 9) if "05" in own.path[-6:] else real(own)
    )
    with pytest.raises(ld.LoaderError, match="05.jpg"):
        epochs(forked(data, 4, False), 1)
    assert len(epochs(forked(data, 4, False, on_error="skip"), 1)[0]) == COUNT - 1


def test_a_worker_that_dies_while_it_writes_leaves_no_half_picture(tmp_path, forked, monkeypatch):
    data = ld.dataset(x=photos(tmp_path).random_resized_crop(40), root=tmp_path)
    die_once(monkeypatch, tmp_path, pictures, "allocate_pages", after=2)
    np.testing.assert_array_equal(epochs(forked(data, 4, False), 3), uncached(data, 3))
    assert (tmp_path / "died").exists()


def test_a_job_that_finds_the_pictures_cached_is_warned_too(tmp_path, address):
    (exif := Image.Exif())[0x0112] = 6
    data = ld.dataset(x=photos(tmp_path, exif=exif).center_crop(8), root=tmp_path)
    with ld.Loader(data, 4, framework="numpy", address=address) as first:
        for loader in (first, ld.Loader(data, 4, framework="numpy", address=address)):
            with pytest.warns(RuntimeWarning, match="EXIF orientation 6"):
                list(loader)
        loader.close()
