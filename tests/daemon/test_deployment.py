"""The files in deploy/, checked by their own tools, and the sidecar arrangement in real namespaces."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from support import LOADERD, REPOSITORY, numbered, wait_until

DEPLOY = REPOSITORY / "deploy"
DAEMON_USER, OTHER_USER, TEAM = 10001, 10002, 10100
TRAINER = """
import json, os, loaderd as ld
data = ld.dataset(x=ld.npy("x_{n}.npy").rows(), y=ld.npy("y_{n}.npy").rows(), root="/data")
loader, numbers = ld.Loader(data, 32, True, framework="numpy"), []
for batch in loader:
    assert (batch["x"] == batch["y"][:, None]).all()
    numbers += batch["y"].tolist()
shm = os.statvfs("/dev/shm")
print(json.dumps({
    "numbers": sorted(numbers), "length": len(loader), "sees_data": os.path.exists("/data"), "user": os.getuid(),
    "shm_bytes": shm.f_blocks * shm.f_frsize, "processes": sum(map(str.isdigit, os.listdir("/proc"))),
    "namespaces": [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "pid", "ipc", "net")],
}))
"""


def tool(name):
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    return shutil.which(name, path=path) or pytest.skip(f"needs {name}")


def output_of(*command, **keywords):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **keywords)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.parametrize("scope", ["system", "user"])
def test_systemd_accepts_the_units(tmp_path, scope):
    """With the command's path changed to one that exists here."""
    text = (DEPLOY / "systemd" / scope / "loaderd.service").read_text()
    command = text.partition("ExecStart=")[2].split()[0]
    (unit := tmp_path / "loaderd.service").write_text(text.replace(command, sys.executable))
    environment = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    assert "loaderd" not in output_of(tool("systemd-analyze"), f"--{scope}", "verify", unit, env=environment)


def test_hadolint_accepts_the_dockerfile():
    assert not output_of(tool("hadolint"), DEPLOY / "Dockerfile")


def test_compose_accepts_its_file_and_the_trainer_gets_only_the_sockets():
    environment = os.environ | {"DATA": "/data", "TRAINER_IMAGE": "trainer"}
    text = output_of(tool("docker-compose"), "-f", DEPLOY / "compose.yaml", "config", "--format=json", env=environment)
    assert [volume["target"] for volume in json.loads(text)["services"]["trainer"]["volumes"]] == ["/run/loaderd"]


def test_the_job_fits_the_kubernetes_schema():
    assert "passed" in output_of(tool("kubernetes-validate"), "--strict", DEPLOY / "kubernetes-job.yaml")


def contained(sockets, user, groups=(), data=None):
    """The start of a command line that runs like a container: Python, the socket folder, and perhaps the data."""
    command = [tool("bwrap"), "--unshare-pid", "--unshare-ipc", "--unshare-net", "--die-with-parent", "--chdir", "/"]
    command += ["--proc", "/proc", "--dev", "/dev", "--size", str(2**20), "--tmpfs", "/dev/shm"]
    command += ["--perms", "1777", "--tmpfs", "/tmp", "--setenv", "XDG_CACHE_HOME", "/tmp"]
    system = ("/usr", "/etc", "/bin", "/lib", "/lib64")
    for folder in sorted({*system, sys.base_prefix, os.path.realpath(sys.prefix), str(REPOSITORY)}):
        command += ["--dir", os.path.dirname(folder), "--ro-bind-try", folder, folder]
    command += ["--dir", "/run", "--bind", sockets, "/run/loaderd", "--setenv", "LOADERD_ADDRESS", "/run/loaderd"]
    command += ["--ro-bind", data, "/data"] if data else []
    membership = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return [*command, tool("setpriv"), f"--reuid={user}", f"--regid={user}", membership]


@contextmanager
def sidecar(folder, *options):
    """Yields its socket folder, which anyone may enter, as a Kubernetes emptyDir."""
    (sockets := folder / "sockets").mkdir()
    sockets.chmod(0o777)
    if os.getuid() or subprocess.run([*contained(sockets, DAEMON_USER), "true"], start_new_session=True).returncode:
        pytest.skip("needs root and namespaces, to act as several users in separate containers")
    numbered(folder / "data", 200, 2**14)  # a batch is twice the size of /dev/shm
    command = [*contained(sockets, DAEMON_USER, [TEAM], folder / "data"), *LOADERD, "serve", "--root=/data", *options]
    with subprocess.Popen(command, start_new_session=True) as container:
        try:
            wait_until(lambda: (sockets / "attach.sock").exists(), 60)
            [init] = psutil.Process(container.pid).children()
            [daemon] = init.children()
            assert daemon.uids().effective == DAEMON_USER
            yield sockets, daemon
            daemon.terminate()
            assert container.wait() == 0
        finally:
            container.kill()


def train(*container):
    command = [*contained(*container), sys.executable, "-c", TRAINER]
    return subprocess.run(command, capture_output=True, text=True, start_new_session=True)


def test_a_sidecar_shares_only_its_socket_folder(tmp_path):
    with sidecar(tmp_path) as (sockets, daemon):
        done = train(sockets, DAEMON_USER)
        assert done.returncode == 0, done.stderr
        seen = json.loads(done.stdout)
        assert (seen["numbers"], seen["length"]) == (list(range(200)), 7)
        assert (seen["sees_data"], seen["user"], seen["shm_bytes"], seen["processes"]) == (False, DAEMON_USER, 2**20, 2)
        assert not {str(link.readlink()) for link in Path(f"/proc/{daemon.pid}/ns").iterdir()} & {*seen["namespaces"]}

        assert "Permission denied" in train(sockets, OTHER_USER, [TEAM]).stderr
        (sockets / "attach.sock").chmod(0o666)
        assert f"serves user {DAEMON_USER}, not user {OTHER_USER}" in train(sockets, OTHER_USER).stderr


def test_a_named_group_is_served_and_nobody_else(tmp_path):
    with sidecar(tmp_path, f"--group={TEAM}") as (sockets, _):
        assert json.loads(train(sockets, OTHER_USER, [TEAM]).stdout)["numbers"] == list(range(200))
        assert "Permission denied" in train(sockets, OTHER_USER).stderr
