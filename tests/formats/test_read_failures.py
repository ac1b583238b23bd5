"""A read that fails inside a parser is an error that says so, and never the file's end or an absent key."""

import bz2
import errno
import gzip
import io
import lzma
import os
import pickle
import zlib
from contextlib import closing
from itertools import count

import numpy as np
import pytest
import safetensors.numpy
from pickled import objects, value_of

from loaderd.errors import DataError
from loaderd.formats.opening import open_source, reading
from loaderd.storage.file import MemoryFile
from loaderd.storage.registry import open_file

VALUES = np.random.default_rng(0).random(2500)  # more than a stream's buffer holds
DUMP = pickle.dumps({"x": VALUES})


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


CASES = {
    "npy": ("npy", saved(np.save, VALUES), ()),
    "npy of objects": ("npy", saved(np.save, objects(None, VALUES)), ("1",)),
    "npz": ("npz", saved(np.savez, y=VALUES, x=VALUES), ("x",)),
    "deflated npz": ("npz", saved(np.savez_compressed, y=VALUES, x=VALUES), ("x",)),
    "safetensors": ("safetensors", safetensors.numpy.save({"x": VALUES}), ("x",)),
    "two dumps": ("pickle", DUMP * 2, ("1", "x")),
    **{each.__name__: ("pickle", each.compress(DUMP) * 2, ("1", "x")) for each in (gzip, bz2, lzma, zlib)},
}


class FailingFile(MemoryFile):
    reads_left = 0

    def readv(self, offset, buffers):
        self.reads_left -= 1
        if self.reads_left == -1:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return super().readv(offset, buffers)


@pytest.mark.parametrize("name", CASES)
def test_each_read_fails_in_turn(tmp_path, name):
    format, content, key = CASES[name]
    (path := tmp_path / "data").write_bytes(content)
    with open_file(str(path)) as real:
        file = FailingFile(real.path, real.stat, content)
    for file.reads_left in count():
        try:
            with closing(open_source(format, file.path, {}, file)) as source, reading(format, file.path):
                value = value_of(source, key)
        except DataError as error:
            assert os.strerror(errno.ESTALE) in str(error)
        else:
            break
    assert file.reads_left == 0 and not source.warnings  # the failure was not swallowed: it was never reached
    np.testing.assert_array_equal(value, VALUES)
