"""Batches equal DataLoader's, for whatever a dataset returns and for each of its keywords."""

import collections
import enum
import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import types
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch.nn.utils import rnn
from torch.utils import data
from torch.utils.data import DataLoader, default_collate, get_worker_info

import loaderd as ld
from differential import Made, assert_as_dataloader, assert_same, values

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*is not writable")
here_and_in_workers = pytest.mark.parametrize("num_workers", [0, 2])

Point = collections.namedtuple("Point", "x y")
Colour = enum.IntEnum("Colour", "RED GREEN")


class Marked(torch.Tensor):
    pass


@dataclass
class Bundle:
    tensor: torch.Tensor
    array: np.ndarray
    name: str


SAMPLES = {
    "int": lambda i: i,
    "float": lambda i: i / 3 if i else float("nan"),
    "bool": lambda i: i % 3 == 0,
    "int, then float": lambda i: i / 2 if i % 2 else i,
    "bool, then int": lambda i: i if i % 2 else True,
    "enum": lambda i: Colour(1 + i % 2),
    "text": lambda i: f"näme {i}",
    "bytes": lambda i: bytes([i]),
    "pair": lambda i: (torch.full((2, 3), i / 7), i),
    "text in a tuple": lambda i: (str(i), [str(i), "b"]),
    "list": lambda i: [i, i + 0.5, np.float32(i)],
    "range": lambda i: range(i, i + 2),
    "deque": lambda i: collections.deque([i, -i]),
    "empty containers": lambda i: ({}, [], i),
    "namedtuple": lambda i: Point(np.full(2, i), Point(i, "y")),
    "nested dict": lambda i: {"a": {"b": np.arange(3) * i, 7: [i, {"c": "text"}]}, (1, 2): i},
    "ordered dict": lambda i: collections.OrderedDict(b=i, a=-i),
    "default dict": lambda i: collections.defaultdict(list, a=i),
    "user dict": lambda i: collections.UserDict(a=torch.tensor(i)),
    "numpy dtypes": lambda i: [np.full(3, i).astype(code) for code in "?bhilBHILefdFD"],
    "numpy scalars": lambda i: [np.dtype(code).type(i) for code in "?bhilBefd"],
    "numpy text": lambda i: np.str_(i),
    "0-d array": lambda i: np.array(i, "float32"),
    "empty arrays": lambda i: (np.zeros((0, 3)), np.zeros((3, 0)), torch.zeros(0)),
    "strided array": lambda i: (np.arange(24.0).reshape(2, 3, 4) * i).T[::2],
    "mixed array dtypes": lambda i: np.full(2, i, "float32" if i % 2 else "int64"),
    "mixed tensor dtypes": lambda i: torch.full((2,), i + 0.5).to(torch.float32 if i % 2 else torch.int8),
    "tensor dtypes": lambda i: [torch.full((2,), i).to(kind) for kind in (torch.bool, torch.half, torch.complex64)],
    "bfloat16": lambda i: (torch.full((3,), i / 7, dtype=torch.bfloat16), torch.tensor(i / 7, dtype=torch.bfloat16)),
    "scalar tensor": lambda i: torch.tensor(i),
    "transposed tensor": lambda i: (torch.arange(6).reshape(2, 3) * i).T,
    "conjugate": lambda i: torch.tensor([1j * i]).conj(),
    "tensor subclass": lambda i: torch.full((2,), i).as_subclass(Marked),
    "shapes that change": lambda i: torch.full((1 + i // 4 * 40_000,), i),
    "large": lambda i: {"x": np.full((300, 300), i), "y": torch.full((300, 300), i)},
}

COLLATE_FNS = {
    "identity": lambda samples: samples,
    "nothing": lambda samples: None,
    "default": lambda samples: default_collate([(sample.sum(), len(sample)) for sample in samples]),
    "padded": lambda samples: rnn.pad_sequence(samples, batch_first=True),
    "packed": lambda samples: rnn.pack_sequence(samples, enforce_sorted=False),
    "object": lambda samples: Bundle(torch.cat(samples).bfloat16(), np.arange(500 * len(samples[0])), "name"),
    "numpy": lambda samples: {"small": np.ones(2, ">i4"), "text": np.array(["a"]), "set": {len(samples)}},
    "sparse": lambda samples: torch.cat(samples).to_sparse(),
    "tuple": lambda samples: tuple(zip(*[(sample, len(sample)) for sample in samples], strict=True)),
}


@pytest.mark.parametrize("batch_size", [4, None])
@here_and_in_workers
def test_every_kind_of_sample(num_workers, batch_size):
    dataset = Made(None)
    with ld.Loader(dataset, batch_size, num_workers=num_workers) as loader:
        for name, dataset.make in SAMPLES.items():
            assert_same(list(loader), list(DataLoader(dataset, batch_size)), name)


@here_and_in_workers
def test_every_kind_of_collate_fn(num_workers):
    dataset, chosen = Made(lambda i: torch.arange(i + 1.0)), []
    with ld.Loader(dataset, 4, num_workers=num_workers, collate_fn=lambda samples: chosen[-1](samples)) as loader:
        for name, collate_fn in COLLATE_FNS.items():
            chosen.append(collate_fn)
            assert_same(list(loader), list(DataLoader(dataset, 4, collate_fn=collate_fn)), name)


class Batched(Made):
    def __getitems__(self, indices):
        return [(index, len(indices)) for index in indices]


class Collated(Made):
    def __getitems__(self, indices):
        return {"all": torch.tensor(indices)}


NUMBERS = Made(lambda i: (i, np.full(2, i)), 11)
KEYWORDS = {
    "drop_last": (NUMBERS, {"batch_size": 4, "drop_last": True}),
    "empty": (Made(None, 0), {}),
    "a dict by number": ({0: 5, 1: 6}, {"batch_size": 2}),
    "a plain list": ([(1, "a"), (2, "b"), (3, "c")], {"batch_size": 2}),
    "an array": (np.arange(12).reshape(6, 2), {"batch_size": 4}),
    "wrappers": (
        data.Subset(data.ConcatDataset([NUMBERS, data.Subset(NUMBERS, [9, 2])]), [12, 0, 11, 5]),
        {"batch_size": 3},
    ),
    "tensors": (data.TensorDataset(torch.rand(7, 2), torch.arange(7)), {"batch_size": 3, "prefetch_factor": None}),
    "__getitems__": (data.Subset(Batched(None), range(1, 8)), {"batch_size": 3}),
    "__getitems__ collates": (Collated(None), {"batch_size": 4, "collate_fn": lambda batch: batch}),
    "sampler": (NUMBERS, {"batch_size": 2, "sampler": [3, 3, np.int64(10), -1, 0], "timeout": 0, "in_order": True}),
    "keys": ({"a": 1, ("b", 2): 2}, {"batch_size": 2, "sampler": [("b", 2), "a", "a"]}),
    "distributed sampler": (NUMBERS, {"batch_size": 2, "sampler": data.DistributedSampler(NUMBERS, 2, 1)}),
    "batch_sampler": (NUMBERS, {"batch_sampler": [[1], [5, 4, 3], [0, 0]]}),
    "batches as indices": (torch.arange(9), {"batch_size": None, "sampler": data.BatchSampler(range(9), 4, False)}),
    "unbatched collate_fn": (NUMBERS, {"batch_size": None, "collate_fn": lambda sample: sample[::-1]}),
}


@pytest.mark.parametrize("name", KEYWORDS)
@here_and_in_workers
def test_keywords(name, num_workers):
    dataset, keywords = KEYWORDS[name]
    theirs = DataLoader(dataset, **keywords)
    with ld.Loader(dataset, num_workers=num_workers, **keywords) as ours:
        assert len(ours) == len(theirs)
        assert_same(list(ours), list(theirs))


@here_and_in_workers
def test_samplers_run_lazily_and_their_errors_come_in_turn(num_workers):
    class Endless:
        fails_at = None

        def __iter__(self):
            for number in itertools.count():
                if number == self.fails_at:
                    raise KeyError("sampler")
                yield number % 10

    with ld.Loader(Made(int), 4, sampler=(sampler := Endless()), num_workers=num_workers) as loader:
        assert values(itertools.islice(loader, 5)) == [*range(10)] * 2
        sampler.fails_at, batches = 9, iter(loader)
        assert values(itertools.islice(batches, 2)) == [*range(8)]
        with pytest.raises(KeyError, match="sampler"):
            next(batches)


@here_and_in_workers
def test_an_interrupt_inside_a_sampler_does_not_end_the_epoch(num_workers):
    interrupts = [KeyboardInterrupt]

    class Interrupted:
        def __iter__(self):
            for number in range(30):
                if number == 21 and interrupts:
                    raise interrupts.pop()
                yield number

    with ld.Loader(Made(int), 2, sampler=Interrupted(), num_workers=num_workers) as loader:
        batches, seen = iter(loader), []
        with pytest.raises(KeyboardInterrupt):
            seen.extend(batches)
        assert values([*seen, *batches]) == [*range(30)]


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_changes_between_epochs_are_seen_unless_workers_persist(persistent_workers):
    dataset, sampler = Made(int), [0, 1, 2]
    keywords = {"batch_size": 2, "sampler": sampler, "num_workers": 2, "persistent_workers": persistent_workers}
    theirs = DataLoader(dataset, **keywords)
    with ld.Loader(dataset, **keywords) as ours:
        assert_same(list(ours), list(theirs))
        dataset.make, sampler[:] = lambda i: -i, [5, 4, 3, 2]
        assert values(ours) == values(theirs) == [number if persistent_workers else -number for number in sampler]
        next(iter(ours))
        assert values(ours) == values(theirs)
    del theirs


@here_and_in_workers
def test_a_dataset_may_grow_between_epochs(num_workers):
    with ld.Loader(dataset := Made(int), 4, True, num_workers=num_workers) as loader:
        for dataset.count in (10, 25, 3):
            assert sorted(values(loader)) == [*range(dataset.count)]


def test_worker_info_and_worker_init_fn():
    def initialise(worker):
        get_worker_info().dataset.initialised_as = worker

    def describe(_):
        info = get_worker_info()
        return info.id, info.dataset.initialised_as, info.num_workers, info.seed - info.id, info.dataset is dataset

    dataset = Made(describe, 40)
    with ld.Loader(dataset, None, num_workers=2, worker_init_fn=initialise) as loader:
        ids, initialised_as, counts, seeds, is_own = zip(*loader, strict=True)
    assert ids == initialised_as and set(ids) <= {0, 1}
    assert set(counts) == {2} and len(set(seeds)) == 1 and all(is_own)
    assert list(ld.Loader(Made(lambda _: get_worker_info(), 1), None, num_workers=0, worker_init_fn=exit)) == [None]


def test_handles_that_were_opened_before_the_fork(tmp_path):
    arrays = np.random.default_rng(0).integers(256, size=(60, 20_000), dtype="uint8")
    np.savez_compressed(tmp_path / "a.npz", *arrays)
    arrays.tofile(tmp_path / "a.bin")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=arrays, compression="gzip")

    def read(index):
        raw.seek(index * 20_000)
        return archive[f"arr_{index}"], hdf5["x"][index], np.frombuffer(raw.read(20_000), "uint8")

    with (
        np.load(tmp_path / "a.npz") as archive,
        h5py.File(tmp_path / "a.h5") as hdf5,
        open(tmp_path / "a.bin", "rb") as raw,
        ld.Loader(Made(read, 60), 2, num_workers=3) as loader,
    ):
        read(7)
        for batches in zip(*loader, strict=True):
            assert_same(torch.cat(batches).numpy(), arrays)
        assert raw.tell() == 8 * 20_000 and raw.read(9) == arrays[8, :9].tobytes()


@pytest.mark.parametrize("mode", ["r+b", "a+b", "nameless"])
def test_writable_handles_have_their_own_offsets_too(tmp_path, mode):
    (tmp_path / "file").touch()
    with tempfile.TemporaryFile(buffering=0) if mode == "nameless" else open(tmp_path / "file", mode, 0) as file:
        file.write(bytes(range(10)))
        file.seek(3)
        with ld.Loader(Made(lambda index: (file.seek(index), file.read(1))[1][0]), 2, num_workers=2) as loader:
            assert values(loader) == [*range(10)]
        assert file.tell() == 3


def test_workers_do_not_overwrite_each_others_output(tmp_path, capfd, monkeypatch):
    def log(index):
        for file in files:
            file.write(str(index)), file.flush()
        os.write(2, str(index).encode())

    with open(tmp_path / "w", "w") as w, open(tmp_path / "a", "a+") as a, open(tmp_path / "out", "w+") as out:
        files = w, a, out
        monkeypatch.setattr(sys, "stdout", out)
        with ld.Loader(Made(log), num_workers=2) as loader:
            list(loader)
        log("!")
        monkeypatch.undo()
    for text in (capfd.readouterr().err, *(Path(file.name).read_text() for file in files)):
        assert "".join(sorted(text)) == "!0123456789"


def test_dataloaders_attributes_can_be_read_and_not_assigned():
    keywords = {"batch_size": 2, "drop_last": True, "num_workers": 1, "collate_fn": list, "worker_init_fn": int}
    keywords |= {"pin_memory": True, "generator": torch.Generator(), "timeout": 9, "prefetch_factor": 3}
    keywords |= {"persistent_workers": True, "sampler": [0]}
    with ld.Loader(NUMBERS, **keywords) as loader:
        for name, value in (keywords | {"dataset": NUMBERS}).items():
            assert getattr(loader, name) == value
            setattr(loader, name, getattr(loader, name))
            if name != "worker_init_fn":
                with pytest.raises(ValueError, match=f"{name} cannot be changed"):
                    setattr(loader, name, None)
        loader.note = "frameworks keep their own things on a loader"


def test_a_worker_init_fn_may_be_assigned_as_lightning_does():
    dataset = Made(lambda _: getattr(dataset, "worker", None), 1)
    with ld.Loader(dataset, None, num_workers=1) as loader:
        assert list(loader) == [None]
        loader.worker_init_fn = lambda worker: setattr(dataset, "worker", worker)
        assert list(loader) == [0]


@pytest.mark.parametrize("keywords", [{}, {"shuffle": True}, {"shuffle": "blocks", "rank": 1, "world_size": 3}])
def test_the_loaders_own_sampler_gives_the_next_pass(keywords):
    with ld.Loader(range(20_001), 1000, num_workers=0, **keywords) as loader:
        for epoch in (0, 5):
            loader.sampler.set_epoch(epoch)
            assert list(loader.sampler) == values(loader)
        assert len(loader.sampler) == 20_001 // keywords.get("world_size", 1)
    assert len(ld.Loader(range(7), 4, drop_last=True, num_workers=0).sampler) == 7
    assert list(ld.Loader(range(3), batch_sampler=[[2]], num_workers=0).sampler) == [0, 1, 2]


def test_objects_that_are_shared_with_the_trainer():
    def note(index):
        with counter.get_lock():
            counter.value += 1
        seen[index] = offset.item()
        queue.put(index)
        return index

    with multiprocessing.Manager() as manager:
        seen, counter, offset = manager.dict(), multiprocessing.Value("i"), torch.zeros(()).share_memory_()
        queue = manager.Queue()
        with ld.Loader(Made(note, 40), 4, num_workers=2, persistent_workers=True) as loader:
            for epoch in (1, 2):
                offset += 1
                assert values(loader) == sorted(queue.get() for _ in range(40)) == [*range(40)]
                assert dict(seen) == dict.fromkeys(range(40), epoch) and counter.value == 40 * epoch
    multiprocessing.heap.BufferWrapper._heap = multiprocessing.heap.Heap()  # it would keep its file open


def test_local_and_redefined_classes(monkeypatch):
    notebook = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    cell = "import typing\nclass Pair(typing.NamedTuple):\n    a: int\n    b: int"
    exec(cell, vars(notebook))
    earlier, local = notebook.Pair, collections.namedtuple("local", "pair")
    exec(cell, vars(notebook))
    dataset = Made(lambda i: (local(earlier(i, i)), notebook.Pair(i, i)))
    with ld.Loader(dataset, 4, num_workers=1) as loader:
        assert_same(list(loader), list(DataLoader(dataset, 4)))


def test_types_that_were_registered_with_default_collate(monkeypatch):
    registry = data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(registry, Point, lambda points, **_: sum(point.x for point in points))
    monkeypatch.setitem(registry, complex, lambda numbers, **_: torch.tensor(numbers))
    assert_as_dataloader(Made(lambda i: {"point": Point(i, i), "number": 1j * i}), batch_size=4, num_workers=1)


SCRIPT = """
import collections, sys, torch, loaderd as ld

Pair = collections.namedtuple("Pair", "number is_worker")

class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return Pair(index, torch.utils.data.get_worker_info() is not None)

if __name__ == "__main__":
    for context in ("fork", "spawn"):
        [batch] = ld.Loader(Numbers(), 4, num_workers=1, multiprocessing_context=context)
        print(type(batch) is Pair, batch.number.tolist(), batch.is_worker.all().item())
"""


def test_classes_of_the_main_script_under_fork_and_spawn(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "train.py"]
    done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    assert (done.stdout, done.stderr) == ("True [0, 1, 2, 3] True\n" * 2, "")


@pytest.mark.parametrize("inner", [DataLoader, ld.Loader])
def test_a_loader_is_not_batched_twice_in_silence(inner):
    batches = inner(range(8), 4, num_workers=0)
    with pytest.raises(TypeError, match=f"a {inner.__name__} gives whole batches.*Pass its .dataset"):
        ld.Loader(batches)
    with pytest.warns(UserWarning, match="second batch axis"):
        assert values(ld.Loader(batches, 2, num_workers=0)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert values(ld.Loader(batches, None, num_workers=0)) == [*range(8)]
    assert values(ld.Loader(inner(range(8), None, num_workers=0), num_workers=0)) == [*range(8)]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ("data/x.npy", "not a path.*ld.dataset"),
        (Path("data"), "not a path.*ld.dataset"),
        (Made, r"not its class: pass Made\(...\)"),
        (ld.npy("x.npy"), "not a Field"),
        ({"x": np.zeros(9), "y": np.zeros(9)}, "indexed by names such as 'x'"),
    ],
)
def test_what_is_no_dataset_is_named(dataset, message):
    with pytest.raises(TypeError, match=message):
        ld.Loader(dataset, 2)


def test_workers_outlive_the_thread_that_began_their_pass():
    with ld.Loader(Made(int, 40), 2, num_workers=1) as loader:
        batches = iter(loader)
        (thread := threading.Thread(target=next, args=(batches,))).start()
        thread.join()
        assert values(batches) == [*range(2, 40)] and not loader.stats().worker_restarts


@here_and_in_workers
def test_what_dataloader_refuses_arrives_as_lists(num_workers):
    with ld.Loader(
        Made(lambda i: {"none": None, "words": np.array(["a"] * i, str)}, 2), 2, num_workers=num_workers
    ) as ours:
        assert list(ours) == [{"none": [None, None], "words": [[], ["a"]]}]


@here_and_in_workers
def test_the_numpy_framework_turns_tensors_into_arrays(num_workers):
    dataset = Made(lambda i: (torch.full((2,), i), i), 2)
    with ld.Loader(dataset, 2, num_workers=num_workers, framework="numpy") as loader:
        assert_same(list(loader), [[np.array([[0, 0], [1, 1]]), np.arange(2)]])


class Packed(rnn.PackedSequence):
    pass


@pytest.mark.parametrize("kind", [rnn.PackedSequence, Packed])
@here_and_in_workers
def test_a_device_gets_every_tensor_but_the_sizes_of_a_packed_sequence(num_workers, kind):
    def collate(samples):
        return Bundle(samples[0], np.ones(999), "name"), kind(*rnn.pack_sequence(samples, enforce_sorted=False))

    dataset = Made(lambda i: torch.ones(i + 1), 2)
    with ld.Loader(dataset, 2, num_workers=num_workers, collate_fn=collate, device="meta") as loader:
        [(bundle, packed)] = loader
    assert bundle.tensor.is_meta and packed.data.is_meta and packed.sorted_indices.is_meta
    assert type(packed) is kind and packed.batch_sizes.tolist() == [2, 1] and bundle.array.sum() == 999


@pytest.mark.parametrize("keywords", [{}, {"transform": int}, {"on_error": "skip"}], ids=str)
def test_a_dataset_is_indexed_through_its_class_on_every_route(keywords):
    dataset = Made(int, 8)
    dataset.__getitem__ = lambda index: -index
    assert values(ld.Loader(dataset, 4, num_workers=0, **keywords)) == values(DataLoader(dataset, 4))
