import torch
from accelerate import Accelerator
from recording import BATCH, CHECKPOINTS, DATA, EPOCHS, FOLDER, Recorded

import loaderd as ld


def train(run, checkpoint=None):
    accelerator, recorded = Accelerator(cpu=True), Recorded()
    ranks = {"rank": accelerator.process_index, "world_size": accelerator.num_processes}
    loader = ld.Loader(DATA, BATCH, shuffle=True, device=accelerator.device, **ranks)
    model, optimizer, loader = accelerator.prepare(recorded, torch.optim.SGD(recorded.parameters(), 0.1), loader)
    accelerator.register_for_checkpointing(loader)
    if checkpoint:
        accelerator.load_state(checkpoint)
    steps = 0
    for _ in range(loader.state_dict()["epoch"], EPOCHS):
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            if (steps := steps + 1) in CHECKPOINTS.values() and not checkpoint:
                accelerator.save_state(FOLDER / f"checkpoint-{steps}")
    recorded.save(run)


train("unbroken")
for run, step in CHECKPOINTS.items():
    train(run, FOLDER / f"checkpoint-{step}")
