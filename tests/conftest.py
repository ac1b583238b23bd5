"""Every test gets its own index cache, and fails if it leaves a process or a descriptor behind."""

import ctypes
import gc
import os
import re
import sys
import time
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import psutil
import pytest
from hypothesis import HealthCheck, settings

import frameworks
from support import Served
from watching import ROUTES, forked_loader

PR_SET_CHILD_SUBREAPER = 36
LEAK_GRACE_S = 3
# A shell inside a cluster job has a launcher's variables, which would make each test one rank of that job.
INHERITED = re.compile(
    r"LOADERD_(ADDRESS|PROGRESS|DISK_CACHE.*)|(LOCAL_|GROUP_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)"
    r"|(SLURM|O?MPI|PMIX?|TORCHELASTIC)_.*"
)

os.environ.setdefault("KERAS_BACKEND", "torch")
for name in list(filter(INHERITED.fullmatch, os.environ)):
    del os.environ[name]
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Orphans become this process's children, so that none escapes the check.
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)


def pytest_addoption(parser):
    parser.addoption("--without-frameworks", action="store_true", help="skip the tests that need torch or Keras")
    parser.addoption("--exhaustive", action="store_true", help="fail each system call with every error, not with one")


def pytest_configure(config):
    if config.getoption("--without-frameworks"):
        frameworks.leave_out()
    if find_spec("numcodecs"):  # before a test writes with Blosc, which would start a resource tracker
        import_module("loaderd.formats.zarr.compression")


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch") and frameworks.are_left_out():
        pytest.skip("needs torch")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        for index in range(min(2, torch.cuda.device_count())):  # or the descriptors of a new context count as leaks
            torch.zeros(1, device=f"cuda:{index}")


def _descriptors():
    targets = {}
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            targets[int(fd)] = os.readlink(f"/proc/self/fd/{fd}")
    # The CUDA driver keeps its own for the life of the process.
    return {fd: target for fd, target in targets.items() if not target.startswith("/dev/nvidia")}


def _children():
    return set(psutil.Process().children())


def _leaks(children, descriptors):
    for child in _children() - children:
        with suppress(psutil.Error, ChildProcessError):
            if child.status() == psutil.STATUS_ZOMBIE and os.getsid(child.pid) != os.getsid(0):
                os.waitpid(child.pid, os.WNOHANG)  # an orphan, which init would have reaped
    return _children() - children, dict(_descriptors().items() - descriptors.items())


@pytest.fixture(autouse=True)
def no_leaks(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    before = _children(), _descriptors()
    yield
    if zarr_threads := sys.modules.get("zarr.core.sync"):  # a test that writes a store starts zarr-python's event loop
        zarr_threads.cleanup_resources()
    deadline = time.monotonic() + LEAK_GRACE_S
    while any(leaks := _leaks(*before)) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.02)
    processes, descriptors = leaks
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    assert not processes, f"leaked processes: {processes}"
    assert not descriptors, f"leaked descriptors: {descriptors}"


@pytest.fixture
def terminal(capsys, monkeypatch):
    """Like `capsys`, but standard error passes for a terminal."""
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: True)
    return capsys


@pytest.fixture(scope="session")
def address(tmp_path_factory):
    """A shared daemon that may read every test's files. Attaching to it is quicker than starting a private one."""
    with Served(tmp_path_factory.mktemp("daemon"), tmp_path_factory.getbasetemp()) as served:
        yield served.address


@pytest.fixture(params=ROUTES)
def forked(request):
    """Makes Loaders whose workers are forks of the test. The test runs once for each route by which they read."""
    return partial(forked_loader, request.param)
