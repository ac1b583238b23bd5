"""The option --without-frameworks, for environments that have neither torch nor Keras.

With it, a file or a test is skipped when it imports one of them, and Loaders deliver NumPy arrays by default. So import
torch inside the tests that need it, unless nearly all of a file's do. Without the option, a missing framework fails.
"""

import inspect
import sys

import pytest

import loaderd as ld


class _SkipOnImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name in ("torch", "keras"):
            pytest.skip(f"needs {name}", allow_module_level=True)


def leave_out():
    sys.meta_path.insert(0, _SkipOnImport)
    constructor = ld.Loader.__init__
    constructor.__signature__ = inspect.signature(constructor)  # tests of the public names must see the real default
    constructor.__kwdefaults__["framework"] = "numpy"


def are_left_out():
    """For a test that checks torch beside other libraries, and is worth running on those alone."""
    return _SkipOnImport in sys.meta_path
