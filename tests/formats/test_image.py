import io
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from formats.located import load, mutations, read_located, regions, seeded
from loaderd.errors import DataError
from loaderd.formats.opening import open_source
from loaderd.protocol.declaration import IMAGE_CHANNELS

pytestmark = pytest.mark.filterwarnings("error")

STORED = [
    *(("PNG", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
    *(("JPEG", mode) for mode in ("L", "RGB", "CMYK")),
    ("TIFF", "CMYK"),
    ("WEBP", "RGBA"),
    ("GIF", "P"),
    ("BMP", "RGB"),
]
DEEP_GREY = np.array([[0, 255, 256, 0x8080, 0xFFFF]], np.uint16)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "photo.jpg"  # whatever it holds


def noise(mode="RGB", height=20, width=30):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 4), np.uint8)).convert(mode)


def encoded(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def loaded(path, content, mode="RGB", size=None):
    path.write_bytes(content)
    return load("image", path, mode=mode, size=size)


@seeded(100)
@given(
    stored=st.sampled_from(STORED),
    shape=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    mode=st.sampled_from(sorted(IMAGE_CHANNELS.keys() - {"P"})),
    size=st.none() | st.tuples(st.integers(1, 12), st.integers(1, 12)),
    data=st.data(),
)
def test_equals_pillow(path, stored, shape, mode, size, data):
    format, stored_mode = stored
    path.write_bytes(encoded(noise("RGBA" if "A" in stored_mode else "RGB", *shape).convert(stored_mode), format))
    with Image.open(path) as image:
        expected = np.atleast_3d(image.convert(mode).resize((size or shape)[::-1], Image.Resampling.BILINEAR))
    region = data.draw(regions(expected.shape))
    with closing(open_source("image", str(path), {"mode": mode, "size": size})) as source:
        np.testing.assert_array_equal(read_located(source), expected, strict=True)
        assert source.retained_bytes == 0
        part = read_located(source, (), region)
        np.testing.assert_array_equal(part, expected[region])
        assert source.retained_bytes == (expected.nbytes if part.size < expected.size else 0)
        assert not part.flags.writeable


def test_palette_with_transparency(path):
    image = Image.fromarray(np.array([[0, 2]], np.uint8))
    image.putpalette([255, 0, 0, 0, 255, 0, 0, 0, 255])
    content = encoded(image, "PNG", transparency=bytes([10, 20, 30]))
    assert loaded(path, content, "RGBA").tolist() == [[[255, 0, 0, 10], [0, 0, 255, 30]]]
    assert loaded(path, content, "RGB").tolist() == [[[255, 0, 0], [0, 0, 255]]]
    assert loaded(path, content, "P", size=(1, 4)).tolist() == [[[0], [0], [2], [2]]]


@pytest.mark.parametrize(("format", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("PPM", "<i4")])
def test_16_bit_grey_is_scaled_not_clipped(path, format, dtype):
    content = encoded(Image.fromarray(DEEP_GREY.astype(dtype)), format)
    assert loaded(path, content, "L").ravel().tolist() == [0, 0, 1, 128, 255]
    assert loaded(path, content, "RGB")[0, 3].tolist() == [128] * 3


def test_16_bit_grey_keeps_its_transparent_value(path):
    content = encoded(Image.fromarray(DEEP_GREY), "PNG", transparency=255)
    assert loaded(path, content, "LA")[0, :, 1].tolist() == [255, 0, 255, 255, 255]


def test_exif_orientation_is_not_applied(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn
    np.testing.assert_array_equal(
        loaded(path, encoded(noise(), "JPEG", exif=exif)), loaded(path, encoded(noise(), "JPEG"))
    )


def test_a_cameras_preview_is_not_a_frame(path):
    content = encoded(noise(), "MPO", save_all=True, append_images=[noise(height=4, width=6)])
    np.testing.assert_array_equal(loaded(path, content), loaded(path, encoded(noise(), "JPEG")))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP", "TIFF"])
def test_a_cut_file_is_an_error_every_time(path, format):
    path.write_bytes(encoded(noise(), format)[:-200])
    with closing(open_source("image", str(path), {"mode": "RGB", "size": None})) as source:
        for _ in range(2):
            with pytest.raises(OSError, match="truncated"):
                read_located(source)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, "the file is empty"),
        (b"<!DOCTYPE html><title>Sign in</title>", {}, "it is a web page"),
        (b"not a picture", {}, "Pillow does not recognise its format"),
        (b"P6 100000 100000 255 ", {}, "decompression bomb"),
        (encoded(noise(), "PNG"), {"size": (10**6, 10**6)}, "over the limit"),
        (encoded(noise(), "PNG"), {"mode": "F"}, "cannot be read in mode 'F'. Pass one of L, P"),
        (encoded(noise(), "PNG"), {"mode": "P"}, "it has no palette"),
        (encoded(noise("F"), "TIFF"), {}, "no fixed range"),
        (encoded(noise("I"), "TIFF"), {}, "no fixed range"),
        (encoded(noise(), "GIF", save_all=True, append_images=[noise("L")]), {}, "several frames or pages"),
        (encoded(noise(), "TIFF", save_all=True, append_images=[noise("L")]), {}, "several frames or pages"),
        (encoded(noise(), "EPS"), {}, "it is PostScript"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_explained(path, content, options, message):
    with pytest.raises(DataError, match=message):
        loaded(path, content, **options)


@pytest.mark.filterwarnings("ignore")
@seeded(100)
@given(format=st.sampled_from(["JPEG", "PNG", "WEBP"]), data=st.data())
def test_mutated_bytes_give_pixels_or_a_data_error(path, format, data):
    try:
        assert loaded(path, data.draw(mutations(encoded(noise(), format)))).shape[2] == 3
    except DataError as error:
        assert error.path == str(path)


@pytest.mark.parametrize(("format", "module"), [("image", "PIL"), ("audio", "soundfile")])
def test_a_missing_library_names_its_extra(format, module):
    code = f"import sys, loaderd.formats.registry as r; sys.modules[{module!r}] = None; r.source_type({format!r})"
    assert f"loaderd[{format}]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
