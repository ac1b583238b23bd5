"""obstore hangs in the fork of a process that has made a request. No trainer may run into that."""

import subprocess
import sys

import numpy as np
import pytest

from every_route import save

PROGRAM = """
import os, sys
import numpy as np, obstore.store, torch
import loaderd as ld

def own_request():
    store = obstore.store.from_url(sys.argv[1], client_options={{"allow_http": True}})
    assert store.head("0.npy")["size"]

def own_fork():
    if not (pid := os.fork()):
        own_request()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

def check(batches):
    assert sorted(int(x) for batch in batches for x in batch["x"]) == [*range(12)]

data = ld.dataset(x=ld.npy("{{n}}.npy"), root=sys.argv[1])
{}
for _ in range(2):
    check(ld.Loader(data, 4, True, transform=dict))
check(ld.Loader(torch.utils.data.Subset(data, range(12)), 4))
check(torch.utils.data.DataLoader(data, 4, num_workers=2))
assert data[3]["x"] == 3
{}
"""
FIRST_AND_LAST = {
    "after len, an index and a loader without workers": (
        "len(data), data[0], *ld.Loader(data, num_workers=0)",
        "own_fork()",
    ),
    "after its own request": ("own_request()", "own_request()"),
}


@pytest.mark.parametrize("case", FIRST_AND_LAST)
def test_a_trainer_may_fork(bucket, tmp_path, case):
    save(tmp_path, {f"{n}.npy": np.array(n) for n in range(12)})
    program = PROGRAM.format(*FIRST_AND_LAST[case])
    done = subprocess.run([sys.executable, "-c", program, bucket.upload(tmp_path)], capture_output=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, b"")
