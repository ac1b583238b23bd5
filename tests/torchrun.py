"""Run a script under the real torchrun, on loopback."""

import os
import subprocess
import sys


def torchrun(ranks, script, *arguments, **environment):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.run(
        [*launcher, *rendezvous, str(script), *map(str, arguments)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | environment,
        capture_output=True,
        text=True,
    )
