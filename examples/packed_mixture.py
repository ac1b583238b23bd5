"""Train a causal language model on a mixture of two packed corpora, alone or under torchrun. A second run resumes."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import loaderd as ld

CONTEXT, VOCABULARY, WIDTH, HEADS = 64, 256, 32, 2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--save-every", type=int, default=10, help="steps between checkpoints")
args = parser.parse_args()
checkpoint = args.folder / "checkpoint.pt"
if distributed := dist.is_torchelastic_launched():
    dist.init_process_group("gloo")
is_first_rank = not distributed or dist.get_rank() == 0

web = ld.dataset(tokens=ld.parquet("web/part-{n}.parquet", "input_ids", dtype="int64").rows(), root=args.folder)
code = ld.dataset(tokens=ld.npy("code/{name}.npy", dtype="int64"), root=args.folder)
corpus = ld.mix({"web": web.pack(CONTEXT), "code": code.pack(CONTEXT)}, weights=[7, 3], size=480)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, segment_ids, positions):
        """The loss of predicting each token from those before it in its own document."""
        is_visible = (segment_ids[:, :, None] == segment_ids[:, None, :]).tril()
        hidden = self.layer(self.tokens(tokens) + self.positions(positions), ~is_visible.repeat_interleave(HEADS, 0))
        has_target = (segment_ids[:, :-1] == segment_ids[:, 1:]) & (segment_ids[:, 1:] != 0)  # 0 is padding
        return nn.functional.cross_entropy(self.head(hidden[:, :-1][has_target]), tokens[:, 1:][has_target])


model = LanguageModel()
replica = nn.parallel.DistributedDataParallel(model) if distributed else model
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
loader = ld.Loader(corpus, batch_size=8, shuffle=True, distributed=distributed)
stateful, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0


def save():
    """A kill leaves the old checkpoint or the new one, since a rename is atomic."""
    draft = checkpoint.with_suffix(".draft")
    torch.save({name: part.state_dict() for name, part in stateful.items()} | {"step": step}, draft)
    draft.replace(checkpoint)


if checkpoint.exists():
    saved = torch.load(checkpoint)
    for name, part in stateful.items():
        part.load_state_dict(saved[name])
    step = saved["step"]
    if is_first_rank:
        print(f"resuming after step {step}")

with loader:
    for epoch in range(loader.state_dict()["epoch"] + 1, args.epochs + 1):
        total, samples = 0.0, 0
        for batch in loader:  # the first pass finishes the saved epoch
            loss = replica(batch["tokens"], batch["segment_ids"], batch["positions"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rows, step = len(batch["tokens"]), step + 1
            total, samples = total + loss.item() * rows, samples + rows
            if is_first_rank and step % args.save_every == 0:
                save()
        if is_first_rank:
            save()
            print(f"epoch {epoch}: loss {total / samples:.4f} over {samples} samples")
if distributed:
    dist.destroy_process_group()
