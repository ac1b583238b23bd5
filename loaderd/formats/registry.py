"""The formats that loaderd reads. Indexing, reading, `loaderd inspect` and the error messages all go by this table."""

from __future__ import annotations

from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from loaderd.errors import DaemonError

if TYPE_CHECKING:
    from loaderd.formats.source import Source


class Format(NamedTuple):
    """What is known of a format without importing its module, which may need an optional library."""

    source: str  # its Source, as "module:class" below this package
    description: str  # completes "it cannot be read as ..."
    extensions: str = ""  # separated by spaces
    magic: tuple[bytes, ...] = ()  # how its files may begin, and those of no other format do
    medium: str = ""  # for sounds and pictures, whose whole file is a sample: what to call its field
    version: int = 1  # raise it when `Source.locate` changes its answers, so that cached scans are made again
    # If its paths name folders: the files of which such a folder has one. That is its Source's `file`.
    metadata_files: tuple[str, ...] = ()


_PICKLE_PROTOCOLS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))

# Each name is also that of the function which declares such a field, such as ld.npy. Shards come from ld.exported.
FORMATS = {
    "npy": Format("npy:NpySource", "a .npy file", ".npy", (b"\x93NUMPY",), version=2),
    "npz": Format("npz:NpzSource", "a .npz file, which is a zip archive of .npy files", ".npz", version=2),
    "h5": Format(
        "hdf5.source:Hdf5Source",
        "an HDF5 file",
        ".h5 .hdf5 .hdf .he5 .h5ad .nc .mat",
        (b"\x89HDF\r\n", b"MATLAB 7.3"),
        version=2,
    ),
    "pickle": Format(
        "pickles:PickleSource",
        "a plain or gzip-compressed pickle",
        ".pkl .pickle .p .joblib",
        _PICKLE_PROTOCOLS,
        version=2,
    ),
    "pt": Format("pt:PtSource", "a PyTorch file, which is a zip archive or a series of pickles", ".pt .pth", version=2),
    "safetensors": Format("safetensors:SafetensorsSource", "a safetensors file", ".safetensors"),
    "raw": Format("raw:RawSource", "a raw array"),
    "audio": Format(
        "audio.source:AudioSource", "audio", ".wav .flac .ogg .opus .mp3 .aif .aiff", medium="wave", version=2
    ),
    "image": Format(
        "image.source:ImageSource",
        "an image",
        ".jpg .jpeg .png .bmp .gif .tif .tiff .webp .ppm .pgm",
        medium="image",
        version=2,
    ),
    "parquet": Format("columnar.parquet:ParquetSource", "a Parquet file", ".parquet .pq", (b"PAR1",)),
    "arrow": Format(
        "columnar.arrow:ArrowSource", "an Arrow IPC file or stream", ".arrow .arrows .feather .ipc", (b"ARROW1",)
    ),
    "zarr": Format(
        "zarr.source:ZarrSource", "a Zarr store", ".zarr", metadata_files=("zarr.json", ".zarray", ".zgroup")
    ),
    "jsonl": Format("text.jsonl:JsonLinesSource", "JSON Lines", ".jsonl .ndjson"),
    "json": Format("text.json_document:JsonSource", "a JSON document", ".json"),
    "text": Format("text.plain:TextSource", "UTF-8 text", ".txt .cls"),
    "binary": Format("binary:BinarySource", "bytes"),
    "shard": Format("export_shard:ShardSource", "a shard of an export"),
}
MAGIC_BYTES = max(len(magic) for format in FORMATS.values() for magic in format.magic)
_CERTAIN_BYTES = 6  # so many do not match by chance


@cache
def source_type(format: str) -> type[Source]:
    """Import a format's module, and return its Source."""
    if format not in FORMATS:
        raise DaemonError(f"this daemon does not know the format {format!r}. Upgrade it.")
    found: type[Source] = resolve_name(f"loaderd.formats.{FORMATS[format].source}")
    return found


def is_folder_format(format: str) -> bool:
    """Whether a format's paths name folders. Its Source must cover all that it reads with `dependencies`.

    Those stamps then name the decoded cache, and are all that keeps stale values out of it.
    """
    return bool(metadata_files(format))


def metadata_files(format: str) -> tuple[str, ...]:
    """Return the names of the files that make a folder one of this format."""
    return FORMATS[format].metadata_files if format in FORMATS else ()


@cache
def format_with_extension(extension: str) -> str | None:
    return next((name for name, format in FORMATS.items() if extension in format.extensions.split()), None)


def format_beginning_with(head: bytes, *, certainly: bool = False) -> str | None:
    """Name the format whose files begin like `head`. With `certainly`, a short magic number does not count."""
    for name, format in FORMATS.items():
        if any(head.startswith(magic) and (len(magic) >= _CERTAIN_BYTES or not certainly) for magic in format.magic):
            return name
    return None
