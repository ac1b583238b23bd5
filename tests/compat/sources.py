"""The data behind the recordings, and loaders over it. A sample's `x` begins with a value that tells it from others.

Recordings refer to these by name, so add to them but change none. The files come from arithmetic alone, and no
library has a say in their names, keys or shapes, which are what fingerprints are made of.
"""

import json
import pickle
import shutil
import wave

import h5py
import numpy as np
import pytest

import loaderd as ld

from .releases import HERE, RECORDINGS

KEYS = 17  # samples in each format
ROOT_BYTES = 200  # parcels hold the root, so their offsets and lengths depend on how long its path is


def write_files(parent):
    """Write the data into a new folder in `parent`, and return that folder."""
    parent = parent.resolve()
    root = parent / "data".ljust(ROOT_BYTES - len(bytes(parent)) - 1, "_")
    root.mkdir()
    _write_arrays(root)
    _write_containers(root)
    _write_media(root)
    _write_twins(root)
    return root


def _numbers(start, stop):
    return np.arange(start, stop, dtype="int64")


def _write_arrays(root):
    for i in range(23):
        folder = root / "files" / ("cat", "dog", "eel")[i % 3]
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{i}.npy", np.full(1 + i % 4, i, "int64"))
    for n, bounds in enumerate([(0, 700), (700, 1031), (1031, 1500)]):
        column = _numbers(*bounds)[:, None]
        np.save(root / f"rows_{n}.npy", column.repeat(3, axis=1))
        with h5py.File(root / f"gz_{n}.h5", "w") as file:
            file.create_dataset("x", data=column.repeat(16, axis=1), chunks=(4, 16), compression="gzip")
    for i in range(9):
        np.save(root / f"clip_{i}.npy", _numbers(100 * i, 105 * i + 20))
    _numbers(0, 300).astype("<u2").tofile(root / "tokens.bin")
    (root / "t.csv").write_text("id,label\n" + "".join(f"{i * 4 % 9},{'ab'[i % 2]}\n" for i in range(11)))
    np.save(root / "times.npy", _numbers(0, 5).astype("datetime64[s]"))
    np.save(root / "records.npy", np.array([(i, i / 2) for i in range(5)], [("a", "<i2"), ("b", "<f4")]))
    for i in range(6):
        np.save(path := root / f"cut_{i}.npy", np.full(8, i, "int64"))
        if i == 4:
            path.write_bytes(path.read_bytes()[:-8])


def _write_containers(root):
    arrays = {f"s{i}": np.full(2, i, "<i8") for i in range(KEYS)}
    with h5py.File(root / "keys.h5", "w") as file:
        for i, (key, array) in enumerate(arrays.items()):
            file.create_dataset(key, data=array).attrs["weight"] = 10 * i
    np.savez_compressed(root / "keys.npz", **arrays)
    (root / "keys.pkl").write_bytes(pickle.dumps({"train": arrays}, protocol=4))
    places = {
        key: {"dtype": "I64", "shape": [2], "data_offsets": [16 * i, 16 * i + 16]} for i, key in enumerate(arrays)
    }
    header = json.dumps(places).encode()
    (root / "keys.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"".join(arrays.values()))
    shutil.copy(HERE / "inputs/keys.pt", root)  # torch.save of the same arrays, which loaderd reads without torch


def _write_media(root):
    for i in range(KEYS):
        with wave.open(str(root / f"sound_{i}.wav"), "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(np.full(12, 1024 * i, "<i2").tobytes())
        (root / f"picture_{i}.pgm").write_bytes(b"P5 3 2 255\n" + bytes([i] * 6))


def _write_twins(root):
    """Two folders with the same names. A state holds their checksums, so NumPy has no say in their bytes either."""
    header = b"\x93NUMPY\1\0\x76\0" + b"{'descr': '<i8', 'fortran_order': False, 'shape': (1,)}".ljust(117) + b"\n"
    for folder, first in ("a", 0), ("b", 100):
        (root / "twins" / folder).mkdir(parents=True)
        for i in range(7):
            (root / "twins" / folder / f"{i}.npy").write_bytes(header + (first + i).to_bytes(8, "little"))


FORMATS = {
    "h5": lambda: ld.h5("keys.h5", "s{k}"),
    "npz": lambda: ld.npz("keys.npz", "s{k}"),
    "pickle": lambda: ld.pickle("keys.pkl", ("train", "s{k}")),
    "pt": lambda: ld.pt("keys.pt", "s{k}"),
    "safetensors": lambda: ld.safetensors("keys.safetensors", "s{k}"),
    "audio": lambda: ld.audio("sound_{k}.wav", mono=True),
    "image": lambda: ld.image("picture_{k}.pgm", "L", (4, 6)),
}


def _files(root):
    return ld.dataset(x=ld.npy("files/{kind}/{i}.npy")[:1], y=ld.column("kind", encode=True), root=root)


def _rows(root):
    return ld.dataset(x=ld.npy("rows_{n}.npy").rows(), root=root)


def _in_folder(folder, root):
    return ld.dataset(x=ld.npy(folder + "{i}.npy")[:1], root=root)


def _only(field):
    return lambda root: ld.dataset(x=field(), root=root)


def _together(*formats):
    return lambda root: ld.dataset(fields={name: FORMATS[name]() for name in formats}, root=root)


def _tabled(root):
    table = {"i": [4, 0, 11, 7, 7, 2, 8], "label": list("baabcab"), "weight": np.arange(7, dtype="float32")}
    return ld.dataset(
        table,
        x=ld.npy("clip_{i}.npy", missing=-1)[:2],
        y=ld.column("label", classes=list("cba")),
        weight=ld.column("weight", dtype="float64"),
        file=ld.path("x"),
        root=root,
    )


def _dtypes(root):
    return ld.dataset(
        {"n": np.arange(5, dtype="uint8"), "flag": [True, False, False, True, True]},
        time=ld.npy("times.npy").rows(name="n"),
        record=ld.npy("records.npy").rows(name="n"),
        flag=ld.column("flag"),
        complex=ld.npy("clip_{n}.npy", dtype="complex64", missing=1j)[np.array([1, 0])],
        half=ld.npy("clip_{n}.npy", dtype="float16", missing=np.float16(0.5))[0],
        root=root,
    )


def _first_export(root):
    if not (root / "export").exists():  # a daemon reads only under its root
        shutil.copytree(RECORDINGS / "1/exports/padded/finished", root / "export")
    return ld.exported(root / "export")


# The names of these classes and functions are in the recorded states.
class Numbered:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"x": index}


class Counting:
    def __iter__(self):
        return ({"x": number} for number in range(29))


def count_up(rank, world_size):
    for number in range(rank, 41, world_size):
        yield {"x": number}


def _split_among_workers(root):
    from torch.utils.data import IterableDataset, get_worker_info

    class SplitAmongWorkers(IterableDataset):
        def __iter__(self):
            worker = get_worker_info()
            return ({"x": number} for number in range(worker.id, 29, worker.num_workers))

    return SplitAmongWorkers()


DATASETS = {
    **{name: _only(field) for name, field in FORMATS.items()},
    "files": _files,
    "rows": _rows,
    "gzip": _only(lambda: ld.h5("gz_{n}.h5", "x").rows()),
    "windows": _only(lambda: ld.raw("tokens.bin", "uint16", dtype="int64").windows(8, stride=5, shift=1)),
    "padded windows": _only(lambda: ld.npy("clip_{i}.npy").windows(16, stride=12, edge="repeat")),
    "random window": _only(lambda: ld.npy("clip_{i}.npy").random_window(6)),
    "indexed": _only(lambda: ld.raw("tokens.bin", "<u2", (2, 3), 12).rows()[..., [2, 0]][None, 1, ::-1]),
    "attribute": _only(lambda: ld.h5("keys.h5", "s{k}@weight")),
    "bfloat16": _only(lambda: ld.npz("keys.npz", "s{k}", dtype="bfloat16")),
    "truncated": _only(lambda: ld.npy("cut_{i}.npy")),
    "absent key": _only(lambda: ld.h5("gz_0.h5", "absent").rows()),
    "dtypes": _dtypes,
    "export": _first_export,
    "ragged": lambda root: ld.dataset(x=ld.npy("files/{kind}/{i}.npy"), kind=ld.column("kind"), root=root),
    "named rows": lambda root: ld.dataset(
        {"row": [5, 699, 3, 3, 40, 0, 98]}, x=ld.npy("rows_0.npy").rows(name="row"), root=root
    ),
    "by position": lambda root: ld.dataset(
        x=ld.npy("rows_{n}.npy").rows(), y=ld.h5("gz_{m}.h5", "x").rows(), pair="position", root=root
    ),
    "csv": lambda root: ld.dataset("t.csv", x=ld.npy("clip_{id}.npy")[:2], y=ld.column("label", True), root=root),
    "table": _tabled,
    "table alone": lambda root: ld.dataset({"x": [3, 1, 4, 1, 5, 9, 2, 6]}, x=ld.column("x"), root=root),
    "split": lambda root: _rows(root).subset(range(90)).split(0.7, seed=5)[0],
    "rest of a split": lambda root: _rows(root).subset(range(90)).split(0.7, seed=5)[1],
    "split by": lambda root: _files(root).split(0.6, seed=1, by="kind")[0],
    "mask": lambda root: _files(root).subset(np.arange(23) % 3 > 0),
    "sum": lambda root: _rows(root).subset([5, 3, 3, 1400]) + _rows(root).subset(range(690, 720)),
    "folder": lambda root: _in_folder("files/cat/", root),
    "absolute folder": lambda root: _in_folder(f"{root}/twins/a/", root),
    "like parts": lambda root: _in_folder("", root / "twins/b") + _in_folder("", root / "twins/a"),
    "other absolute folder": lambda root: _in_folder(f"{root}/twins/b/", root),
    "like parts swapped": lambda root: _in_folder("", root / "twins/a") + _in_folder("", root / "twins/b"),
    "containers": _together("h5", "npz", "pickle", "pt", "safetensors"),
    "media": _together("audio", "image"),
    "map": lambda root: Numbered(31),
    "long map": lambda root: Numbered(2100),  # enough for blocks of more than one sample
    "list": lambda root: [{"x": number} for number in range(19)],
    "iterable": lambda root: Counting(),
    "generator": lambda root: count_up,
    "torch iterable": _split_among_workers,
}


class Strided:
    """A sampler of 23 indices, whose order follows from its epoch, and which ranks share."""

    def __init__(self, rank, world_size):
        self.rank, self.num_replicas, self.seed, self.shuffle, self.epoch = rank, world_size, 3, True, 0

    def __len__(self):
        return len(list(iter(self)))

    def __iter__(self):
        return ((self.epoch + 7 * i) % 23 for i in range(self.rank, 23, self.num_replicas))

    def set_epoch(self, epoch):
        self.epoch = epoch


class Batched:
    def __init__(self, sampler):
        self.sampler, self.batch_size = sampler, 4

    def __iter__(self):
        indices = list(self.sampler)
        return (indices[start : start + self.batch_size] for start in range(0, len(indices), self.batch_size))


def _torch_batches(rank, world_size):
    from torch.utils.data import BatchSampler, DistributedSampler

    # Not shuffled, since that order would be torch's to change.
    return BatchSampler(DistributedSampler(range(23), world_size, rank, shuffle=False), 3, drop_last=False)


SAMPLERS = {
    "indices": lambda rank, world_size: [(5 * i) % 23 for i in range(20)],
    "short": lambda rank, world_size: [9, 0, 14, 9, 3],
    "strided": Strided,
    "batches": lambda rank, world_size: Batched(Strided(rank, world_size)),
    "torch batches": _torch_batches,
}

_OPTIONAL_MODULES = {
    "audio": ["soundfile"],
    "image": ["PIL"],
    "media": ["soundfile", "PIL"],
    "bfloat16": ["ml_dtypes"],
    "torch iterable": ["torch"],
    "torch batches": ["torch"],
}


def modules_for(recipe):
    """The optional libraries that a recipe needs."""
    names = (recipe.get(keyword) for keyword in ("dataset", "sampler", "batch_sampler"))
    return [module for name in names for module in _OPTIONAL_MODULES.get(name, ())]


def skip_unless_installed(recipe):
    for module in modules_for(recipe):
        pytest.importorskip(module)


def make_loader(root, recipe):
    """Build a Loader from a recipe: its keywords as JSON values, with names in place of datasets and samplers."""
    keywords = {"framework": "numpy", "num_workers": 0} | recipe | {"dataset": DATASETS[recipe["dataset"]](root)}
    for keyword in recipe.keys() & {"sampler", "batch_sampler"}:
        keywords[keyword] = SAMPLERS[recipe[keyword]](recipe.get("rank", 0), recipe.get("world_size", 1))
    return ld.Loader(**keywords)


def plain(value):
    """A batch or a sample as JSON values that keep its types."""
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype.name} {value.tolist()}"
    if isinstance(value, dict):
        return {name: plain(member) for name, member in value.items()}
    if isinstance(value, list):
        return [plain(member) for member in value]
    if isinstance(value, tuple):
        return {"tuple": plain(list(value))}
    return {"bytes": value.hex()} if isinstance(value, bytes) else value
