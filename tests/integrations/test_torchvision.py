"""A torchvision transform gives what it gives on Pillow's image of the file, or fails with the remedy."""

import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from PIL import Image

import loaderd as ld
from differential import assert_same

# This module describes the compiled detection operators, and fails unless torch is a build for CUDA, as they are.
sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")

from torchvision import models, transforms as v1, tv_tensors  # noqa: E402, I001
from torchvision.transforms import v2  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")
COUNT, HEIGHT, WIDTH = 3, 12, 20
MEAN, STD = [0.4, 0.5, 0.6], [0.1, 0.2, 0.3]
FLIP, TO_FLOAT = v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32, scale=True)
both_orders = pytest.mark.parametrize("first", [False, True], ids=["channels last", "channels first"])


class Negate(v2.Transform):
    def transform(self, image, parameters):
        return v2.functional.invert(image)


@pytest.fixture
def root(tmp_path):
    """Pictures, with masks of the classes 0 and 9 that say where their red is bright, and 16-bit depths."""
    for n in range(COUNT):
        pixels = np.random.default_rng(n).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"x_{n}.png")
        Image.fromarray(classes := np.uint8(9) * (pixels[..., 0] > 127)).save(tmp_path / f"mask_{n}.png")
        Image.fromarray(pixels[..., 0] * np.uint16(200)).save(tmp_path / f"depth_{n}.png")
        np.savez(tmp_path / f"{n}.npz", pixels=pixels, classes=classes, tags=np.arange(4, dtype=np.uint8))
    return tmp_path


def image(name="x", first=False, **keywords):
    field = ld.image(f"{name}_{{n}}.png", **keywords)
    return field.channels_first() if first else field


def batch_of(root, transform, fields, **keywords):
    with ld.Loader(
        ld.dataset(**fields, root=root), COUNT, transform=transform, **{"num_workers": 0} | keywords
    ) as loader:
        (batch,) = loader
    return batch


def direct(root, *steps, name="x"):
    results = [v1.Compose(steps)(Image.open(root / f"{name}_{n}.png")) for n in range(COUNT)]
    return torch.stack(results)


@both_orders
@pytest.mark.parametrize("is_by_field", [True, False])
@pytest.mark.parametrize(
    ("before", "pipeline"),
    [
        ([], v1.Compose([v1.Resize(6), v1.CenterCrop((4, 7)), v1.ToTensor(), v1.Normalize(MEAN, STD)])),
        ([], v1.ToTensor()),
        ([], v1.Compose([v1.Grayscale(), v1.PILToTensor()])),
        ([np.array], v1.Compose([v1.ToPILImage(), v1.Resize(6), v1.ToTensor()])),
        ([v1.PILToTensor()], torch.nn.Sequential(v1.Resize(6), v1.ConvertImageDtype(torch.float32))),
        ([], v2.Compose([v2.ToImage(), v2.Resize(6), TO_FLOAT, v2.Normalize(MEAN, STD)])),
        ([], v2.Compose([v2.Resize(6), v2.RandomApply([FLIP], 1), v2.ToImage(), TO_FLOAT])),
        ([], v2.Compose([Negate(), v2.ToTensor()])),
        ([], v2.Compose([v2.Identity(), FLIP, v2.PILToTensor(), v2.Lambda(lambda x: x + 1, torch.Tensor)])),
        ([v1.PILToTensor()], v2.Compose([v2.Resize(6), TO_FLOAT])),
        ([], models.ResNet18_Weights.DEFAULT.transforms(crop_size=4, resize_size=6)),
    ],
)
def test_the_usual_pipelines(root, before, pipeline, is_by_field, first):
    fields = {"x": image(first=first), "tags": ld.npz("{n}.npz", "tags")}
    if not is_by_field and "Lambda" in repr(pipeline):
        del fields["tags"]
    batch = batch_of(root, {"x": pipeline} if is_by_field else pipeline, fields)
    assert_same(batch.pop("x"), direct(root, *before, pipeline))
    assert all(tags.tolist() == [[0, 1, 2, 3]] * COUNT for tags in batch.values())


@both_orders
@pytest.mark.parametrize("library", [v1, v2])
@pytest.mark.parametrize(
    ("name", "keywords"),
    [("x", {}), ("x", {"dtype": "uint8"}), *(("x", {"mode": m}) for m in ("L", "CMYK")), ("depth", {"mode": None})],
)
def test_a_field_keeps_its_axes_and_type_unless_the_pipeline_makes_tensors(root, library, name, keywords, first):
    fields, crop = {"x": image(name, first, **keywords)}, library.CenterCrop((4, 6))
    plain = batch_of(root, None, fields)["x"]
    for transform in (crop, {"x": crop}):
        assert_same(batch_of(root, transform, fields)["x"], plain[..., 4:8, 7:13] if first else plain[:, 4:8, 7:13])


def test_several_crops_and_missing_pictures(root):
    fields = {"x": image(), "y": image("depth", mode=None, dtype="int32", missing=None)}
    (root / "depth_1.png").unlink()
    batch = batch_of(root, {"x": v1.FiveCrop(2), "y": FLIP}, fields)
    assert [crops.shape for crops in batch["x"]] == [(COUNT, 2, 2, 3)] * 5
    assert [depth is None for depth in batch["y"]] == [False, True, False]


@both_orders
@pytest.mark.parametrize("start", [[], [v2.ToImage()]])
def test_a_mask_stays_on_its_image(root, start, first):
    fields = {"x": image(first=first), "mask": image("mask", first, mode="P")}
    types = v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True)
    batch = batch_of(root, v2.Compose([*start, v2.RandomCrop(5), v2.RandomHorizontalFlip(), types]), fields)
    assert_same(batch["mask"], 9 * (batch["x"][:, :1] > 0.5))
    for transform in (v2.Compose([*start, v2.Resize(7)]), {"mask": v2.Resize(7)}):
        assert batch_of(root, transform, fields)["mask"].unique().tolist() == [0, 9]


def test_draws_do_not_depend_on_the_workers(root):
    transform = {"x": v2.Compose([v2.RandomResizedCrop(5), v2.ColorJitter(0.5), v2.ToImage()])}
    one, same, other = (
        batch_of(root, transform, {"x": image()}, seed=seed, num_workers=workers)["x"]
        for seed, workers in [(1, 0), (1, 2), (2, 0)]
    )
    assert torch.equal(one, same)
    assert not torch.equal(one, other)


def test_what_is_written_for_arrays_still_gets_them(root):
    def red(sample):
        return {"x": torch.from_numpy(sample["x"][None, ..., 0])}

    expected = direct(root, FLIP, v1.PILToTensor())
    assert_same(batch_of(root, v1.Compose([red, FLIP]), {"x": image()})["x"], expected[:, :1])
    batch = batch_of(root, v2.Compose([v2.ToImage(), FLIP]), {"x": image(), "y": ld.npz("{n}.npz", "pixels")})
    assert_same(batch, {"x": expected, "y": expected})


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ({"pixels": FLIP}, r"RandomHorizontalFlip does not work on a NumPy array.*\(12, 20, 3\).*v2.ToImage"),
        ({"pixels": v1.RandomVerticalFlip(0)}, "RandomVerticalFlip does not work on a NumPy array"),
        ({"x": lambda x: Negate()(x)}, "Negate does not work on a NumPy array"),
        (lambda sample: FLIP(sample), "does not work on a NumPy array"),
        (v2.Compose([dict, FLIP]), "does not work on a NumPy array"),
        ({"x": lambda x: v2.ToImage()(x)}, "the field 'x' has its channels first"),
        ({"x": v2.Compose([lambda x: x, TO_FLOAT])}, "ToDtype does not work on a Pillow image"),
        (FLIP, "the field 'pixels' is as large as the image"),
    ],
)
def test_an_ignored_or_misread_array_is_an_error_that_is_not_skipped(root, transform, message, workers):
    fields = {"x": image(first=True), "pixels": ld.npz("{n}.npz", "pixels")}
    with pytest.raises(TypeError, match=message):
        batch_of(root, transform, fields, on_error="skip", num_workers=workers)
    assert FLIP(array := np.zeros((2, 2))) is array  # outside the loader, torchvision is as it was


@pytest.mark.parametrize(
    ("mode", "transform", "message"),
    [
        ("P", v1.Resize(4), r"Resize takes one image, but a sample has \['x', 'mask'\]"),
        ("P", {"mask": v2.Compose([v2.Resize(4), TO_FLOAT])}, "'mask' holds a palette's indices"),
        ("P", {"mask": v2.Compose([v2.ToImage(), v2.Resize(4)])}, "indices, which torchvision would blend"),
        ("P", {"mask": v1.Compose([v1.Resize(4), v1.ToTensor()])}, "ToTensor would scale.*Use PILToTensor"),
        ("P", {"mask": v2.Compose([v2.ToImage(), TO_FLOAT])}, "ToDtype would scale"),
        (None, FLIP, "'mask' has mode=None"),
    ],
)
def test_what_would_need_a_guess_is_refused_at_once(root, mode, transform, message):
    with pytest.raises(TypeError, match=message):
        ld.Loader(ld.dataset(x=image(), mask=image("mask", mode=mode), root=root), transform=transform)


@pytest.mark.parametrize("transform", [v2.ColorJitter(0.5), v1.ToTensor(), {"x": v2.Compose([v2.ToImage(), TO_FLOAT])}])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_bytes_in_a_wider_type_are_refused(root, transform, dtype):
    with pytest.raises(TypeError, match=r"'x' has a dtype= .* Leave out dtype="):
        ld.Loader(ld.dataset(x=image(dtype=dtype), root=root), transform=transform)


def test_a_sample_pipeline_that_converts_floats_itself_keeps_working(root):
    pipeline = v2.Compose([v2.ToImage(), v2.Normalize([0] * 3, [255] * 3)])
    batch = batch_of(root, pipeline, {"x": image(dtype="float32")})
    assert_same(batch["x"], batch_of(root, None, {"x": image(dtype="float32").channels_first()})["x"] / 255)


@pytest.mark.parametrize("flattened", [lambda f: f[..., 0], lambda f: f[:, :, 0], lambda f: f.channels_first()[0]])
def test_a_mask_may_have_no_axis_for_channels(root, flattened):
    fields = {"x": image(), "mask": flattened(image("mask", mode="P", dtype="int64"))}
    moves = [v2.RandomCrop(5), v2.RandomHorizontalFlip()]
    batch = batch_of(root, v2.Compose(moves), fields)
    assert_same(batch["mask"], 9 * (batch["x"][..., 0] > 127))
    batch = batch_of(root, v2.Compose([v2.ToImage(), *moves]), fields)
    assert_same(batch["mask"], 9 * (batch["x"][:, 0] > 127))
    with pytest.raises(TypeError, match=r"would blend.*Leave out the field's dtype="):
        batch_of(root, {"mask": v2.Resize(7)}, fields)
    fields = {"mask": flattened(image("mask", mode="P"))}
    nearest = v1.Resize(7, v1.InterpolationMode.NEAREST)
    expected = direct(root, nearest, v1.PILToTensor(), name="mask")
    assert_same(batch_of(root, {"mask": v2.Resize(7)}, fields)["mask"], expected[:, 0])
    assert_same(batch_of(root, {"mask": v1.Compose([nearest, v1.PILToTensor()])}, fields)["mask"], expected)
    assert batch_of(root, {"mask": v2.Compose([v2.ToImage(), nearest])}, fields)["mask"].unique().tolist() == [0, 9]
