"""Runs the Python blocks of a page of the manual, as a reader would who pastes one after the other."""

import re
import runpy
import sys
from contextlib import ExitStack
from unittest import mock

import loaderd as ld
from support import REPOSITORY


def make_data(layout, folder):
    """Write one of the layouts of examples/make_data.py."""
    with mock.patch.object(sys, "argv", ["make_data.py", layout, str(folder)]):
        runpy.run_path(str(REPOSITORY / "examples/make_data.py"), run_name="__main__")


def everything_in(dataset, **keywords):
    """All of a dataset's samples, as one batch of NumPy arrays."""
    with ld.Loader(dataset, len(dataset), num_workers=0, framework="numpy", **keywords) as loader:
        return next(iter(loader))


class Guide:
    """A page's blocks, whose variables are its attributes. Leaving the context fails if a block has not been run.

    `replacements` maps the page's stand-ins, such as a bucket's name, to the test's own. `given` are the variables that
    the reader is taken to have.
    """

    def __init__(self, page, replacements=None, **given):
        self._page, self._names, self._blocks, self._loaders = page, {"__name__": "guide", **given}, [], ExitStack()
        text = (REPOSITORY / page).read_text()
        for stand_in, real in (replacements or {}).items():
            assert stand_in in text, f"{page} no longer has {stand_in}"
            text = text.replace(stand_in, str(real))
        for match in re.finditer(
            r"^#+ (?P<heading>[^\n]+)|^```(?P<language>\w*)\n(?P<code>.*?)^```", text, re.M | re.S
        ):
            if match["heading"]:
                heading = match["heading"]
            elif match["language"] == "python":
                line_ends = "\n" * text.count("\n", 0, match.start("code"))  # so that a traceback has the page's lines
                self._blocks.append((heading, line_ends + match["code"]))

    def run(self, heading):
        """Run the next block, which must stand under this heading."""
        found, code = self._blocks.pop(0)
        assert found == heading
        exec(compile(code, str(REPOSITORY / self._page), "exec"), self._names)
        if "loader" in self._names:
            self._loaders.callback(self._names["loader"].close)

    def __getattr__(self, name):
        return self._names[name]

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        self._loaders.close()
        self._names.clear()
        assert error_type or not self._blocks, f"not run: {[heading for heading, _ in self._blocks]}"
