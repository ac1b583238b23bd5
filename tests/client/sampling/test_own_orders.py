"""Mixtures, weights and buckets, through real loaders."""

import json
import pickle
import random
from collections import Counter
from itertools import islice

import h5py
import numpy as np
import pytest

import loaderd as ld
from loaderd.protocol.requests import Bundle
from loaderd.read.cache.shuffle_buffer import ShuffleBuffer
from sequences import save_documents
from support import numbered, numbers_in
from watching import spy

HERE = {"num_workers": 0, "framework": "numpy"}
LENGTHS = np.random.default_rng(0).integers(1, 40, 90)


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Two datasets whose sample i begins with the token 100 * i, counted through both."""
    folder = tmp_path_factory.mktemp("corpora")
    documents = [100 * number + np.arange(length) for number, length in enumerate(LENGTHS)]
    return save_documents(folder / "a", "parquet", documents[:60]), save_documents(folder / "b", "npy", documents[60:])


ORDERS = {
    "mixture": lambda a, b: (ld.mix({"a": a, "b": b}, [1, 2], size=70), {"shuffle": True}),
    "mixture in blocks": lambda a, b: (ld.mix([a, b.subset(range(3, 20))], [1, 2]), {"shuffle": "blocks"}),
    "packed mixture": lambda a, b: (ld.mix([a.pack(32), b.pack(32, seed=1)], [1, 2]), {"shuffle": True}),
    "packed whole": lambda a, b: ((a + b).pack(40, split=False).subset(range(5, 40)), {"shuffle": True}),
    "weights": lambda a, b: (a + b, {"weights": LENGTHS}),
    "buckets": lambda a, b: (a + b, {"bucket_by": "x"}),
    "tokens": lambda a, b: (b + a.subset(range(50)), {"bucket_by": "x", "max_tokens": 100}),
    "buckets of a mixture": lambda a, b: (ld.mix([a, b], [1, 1]), {"bucket_by": "x", "max_tokens": 100}),
    "buckets of draws": lambda a, b: (a + b, {"weights": LENGTHS, "bucket_by": LENGTHS}),
}
EACH_ORDER = pytest.mark.parametrize("name", ORDERS)


def loader_for(name, corpora, **keywords):
    dataset, own = ORDERS[name](*corpora)
    return ld.Loader(dataset, 6, **{"pad": 0, "seed": 1} | HERE | own | keywords)


def listed(batches):
    return [{name: values.tolist() for name, values in batch.items()} for batch in batches]


def firsts(batches):
    return Counter(row[0] for batch in batches for row in batch["x"].tolist())


def noisy(sample):
    return sample | {"noise": np.float64(random.random())}


@EACH_ORDER
def test_workers_and_a_shared_daemon_change_nothing(corpora, address, name):
    with loader_for(name, corpora, transform=noisy) as here:
        expected = [listed(here) for _ in range(2)]
    assert expected[0] != expected[1]
    with loader_for(name, corpora, transform=noisy, num_workers=3, persistent_workers=True) as forked:
        assert [listed(forked) for _ in range(2)] == expected
    with loader_for(name, corpora, num_workers=2, address=address) as shared:
        for epoch in expected:
            assert len(shared) == len(epoch)
            assert listed(shared) == [{name: batch[name] for name in batch if name != "noise"} for batch in epoch]


@EACH_ORDER
def test_a_state_resumes_at_every_step_and_on_other_ranks(corpora, name):
    with loader_for(name, corpora, rank=0, world_size=2, transform=noisy) as loader:
        loader.set_epoch(3)
        steps = [(listed([batch])[0], json.loads(json.dumps(loader.state_dict()))) for batch in loader]
    with loader_for(name, corpora, rank=0, world_size=2, transform=noisy, seed=2) as loader:
        for done, (_, state) in enumerate(steps[:-1], 1):
            loader.load_state_dict(state)
            assert listed(loader) == [batch for batch, _ in steps[done:]]
        loader.set_epoch(3, skip_batches=2)
        assert listed(loader) == [batch for batch, _ in steps[2:]]
    seen = Counter()
    for rank, world in (0, 2), (1, 2), (0, 3), (1, 3), (2, 3), (0, 1):
        with loader_for(name, corpora, rank=rank, world_size=world, equal_steps=False) as loader:
            loader.load_state_dict(steps[1][1]) if world == 3 else loader.set_epoch(3)
            own = firsts(islice(loader, 2) if world == 2 else loader)
        seen += own if world > 1 else Counter()
    assert seen == own


@pytest.mark.parametrize("name", ["mixture", "weights", "tokens", "buckets of a mixture"])
def test_the_sampler_lists_the_next_epoch_and_a_pickled_loader_goes_on(corpora, name):
    numbers = np.r_[60:90, 0:50] if name == "tokens" else np.arange(90)
    with loader_for(name, corpora, rank=1, world_size=2) as loader, pickle.loads(pickle.dumps(loader)) as copy:
        indices = list(loader.sampler)
        assert len(loader.sampler) == len(indices)
        assert [row[0] // 100 for batch in copy for row in batch["x"]] == numbers[indices].tolist()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("weights", {"weights": LENGTHS + 1}),
        ("weights", {"weights": None, "shuffle": True}),
        ("buckets", {"bucket_by": LENGTHS[::-1]}),
        ("buckets", {"shuffle": False}),
        ("tokens", {"max_tokens": 101}),
        ("buckets of draws", {"weights": LENGTHS**2}),
    ],
)
def test_a_state_refuses_other_weights_lengths_and_limits(corpora, name, change):
    with loader_for(name, corpora) as loader, loader_for(name, corpora, **change) as other:
        with pytest.raises(ValueError, match="position in the order"):
            other.load_state_dict(loader.state_dict())
        with pytest.raises(ValueError, match="damaged"):
            loader.load_state_dict(loader.state_dict() | {"cursor": 91})


def test_a_state_refuses_another_mixture_but_not_scaled_weights(corpora):
    a, b = corpora
    halves = a.subset(range(30)), a.subset(range(30, 60))
    state = ld.Loader(ld.mix(halves, [7, 3]), 4, **HERE).state_dict()
    ld.Loader(ld.mix(halves, [0.7, 0.3]), 9, **HERE).load_state_dict(state)
    moved = a.subset(range(20)), a.subset(range(20, 60))
    for other in ld.mix(halves, [3, 7]), ld.mix(moved, [7, 3]), a:
        with pytest.raises(ValueError, match="the state"):
            ld.Loader(other, 4, **HERE).load_state_dict(state)
    with pytest.raises(ValueError, match="size=60, not 61"):
        ld.Loader(ld.mix(halves, [7, 3], size=61), 4, **HERE).load_state_dict(state)
    state = ld.Loader(b, 4, bucket_by="x", **HERE).state_dict()
    with pytest.raises(ValueError, match=r"batch_size=4.*batch_size=5"):
        ld.Loader(b, 5, bucket_by="x", **HERE).load_state_dict(state)


def test_a_dict_adds_each_samples_source(corpora, forked):
    mixture = ld.mix({"web": corpora[0], "unused": corpora[0], 7: corpora[1]}, {7: 1, "web": 3, "unused": 0}, size=400)
    assert len(mixture) == 400 and mixture.classes("source") == ["web", "unused", 7] and "3 source" in repr(mixture)
    with forked(mixture, 50, True, pad=0, output=("x", "source")) as loader:
        x, source = (np.concatenate(each) for each in zip(*((x[:, 0], source) for x, source in loader), strict=True))
    assert source.dtype == np.int64 and (source == np.where(x < 6000, 0, 2)).all()
    assert (source == 0).sum() == pytest.approx(300, abs=3)
    assert next(iter(ld.Loader(ld.mix(corpora, [1, 1]), None, **HERE))).keys() == {"x"}


def test_a_trillion_positions_resume_late(tmp_path, address):
    whole = numbered(tmp_path, 100)
    mixture = ld.mix([whole.subset(range(start, start + 10)) for start in range(0, 100, 10)], range(10), size=10**12)
    with ld.Loader(mixture, 450, True, address=address, framework="numpy") as loader:
        assert len(loader) == -(-(10**12) // 450)
        loader.load_state_dict(loader.state_dict() | {"cursor": 10**12 - 500, "epoch": 7})
        batches = list(loader)
    assert [len(batch["y"]) for batch in batches] == [450, 50]
    assert np.bincount(np.array(numbers_in(batches[:1])) // 10) == pytest.approx(range(0, 100, 10), abs=4)


def test_block_order_reads_a_mixture_through_the_shuffle_buffer(tmp_path, monkeypatch, forked):
    for name, numbers in ("a", np.arange(3001)), ("b", np.arange(3001, 8000)):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file.create_dataset("x", data=numbers[:, None].repeat(32, 1), chunks=(10, 32), compression="gzip")
            file["y"] = numbers
    sources = [ld.dataset(x=ld.h5(f"{n}.h5", "x").rows(), y=ld.h5(f"{n}.h5", "y").rows(), root=tmp_path) for n in "ab"]
    reads = spy(monkeypatch, tmp_path, ShuffleBuffer, "read")
    with forked(ld.mix(sources, [3, 1], size=6000), 100, "blocks", cache=False) as loader:
        numbers = numbers_in(loader)
    own = [number for number in numbers if number < 3001]
    assert sorted(own[:3001]) == list(range(3001)) and len(numbers) - len(own) == pytest.approx(1500, abs=4)
    assert reads.read()


@pytest.mark.parametrize("drawn", ["weights", "mixture"])
def test_each_repeat_of_a_sample_gets_its_own_random_window(tmp_path, address, drawn):
    np.save(tmp_path / "0.npy", np.arange(10**5))
    np.save(tmp_path / "1.npy", np.arange(10**5))
    data = ld.dataset(x=ld.npy("0.npy").random_window(2), y=ld.npy("1.npy").random_window(2), root=tmp_path)
    data = data.subset([0] * 60) if drawn == "weights" else ld.mix([data], [1], size=60)
    keywords = {"seed": 0, "framework": "numpy"} | ({"weights": np.arange(60) == 7} if drawn == "weights" else {})
    routes = []
    for size, more in (3, {"num_workers": 0}), (2, {"address": address}), (None, {"num_workers": 0}):
        with ld.Loader(data, size, **keywords, **more) as loader:
            routes.append(np.vstack([np.hstack([batch["x"], batch["y"]]) for batch in loader]))
    assert len(np.unique(routes[0][:, 0])) == 60 and (routes[0][:, :2] == routes[0][:, 2:]).all()
    assert (routes[0] == routes[1]).all() and (routes[0] == routes[2]).all()


def test_batches_in_buckets_share_requests(tmp_path, monkeypatch, address):
    data, lengths = numbered(tmp_path, 6000), np.random.default_rng(0).integers(1, 50, 6000)
    keywords = {"bucket_by": lengths, "max_tokens": 200, "seed": 0, "rank": 1, "world_size": 2, "framework": "numpy"}
    sizes = spy(monkeypatch, tmp_path, Bundle, "to_bytes", lambda bundle: len(bundle.requests))
    with ld.Loader(data, 16, address=address, **keywords) as loader:
        batches = [numbers_in([batch]) for batch in loader]
    assert batches == [numbers_in([batch]) for batch in ld.Loader(data, 16, num_workers=0, **keywords)]
    assert max(map(int, sizes.read())) > 1


def test_a_map_style_dataset_takes_weights_and_lengths():
    samples = [{"x": np.full(length, number)} for number, length in enumerate(LENGTHS)]
    with ld.Loader(samples, 50, bucket_by=list(LENGTHS), max_tokens=90, pad=-1, framework="numpy") as loader:
        batches = list(loader)
    assert firsts(batches) == Counter(range(90)) and max(batch["x"].size for batch in batches) <= 90
    with ld.Loader(numbers := list(range(6)), 4, weights=[0, 0, 0, 0, 2, 0], **HERE) as loader:
        assert [batch.tolist() for batch in loader] == [[4] * 4, [4] * 2]
        numbers.append(6)
        with pytest.raises(ValueError, match="now has 7 samples"):
            list(loader)


def test_max_tokens_counts_the_padding_of_pad_multiple(corpora):
    for lengths in "x", LENGTHS:
        with loader_for("buckets", corpora, bucket_by=lengths, max_tokens=100, pad_multiple=16) as loader:
            shapes = {batch["x"].shape for batch in loader}
        assert {(6, 16), (3, 32), (2, 48)} <= shapes and max(map(np.prod, shapes)) == 96


def test_a_plain_order_does_not_ask_for_the_length_until_it_is_used():
    class Late(list):
        def __len__(self):
            return self.size

    with ld.Loader(data := Late([5, 6, 7]), 2, **HERE) as loader:
        data.size = 3
        assert [batch.tolist() for batch in loader] == [[5, 6], [7]]


@pytest.mark.parametrize("name", ["mixture", "weights", "buckets", "packed"])
def test_skipping_keeps_the_steps_and_loses_only_the_broken(tmp_path, name):
    data = save_documents(tmp_path, "npy", [np.full(20, number) for number in range(12)])
    dataset = {"mixture": ld.mix([data], [1]), "packed": data.pack(20)}.get(name, data)
    keywords = {"weights": {"weights": np.arange(12) % 2}, "buckets": {"bucket_by": "x"}}.get(name, {})
    with ld.Loader(dataset, 1, on_error="skip", seed=0, **keywords, **HERE) as loader:
        planned = firsts(loader)
        (tmp_path / f"{(broken := max(planned, key=planned.get))}.npy").write_bytes(b"broken")
        loader.set_epoch(0)
        found = firsts(loader)
        assert found.keys() == planned.keys() - {broken} and found.total() == 12
        assert f"{broken}.npy" in str(loader.stats().skipped)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda a, b: ld.mix([a, b], [1, -1]), r"weights\[1\] is -1"),
        (lambda a, b: ld.mix([a, b], [np.nan, 1]), r"weights\[0\] is nan"),
        (lambda a, b: ld.mix([a, b], [0, 0]), "all zero"),
        (lambda a, b: ld.mix([a, b], [1]), "2 dataset.*1 weight"),
        (lambda a, b: ld.mix({"a": a}, {"b": 1}), "has the keys"),
        (lambda a, b: ld.mix([], []), "at least one"),
        (lambda a, b: ld.mix([a], [1], size=0), "size must be at least 1"),
        (lambda a, b: ld.mix([a, [1, 2]], [1, 1]), "only declared"),
        (lambda a, b: ld.mix([a, ld.dataset(y=ld.npy("y.npy"))], [1, 1]), "same fields"),
        (lambda a, b: ld.mix({"a": ld.dataset(source=ld.npy("y.npy"))}, [1]), "adds the field 'source'"),
        (lambda a, b: ld.mix([a, b.pack(8)], [1, 1]), "packed alike"),
        (lambda a, b: ld.mix([ld.mix([a], [1]), b], [1, 1]), "mixture cannot be mixed"),
        (lambda a, b: a + ld.mix([b], [1]), "mixture cannot be added"),
        (lambda a, b: ld.mix([a], [1]).subset([0]), "mixture cannot be subset"),
        (lambda a, b: ld.mix([a], [1]).split(0.5), "mixture cannot be split"),
        (lambda a, b: ld.mix([a], [1]).pack(8), "mixture cannot be packed"),
        (lambda a, b: ld.mix([a], [1])[0], "mixture cannot be indexed"),
        (lambda a, b: ld.Loader(ld.mix([a], [1]), sampler=[0]), "a mixture decides the order"),
        (lambda a, b: ld.Loader(ld.mix([a], [1]), weights=[1]), "takes no weights"),
        (lambda a, b: ld.Loader(a, weights=[1, np.inf]), r"weights\[1\] is inf"),
        (lambda a, b: ld.Loader(a, weights=np.zeros(60)), "all zero"),
        (lambda a, b: ld.Loader(a, 2, "blocks", weights=np.ones(60)), "cannot go with shuffle='blocks'"),
        (lambda a, b: ld.Loader(lambda: iter([1]), weights=[1]), "weights decides the order"),
        (lambda a, b: ld.Loader(a, bucket_by="x", batch_sampler=[[0]]), "bucket_by decides the order"),
        (lambda a, b: ld.Loader(a, None, bucket_by="x"), "takes no bucket_by"),
        (lambda a, b: ld.Loader(a, 2, max_tokens=9), "needs bucket_by"),
        (lambda a, b: ld.Loader(a, 2, bucket_by="y"), "no field 'y'"),
        (lambda a, b: ld.Loader(a, 2, bucket_by=[1, 2.5]), "sample 1 is 2.5"),
        (lambda a, b: ld.Loader(a.pack(8), 2, bucket_by="x"), "one length"),
        (lambda a, b: ld.Loader([1, 2], 2, bucket_by="x"), "only a declared"),
    ],
)
def test_what_cannot_work_is_refused_at_once(corpora, make, words):
    with pytest.raises(ValueError, match=words):
        make(*corpora)


def test_what_only_the_index_shows_is_refused_before_the_first_batch(tmp_path, corpora, address):
    a, b = corpora
    floats = save_documents(tmp_path, "npy", [np.ones(3, "float32")])
    for dataset, keywords, words in [
        (ld.mix([a, b.subset([])], [1, 1]), {}, "source 1 .* has no samples"),
        (ld.mix([a, floats], [1, 1]), {}, "holds int64 in .* and float32 in"),
        (
            save_documents(tmp_path / "mels", "npy", [np.ones((2, 3)), np.ones((2, 5))]),
            {"bucket_by": "x"},
            "only along axis 1",
        ),
        (a, {"weights": [1, 2]}, "each of 60 samples, but has 2"),
        (ld.mix([a, b], [1, 1], size=60), {"bucket_by": LENGTHS[:60]}, "each of 90 samples"),
        (a, {"bucket_by": "x", "max_tokens": 38}, f"longer than max_tokens=38; the first is sample {LENGTHS.argmax()}"),
    ]:
        for where in HERE, {"address": address, "framework": "numpy"}:
            with pytest.raises(ValueError, match=words):
                ld.Loader(dataset, 4, **keywords, **where)


def test_a_length_that_would_take_long_to_count_is_refused(corpora):
    mixture = ld.mix(corpora, [1, 1], size=10**12)
    with ld.Loader(mixture, 8, bucket_by="x", **HERE) as loader:
        assert len(loader) == 10**12 // 8
        with pytest.raises(TypeError, match="sampler has no length"):
            len(loader.sampler)
    with ld.Loader(mixture, 8, bucket_by="x", max_tokens=100, pad=0, **HERE) as loader:
        with pytest.raises(TypeError, match="has no length"):
            len(loader)
        loader.load_state_dict(loader.state_dict() | {"cursor": 10**12 - 10**12 % 8192})
        assert sum(len(batch["x"]) for batch in loader) == 10**12 % 8192
