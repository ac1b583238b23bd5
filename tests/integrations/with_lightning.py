import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from recording import BATCH, CHECKPOINTS, DATA, EPOCHS, FOLDER, Recorded

import loaderd as ld


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.validated = Recorded(), 0

    def train_dataloader(self):
        return ld.Loader(DATA, BATCH, shuffle=True, rank=self.global_rank, world_size=self.trainer.world_size)

    def val_dataloader(self):
        return ld.Loader(DATA, BATCH, rank=self.global_rank, world_size=self.trainer.world_size, equal_steps=False)

    def training_step(self, batch):
        return self.model(**batch)

    def validation_step(self, batch):
        self.validated += len(batch["y"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def train(run, callbacks, checkpoint=None):
    module = Module()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        max_epochs=EPOCHS,
        num_sanity_val_steps=0,
        callbacks=callbacks,
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        logger=False,
    )
    trainer.fit(module, ckpt_path=checkpoint)
    assert checkpoint or module.validated * trainer.world_size == EPOCHS * len(DATA)
    module.model.save(run)


by_steps = ModelCheckpoint(FOLDER, "{step}", save_top_k=-1, every_n_train_steps=4)
train("unbroken", [by_steps, ModelCheckpoint(FOLDER, "{epoch}", save_top_k=-1)])
for run, step in CHECKPOINTS.items():
    train(run, [], FOLDER / f"step={step}.ckpt")
train("end_after_validation", [], FOLDER / "epoch=1.ckpt")
