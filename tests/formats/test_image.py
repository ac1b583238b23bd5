import io
import re
import subprocess
import sys
from contextlib import closing
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, TiffImagePlugin

import loaderd as ld
from every_route import check
from formats.located import load, mutations, read_located, regions, seeded
from formats.pictures import EXTRA_SAMPLES, PHOTOMETRIC, chunk, png, tiff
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


def loaded(path, content, mode="RGB", size=None, **options):
    path.write_bytes(content)
    return load("image", path, mode=mode, size=size, **options)


def warned(path, **options):
    with closing(open_source("image", str(path), options)) as source:
        read_located(source)
        return " ".join(source.warnings.values())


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


def oriented(format, orientation, mode="RGB"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(noise(mode), format, exif=exif.tobytes())


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_turns_every_format_or_none(path, format, orientation):
    content, stored = oriented(format, orientation), loaded(path, encoded(noise(), format))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    for mode in ("RGB", None):
        np.testing.assert_array_equal(loaded(path, content, mode, exif=True), upright)
        np.testing.assert_array_equal(loaded(path, content, mode, exif=False), stored)
    resized = upright.resize((7, 5), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(loaded(path, content, size=(5, 7), exif=True), resized)
    np.testing.assert_array_equal(loaded(path, content), upright if format == "TIFF" else stored)
    assert ("exif=True" in warned(path)) == (2 <= orientation <= 8)
    assert not warned(path, exif=True) and not warned(path, exif=False)


def test_an_orientation_elsewhere_in_a_png(path):
    exif, plain = Image.open(io.BytesIO(oriented("PNG", 6))).info["exif"], encoded(noise(), "PNG")
    for content in (
        plain[:-12] + chunk(b"eXIf", exif[6:]) + plain[-12:],  # after the pixels
        plain[:33] + chunk(b"tEXt", b'XML:com.adobe.xmp\0<a tiff:Orientation="6"/>') + plain[33:],
        plain[:33] + chunk(b"tEXt", b"Raw profile type exif\0\nexif\n32\n" + exif.hex().encode()) + plain[33:],
    ):
        np.testing.assert_array_equal(loaded(path, content, exif=True), np.rot90(noise(), -1))
        assert "orientation 6" in warned(path)


def test_flawed_exif_is_passed_over(path):
    content = encoded(noise(), "JPEG", dpi=(72, 72), exif=b"Exif\0\0II*\0\xff\0\0\0")
    np.testing.assert_array_equal(loaded(path, content, exif=True), loaded(path, encoded(noise(), "JPEG")))


def numbers(dtype, channels=1, maximum=None):
    """Random values of the whole range, as (height, width, channels)."""
    dtype, generator = np.dtype(dtype), np.random.default_rng(0)
    if dtype.kind == "f":
        return generator.normal(size=(5, 8, channels)).astype(dtype)
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return generator.integers(least, maximum or most, (5, 8, channels), endpoint=True).astype(dtype)


def stored_cases():
    for channels in (1, 2, 3, 4):
        for dtype in ("u1", "u2"):
            yield f"PNG {dtype} x {channels}", (values := numbers(dtype, channels)), png(values)
    for bits in (1, 2, 4):
        yield f"PNG of {bits} bits", (values := numbers(bool if bits == 1 else "u1", 1, 2**bits - 1)), png(values, bits)
    for maximum, channels in product((20, 255, 1000, 65535), (1, 3)):
        values = numbers(np.min_scalar_type(maximum), channels, maximum)
        header = b"P%d 8 5 %d\n" % (5 if channels == 1 else 6, maximum)
        yield f"PPM to {maximum} x {channels}", values, header + values.astype(values.dtype.newbyteorder(">")).tobytes()
    kinds = [*((dtype, 1) for dtype in ("u1", "i1", "u2", "i2", "i4", "f4")), ("u1", 3), ("u2", 3), ("u2", 4)]
    for (dtype, channels), order, deflated, planar in product(kinds, "<>", (False, True), (False, True)):
        if not (planar and dtype == "u2" and channels > 1):
            content = tiff(values := numbers(dtype, channels), order, deflated, planar)
            yield f"TIFF {order}{dtype} x {channels} {deflated=} {planar=}", values, content
    yield "TIFF u4", numbers("u4"), tiff(numbers("u4"))
    for dtype in ("u1", "u2"):
        yield f"TIFF {dtype} with white zero", numbers(dtype), tiff(numbers(dtype), tags={PHOTOMETRIC: [0]})
    for format in ("PNG", "GIF", "BMP", "TIFF"):
        yield f"{format} palette", np.atleast_3d(noise("P")), encoded(noise("P"), format, optimize=False)
    yield "JPEG 2000", numbers("u2"), encoded(Image.fromarray(numbers("u2")[..., 0]), "JPEG2000")


def test_mode_none_gives_the_stored_values(path):
    for name, values, content in stored_cases():
        assert (value := loaded(path, content, None)).tobytes() == values.tobytes(), name
        assert (value.dtype, value.shape) == (values.dtype, values.shape), name
        doubled = loaded(path, content, None, (2 * len(values), 3 * values.shape[1]))
        np.testing.assert_array_equal(doubled, values.repeat(2, 0).repeat(3, 1), name, strict=True)
        assert not warned(path, mode=None), name


def test_masks_of_any_depth_are_resized_alike(path):
    classes = np.arange(30, dtype="u1").reshape(1, 30, 1)
    for width in range(1, 40):
        expected = loaded(path, png(classes), "P", (1, width))
        np.testing.assert_array_equal(loaded(path, png(classes.astype("u2")), None, (1, width)), expected)


@pytest.mark.parametrize("deflated", [False, True])
def test_tiff_planes_and_white_zero_look_right_in_8_bits(path, deflated):
    colour, grey = numbers("u2", 3), numbers("u2")
    np.testing.assert_array_equal(loaded(path, tiff(colour, "<", deflated, planar=True)), colour >> 8)
    white_zero = tiff(grey, "<", deflated, tags={PHOTOMETRIC: [0]})
    np.testing.assert_array_equal(loaded(path, white_zero, "L"), 255 - (grey >> 8))


INFRARED = tiff(numbers("u1", 4), tags={EXTRA_SAMPLES: [0]})


@pytest.mark.parametrize(
    ("content", "mode", "message"),
    [
        (png(numbers("u2")), "L", "16-bit values.*Pass mode=None"),
        (png(numbers("u2", 3)), "RGB", "16-bit values.*Pass mode=None"),
        (tiff(numbers("u2", 3)), "RGB", "16-bit values.*Pass mode=None"),
        (b"P5 1 1 4095 ab", "L", "12-bit values.*Pass mode=None"),
        (b"P5 1 1 20 \7", "L", "0 to 20 are stretched.*Pass mode=None"),
        (png(numbers("u1", 1, 15), 4), "P", "0 to 15 are stretched.*Pass mode=None"),
        (tiff(numbers("i1")), "L", "signed values.*Pass mode=None"),
        (tiff(numbers("u1"), tags={PHOTOMETRIC: [0]}), "P", "zero is white.*Pass mode=None"),
        (encoded(noise("P"), "PNG"), "L", "not their indices. Pass mode='P'"),
        (encoded(noise("P"), "BMP"), "L", "not their indices. Pass mode='P'"),
        (INFRARED, "RGB", "1 further band"),
        (encoded(noise("P"), "PNG"), "RGB", "^$"),
        (encoded(noise("L").convert("P"), "PNG"), "L", "^$"),
        *((encoded(noise(mode), format), "RGB", "^$") for format, mode in STORED),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_8_bit_mode_warns_only_where_it_changes_the_numbers(path, content, mode, message):
    path.write_bytes(content)
    assert re.search(message, warned(path, mode=mode))


def test_depth_maps_through_a_loader(tmp_path, address):
    depths = [numbers("u2") // (number + 1) for number in range(4)]
    for number, depth in enumerate(depths):
        (tmp_path / f"{number}.png").write_bytes(png(depth))
    check(ld.dataset(x=ld.image("{n}.png", mode=None), root=tmp_path), address, x=depths)
    in_8_bits = ld.dataset(x=ld.image("{n}.png"), root=tmp_path)
    loader = ld.Loader(in_8_bits, framework="numpy", address=address)
    with loader, pytest.warns(RuntimeWarning, match="mode=None") as caught:
        assert len(list(loader)) == 4
    assert len(caught) == 1


def paged(*pages, **options):
    """A TIFF file of noise with these further pages, each a subfile type and a height."""
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for kind, height in ((0, 20), *pages):
            noise(height=height).save(writer, "TIFF", tiffinfo={254: kind}, **options)
            writer.newFrame()
        return file.getvalue()


@pytest.mark.parametrize("compression", ["raw", "tiff_adobe_deflate"])
def test_a_tiffs_overviews_are_not_pages(path, compression):
    np.testing.assert_array_equal(loaded(path, paged((1, 10), (1, 5), compression=compression)), noise())
    for pages in ([(0, 10)], [(1, 10), (0, 20)], [(1, 20)]):
        with pytest.raises(DataError, match="several frames or pages"):
            loaded(path, paged(*pages, compression=compression))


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
        (b"\1 not a picture", {}, "Pillow does not recognise its format"),
        (b"P6 100000 100000 255 ", {}, "decompression bomb"),
        (encoded(noise(), "PNG"), {"size": (10**6, 10**6)}, "over the limit"),
        (encoded(noise(), "PNG"), {"mode": "F"}, "cannot be read in mode 'F'. Pass one of L, P"),
        (encoded(noise(), "PNG"), {"mode": "P"}, "it has no palette"),
        (encoded(noise("F"), "TIFF"), {}, "no fixed range.*Pass mode=None"),
        (tiff(numbers("f8")), {"mode": None}, "1 band.* of 64-bit floating-point .* Read it with tifffile"),
        (tiff(numbers("u2", 5)), {}, "5 band.* of 16-bit unsigned .* Read it with tifffile"),
        (tiff(numbers("u2", 5))[:-9], {}, "damaged or truncated"),
        (tiff(numbers("u2", 3), planar=True), {"mode": None}, "cuts its 16-bit planes to 8 bits"),
        (tiff(numbers("u1", 2), planar=True), {}, "a plane for each band"),
        (INFRARED, {"mode": None}, "only some of its 4 bands"),
        (tiff(numbers("u1", 4), tags={EXTRA_SAMPLES: [1]}), {"mode": None}, "divides its colours by their alpha"),
        (tiff(numbers("u1", 3), tags={254: [1], 330: [8]}), {}, "only its preview"),
        (tiff(numbers("u1"), tags={32997: [2]}), {}, "a stack of images"),
        (b"P3 1 1 1000 1 2 3", {"mode": None}, "cuts colour that is stored as text"),
        (encoded(noise(), "SGI", bpc=2), {"mode": None}, "cuts its 16 bits to 8"),
        (encoded(noise(), "DDS"), {"mode": None}, "may rescale the values of DDS files"),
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
