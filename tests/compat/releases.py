"""The recorded releases: their data as the parameters of tests, and their code in other processes."""

import io
import json
import os
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
RECORDINGS = HERE / "recordings"


@dataclass(frozen=True)
class Release:
    name: str

    @property
    def folder(self):
        return RECORDINGS / self.name

    @property
    def commit(self):
        return (self.folder / "commit").read_text().strip()

    def read(self, topic):
        return json.loads((self.folder / f"{topic}.json").read_text())

    def write(self, topic, entries):
        """Store a dict as JSON, with a line for each entry."""
        lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        (self.folder / f"{topic}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _recordings_with(file):
    return [Release(path.parent.name) for path in sorted(RECORDINGS.glob(f"*/{file}"))]


each_release = pytest.mark.parametrize("release", _recordings_with("commit"), ids=lambda release: release.name)


def each_recorded(topic):
    """Run a test with the `release`, `name` and `recorded` value of each entry of a topic."""
    cases = [
        pytest.param(release, name, entry, id=f"{release.name}-{name}")
        for release in _recordings_with(f"{topic}.json")
        for name, entry in release.read(topic).items()
    ]
    return pytest.mark.parametrize(("release", "name", "recorded"), cases)


def git(*arguments):
    return subprocess.run(["git", "-C", HERE.parent.parent, *arguments], capture_output=True, check=True).stdout


def unpack(commit, folder):
    """Write a commit's files into `folder`. Raises OSError or CalledProcessError if git cannot provide them."""
    zipfile.ZipFile(io.BytesIO(git("archive", "--format=zip", commit))).extractall(folder)


def python(*arguments, checkout=None):
    """The keywords for `subprocess` that run Python, with loaderd from `checkout` and this package as `compat`."""
    path = [checkout, checkout / "client", HERE.parent] if checkout else []
    path += filter(None, [os.environ.get("PYTHONPATH")])
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LOADERD_")}
    return {
        # Without -P, a loaderd in the working directory would come first.
        "args": [sys.executable, "-P", *map(str, arguments)],
        "env": environment | {"PYTHONPATH": os.pathsep.join(map(str, path))},
    }


def check_imported_from(checkout):
    """Fail unless every module of loaderd in this process came from `checkout`."""
    files = [module.__file__ for name, module in sys.modules.items() if name.startswith("loaderd")]
    assert files and all(Path(file).is_relative_to(checkout) for file in files), files
