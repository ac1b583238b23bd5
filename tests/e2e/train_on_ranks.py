"""A training script for torchrun: `DATA FOLDER [STEP]`. It resumes from FOLDER, and is killed after STEP steps."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import loaderd as ld
from torchrun import join_ranks

EPOCHS = 2

root, folder, last_step = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else None
join_ranks()
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
data = ld.dataset(x=ld.npy("x_{n}.npy").rows(), y=ld.npy("y_{n}.npy").rows(), root=root)
loader = ld.Loader(data, 4, shuffle=True, distributed=True, output=("x", "y"))
if (folder / "checkpoint.pt").exists():
    checkpoint = torch.load(folder / "checkpoint.pt")
    model.load_state_dict(checkpoint["model"])
    loader.load_state_dict(checkpoint["loader"])

seen = []
for epoch in range(loader.state_dict()["epoch"], EPOCHS):
    loader.set_epoch(epoch)
    for x, y in loader:
        model.zero_grad()
        (model(x / 100).squeeze(1) - y.sin()).square().mean().backward()
        for weights in model.parameters():
            dist.all_reduce(weights.grad)  # a rank with a step too many would hang here
            weights.data -= 0.1 * weights.grad
        seen.append([epoch, y.tolist()])
        (folder / f"seen_{dist.get_rank()}.json").write_text(json.dumps(seen))
        if dist.get_rank() == 0:
            torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, folder / "checkpoint.pt")
        dist.barrier()
        if len(seen) == last_step:
            os.kill(os.getpid(), signal.SIGKILL)
dist.destroy_process_group()
