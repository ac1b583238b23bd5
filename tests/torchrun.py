"""Run a script under the real torchrun. Ranks meet through files, as torch's TCP store listens on every interface."""

import os
import subprocess
import sys
import tempfile

import torch.distributed as dist

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def torchrun(ranks, script, *arguments, **environment):
    with tempfile.TemporaryDirectory() as folder:
        launcher = [*TORCHRUN, f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/agent"]
        environment |= rank_environment("lo", f"file://{folder}/ranks") | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        command = [*launcher, *rendezvous, str(script), *map(str, arguments)]
        return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def rank_environment(interface, init_method):
    """The variables with which ranks import the tests' modules, meet, and talk over that network interface."""
    return {
        "GLOO_SOCKET_IFNAME": interface,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")])),
        "RANKS_MEET_AT": init_method,
    }


def meeting_place():
    """The keywords for `init_process_group` in a rank that was started with those variables."""
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return {"init_method": os.environ["RANKS_MEET_AT"], "rank": rank, "world_size": world_size}


def join_ranks():
    """For the script to call, in place of `init_process_group`."""
    dist.init_process_group("gloo", **meeting_place())
