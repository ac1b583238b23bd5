"""The decoder of fields with image operations takes what cameras write, and refuses damage."""

import io
import random

import numpy as np
import pytest
from PIL import Image, ImageFile

import loaderd as ld
from every_route import check, refused
from formats.pictures import photo

START_OF_SCAN, END = b"\xff\xda", b"\xff\xd9"


def jpeg(mode="RGB", seed=0, **options):
    photo(120, 160, seed).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def pillows(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))


def dataset(folder, *contents):
    for number, content in enumerate(contents):
        (folder / f"{number}.jpg").write_bytes(content)
    return ld.dataset(x=ld.image("{n}.jpg").center_crop((120, 160)), root=folder)


QUIRKS = {
    "a trailer": lambda content: content + b"a video may follow",
    "zeros before the end marker": lambda content: content[:-2] + bytes(300) + END,
    "stray bytes between headers": lambda content: content.replace(START_OF_SCAN, b"\0\0\0" + START_OF_SCAN),
    "an unknown JFIF version": lambda content: content.replace(b"JFIF\0\1", b"JFIF\0\2"),
    "a blank spectral range": lambda content: content.replace(b"\x11\0\x3f\0", b"\x11\0\0\0"),
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_harmless_quirks_read_like_a_clean_file(tmp_path, quirk):
    odd = QUIRKS[quirk](clean := jpeg())
    assert odd != clean
    check(dataset(tmp_path, clean, odd), None, x=[pillows(clean)] * 2)
    first, second = ld.dataset(x=ld.image("{n}.jpg").center_crop(12, resize=12), root=tmp_path)
    assert np.abs(first["x"].astype(int) - second["x"]).mean() < 1


DAMAGE = {
    "empty": lambda content: b"",
    "cut in the header": lambda content: content[:100],
    "cut in the pixels": lambda content: content[: len(content) // 2],
    "cut and closed": lambda content: content[: len(content) // 2] + END,
    "with a part lost": lambda content: content[:1500] + content[2200:],
    "with a part twice": lambda content: content[:2200] + content[1500:],
    "filled up with zeros": lambda content: content[:1500] + bytes(20_000) + END,
    "never filled": lambda content: content[:1500] + bytes(200_000),
    "followed by text": lambda content: content[:1500] + b"<p>Not found</p>" * 10_000,
    "with a hole of zeros": lambda content: content[:1500] + bytes(512) + content[2012:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"mode": "CMYK"}], ids=str)
def test_damage_is_an_error_that_names_the_file(tmp_path, damage, options):
    refused(dataset(tmp_path, jpeg(), DAMAGE[damage](jpeg(**options))), None, "1.jpg")


def test_damage_behind_a_harmless_quirk_is_still_found(tmp_path):
    for quirk in QUIRKS.values():
        refused(dataset(tmp_path, jpeg(), quirk(DAMAGE["with a part lost"](jpeg()))), None, "1.jpg")


def test_skipping_passes_over_damaged_files_in_every_epoch(tmp_path, address):
    sound = [jpeg(seed=seed) for seed in range(len(DAMAGE))]
    mixed = (each for content, harm in zip(sound, DAMAGE.values(), strict=True) for each in (harm(content), content))
    with ld.Loader(
        dataset(tmp_path, *mixed), 4, on_error="skip", output="x", framework="numpy", address=address
    ) as run:
        for _ in range(2):
            np.testing.assert_array_equal(np.concatenate(list(run)), list(map(pillows, sound)))


@pytest.mark.parametrize("damage", ["cut in the pixels", "with a part lost"])
def test_pillows_setting_lets_damage_through(tmp_path, address, monkeypatch, damage):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    check(dataset(tmp_path, content := DAMAGE[damage](jpeg())), address, x=[pillows(content)])


def test_pillows_limit_on_pixels_holds(tmp_path, address, monkeypatch):
    data = dataset(tmp_path, jpeg())
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    refused(data, address, "0.jpg", "MAX_IMAGE_PIXELS")


def test_any_changed_byte_gives_pixels_or_an_error(tmp_path):
    clean, rng, outcomes = jpeg(), random.Random(0), set()
    (path := tmp_path / "a.jpg").write_bytes(clean)
    len(data := ld.dataset(x=ld.image("a.jpg").center_crop(8, resize=8), root=tmp_path))
    for _ in range(300):
        content = bytearray(clean)
        content[rng.randrange(700)] = rng.choice([0, 1, 255, rng.randrange(256)])
        path.write_bytes(content)
        try:
            outcomes.add(data[0]["x"].shape)
        except ld.DataError as error:
            outcomes.add(error.path)
    assert outcomes == {(8, 8, 3), str(path)}
