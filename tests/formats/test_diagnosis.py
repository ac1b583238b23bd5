"""A sound file is named for what it is, and so is a failed read. Neither is called damage."""

import bz2
import errno
import gzip
import io
import lzma
import os
import pickle
import tarfile

import h5py
import numpy as np
import pytest
import safetensors.numpy
import soundfile
from PIL import Image

import loaderd as ld
from formats.located import read_located
from loaderd.formats.opening import open_source, reading
from loaderd.protocol.pillow_settings import SETTINGS_OPTION
from loaderd.storage.file import MemoryFile, Stat

PIXELS = np.random.default_rng(0).integers(256, size=(128, 128, 3), dtype=np.uint8)
SOUND = np.random.default_rng(0).uniform(-0.5, 0.5, 20_000)
FIELDS = {
    **{name: getattr(ld, name) for name in ("npy", "pickle", "pt", "audio", "image")},
    **{name: lambda path, name=name: getattr(ld, name)(path, "x") for name in ("npz", "h5", "safetensors")},
}


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def picture(format, **options):
    return written(lambda file: Image.fromarray(PIXELS).save(file, format, **options))


def sound(format):
    return written(lambda file: soundfile.write(file, SOUND, 16_000, format=format))


def write_h5(file):
    with h5py.File(file, "w") as h5:
        h5["x"] = PIXELS


def write_tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("empty"))


NIFTI = (348).to_bytes(4, "little") + bytes(340) + b"n+1\0"
# By what the error must say: a file's content or its beginning, and the field that reads it, if one does.
FILES = {
    "M4A .*ffmpeg": (b"\0\0\0\x1cftypM4A \0\0\2\0M4A isomiso2", None),
    "AAC .*ffmpeg": (b"\xff\xf1\x4c\x40\x01\x3f\xfc", None),
    "WebM .*out.flac.*frames": (b"\x1a\x45\xdf\xa3\x9f\x42\x86\x81\x01", None),
    "WMA .*ffmpeg": (b"\x30\x26\xb2\x75\x8e\x66\xcf\x11", None),
    "AMR .*ffmpeg": (b"#!AMR\n\x3c", None),
    "netCDF-3 .*nccopy": (b"CDF\x02", None),
    "HDF4 .*h4toh5": (b"\x0e\x03\x13\x01", None),
    "GRIB .*cfgrib": (b"GRIB\0\0\0\x02", None),
    "HEIC .*plugin": (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", None),
    "JPEG XL .*plugin": (b"\0\0\0\x0cJXL \r\n\x87\n", None),
    "SVG .*Render": (b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>', None),
    "DICOM .*pydicom": (bytes(128) + b"DICM", None),
    "NIfTI file, so.*nibabel": (NIFTI, None),
    "OpenEXR": (b"v/1\x01\x02", None),
    "PDF": (b"%PDF-1.7\n", None),
    "Parquet .*ld.parquet": (b"PAR1\x15\x04", None),
    "Arrow .*ld.arrow": (b"ARROW1\0\0", None),
    "7z archive": (b"7z\xbc\xaf\x27\x1c", None),
    "Zstandard": (b"\x28\xb5\x2f\xfd", None),
    "LZ4": (b"\x04\x22\x4d\x18", None),
}
FILES = {words: (start + bytes(300), field) for words, (start, field) in FILES.items()} | {
    "NIfTI file, gzip-compressed.*nibabel": (gzip.compress(NIFTI), None),
    "tar archive": (written(write_tar), None),
    "xz-compressed": (lzma.compress(pickle.dumps(1)), "pickle"),
    "bz2-compressed": (bz2.compress(pickle.dumps(1)), "pickle"),
    "JSON": (b'{"x": [1, 2]}\n', None),
    "text file": ("name,größe\na,1\n".encode(), None),
    "JPEG .*ld.image": (picture("JPEG"), "image"),
    "PNG .*ld.image": (picture("PNG"), "image"),
    "WAV .*ld.audio": (sound("WAV"), "audio"),
    "MP3 .*ld.audio": (sound("MP3"), "audio"),
    "HDF5 .*ld.h5": (written(write_h5), "h5"),
    "ld.npy": (written(lambda file: np.save(file, PIXELS)), "npy"),
    "ld.pickle": (pickle.dumps({"x": PIXELS}), "pickle"),
    "ld.safetensors": (safetensors.numpy.save({"x": PIXELS}), "safetensors"),
}


@pytest.mark.parametrize("words", FILES)
def test_every_field_names_a_file_of_another_kind(tmp_path, words):
    content, reader = FILES[words]
    (path := tmp_path / "data").write_bytes(content)
    for name in FIELDS.keys() - {reader}:
        with pytest.raises(ld.DataError, match=words) as caught:
            ld.dataset(x=FIELDS[name](path))[0]
        said = (caught.value.cause + caught.value.remedy).lower()
        assert not any(word in said for word in ("damaged", "truncated", "download")), name


@pytest.mark.parametrize("first", [0, 0x0AFF, 0x6162])  # the last two begin like JPEG XL, and like text
def test_a_bare_array_is_sent_to_raw(tmp_path, first):
    np.full(64, first, "<u2").tofile(tmp_path / "tokens.npy")
    with pytest.raises(ld.DataError, match="with ld.raw") as caught:
        ld.dataset(x=ld.npy(tmp_path / "tokens.npy"))[0]
    assert "damaged" not in caught.value.remedy


class FailingFile(MemoryFile):
    """Fails the read of this number, once."""

    def __init__(self, path, number):
        super().__init__(str(path), Stat(path.stat().st_size, 0, 0, 0), path.read_bytes())
        self.reads_left = number

    def readv(self, offset, buffers):
        self.reads_left -= 1
        if self.reads_left == -1:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return super().readv(offset, buffers)


MEDIA = {
    **{name: ("image", picture(name)) for name in ("JPEG", "PNG", "JPEG2000", "GIF")},
    "TIFF": ("image", picture("TIFF", compression="tiff_lzw")),
    **{name: ("audio", sound(name)) for name in ("WAV", "FLAC", "OGG", "MP3")},
}


@pytest.mark.parametrize("name", MEDIA)
def test_a_failed_read_is_never_taken_for_a_short_file(tmp_path, name):
    format, content = MEDIA[name]
    (path := tmp_path / "data").write_bytes(content)

    def read(file):
        source = open_source(format, str(path), {SETTINGS_OPTION: {"ImageFile.LOAD_TRUNCATED_IMAGES": True}}, file)
        with reading(format, str(path)):
            return read_located(source)

    read(sound_file := FailingFile(path, -1))
    reads = -1 - sound_file.reads_left
    assert reads
    for number in range(reads):
        with pytest.raises(ld.DataError, match="it cannot be read: Stale file handle"):
            read(FailingFile(path, number))


@pytest.mark.parametrize("number", [errno.EACCES, errno.EMFILE], ids=errno.errorcode.get)
def test_an_error_that_the_program_is_handling_is_not_taken_for_the_cause(tmp_path, number):
    (tmp_path / "a.png").write_bytes(picture("PNG")[:60])
    try:
        raise OSError(number, os.strerror(number))
    except OSError:
        with pytest.raises(ld.DataError, match="damaged or truncated"):
            ld.dataset(x=ld.image("*.png"), root=tmp_path)[0]
