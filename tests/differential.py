"""Compare ld.Loader with torch's DataLoader."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence

import numpy as np

import loaderd as ld


class Made:
    """Sample i is `make(i)`."""

    def __init__(self, make, count=10):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def assert_same(ours, theirs, where="batches"):
    """In type, structure, dtype and value."""
    assert type(ours) is type(theirs), where
    if (torch := sys.modules.get("torch")) and isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{where}: {text}")
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, err_msg=where, strict=True)
    elif dataclasses.is_dataclass(theirs):
        assert_same(vars(ours), vars(theirs), where)
    elif isinstance(theirs, Mapping):
        assert list(ours) == list(theirs), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(theirs, Sequence) and not isinstance(theirs, str | bytes):
        assert len(ours) == len(theirs), where
        for at, item in enumerate(theirs):
            assert_same(ours[at], item, f"{where}[{at}]")
    else:
        assert ours == theirs or repr(ours) == repr(theirs) == "nan", where


def assert_as_dataloader(dataset, *, epochs=1, **keywords):
    from torch.utils.data import DataLoader

    theirs = DataLoader(dataset, **keywords)
    with ld.Loader(dataset, **keywords) as ours:
        for _ in range(epochs):
            assert_same(list(ours), list(theirs))


def values(batches):
    return [value for batch in batches for value in batch.tolist()]
