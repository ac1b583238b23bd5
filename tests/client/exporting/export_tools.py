"""Loaders to export, ways to interrupt them, and what was written."""

import json

import numpy as np
import pytest

import loaderd as ld
from support import numbers_in


class Crash(Exception):
    pass


def local(data, batch_size=4, **keywords):
    return ld.Loader(data, batch_size, num_workers=0, **keywords)


def unchanged(batch):
    return batch


def failing_at(call, error=Crash):
    calls = iter(range(10**6))

    def batch_fn(batch):
        if next(calls) == call:
            raise error
        return batch

    return batch_fn


def interrupted(loader, out, call):
    with pytest.raises(Crash):
        ld.export(loader, out, failing_at(call))


def written(out):
    return numbers_in(local(ld.exported(out), 64))


def manifest(out):
    return json.loads((out / "export.json").read_text())


def plain(sample):
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in sample.items()}


def rows(count):
    return [{"x": np.full(4, i, "float32"), "y": i} for i in range(count)]


def ragged(folder, shapes):
    folder.mkdir()
    arrays = [np.arange(np.prod(shape), dtype="float32").reshape(shape) + i + 1 for i, shape in enumerate(shapes)]
    for i, array in enumerate(arrays):
        np.save(folder / f"{i}.npy", array)
    return ld.dataset(x=ld.npy("{id}.npy"), id=ld.column("id"), root=folder), arrays
