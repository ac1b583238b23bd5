"""Write small datasets, run `loaderd inspect` on them, and execute what it prints."""

import pickle
import re

import h5py
import numpy as np
import safetensors.numpy
from click.testing import CliRunner
from PIL import Image

import loaderd as ld
from loaderd.cli import main

NAMES = ["ash", "beech", "cedar", "elm", "fir", "hazel", "larch", "maple", "oak", "pine", "rowan", "yew"]
NUMBERS = list(range(12))


def inspect(path):
    result = CliRunner().invoke(main, ["inspect", str(path)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def code_of(output):
    assert "\nimport loaderd as ld\n" in output, output
    return output[output.index("\nimport loaderd as ld\n") :]


def executed(output):
    """The names that the printed code defines. Its Loader gets no workers, which spares each test a daemon."""
    exec(code_of(output).replace("= ld.Loader(ds, ", "= ld.Loader(ds, num_workers=0, "), scope := {})
    return scope


def pasted(output):
    return executed(output)["ds"]


def epoch_of(output):
    """All batches of the printed Loader."""
    with executed(output)["loader"] as loader:
        return list(loader)


def other_reading(output, root):
    """The dataset that the first doubt offers, which must be as long as it says."""
    count, fields = re.search(r"other reading.* has ([\d,]+) samples? .*\n((?:    .*\n)+)", output).groups()
    dataset = eval(f"ld.dataset({fields} root=root)", {"ld": ld, "root": root})
    assert f"{len(dataset):,}" == count
    return dataset


def left_out(output):
    return "\n".join(re.findall("# Left out: (.*)", output))


def numbers_of(dataset, shapes):
    """The samples' numbers, on which all fields must agree."""
    numbers = []
    for sample in dataset:
        assert {name: np.shape(value) for name, value in sample.items()} == shapes
        (number,) = {int(item) for value in sample.values() for item in np.ravel(value)}
        numbers.append(number)
    return sorted(numbers)


def filled(number, *shape):
    return np.full(shape, number, np.float32)


def rows(numbers, *shape):
    return np.stack([filled(number, *shape) for number in numbers])


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    match path.suffix.lower():
        case ".npy":
            np.save(path, content)
        case ".npz":
            np.savez_compressed(path, **content)
        case ".h5" | ".hdf5" | ".mat" | ".h5ad":
            with h5py.File(path, "w") as file:
                file.update(content)
        case ".pt":
            import torch

            torch.save({key: torch.as_tensor(value) for key, value in content.items()}, path)
        case ".safetensors":
            safetensors.numpy.save_file(content, path)
        case ".png" | ".bmp":
            Image.fromarray(content.astype(np.uint8)).save(path)
        case _:
            path.write_bytes(pickle.dumps(content))


def paint(path, colour, size=(70, 90), mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, (colour,) * 3 if mode == "RGB" else colour).save(path)


def only_batch(output):
    (batch,) = ld.Loader(pasted(output), 100, num_workers=0, framework="numpy")
    return batch
