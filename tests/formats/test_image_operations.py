"""Crops, flips and `channels_first` give what torchvision makes of Pillow's pixels."""

import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import loaderd as ld
from every_route import check, refused
from formats.located import seeded
from formats.pictures import photo
from loaderd.arrays import resampling
from loaderd.index.crops import Draws
from loaderd.protocol.declaration import CenterCrop, RandomResizedCrop

pytestmark = pytest.mark.filterwarnings("error")

BILINEAR, NEAREST = Image.Resampling.BILINEAR, Image.Resampling.NEAREST
USUAL = RandomResizedCrop((8, 8), (0.08, 1.0), (3 / 4, 4 / 3), "bilinear")


@pytest.fixture(params=["this machine's", "Pillow's"])
def any_filter(request, monkeypatch):
    if request.param == "Pillow's":  # as on aarch64
        monkeypatch.setattr(resampling, "_bilinear", resampling._with_pillow)


def epochs(dataset, count=1, batch_size=4, **options):
    """Each epoch's fields, with all samples stacked."""
    with ld.Loader(dataset, batch_size, **{"seed": 3, "framework": "numpy", "num_workers": 0} | options) as loader:
        passes = [[{name: np.array(part) for name, part in batch.items()} for batch in loader] for _ in range(count)]
    return [{name: np.concatenate([batch[name] for batch in each]) for name in each[0]} for each in passes]


def save_places(path, height, width):
    """Save a picture whose values are their own places, which shows the box of a crop."""
    Image.fromarray(np.arange(height * width, dtype=np.int32).reshape(height, width)).save(path)


def boxes(folder, height, width, count, **crop):
    """The box of sample 0 in each epoch, as seen through a crop that is too large to miss a pixel."""
    save_places(folder / "places.tif", height, width)
    rows, columns = (ld.image("places.tif", None).random_resized_crop(s, **crop) for s in [(height, 1), (1, width)])
    for epoch in epochs(ld.dataset(rows=rows, columns=columns, root=folder), count):
        down, across = epoch["rows"].ravel() // width, epoch["columns"].ravel() % width
        yield across.item(0), down.item(0), across.item(-1) + 1, down.item(-1) + 1


def distance(pixels, image):
    return np.abs(pixels.astype(int) - np.asarray(image).reshape(pixels.shape)).mean()


def centre(image, size, resize=None, filter=BILINEAR):
    """What torchvision's `Resize` and `CenterCrop` give."""
    if resize:
        image = image.resize([int(resize * side / min(image.size)) for side in image.size], filter)
    left, top = (round((a - b) / 2) if a >= b else -((b - a) // 2) for a, b in zip(image.size, size[::-1], strict=True))
    return image.crop((left, top, left + size[1], top + size[0]))


KINDS = {
    "colour": ("RGB", "JPEG", 375, 500, {}),
    "large": ("RGB", "JPEG", 1003, 1501, {}),
    "grey": ("L", "JPEG", 375, 500, {}),
    "progressive": ("RGB", "JPEG", 375, 500, {"progressive": True}),
    "unsampled": ("RGB", "JPEG", 375, 500, {"subsampling": 0, "restart_marker_rows": 1}),
    "CMYK": ("CMYK", "JPEG", 375, 500, {}),
    "PNG": ("RGB", "PNG", 120, 90, {}),
    "palette": ("P", "PNG", 120, 90, {}),
    "one pixel": ("RGB", "JPEG", 1, 1, {}),
    "long": ("RGB", "JPEG", 3, 9000, {}),
    "tall": ("RGB", "JPEG", 4000, 1, {}),
    "small": ("RGB", "JPEG", 21, 30, {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_crops_are_within_a_grey_level_of_pillows(tmp_path, any_filter, kind):
    mode, format, height, width, options = KINDS[kind]
    photo(height, width).convert(mode).save(tmp_path / "a.jpg", format, **options)
    with Image.open(tmp_path / "a.jpg") as stored:
        whole = stored.convert("RGB")
    image = ld.image("a.jpg")
    fields = {"random": image.random_resized_crop((64, 80)), "centre": image.center_crop((64, 80), resize=72)}
    delivered = epochs(ld.dataset(**fields, unscaled=image.center_crop((64, 81)), root=tmp_path), 6)
    for epoch, box in zip(delivered, boxes(tmp_path, height, width, 6), strict=True):
        assert distance(epoch["random"][0], whole.crop(box).resize((80, 64), BILINEAR)) < 1
    assert distance(epoch["centre"][0], centre(whole, (64, 80), 72)) < 1
    assert distance(epoch["unscaled"][0], centre(whole, (64, 81))) == 0


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "CMYK", "YCbCr", "HSV"])
@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_each_mode_is_resized_as_by_pillow(tmp_path, any_filter, mode, name):
    picture = photo(300, 400)
    if name == "a.png":
        picture.putalpha(photo(300, 400, 1).convert("L").point(lambda value: 255 * (value > 120)))
    picture.save(tmp_path / name)
    with Image.open(tmp_path / name) as stored:
        converted = stored.convert(mode)
    sample = ld.dataset(x=ld.image(name, mode).center_crop(30, resize=36), root=tmp_path)[0]
    assert distance(sample["x"], centre(converted, (30, 30), 36)) < 1


def test_some_channels_of_a_mode_with_alpha_are_not_weighted(tmp_path, any_filter):
    photo(40, 40).convert("RGBA").save(tmp_path / "a.png")
    sample = ld.dataset(x=ld.image("a.png", "RGBA")[..., :2].center_crop(9, resize=9), root=tmp_path)[0]
    assert distance(sample["x"], np.asarray(photo(40, 40).resize((9, 9), BILINEAR))[..., :2]) < 1


def test_reordered_channels_are_not_taken_for_alpha(tmp_path):
    Image.new("RGBA", (20, 20), (0, 200, 100, 255)).save(tmp_path / "a.png")
    sample = ld.dataset(x=ld.image("a.png", "RGBA")[..., ::-1].center_crop(8, resize=8), root=tmp_path)[0]
    assert (sample["x"] == (255, 100, 200, 0)).all()


@seeded(150)
@given(*[st.integers(1, 70)] * 4, st.none() | st.integers(1, 70), st.sampled_from(["bilinear", "nearest"]))
def test_any_centre_crop(height, width, rows, columns, resize, filter):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    spans = Draws(0).spans(CenterCrop((rows, columns), resize, filter), height, width)
    expected = centre(Image.fromarray(pixels), (rows, columns), resize, NEAREST if filter == "nearest" else BILINEAR)
    errors = resampling.resample(pixels, *spans, filter).astype(int) - np.asarray(expected)
    assert np.abs(errors).max() <= (0 if filter == "nearest" else 1)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("height", [400, 401])
def test_a_large_photo_is_turned_before_it_is_cropped(tmp_path, orientation, height):
    (exif := Image.Exif())[0x0112] = orientation
    photo(height, 604).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as stored:
        upright = ImageOps.exif_transpose(stored)
    sample = ld.dataset(x=ld.image("a.jpg", exif=True).center_crop(10, resize=12), root=tmp_path)[0]
    assert distance(sample["x"], centre(upright, (10, 10), 12)) < 1


def torchvision_box(height, width):
    """The procedure that torchvision documents for `RandomResizedCrop`."""
    for _ in range(10):
        area = height * width * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            return random.randint(0, height - rows), random.randint(0, width - columns), rows, columns
    rows, columns = min(height, round(width / (3 / 4))), min(width, round(height * 4 / 3))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


@pytest.mark.parametrize(("height", "width"), [(375, 500), (500, 333), (100, 900)])
def test_boxes_are_distributed_as_torchvisions(height, width):
    def features(boxes):
        top, left, rows, columns = np.array(boxes).T
        return np.sort([top, left, rows * columns, columns / rows, top * left, top * rows])

    random.seed(0)
    spans = [Draws(draw).spans(USUAL, height, width) for draw in range(8000)]
    ours = features([(r.start, c.start, r.stop - r.start, c.stop - c.start) for r, c in spans])
    for one, other in zip(ours, features([torchvision_box(height, width) for _ in spans]), strict=True):
        gap = np.abs(one.searchsorted(one, "right") - other.searchsorted(one, "right")).max() / len(one)
        assert gap < 0.031  # Kolmogorov and Smirnov's limit, at one in a thousand


def test_the_draws_never_change(tmp_path):
    assert list(boxes(tmp_path, 375, 500, 3)) == [(30, 28, 447, 369), (4, 59, 327, 358), (57, 0, 470, 335)]
    for number in range(16):
        save_places(tmp_path / f"sample_{number:02}.tif", 30, 40)
    places = ld.image("sample_{n}.tif", None)
    data = ld.dataset(crop=places.random_resized_crop(1), flip=places.random_flip()[0, 0], root=tmp_path)
    second = epochs(data, 2)[1]
    centres = [693, 545, 621, 567, 743, 791, 581, 339, 455, 810, 574, 502, 615, 390, 749, 651]
    assert second["crop"].ravel().tolist() == centres
    assert second["flip"].ravel().nonzero()[0].tolist() == [0, 1, 2, 5, 8, 9]


@pytest.mark.parametrize(("p", "least", "most"), [(0, 0, 0), (0.2, 55, 105), (1, 400, 400)])
def test_the_share_that_is_flipped(tmp_path, p, least, most):
    save_places(tmp_path / "a.tif", 1, 2)
    data = ld.dataset(x=ld.image("{name}", None).random_flip(p), table={"name": ["a.tif"] * 400}, root=tmp_path)
    assert least <= epochs(data, batch_size=100)[0]["x"][:, 0, 0].sum() <= most


@pytest.fixture
def segmented(tmp_path):
    """Pictures of several sizes whose brightness follows their masks' classes. Some masks have half the resolution."""
    for number in range(12):
        classes = np.random.default_rng(number).choice(np.array([0, 7, 21], np.uint8), (3 + number % 3, 4))
        for name, cell, factor in [(f"{number}.jpg", 200, 10), (f"{number}.png", 100 * (1 + number % 2), 1)]:
            Image.fromarray(factor * classes.repeat(cell, 0).repeat(cell, 1)).save(tmp_path / name)
    x, y = (f.random_resized_crop(48).random_flip() for f in (ld.image("{n}.jpg"), ld.image("{n}.png", "P")))
    return ld.dataset(x=x.channels_first(), y=y[..., 0], n=ld.column("n", dtype=int), root=tmp_path)


def test_a_mask_stays_on_its_image_and_gains_no_values(segmented):
    for epoch in epochs(segmented, 4):
        assert (epoch["x"].shape, epoch["y"].shape) == ((12, 3, 48, 48), (12, 48, 48))
        assert set(np.unique(epoch["y"])) == {0, 7, 21}
        around = np.lib.stride_tricks.sliding_window_view(epoch["y"], (3, 3), axis=(1, 2))
        is_inside = np.ptp(around, axis=(3, 4)) == 0  # of a class: the picture blends at its edges
        errors = np.abs(epoch["x"][:, 0] - 10 * epoch["y"].astype(int))[:, 1:-1, 1:-1]
        assert is_inside.mean() > 0.8 and errors[is_inside].max() < 10


def test_a_sample_depends_on_the_seed_and_the_epoch_alone(segmented, address):
    first, second = epochs(segmented, 2)
    assert not any(map(np.array_equal, first["x"], second["x"]))
    assert not np.array_equal(epochs(segmented, seed=4)[0]["x"], first["x"])
    served = {"address": address, "num_workers": None}
    ranks = [{"shuffle": True, "rank": rank, "world_size": 2, **served} for rank in range(2)]
    for options in [{"batch_size": 5, **served}, {"num_workers": 2, "transform": dict}, *ranks]:
        for expected, epoch in zip([first, second], epochs(segmented, 2, **options), strict=True):
            for name in ("x", "y"):
                np.testing.assert_array_equal(epoch[name], expected[name][epoch["n"]])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_behind_a_wrapper_gets_each_epochs_draws(segmented, workers):
    class Wrapper:
        def __len__(self):
            return len(segmented)

        def __getitem__(self, index):
            return segmented[index]

    outside = segmented[5]["x"]
    for wrapped, direct in zip(epochs(Wrapper(), 2, num_workers=workers), epochs(segmented, 2), strict=True):
        np.testing.assert_array_equal(wrapped["x"], direct["x"])
    np.testing.assert_array_equal([outside, segmented[5]["x"]], [epochs(segmented, seed=0)[0]["x"][5]] * 2)


@pytest.mark.torch
def test_dataloaders_workers_warn_that_the_draws_stand_still(segmented):
    from torch.utils.data import DataLoader

    with pytest.raises(RuntimeWarning, match="same in every epoch"):  # as this module turns warnings into errors
        list(DataLoader(segmented, 12, num_workers=1))


@pytest.mark.parametrize(
    ("size", "declare", "words"),
    [
        ((20, 15), lambda mask: mask.random_resized_crop(4).random_flip(), None),
        ((40, 30), lambda mask: mask.random_resized_crop(8), "crops and flips differ"),
        ((40, 30), lambda mask: mask.random_resized_crop(8, scale=(0.5, 1)).random_flip(), "crops and flips differ"),
        ((40, 30), lambda mask: mask, "crops and flips differ"),
        ((30, 40), lambda mask: mask.random_resized_crop(8).random_flip(), "a.png has other proportions"),
    ],
)
def test_a_mask_that_would_leave_its_image_draws_a_warning(tmp_path, caplog, size, declare, words):
    Image.new("RGB", (40, 30)).save(tmp_path / "a.jpg")
    Image.new("P", size).save(tmp_path / "a.png")
    x = ld.image("a.jpg").random_resized_crop(8).random_flip()
    assert len(ld.dataset(x=x, y=declare(ld.image("a.png", "P")), root=tmp_path)) == 1
    assert words in caplog.text if words else not caplog.text


def test_a_flip_and_a_random_crop_may_come_in_either_order():
    image = ld.image("a.jpg")
    assert (
        image.channels_first().random_flip().random_resized_crop(8)
        == image.random_resized_crop(8).random_flip().channels_first()
    )


def test_a_resumed_run_gets_the_same_crops(segmented, address):
    options = {"shuffle": True, "framework": "numpy", "output": "x", "address": address}
    with ld.Loader(segmented, 4, **options) as loader, ld.Loader(segmented, 4, **options) as resumed:
        list(loader)
        next(batches := iter(loader))
        resumed.load_state_dict(loader.state_dict())
        np.testing.assert_array_equal(list(resumed), list(batches))


def test_operations_chain_with_the_others(tmp_path, address):
    pictures = [np.asarray(photo(6, 8, seed)) for seed in range(4)]
    for number, pixels in enumerate(pictures):
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    image = ld.image("{n}.png")
    fields = {
        "flipped": (image.random_flip(1), lambda a: a[:, ::-1]),
        "turned_first": (
            image.channels_first().center_crop((2, 4)).random_flip(1),
            lambda a: a[2:4, 5:1:-1].transpose(2, 0, 1),
        ),
        "picked": (image[:4].center_crop(2).channels_first()[1], lambda a: a[1:3, 3:5, 1]),
        "cast": (ld.image("{n}.png", dtype="float32").center_crop(2), lambda a: a[2:4, 3:5].astype(np.float32)),
    }
    data = ld.dataset(**{name: field for name, (field, _) in fields.items()}, root=tmp_path)
    check(data, address, **{name: list(map(cut, pictures)) for name, (_, cut) in fields.items()})

    rows = ld.dataset(x=image.random_flip(1).rows(), root=tmp_path)
    check(rows, address, x=[row[::-1] for pixels in pictures for row in pixels])
    tiles = ld.dataset(x=image.windows(5, stride=5, axis=1, edge="zero").random_flip(1).channels_first(), root=tmp_path)
    padded = [np.pad(pixels, ((0, 0), (0, 2), (0, 0)))[:, at : at + 5] for pixels in pictures for at in (0, 5)]
    masks = [np.ones(5, bool), np.arange(5) >= 2] * 4
    check(tiles, address, x=[tile[:, ::-1].transpose(2, 0, 1) for tile in padded], x_mask=masks)


def test_size_keeps_its_pixels_beside_an_operation(tmp_path, address):
    photo(300, 400).save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as stored:
        expected = np.asarray(stored.resize((30, 20), BILINEAR))
    image = ld.image("a.jpg", size=(20, 30))
    data = ld.dataset(x=image, y=image.channels_first(), root=tmp_path)
    check(data, address, x=[expected], y=[expected.transpose(2, 0, 1)])


def test_an_absent_image_takes_the_crops_shape(tmp_path, address):
    Image.new("RGB", (9, 7), (5, 5, 5)).save(tmp_path / "a.png")
    x = ld.image("{name}.png", missing=0).random_resized_crop(4).channels_first()
    data = ld.dataset(x=x, table={"name": ["a", "b", "a"]}, root=tmp_path)
    check(data, address, x=[np.full((3, 4, 4), value, np.uint8) for value in (5, 0, 5)])


def test_stored_values_of_two_kinds_are_not_forced_into_one_batch(tmp_path, address):
    Image.new("L", (5, 5)).save(tmp_path / "0.png")
    Image.new("RGB", (5, 5)).save(tmp_path / "1.png")
    refused(ld.dataset(x=ld.image("{n}.png", None).center_crop(3), root=tmp_path), address, "1.png", "(3, 3, 3)")


def test_an_index_that_leaves_no_image(tmp_path):
    Image.new("L", (5, 5)).save(tmp_path / "a.png")
    refused(ld.dataset(x=ld.image("a.png")[..., 0].random_flip(), root=tmp_path), None, "a.png", "(5, 5)")


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda x: x.random_resized_crop(0), "at least 1"),
        (lambda x: x.random_resized_crop(10**6), "at most"),
        (lambda x: x.random_resized_crop(22.4), "integer"),
        (lambda x: x.center_crop((3, 8, 8)), r"\(height, width\)"),
        (lambda x: x.center_crop(8, resize=(9, 9)), "resize must be an integer"),
        (lambda x: x.random_resized_crop(8, scale=0.5), r"\(least, most\)"),
        (lambda x: x.random_resized_crop(8, scale=(1, 0.5)), "least <= most"),
        (lambda x: x.random_resized_crop(8, scale=(8, 100)), "no box"),
        (lambda x: x.random_resized_crop(8, ratio=(0, 1)), "no box"),
        (lambda x: x.random_resized_crop(8, ratio=(1, math.inf)), "finite"),
        (lambda x: x.random_flip(50), "from 0 to 1"),
        (lambda x: x.channels_first().channels_first(), "earlier operation"),
        (lambda x: x.channels_first()[:1].random_flip(), "earlier operation"),
        (lambda x: x.rows().random_flip(), "earlier operation"),
        (lambda x: x.random_window(4).center_crop(2), "before a padded window"),
        (lambda x: ld.npy("a.npy").random_flip(), "ld.image"),
        (lambda x: ld.column("a").channels_first(), "ld.image"),
    ],
)
def test_mistakes_are_refused_when_declared(declare, words):
    with pytest.raises((TypeError, ValueError), match=words):
        declare(ld.image("a.jpg"))
