"""Still images as (height, width, channels): uint8 in one of Pillow's modes, or the stored values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from loaderd.arrays.layout import Layout, Region
from loaderd.formats.diagnosis import UnknownFormat
from loaderd.formats.file_kinds import WITH_PLUGIN
from loaderd.formats.image import jpeg, tiff
from loaderd.formats.image.orientation import INVERSES, SIDEWAYS, TURNS, orientation_of
from loaderd.formats.image.samples import as_decoded, samples_of, stored_values
from loaderd.formats.image.settings import applied
from loaderd.formats.source import REDUCTIONS, Source, Stored
from loaderd.formats.watched_reads import WatchedReads
from loaderd.protocol.declaration import IMAGE_CHANNELS, TURBO_OPTION, Key
from loaderd.protocol.pillow_settings import PLUGINS_OPTION, SETTINGS_OPTION
from loaderd.storage.file import open_stream

_UINT8 = np.dtype(np.uint8)
_PILLOW_PIXEL_BYTES = 4  # it pads pixels of two or three channels
# Their further frames are a camera's previews and a picture's layers: the first is the whole picture.
_STILL_FORMATS = ("MPO", "PSD")
_JPEG_FORMATS = ("JPEG", "MPO")
_LIMITS = {
    "decompression bomb": "Image.MAX_IMAGE_PIXELS",
    "decompressed data too large": "PngImagePlugin.MAX_TEXT_CHUNK",
    "max_text_memory": "PngImagePlugin.MAX_TEXT_MEMORY",
}
_STORED_VALUES = "Pass mode=None for the stored values"


class ImageSource(Source):
    """One image, converted to the field's `mode`, turned as its `exif` says, and resized to its `size`.

    Its content decides the format, not its name. `stored_mode` is Pillow's mode of the file itself.
    """

    scanned = False

    def open(self) -> None:
        self._mode: str | None = self.options.get("mode", "RGB")
        if self._mode is not None and self._mode not in IMAGE_CHANNELS:
            raise self.error(f"it cannot be read in mode {self._mode!r}", f"Pass one of {', '.join(IMAGE_CHANNELS)}")
        self._reads, self._settings = WatchedReads(self.file), self.options.get(SETTINGS_OPTION, {})
        self._is_turbo, size = bool(self.options.get(TURBO_OPTION)), self.options.get("size")
        self._turn: Image.Transpose | None = None
        self._retained: np.ndarray | None = None
        self._unread, self._is_tiff = None, False
        with self._reads, applied(self._settings):
            height, width = self._open_plain_jpeg() or self._open_with_pillow()
        channels = IMAGE_CHANNELS[self._mode] if self._mode else self._samples.channels
        self._layout = Layout(_UINT8 if self._mode else self._samples.dtype, (*(size or (height, width)), channels))
        self.max_reduction = self._max_reduction()

    def locate(self, key: Key) -> Stored:
        return Stored(self._layout)

    def read(self, key: Key, region: Region) -> np.ndarray:
        if self._retained is not None:
            return self._retained[region]
        pixels = self.read_picture(key, 1)
        part = pixels[region]
        if part.size < pixels.size:  # the other parts are likely to be asked for too
            self._retained = pixels
            self.retained_bytes += pixels.nbytes
        return part

    def read_picture(self, key: Key, reduction: int) -> np.ndarray:
        with self._reads, applied(self._settings):
            if self._is_turbo and (decoded := self._decode_jpeg(reduction)) is not None:
                pixels = decoded
            elif self._mode:
                pixels = self._decode(reduction=reduction)
            else:
                pixels = stored_values(self._samples, self._decode)
        pixels.flags.writeable = False
        return pixels

    def _open_plain_jpeg(self) -> tuple[int, int] | None:
        """Describe a JPEG that needs no checks or warnings. Returns its size, or None for any other file."""
        may_be_plain = self._is_turbo and self._mode != "P"
        if not (header := may_be_plain and jpeg.plain_header(self.file.read(0, jpeg.HEAD_BYTES))):
            return None
        mode, height, width = header
        if height * width > (Image.MAX_IMAGE_PIXELS or math.inf):
            return None
        self.stored_mode, self._stored_size, self._samples = mode, (height, width), as_decoded(mode)
        self._check_size()
        return height, width

    def _open_with_pillow(self) -> tuple[int, int]:
        """Describe and check any image. Returns its height and width, after any turn."""
        self._unread = image = self._open_image()
        self.stored_mode, self._stored_size = image.mode, (image.height, image.width)
        self._is_tiff = image.format == "TIFF"
        self._is_turbo &= image.format in _JPEG_FORMATS
        self._samples = tiff.tiff_samples(image) if self._is_tiff else samples_of(image, self.file)
        self._check_supported(image)
        self._warn_of_changes(image)
        self._check_size()
        return self._orient(image)

    def _check_size(self) -> None:
        pixels = max(math.prod(self._stored_size), math.prod(self.options.get("size") or ()))
        self.check_decoded_size(pixels * _PILLOW_PIXEL_BYTES)

    def _max_reduction(self) -> int:
        height, width = self._stored_size
        needs_all = self.options.get("size") or self._mode == "HSV"  # the hue of a mean is not the mean of the hues
        if not self._is_turbo or needs_all or max(height, width) < jpeg.SHORTEST_REDUCED_SIDE:
            return 1
        # A reduced picture ends in partial pixels, which a turn would bring to its start.
        return max(REDUCTIONS) if self._turn is None else math.gcd(max(REDUCTIONS), height, width)

    def _decode_jpeg(self, reduction: int) -> np.ndarray | None:
        """Decode with libjpeg-turbo. Returns None where that is left to Pillow."""
        self._reads.read_into(0, memoryview(content := bytearray(self.file.stat.size)))
        mode = "RGB" if (self.stored_mode, self._mode) == ("L", "RGB") else self.stored_mode
        try:
            # Pillow knows the kinds of CMYK, so this only looks for damage.
            pixels = jpeg.decode(content, mode, *self._stored_size, max(REDUCTIONS) if mode == "CMYK" else reduction)
        except jpeg.Damaged as damage:
            if ImageFile.LOAD_TRUNCATED_IMAGES:
                return None
            remedy = "Replace the file, or set PIL.ImageFile.LOAD_TRUNCATED_IMAGES to take what can be read of it"
            raise self.error(f"it is damaged ({damage})", remedy) from None
        if pixels is None or mode == "CMYK":
            return None
        if self._mode in (mode, None) and self._turn is None and not self.options.get("size"):
            return pixels
        return self._finished(Image.fromarray(pixels[..., 0] if mode == "L" else pixels), reduction)

    def _open_image(self) -> Any:
        try:
            image: Any = Image.open(self._stream())
            if image.format == "TIFF":
                if tiff.needs_libtiff(image):
                    with applied({"TiffImagePlugin.READ_LIBTIFF": True}):
                        image = Image.open(self._stream())
                tiff.mend_byte_order(image)
        except UnidentifiedImageError:
            self._refuse_format()
        except (Image.DecompressionBombError, ValueError) as error:
            self._explain_limit(error)
            raise
        # Pillow knows these by sight, but has no decoder for them or swaps the bytes of their numbers.
        is_stub = isinstance(image, ImageFile.StubImageFile) or image.format == "MPEG"
        if is_stub or (image.format == "FITS" and image.mode != "L"):
            self._refuse_format()
        return image

    def _stream(self) -> Any:
        return open_stream(self._reads.read_into, self.file.stat.size)

    def _explain_limit(self, error: Exception) -> None:
        """Raise an error that names the setting, if one of Pillow's limits has caused this one."""
        if setting := next((setting for words, setting in _LIMITS.items() if words in str(error).lower()), None):
            remedy = f"If the file is sound, raise PIL.{setting} before making the Loader"
            raise self.error(str(error).rstrip("."), remedy) from None

    def _refuse_format(self) -> NoReturn:
        if kind := tiff.describe_if_whole(self._stream(), self.file.stat.size):
            raise self.error(f"it is {kind}, which Pillow cannot read", tiff.TO_NPY) from None
        remedy = ""
        if absent := [name for name in self.options.get(PLUGINS_OPTION, ()) if name not in Image.OPEN]:
            remedy = (
                f"The program's Pillow plugin for {', '.join(absent)} does not reach the daemon's workers: "
                f"if the file needs that, {WITH_PLUGIN}"
            )
        raise UnknownFormat("Pillow does not recognise its format", remedy) from None

    def _check_supported(self, image: Any) -> None:
        samples = self._samples
        if image.format == "EPS":
            raise self.error("it is PostScript, which only running it can turn into pixels", "Save it as PNG")
        has_frames = image.format not in _STILL_FORMATS and getattr(image, "is_animated", False)
        if has_frames and not (self._is_tiff and tiff.has_only_overviews(image, self._stream())):
            raise self.error("it holds several frames or pages", "Save each as its own image, or all as one array")
        if self._is_tiff and (refusal := tiff.refusal(image)):
            raise self.error(refusal, tiff.TO_NPY)
        if self._mode is None and samples.obstacle:
            remedy = tiff.TO_NPY if self._is_tiff else "Save it as PNG or .npy with another library"
            raise self.error(
                f"mode=None cannot give its stored values, since Pillow {samples.obstacle}",
                f"{remedy}, or pass an 8-bit mode such as 'RGB'",
            )
        if self._mode and image.mode in ("I", "F") and not samples.maximum:
            raise self.error(
                "its pixels are signed, 32-bit or floating-point, with no fixed range to scale to 8 bits",
                _STORED_VALUES,
            )
        if self._mode == "P" and image.mode not in ("P", "L"):
            raise self.error(f"it has no palette: its mode is {image.mode}", f"{_STORED_VALUES}, or 'RGB' or 'L'")

    def _warn_of_changes(self, image: Any) -> None:
        """Warn where an 8-bit mode gives other numbers than a mask or a measurement would need."""
        samples, mode = self._samples, self._mode
        if mode is None:
            return
        remedy = _STORED_VALUES
        if samples.obstacle:
            remedy = "Even mode=None cannot give this file's stored values: save them as .npy with another library"
        if samples.bits > 8:
            self.warn("depth", f"it has {samples.bits}-bit values, of which mode={mode!r} keeps the top 8 bits", remedy)
        elif samples.dtype.kind == "i":
            self.warn("sign", f"it has signed values, which mode={mode!r} reads as unsigned", remedy)
        elif mode in ("L", "LA", "P") and image.mode == "L" and samples.stretched_to not in (0, samples.maximum):
            self.warn("range", f"its values of 0 to {samples.maximum} are stretched to 8 bits by mode={mode!r}", remedy)
        elif mode == "P" and samples.is_inverted:
            self.warn("inverted", "its zero is white, so mode='P' gives 255 minus each stored value", remedy)
        elif mode in ("L", "LA") and image.mode == "P" and _has_colours(image):
            surprise = f"it has a palette, so mode={mode!r} gives the brightness of its colours, not their indices"
            self.warn("palette", surprise, "Pass mode='P' or mode=None for the classes of a mask")
        if self._is_tiff and (dropped := tiff.dropped_bands(image)):
            self.warn("bands", f"it has {dropped} further band(s), which mode={mode!r} drops", remedy)

    def _orient(self, image: Any) -> tuple[int, int]:
        """Choose the turn that follows Pillow's decoding, and return the height and the width after it."""
        exif = self.options.get("exif")
        if exif and image.format == "PNG" and "exif" not in image.info:
            image.load()  # its metadata may follow its pixels
        orientation = orientation_of(image)
        self._warn_of_turn(orientation)
        is_turned = self._is_tiff if exif is None else exif
        if self._is_tiff:  # Pillow turns it, unasked
            self._turn = None if is_turned else TURNS.get(INVERSES.get(orientation, orientation))
        else:
            self._turn = TURNS.get(orientation) if is_turned else None
        height, width = tiff.stored_size(image.tag_v2) if self._is_tiff else (image.height, image.width)
        return (width, height) if is_turned and orientation in SIDEWAYS else (height, width)

    def _warn_of_turn(self, orientation: int) -> None:
        if orientation != 1 and "exif" not in self.options:
            outcome = "which Pillow applies to TIFF files alone" if self._is_tiff else "which is not applied"
            remedy = "Pass exif=True to turn every image upright, or exif=False to turn none"
            self.warn("exif", f"it has the EXIF orientation {orientation}, {outcome}", remedy)

    def _decode(self, prepare: Callable[[Any], None] | None = None, reduction: int = 1) -> np.ndarray:
        # An image is loaded once only: after a failure, Pillow would hand out the part that it had decoded.
        unread, self._unread = self._unread, None
        image = self._open_image() if prepare or unread is None else unread
        if prepare:
            prepare(image)
        known = len(image.info)
        try:
            image.load()
        except (OSError, ValueError) as error:
            self._explain_limit(error)
            if image.info.get("compression") in tiff.OPTIONAL_CODECS:
                cause = f"Pillow cannot decode it, and may have been built without {image.info['compression']}"
                raise self.error(cause, tiff.TO_NPY) from None
            raise
        if image.format == "PNG" and len(image.info) > known:
            self._warn_of_turn(orientation_of(image))
        return self._finished(image.reduce(reduction) if reduction > 1 else image, reduction)

    def _finished(self, image: Image.Image, reduction: int) -> np.ndarray:
        """Convert, turn and stretch a decoded image."""
        if self._mode:
            image = self._converted(image, self._mode)
        if self._turn is not None:
            image = image.transpose(self._turn)
        height, width = (-(-side // reduction) for side in self._layout.shape[:2])
        if self.options.get("size"):  # Pillow never blends palette indices
            if image.mode.startswith("I;16"):  # in this mode alone it would choose other neighbours
                image = image.convert("I")
            image = image.resize((width, height), Image.Resampling.BILINEAR if self._mode else Image.Resampling.NEAREST)
        if image.size != (width, height):
            raise ValueError(f"it decodes to {image.width} x {image.height} pixels, which its header does not say")
        return np.asarray(image).reshape(height, width, -1)

    def _converted(self, image: Any, mode: str) -> Image.Image:
        if image.mode.startswith("I"):  # Pillow scales deep colour, but would clip deep grey
            bits = (self._samples.stretched_to or self._samples.maximum).bit_length()
            image = _top_eight_bits(image, bits, self._is_tiff and tiff.is_negative(image))
        elif image.mode == "P" and mode != "P" and "transparency" in image.info:
            image = image.convert("RGBA")  # the direct way gives the same pixels, with a warning
        converted: Image.Image = image if image.mode == mode else image.convert(mode)
        return converted


def _top_eight_bits(image: Image.Image, bits: int, is_negative: bool) -> Image.Image:
    values = np.asarray(image)
    top = (values >> (bits - 8)).astype(np.uint8)
    grey = Image.fromarray(~top if is_negative else top)
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _has_colours(image: Image.Image) -> bool:
    """Whether a palette has more than greys. The image's own `getpalette` would decode it."""
    if image.palette is None:
        return False
    (swatch := Image.new("P", (1, 1))).putpalette(image.palette)
    palette = swatch.getpalette() or []
    return not palette[::3] == palette[1::3] == palette[2::3]
