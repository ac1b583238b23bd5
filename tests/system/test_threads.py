"""Under a limit on threads and processes, a loader works with what it gets, or says what is missing."""

import os
import shutil
import threading

import pytest

from loaderd.storage import concurrent_calls
from support import numbered
from system.machines import run

TRAINER = """
import resource, sys
import loaderd as ld
from support import numbers_in

data = ld.dataset(x=ld.npy("x_{n}.npy").rows(), y=ld.npy("y_{n}.npy").rows(), root=sys.argv[1])
resource.setrlimit(resource.RLIMIT_NPROC, (int(sys.argv[2]),) * 2)
try:
    with ld.Loader(data, 8, framework="numpy", num_workers=8, on_error="skip", **eval(sys.argv[3])) as loader:
        print(numbers_in(loader) == list(range(40)))
except ld.DaemonError as error:
    print(error)
"""


def train_with_threads(folder, limit, keywords="{}"):
    """The limit counts all of a user's threads and does not bind root, so this runs as a user who has no others."""
    if os.geteuid() or not shutil.which("setpriv"):
        pytest.skip("needs root and setpriv, to become another user")
    user = 2**30 + os.getpid() * 64 + limit
    reads_anything = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    prefix = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", *reads_anything]
    numbered(folder, 40)
    [outcome] = run(TRAINER, folder, limit, keywords, prefix=prefix, variables={"OPENBLAS_NUM_THREADS": 1})
    return outcome


@pytest.mark.parametrize("limit", [1, 3, 5, 7, 8])
def test_too_few_threads_are_named(tmp_path, limit):
    """ZeroMQ would abort the trainer, or its daemon."""
    assert "no further thread or process can be started" in train_with_threads(tmp_path, limit)


@pytest.mark.parametrize("keywords", ["{}", "{'transform': dict}"], ids=["declared", "user code"])
def test_fewer_workers_than_were_asked_for_will_do(tmp_path, keywords):
    assert train_with_threads(tmp_path, 13, keywords) == "True"


def test_calls_that_cannot_overlap_are_made_in_turn(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert concurrent_calls._in_threads(str, range(300)) == list(map(str, range(300)))
