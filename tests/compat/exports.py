"""The exports that are recorded, each both finished and interrupted."""

from contextlib import suppress

import numpy as np

import loaderd as ld

from .sources import make_loader, plain
from .states import resume

BATCHES_BEFORE_INTERRUPT = 3
_SECOND_OF_TWO = {"rank": 1, "world_size": 2, "equal_steps": False}


def _padded(batch):
    return {
        "x": batch["x"],
        "x_length": batch["x_length"],
        "half": (batch["x"][:, :1] / 2).astype("float32"),
        "kind": batch["kind"],
        "meta": [{"n": int(length)} for length in batch["x_length"]],
    }


def _assorted(batch):
    return {"x": batch["x"], "nested": {"odd": batch["x"] % 2 == 1}, "blob": [b"\xff" * (n % 3) for n in batch["x"]]}


def _joined(batch):
    return {"x": np.concatenate([field.reshape(len(field), -1)[:, :1] for field in batch.values()], axis=1)}


def _only_x(batch):
    return {"x": batch["x"]}


# An unfinished export holds a digest of how its fields are read, so every format and operation is in one of these.
EXPORTS = {
    "padded": ({"dataset": "ragged", "batch_size": 4, "shuffle": True, "seed": 7, "pad": {"x": 0}}, _padded),
    "containers": ({"dataset": "containers", "batch_size": 4, "seed": 1}, _joined),
    "media": ({"dataset": "media", "batch_size": 4, "seed": 1}, _joined),
    "indexed": ({"dataset": "indexed", "batch_size": 4, "seed": 1, "drop_last": True} | _SECOND_OF_TWO, _only_x),
    "windows": ({"dataset": "random window", "batch_size": 2, "seed": 1}, _only_x),
    "table": ({"dataset": "table", "batch_size": 2, "seed": 1, "output": {"x": "x"}}, _only_x),
    "sampler": ({"dataset": "map", "batch_size": 4, "seed": 1, "sampler": "indices"}, _assorted),
    "generator": ({"dataset": "generator", "batch_size": 9, "seed": 1}, _only_x),
}


class Interrupted(Exception):
    pass


def run_export(name, root, folder, most_batches=None):
    """Begin or continue an export, and return how many batches it took from the loader."""
    recipe, batch_fn = EXPORTS[name]
    taken = 0

    def counted(batch):
        nonlocal taken
        if taken == most_batches:
            raise Interrupted
        taken += 1
        return batch_fn(batch)

    with make_loader(root, recipe) as loader, suppress(Interrupted):
        ld.export(loader, folder, counted)
    return taken


def samples_in(folder):
    return [plain(sample) for sample in ld.exported(folder)]


def loader_over(folder):
    return ld.Loader(ld.exported(folder), 2, True, seed=5, pad=0, output={"x": "x"}, framework="numpy", num_workers=0)


def record(root, folder):
    return {name: _record_export(name, root, folder / name) for name in EXPORTS}


def _record_export(name, root, folder):
    batches = run_export(name, root, folder / "finished")
    left = batches - run_export(name, root, folder / "unfinished", BATCHES_BEFORE_INTERRUPT)
    assert left, name
    with loader_over(folder / "finished") as loader:
        next(iter(loader))
        state = loader.state_dict()
        outcome = resume(loader, state)
    return {"samples": samples_in(folder / "finished"), "batches left": left, "state": state, "outcome": outcome}
