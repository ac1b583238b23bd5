"""Two nodes train together, each with its own network, daemon and copy of the data.

    node 0                              node 1
    torchrun, rank 0    wire0 ── wire1  torchrun, rank 1
    loaderd serve                       loaderd serve

A node is a network namespace without a name, so the kernel removes it and its end of the wire with its last process.
The wire leads only to the other node, so torch's TCP store may listen on every interface.
"""

import json
import os
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from subprocess import PIPE, STDOUT

import psutil
import pytest

from support import LOADERD, Served, numbered, wait_until
from torchrun import TORCHRUN, rank_environment

COUNT = 66  # what is left after the kill divides by 2, so nothing is repeated to even the steps
HOSTS = "192.0.2.1", "192.0.2.2"  # reserved for examples
PATIENCE_S = 240  # for one run; only a failing test waits this long
IS_ROOT = os.geteuid() == 0  # anyone else may make networks only inside a user namespace


class Node:
    """A network namespace, and a daemon in it that may read only this node's data."""

    def __init__(self, stack, rank, folder, pid):
        self.rank, self._folder = rank, folder
        self._enter = entering(pid)
        numbered(folder / "data", COUNT)
        self.daemon = stack.enter_context(Served(folder / "daemon", folder / "data", program=[*self._enter, *LOADERD]))

    @contextmanager
    def training(self, *arguments):
        """This node's torchrun, which is killed with its ranks if it still runs at the end."""
        launcher = [*TORCHRUN, "--nnodes=2", f"--node-rank={self.rank}", f"--master-addr={HOSTS[0]}"]
        script = [Path(__file__).with_name("train_on_ranks.py"), self._folder / "data", *map(str, arguments)]
        own = {"LOADERD_ADDRESS": self.daemon.address, "TMPDIR": str(self._folder)}
        environment = os.environ | rank_environment(f"wire{self.rank}", "env://") | own
        with (self._folder / "log").open("w") as log:
            process = subprocess.Popen([*self._enter, *launcher, *script], env=environment, stdout=log, stderr=STDOUT)
        try:
            yield process
        finally:
            if process.poll() is None:
                parent = psutil.Process(process.pid)
                parent.suspend()  # so that it starts no more
                for member in [*parent.children(recursive=True), parent]:  # each rank has a session of its own
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            process.wait()

    def log(self):
        return (self._folder / "log").read_text()

    def samples_served(self):
        """By the daemon since it began, once it has let go of every job."""
        wait_until(lambda: not self.daemon.status()["jobs"], PATIENCE_S)
        return self.daemon.status()["samples"]


def entering(pid):
    """The start of a command that runs in that process's network namespace."""
    return ["nsenter", f"--target={pid}", "--net", *([] if IS_ROOT else ["--user", "--preserve-credentials"])]


def new_network(stack, *unshare):
    """The id of a process that keeps a new network namespace alive until its input closes."""
    holder = stack.enter_context(
        subprocess.Popen([*unshare, "sh", "-c", "echo; cat"], stdin=PIPE, stdout=PIPE, stderr=PIPE)
    )
    if not holder.stdout.readline():
        pytest.skip(f"cannot make a network namespace: {holder.stderr.read().decode().strip()}")
    return holder.pid


def ip(pid, command):
    return subprocess.run([*entering(pid), "ip", *command.split()], capture_output=True, text=True)


@pytest.fixture
def nodes(tmp_path):
    for program, package in {"ip": "iproute2", "unshare": "util-linux", "nsenter": "util-linux"}.items():
        if not shutil.which(program):
            pytest.skip(f"needs the program {program}, from {package}")
    with ExitStack() as stack:
        first = new_network(stack, "unshare", "--net", *([] if IS_ROOT else ["--map-root-user"]))
        second = new_network(stack, *entering(first), "unshare", "--net")
        if (done := ip(first, f"link add wire0 type veth peer name wire1 netns {second}")).returncode:
            pytest.skip(f"cannot make a veth pair: {done.stderr.strip()}")
        for rank, pid in enumerate((first, second)):
            for command in f"address add {HOSTS[rank]}/30 dev wire{rank}", f"link set wire{rank} up", "link set lo up":
                done = ip(pid, command)
                assert done.returncode == 0, done.stderr
        yield [Node(stack, rank, tmp_path / str(rank), pid) for rank, pid in enumerate((first, second))]


def train(nodes, folder, *kill_after):
    """Run to the end or to the kill. Returns the (epoch, sample) pairs that each node saw."""
    served = [node.samples_served() for node in nodes]
    with ExitStack() as stack:
        runs = [stack.enter_context(node.training(folder, *kill_after)) for node in nodes]
        deadline = time.monotonic() + PATIENCE_S
        while None in (codes := [run.poll() for run in runs]) and time.monotonic() < deadline:
            time.sleep(0.05)
    logs = "\n".join(f"node {node.rank}:\n{node.log()}" for node in nodes)
    assert codes == ([1, 1] if kill_after else [0, 0]), logs
    # A rank may lose its peer just before it would have killed itself.
    assert ("SIGKILL" in logs) == bool(kill_after), logs

    seen = []
    for node, earlier in zip(nodes, served, strict=True):
        steps = json.loads((folder / f"seen_{node.rank}.json").read_text())
        seen.append([(epoch, number) for epoch, batch in steps for number in batch])
        assert node.samples_served() - earlier >= len(seen[-1]) > 0  # a daemon reads ahead
    return seen


@pytest.mark.timeout(3 * PATIENCE_S)
def test_two_nodes_are_killed_and_resumed(tmp_path, nodes):
    before = train(nodes, tmp_path, 3)
    after = train(nodes, tmp_path)
    assert list(map(len, before)) == [12, 12] and list(map(len, after)) == [COUNT - 12] * 2
    everything = [(epoch, number) for epoch in range(2) for number in range(COUNT)]
    assert sorted(pair for share in before + after for pair in share) == everything
