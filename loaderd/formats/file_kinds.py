"""Tell what kind of file this is from its first bytes, and what a user can do with it."""

import re
import zlib
from contextlib import suppress
from typing import NamedTuple

from loaderd.formats.registry import FORMATS, format_beginning_with
from loaderd.storage.file import File

HEAD_BYTES = 2**16  # a JPEG's frame header may follow this much metadata


class Kind(NamedTuple):
    """A kind of file. If one of its `readers` fails on it, it is damaged; with any other, the `remedy` applies."""

    start: bytes  # a regular expression
    name: str  # completes "it is ..."
    remedy: str
    readers: tuple[str, ...] = ()  # names in FORMATS


TO_FLAC = "Convert it to FLAC or WAV, as with 'ffmpeg -i FILE out.flac'"
_FROM_VIDEO = "Extract its sound with 'ffmpeg -i FILE out.flac', or its frames with 'ffmpeg -i FILE %06d.png'"
WITH_PLUGIN = "pass num_workers=0, or give the Loader a Dataset class of your own that opens the files"
NEEDS_PLUGIN = (
    "Convert it to PNG or JPEG. A Pillow plugin that the program registers does not reach the daemon's workers: "
    f"to use one, {WITH_PLUGIN}"
)
_TO_NPY = "Read it with {}, and save its arrays as .npy"
_TO_NETCDF4 = "Convert it to netCDF-4 with {}, and read that with ld.h5"
_AS_TABLE = "Read it with pandas, and give the DataFrame to ld.dataset as its table, or save its arrays as .npy"
_AS_JSON = "Read it with ld.json, or with ld.jsonl if each line holds a value"
_DECOMPRESS = "Decompress it first"
_UNPACK = "Unpack it first"
_INTO_TAR = "Name the files inside it, by a path such as 'data.tar/{name}.npy'"
INTO_ZIP = "Otherwise name the files inside it, by a path such as 'data.zip/{name}.npy'"
TEXT = Kind(
    rb"[^\0-\x08\x0e-\x1f\x7f\xff]+\Z",
    "a text file",
    "Give a CSV file to ld.dataset as its table, and read text with ld.text and bare numbers with ld.raw",
)


def _read_with(format: str, start: bytes, name: str) -> Kind:
    return Kind(start, name, f"Read it with ld.{format}", (format,))


# The first match counts. The formats whose magic bytes are in the registry need no line here.
_KINDS = (
    # Archives
    Kind(rb".{257}ustar", "a tar archive", _INTO_TAR),
    Kind(rb"7z\xbc\xaf\x27\x1c", "a 7z archive", _UNPACK),
    Kind(rb"Rar!\x1a\x07", "a RAR archive", _UNPACK),
    Kind(
        rb"PK\x03\x04",
        "a zip archive",
        f"Read a .npz file with ld.npz and a PyTorch file with ld.pt. {INTO_ZIP}",
        ("npz", "pt"),
    ),
    Kind(rb"\x1f\x8b\x08", "gzip-compressed", _DECOMPRESS, ("pickle",)),
    Kind(rb"BZh[1-9]1AY&SY", "bz2-compressed", _DECOMPRESS, ("pickle",)),
    Kind(rb"\xfd7zXZ\0", "xz-compressed", _DECOMPRESS, ("pickle",)),
    Kind(rb"\x28\xb5\x2f\xfd", "compressed with Zstandard (zstd)", _DECOMPRESS),
    Kind(rb"\x04\x22\x4d\x18", "compressed with LZ4", _DECOMPRESS),
    # Arrays and tables
    _read_with("h5", rb"(?:.{512}){1,8}\x89HDF\r\n", "an HDF5 file"),  # after a user block
    _read_with("safetensors", rb'.{4}\0{4}\{\s*"', "a safetensors file"),
    Kind(rb"\x80\x02\x8a\x0al\xfc\x9cF", "a PyTorch file", "Read it with ld.pt", ("pt",)),
    _read_with("pickle", rb"\x80[\x02\x03][]}()cXCBKMJGNU]|\x80[\x04\x05]\x95", "a pickle"),
    _read_with("pickle", rb"\([dl]p\d+\n|c[\w.]+\n\w+\np\d", "a pickle"),
    Kind(rb"MATLAB 5\.0", "a MATLAB file older than v7.3", "Save it again with -v7.3, and read it with ld.h5"),
    Kind(rb"CDF[\x01\x02\x05]", "a netCDF-3 file", _TO_NETCDF4.format("'nccopy -k nc4' or xarray")),
    Kind(rb"\x0e\x03\x13\x01", "an HDF4 file", "Convert it with h4toh5, and read that with ld.h5"),
    Kind(rb"GRIB...[\x01\x02]", "a GRIB file", _TO_NETCDF4.format("xarray and cfgrib")),
    Kind(rb"BUFR...[\x02-\x04]", "a BUFR file", _TO_NPY.format("ecCodes")),
    Kind(rb"SIMPLE  = ", "a FITS file", _TO_NPY.format("astropy")),
    Kind(rb".{128}DICM", "a DICOM file", _TO_NPY.format("pydicom")),
    Kind(rb".{344}n[+i]1\0|.{4}n[+i]2\0\r\n", "a NIfTI file", _TO_NPY.format("nibabel")),
    Kind(rb"NRRD000", "an NRRD file", _TO_NPY.format("pynrrd")),
    _read_with("parquet", rb"PAR[1E]", "a Parquet file"),
    _read_with("arrow", rb"FEA1|\xff{4}...\0[\x04-\x14]\0\0\0", "an Arrow stream or a Feather file"),
    Kind(rb"SQLite format 3\0", "an SQLite database", _AS_TABLE),
    Kind(rb"\xd0\xcf\x11\xe0", "an old Excel or other Office file", _AS_TABLE),
    # Pictures
    Kind(rb"....ftyp(?:avi[fs]|m[is]f1.{4,20}avi[fs])", "an AVIF image", NEEDS_PLUGIN),
    Kind(rb"....ftyp(?:he[iv][cxms]|m[is]f1)", "a HEIC (HEIF) image", NEEDS_PLUGIN),
    Kind(rb"\xff\x0a|\0\0\0\x0cJXL ", "a JPEG XL image", NEEDS_PLUGIN),
    Kind(rb"\xff\xd8(?:\xff\xe8..SPIFF|\xff\xf7)|II\xbc\x01", "a JPEG-LS or JPEG XR image", NEEDS_PLUGIN),
    Kind(rb"v/1\x01", "an OpenEXR image", _TO_NPY.format("OpenEXR")),
    Kind(rb"#\?(?:RADIANCE|RGBE)", "a Radiance HDR image", _TO_NPY.format("OpenCV")),
    Kind(rb"PF\s+\d+\s+\d+\s|P7\nWIDTH", "a colour PFM or a PAM image", _TO_NPY.format("OpenCV")),
    Kind(rb"8BPS\0(?:\x02|\x01.{17}[\x10\x20])", "a large or deep Photoshop file", "Export it as PNG"),
    Kind(rb"%PDF-", "a PDF document", "Render its pages as PNG, as with pdftoppm"),
    Kind(rb"(?:\xef\xbb\xbf)?\s*(?:<[?!][^>]*>\s*)*<svg", "an SVG drawing", "Render it as PNG, as with rsvg-convert"),
    Kind(rb"\xd7\xcd\xc6\x9a|\x01\0\0\0.{36} EMF", "a Windows metafile", "Render it as PNG"),
    Kind(
        rb"\xff\xd8\xff.*?\xff[\xc1-\xc3]\0[\x0b\x11][\x09-\x10]",
        "a JPEG image of over 8 bits",
        _TO_NPY.format("imagecodecs"),
    ),
    _read_with("image", rb"\xff\xd8\xff", "a JPEG image"),
    _read_with("image", rb"\x89PNG", "a PNG image"),
    _read_with("image", rb"II[*+]\0|MM\0[*+]", "a TIFF image"),
    _read_with("image", rb"GIF8[79]a", "a GIF image"),
    _read_with("image", rb"RIFF....WEBP", "a WebP image"),
    _read_with("image", rb"BM.{12}[\x0c-\x7c]\0\0\0", "a BMP image"),
    _read_with("image", rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", "a JPEG 2000 image"),
    _read_with("image", rb"P[1-6f]\s+[#\d]", "a Netpbm image"),
    # Sounds and films
    Kind(rb"....(?:ftyp|moov|mdat)", "an MP4 file, such as M4A (AAC) audio or a video", _FROM_VIDEO),
    Kind(rb"\x1a\x45\xdf\xa3", "a WebM or Matroska file", _FROM_VIDEO),
    Kind(rb"\x30\x26\xb2\x75\x8e\x66", "a WMA or WMV (ASF) file", _FROM_VIDEO),
    Kind(rb"RIFF....AVI ", "an AVI video", _FROM_VIDEO),
    Kind(rb"FLV\x01|\.RMF", "a Flash or RealMedia file", _FROM_VIDEO),
    Kind(rb"\0\0\x01[\xb3\xba]|G@[\0\x11].{185}(?:G.{187}){2}", "an MPEG stream", _FROM_VIDEO),
    Kind(rb"#!AMR", "AMR audio", TO_FLAC),
    Kind(rb"\x02?#!SILK", "SILK audio", "Convert it to WAV with a SILK decoder"),
    Kind(rb"\xff[\xf0\xf1\xf8\xf9][\0-\xb3]|ADIF", "AAC audio", TO_FLAC),
    Kind(rb"\x0b\x77...[\x20-\x87]|\x7f\xfe\x80\x01", "AC-3 or DTS audio", TO_FLAC),
    Kind(rb"wvpk|MAC .\x0f|TTA1|MPCK|DSD \x1c|ajkg", "WavPack, APE, TTA, Musepack, DSD or Shorten audio", TO_FLAC),
    Kind(rb"MThd\0", "a MIDI score", "Render it as WAV, as with fluidsynth"),
    Kind(rb"OggS.{24}(?:Speex|\x7fFLAC|\x80theora|fishead)", "Ogg with Speex, FLAC or video", _FROM_VIDEO),
    Kind(rb"NIST_1A.{,1024}?embedded-", "compressed NIST SPHERE audio", "Convert it to WAV with sph2pipe or ffmpeg"),
    Kind(rb"caff.{,4096}?data\xff{8}", "a CAF file that was streamed, without a length", TO_FLAC),
    Kind(
        rb"RIFF....WAVEfmt ....(?![\x01-\x03\x06\x07\x11\x31\x38\x40]\0|\xfe\xff)..",
        "WAV with a rare codec",
        TO_FLAC,
    ),
    Kind(rb"\xff[\xf4-\xf7\xfc\xfd][\x10-\xeb]", "MPEG audio of layer I or II (MP2)", TO_FLAC),
    Kind(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\0-\x0b]", "an MP3 file with a free bit rate", TO_FLAC),
    _read_with("audio", rb"ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xeb]", "an MP3 file"),
    _read_with("audio", rb"(?:RIF[FX]|RF64)....WAVE|riff\x2e\x91", "a WAV file"),
    _read_with("audio", rb"fLaC", "a FLAC file"),
    _read_with("audio", rb"OggS", "an Ogg file"),
    _read_with("audio", rb"FORM....AIF|\.snd|caff\0|NIST_1A", "AIFF, AU, CAF or NIST audio"),
    # Text
    Kind(
        rb'(?:\xef\xbb\xbf)?\s*(?:\{\s*"|\[\s*[-\d"\[{])[^\0-\x08]*\Z', "JSON text", _AS_JSON, ("json", "jsonl", "text")
    ),
    TEXT,
)


def kind_of(file: File) -> Kind | None:
    """Recognise a file, looking past an ID3 tag and into gzip. Returns None if it is of no known kind."""
    head = file.read(0, HEAD_BYTES)
    if (start := id3_end(file)) and (tagged := _kind_beginning_with(file.read(start, HEAD_BYTES))):
        return tagged
    kind = _kind_beginning_with(head)
    with suppress(zlib.error):
        inner = _kind_beginning_with(zlib.decompressobj(wbits=31).decompress(head, HEAD_BYTES))
        if inner and "pickle" not in inner.readers:
            return Kind(b"", f"{inner.name}, gzip-compressed", f"{_DECOMPRESS}. {inner.remedy}")
    return kind


def id3_end(file: File) -> int:
    """Return the offset at which the ID3v2 tags end, with which a sound of any format may begin."""
    end = 0
    while len(head := file.read(end, 10)) == 10 and head.startswith(b"ID3"):
        has_footer = head[3] == 4 and head[5] & 0x10
        end += (20 if has_footer else 10) + sum((byte & 0x7F) << 7 * place for place, byte in enumerate(head[:5:-1]))
    return end


def _kind_beginning_with(head: bytes) -> Kind | None:
    if format := format_beginning_with(head, certainly=True):
        return _read_with(format, b"", FORMATS[format].description)
    return next((kind for kind in _KINDS if re.match(kind.start, head, re.DOTALL)), None)
