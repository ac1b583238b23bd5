"""A running `loaderd serve`, and what it says about itself."""

import http.client
import json
import os
import socket
import subprocess
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .releases import python
from .sources import make_loader

WAIT_S = 60
ATTACH_SOCKET, CONTROL_SOCKET = "attach.sock", "control.sock"  # where released clients look


@dataclass(frozen=True)
class Daemon:
    address: Path
    root: Path
    metrics_port: int

    def status(self, checkout=None):
        """The output of `loaderd status --json`, while a job is open."""
        command = python("-m", "loaderd", "status", "--json", "--address", self.address, checkout=checkout)
        with self._job():
            return json.loads(subprocess.check_output(**command))

    def metrics(self):
        """The page for Prometheus, while a job is open."""
        with self._job(), closing(http.client.HTTPConnection("127.0.0.1", self.metrics_port, WAIT_S)) as connection:
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode()

    def _job(self):
        return make_loader(self.root, {"dataset": "files", "num_workers": 1, "address": self.address})


@contextmanager
def serving(root, folder, checkout=None):
    """Run a daemon for the files under `root`, with its sockets and its cache in `folder`."""
    address, port = folder / "sockets", _free_port()
    command = python(
        "-m", "loaderd", "serve", "--address", address, "--root", root, "--metrics-port", port, checkout=checkout
    )
    command["env"] |= {"XDG_CACHE_HOME": str(folder / "cache"), "LOADERD_WORKERS": "2"}
    with subprocess.Popen(**command) as process:
        try:
            deadline = time.monotonic() + WAIT_S
            while not (address / ATTACH_SOCKET).exists():
                assert process.poll() is None and time.monotonic() < deadline, "the daemon did not start"
                time.sleep(0.01)
            yield Daemon(address, root, port)
        finally:
            process.terminate()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def shortened(folder):
    """A short path to a folder. A socket's path ends at 107 bytes, which a temporary folder's may exceed."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{fd}"
    finally:
        os.close(fd)
