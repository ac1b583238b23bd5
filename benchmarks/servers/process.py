"""Starts a server's process so that it cannot outlive its user."""

import ctypes
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

LOOPBACK = "127.0.0.1"
PR_SET_PDEATHSIG = 1


@contextmanager
def running(command, **keywords):
    prctl = ctypes.CDLL(None).prctl
    with subprocess.Popen(command, preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL), **keywords) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serving(module, *arguments):
    """Runs a module that prints its ports once it listens, and gives those."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with running(command, cwd=Path(__file__).parent.parent, stdout=subprocess.PIPE) as process:
        yield [int(port) for port in process.stdout.readline().split()]
