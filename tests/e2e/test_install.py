"""loaderd as users get it: installed outside the checkout, light to import, and with a demo that runs."""

import email
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from support import LOADERD, REPOSITORY, numbered

PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]


def run(*command, cwd, **options):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def isolated():
    """An environment that points neither Python nor git at the checkout."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree's sources, committed elsewhere: a build leaves files behind that later builds would pick up."""
    clone = tmp_path_factory.mktemp("clone")
    for name in ("loaderd", "client"):
        shutil.copytree(REPOSITORY / name, clone / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, clone)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Copy the sources"]):
        run(*git, *arguments, cwd=clone, env=isolated())
    return clone


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, *PIP, "wheel", *OFFLINE, clone, cwd=folder, env=isolated())
    (built,) = folder.glob("*.whl")
    return built


def install(requirement, folder):
    """A new environment that borrows this one's packages. Python reads no .pth there, so the checkout stays out."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "bin/python"
    run(python, *PIP, "install", *OFFLINE, "--ignore-installed", requirement, cwd=folder, env=isolated())
    return python


@pytest.mark.parametrize(
    ("origin", "layout", "script", "samples"),
    [("wheel", "npy-files", "npy_files_torch.py", 200), ("git", "h5-keys", "h5_keys.py", 150)],
)
@pytest.mark.torch
def test_an_installed_copy_trains_a_model(request, clone, tmp_path, origin, layout, script, samples):
    requirement = request.getfixturevalue("wheel") if origin == "wheel" else f"git+{clone.as_uri()}"
    python = install(requirement, tmp_path / "environment")
    work = shutil.copytree(REPOSITORY / "examples", tmp_path / "work")

    def run_there(*command):
        return run(*command, cwd=work, env=isolated())

    homes = run_there(python, "-c", "import loaderd as a, loaderd_client as b; print(a.__file__); print(b.__file__)")
    assert [Path(home).is_relative_to(tmp_path / "environment") for home in homes.splitlines()] == [True, True]
    run_there(python, "make_data.py", layout, "data")
    losses = re.findall(rf"loss (\S+) over {samples} samples", run_there(python, script, "data", "--epochs", 2))
    assert len(losses) == 2
    assert float(losses[1]) < float(losses[0])
    assert f"{samples} samples" in run_there(python.with_name("loaderd"), "inspect", "data")


def test_the_wheel_holds_every_module_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == {
        str(path.relative_to(package.parent))
        for package in (REPOSITORY / "loaderd", REPOSITORY / "client/loaderd_client")
        for path in (*package.rglob("*.py"), package / "py.typed")
    }


def test_frameworks_are_only_extras(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        requirements = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist")
    frameworks = [line for line in requirements if line.startswith(("torch", "keras", "tensorflow", "jax"))]
    assert len(frameworks) >= 2
    assert all("extra ==" in line for line in frameworks)


def modules_after(code, *arguments, cwd):
    return set(run(sys.executable, "-c", f"import sys\n{code}\nprint(*sys.modules)", *arguments, cwd=cwd).split())


def test_the_import_is_light(tmp_path):
    loaded = modules_after("import loaderd", cwd=tmp_path)
    assert "loaderd" in loaded
    assert not loaded & {"torch", "keras", "h5py", "uvloop", "numpy"}


def test_a_client_of_a_shared_daemon_loads_no_lower_layer(tmp_path, address):
    numbered(tmp_path, 20)
    code = """
import loaderd as ld
data = ld.dataset(y=ld.npy("y_{n}.npy").rows())
with ld.Loader(data, 8, True, address=sys.argv[1], framework="numpy", output="y") as loader:
    assert len(loader) == 3 and sorted(y for batch in loader for y in batch) == list(range(20))
"""
    lower = {"h5py", "uvloop", "torch", *(f"loaderd.{layer}" for layer in ("index", "worker", "formats", "daemon"))}
    assert not modules_after(code, address, cwd=tmp_path) & lower


def test_a_progress_bar_leaves_multiprocessing_alone(tmp_path):
    code = "from loaderd_client.progress import bar; bar('a', 1, 'file').close()"
    assert "multiprocessing.synchronize" not in modules_after(code, cwd=tmp_path)


def test_the_demo_learns_and_cleans_up(tmp_path):
    output = run(*LOADERD, "demo", "--samples", 600, "--epochs", 3, cwd=tmp_path)
    losses = [float(loss) for loss in re.findall(r"loss (\S+), .* samples/s", output)]
    assert len(losses) == 3
    assert losses[-1] < losses[0]
    assert not Path(re.search(r"files to (.+)", output)[1]).exists()
