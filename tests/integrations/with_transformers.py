from recording import BATCH, CHECKPOINTS, DATA, EPOCHS, FOLDER, Recorded
from transformers import Trainer, TrainingArguments

import loaderd as ld

ACCUMULATED = 2  # the Trainer holds this many batches at once, and counts a step for them all


class LoaderdTrainer(Trainer):
    def get_train_dataloader(self):
        args = self.args
        ranks = {"rank": args.process_index, "world_size": args.world_size}
        return ld.Loader(self.train_dataset, args.train_batch_size, shuffle=True, seed=args.seed, **ranks)

    def get_resumed_dataloader(self, dataloader, num_batches):
        dataloader.set_epoch(int(self.state.epoch), skip_batches=num_batches)
        return dataloader


def train(run, checkpoint=None):
    model = Recorded()
    args = TrainingArguments(
        FOLDER / run,
        use_cpu=True,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATED,
        learning_rate=0.1,
        save_steps=2,
        report_to="none",
        disable_tqdm=True,
    )
    LoaderdTrainer(model, args, train_dataset=DATA).train(checkpoint)
    model.save(run)


train("unbroken")
for run, step in CHECKPOINTS.items():
    train(run, str(FOLDER / "unbroken" / f"checkpoint-{step // ACCUMULATED}"))
