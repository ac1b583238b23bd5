"""Feed PyTorch and Keras from the files you already have, at the disk's speed.

Declare where the data lies with `dataset` and fields such as `npy`, `h5` and `column`, then iterate over a `Loader`,
which also takes any PyTorch dataset. `mix` draws from several datasets, `keras` feeds Keras, and `export` and
`exported` write a dataset out and read it back. `watch` says why a loop over any other loader is slow.

These names come from `loaderd_client`. The subpackages here are internal: `daemon` schedules batches, `worker` makes
them, and `protocol` defines what the processes say to each other.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from loaderd.errors import DaemonError, DataError, LoaderError
    from loaderd_client.dataset import Dataset, dataset
    from loaderd_client.exporting import export, exported
    from loaderd_client.fields import (
        arrow,
        audio,
        binary,
        column,
        h5,
        image,
        json,
        jsonl,
        npy,
        npz,
        parquet,
        path,
        pickle,
        pt,
        raw,
        safetensors,
        text,
        zarr,
    )
    from loaderd_client.keras.factory import keras
    from loaderd_client.loader import Loader
    from loaderd_client.mixture import mix
    from loaderd_client.stats import Stats
    from loaderd_client.table_input import csv
    from loaderd_client.watching import watch

__all__ = [
    "DaemonError",
    "DataError",
    "Dataset",
    "Loader",
    "LoaderError",
    "Stats",
    "arrow",
    "audio",
    "binary",
    "column",
    "csv",
    "dataset",
    "export",
    "exported",
    "h5",
    "image",
    "json",
    "jsonl",
    "keras",
    "mix",
    "npy",
    "npz",
    "parquet",
    "path",
    "pickle",
    "pt",
    "raw",
    "safetensors",
    "text",
    "watch",
    "zarr",
]

_HOMES = {
    "loaderd.errors": ("DaemonError", "DataError", "LoaderError"),
    "loaderd_client.dataset": ("Dataset", "dataset"),
    "loaderd_client.exporting": ("export", "exported"),
    "loaderd_client.keras.factory": ("keras",),
    "loaderd_client.loader": ("Loader",),
    "loaderd_client.mixture": ("mix",),
    "loaderd_client.stats": ("Stats",),
    "loaderd_client.table_input": ("csv",),
    "loaderd_client.watching": ("watch",),
}

if not TYPE_CHECKING:  # a type checker would take it to mean that every name exists

    def __getattr__(name: str) -> object:
        """Import a public name on first use, so that the daemon, which lives here too, loads no client and no NumPy."""
        if name not in __all__:
            raise AttributeError(f"module 'loaderd' has no attribute {name!r}")
        home = next((module for module, names in _HOMES.items() if name in names), "loaderd_client.fields")
        return getattr(import_module(home), name)

    def __dir__() -> list[str]:
        return __all__
