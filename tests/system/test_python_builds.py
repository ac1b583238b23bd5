"""What a Python offers depends on the headers and libraries that it was built with, not only on the running system."""

import ast
import bz2
import lzma
import os
import pickle
import re
import subprocess
import sys
from importlib import import_module

import pytest

import loaderd as ld
from support import REPOSITORY, Served, numbered

PLATFORM_MODULES = {"errno", "fcntl", "grp", "mmap", "os", "pwd", "resource", "select", "signal", "socket", "time"}
# What some builds of conda-forge or uv lack, although the kernel has it.
OPTIONAL_NAMES = "memfd_.*|MFD_.*|F_.*SEAL.*|pidfd_.*|P_PIDFD|O_PATH|O_TMPFILE|RWF_.*|copy_file_range|getrandom"
SOURCES = [path for package in ("loaderd", "client") for path in sorted((REPOSITORY / package).rglob("*.py"))]


def platform_names(source):
    """Each (module, attribute) of a platform module that the source uses."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = [alias for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules = {alias.asname or alias.name: alias.name for alias in imported if alias.name in PLATFORM_MODULES}
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id=name), ctx=ast.Load()) if name in modules:
                yield modules[name], node.attr
            case ast.ImportFrom(module=module) if module in PLATFORM_MODULES:
                yield from ((module, alias.name) for alias in node.names)


def test_platform_names_are_found_however_they_are_imported():
    source = "import os, fcntl as f, json\nfrom mmap import A as B\ndef g(): return os.path.join(f.C, json.D)"
    assert set(platform_names(source)) == {("os", "path"), ("fcntl", "C"), ("mmap", "A")}


def test_the_source_uses_no_platform_name_that_this_python_or_a_known_one_lacks():
    uses = {(path, *use) for path in SOURCES for use in platform_names(path.read_text())}
    assert {"os", "fcntl", "socket"} <= {module for _, module, _ in uses}
    assert not {
        f"{path}: {module}.{name}"
        for path, module, name in uses
        if re.fullmatch(OPTIONAL_NAMES, name) or not hasattr(import_module(module), name)
    }


SITECUSTOMIZE = f"""
import fcntl, os, re, signal, sys

for module in (os, fcntl, signal):
    for name in dir(module):
        if re.fullmatch({OPTIONAL_NAMES!r}, name):
            delattr(module, name)
sys.modules.update(dict.fromkeys(["_bz2", "_lzma", "bz2", "lzma"]))
with open(os.path.join(os.path.dirname(__file__), "processes"), "a") as processes:
    print(*sys.orig_argv, file=processes)
"""
TRAINER = """
import sys
import loaderd as ld

data = ld.dataset(x=ld.npy("x_{n}.npy").rows(), y=ld.npy("y_{n}.npy").rows(), root=sys.argv[1])
spawned = {"transform": dict, "multiprocessing_context": "spawn"}
for keywords in ({"num_workers": 0}, {}, {"address": sys.argv[2]}, {"transform": dict}, spawned):
    with ld.Loader(data, 8, True, framework="numpy", **{"num_workers": 1} | keywords) as loader:
        rows = [(y, *set(x)) for batch in loader for x, y in zip(batch["x"].tolist(), batch["y"].tolist())]
    print(sorted(rows) == [(number, number) for number in range(50)])
"""


def test_a_loader_works_when_no_process_has_the_optional_names(tmp_path):
    numbered(tmp_path / "data", 50, 5000)
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    bare = {"PYTHONPATH": str(tmp_path)}
    with Served(tmp_path / "daemon", tmp_path / "data", env=bare) as served:
        command = [sys.executable, "-c", TRAINER, tmp_path / "data", served.address]
        # Spawning starts a resource tracker, which outlives the trainer. Only other sessions' orphans get reaped.
        done = subprocess.run(command, env=os.environ | bare, capture_output=True, text=True, start_new_session=True)
    assert done.stdout.split() == ["True"] * 5, done.stderr
    processes = (tmp_path / "processes").read_text()
    assert all(name in processes for name in ("loaderd serve", "loaderd.daemon.", "loaderd.worker.", "spawn_main"))


def test_the_flags_that_stand_in_for_missing_ones_do_the_same():
    script = """if True:
        import os
        vars(os).pop("O_PATH", None), vars(os).pop("O_TMPFILE", None)
        from loaderd.system.descriptors import O_PATH, O_TMPFILE
        print(os.fstat(os.open("/dev/shm", O_TMPFILE | os.O_RDWR)).st_nlink)
        os.read(os.open("/dev/zero", O_PATH), 1)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "0\n" and "Bad file descriptor" in done.stderr


@pytest.mark.parametrize("module", [bz2, lzma])
def test_a_missing_decompressor_is_not_blamed_on_the_file(tmp_path, monkeypatch, module):
    (tmp_path / "a.pkl").write_bytes(module.compress(pickle.dumps([1])))
    monkeypatch.setitem(sys.modules, module.__name__, None)
    with pytest.raises(ld.DataError, match=f"a.pkl.*this Python was built without {module.__name__}"):
        ld.dataset(x=ld.pickle("a.pkl"), root=tmp_path)[0]
