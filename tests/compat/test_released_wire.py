"""Today's client and daemon send the bytes that a release reads, and read those that it sends."""

import fcntl
import json
import os
import subprocess

import pytest

import loaderd as ld
from loaderd.protocol.messages import Message

from . import jobs, messages
from .daemons import serving
from .releases import Release, each_recorded, each_release, python, unpack
from .sources import skip_unless_installed
from .surface import key_paths

_CLIENT = "import sys; from compat.jobs import print_all; print_all(*sys.argv[1:])"


@each_recorded("messages")
def test_a_message_is_written_and_read_as_the_same_bytes(release, name, recorded):
    assert messages.EXAMPLES[name].encode().hex() == recorded
    assert Message.decode(bytes.fromhex(recorded)) == messages.EXAMPLES[name]


@each_recorded("jobs")
def test_a_job_exchanges_the_same_bytes_and_gives_the_same_batch(daemon, release, name, recorded):
    skip_unless_installed(jobs.JOBS[name])
    assert jobs.overhear(daemon, name) == recorded


@each_release
def test_no_limit_has_shrunk(release):
    for name, limit in release.read("daemon")["limits"].items():
        assert messages.limits()[name] >= limit, name


@each_release
def test_the_status_report_keeps_its_keys(release, daemon):
    assert set(release.read("daemon")["status"]) <= set(key_paths(daemon.status()))


@pytest.fixture
def checkout(release, tmp_path):
    """The release's code, from the git history."""
    if release.name == "1" and not (hasattr(os, "memfd_create") and hasattr(fcntl, "F_ADD_SEALS")):
        pytest.skip("release 1 does not run on a Python that was built without memfds")
    try:
        unpack(release.commit, tmp_path)
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a history that holds {release.commit}")
    return tmp_path


@each_release
def test_todays_daemon_serves_a_released_client(release, checkout, daemon, root):
    names = release.read("jobs")
    command = python("-c", _CLIENT, root, daemon.address, checkout, *names, checkout=checkout)
    served = json.loads(subprocess.check_output(**command))
    assert served == jobs.run_all(root, names)  # as read in this process, without a daemon
    assert {name for name, outcome in served.items() if "DataError" in outcome} == {"unreadable batch", "refused"}
    assert daemon.status(checkout)["jobs"]


@pytest.mark.parametrize("release", [Release("1")], ids="1")
def test_a_daemon_that_lacks_an_operation_says_so(release, checkout, root, tmp_path_factory):
    data = ld.dataset(x=ld.image("{n}.jpg").random_flip(), root=root)
    part = ld.dataset({"y": [0, 1] * 4}, y=ld.column("y"), root=root).split(0.5, stratify="y")[0]
    with serving(root, tmp_path_factory.mktemp("old"), checkout) as old:
        for dataset, unknown in (data, "RandomFlip"), (part, "Split"):
            with pytest.raises(ld.DaemonError, match=f"older than this client.*{unknown}"):
                ld.Loader(dataset, framework="numpy", address=old.address)
        plain = ld.dataset({"y": [0, 1]}, y=ld.column("y"), root=root)
        loader = ld.Loader(plain, weights=[1, 2], framework="numpy", address=old.address)
        with loader, pytest.raises(ld.DaemonError, match="older than this client.*Settings"):
            list(loader)
