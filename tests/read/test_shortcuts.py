"""The shortcuts that workers take for speed deliver what plain reading does, and fail as clearly."""

import itertools
import os
import pickle
import resource
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import psutil
import pytest

import loaderd as ld
from loaderd.batch.maker import BatchMaker
from loaderd_client.transport import bundling
from loaderd_client.transport.connection import Connection
from support import numbered, numbers_in
from watching import forked_loader, spy

SMALL_ROWS = 40  # floats: too long for the index to hold, short enough to be gathered from a map


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_warm_rows_stay_right_over_many_epochs(tmp_path, address, shuffle):
    data = numbered(tmp_path / "a", 9000, SMALL_ROWS).subset(range(7, 8000)) + numbered(tmp_path / "b", 300, SMALL_ROWS)
    with ld.Loader(data, 100, shuffle, address=address) as loader:
        for _ in range(12):
            assert sorted(numbers_in(loader)) == sorted([*range(7, 8000), *range(300)])


@pytest.mark.parametrize("damage", ["truncate", "rewrite"])
def test_a_mapped_file_that_changes_is_an_error(tmp_path, damage):
    with ld.Loader(numbered(tmp_path, 6000, SMALL_ROWS), 100, "blocks") as loader:
        for _ in range(5):
            assert len(numbers_in(loader)) == 6000
        if damage == "truncate":
            os.truncate(tmp_path / "x_1.npy", 5000)
        else:
            np.save(tmp_path / "x_1.npy", np.zeros((3000, SMALL_ROWS), "float32"))
        with pytest.raises(ld.DataError, match="x_1.npy.*(truncated|changed)"):
            for _ in range(100):
                numbers_in(loader)


@pytest.mark.parametrize("size", [5000, None])
def test_a_file_of_many_keys_that_changes_is_an_error(tmp_path, address, size):
    with h5py.File(path := tmp_path / "all.h5", "w") as file:
        for number in range(60):
            file[str(number)] = np.full(SMALL_ROWS, number)
    with ld.Loader(ld.dataset(x=ld.h5(path, "{n}")), 4, True, framework="numpy", output="x", address=address) as loader:
        for _ in range(20):
            assert sorted(row for x in loader for row in x.tolist()) == [[n] * SMALL_ROWS for n in range(60)]
        with path.open("r+b") as file:
            file.truncate(size) if size else file.write(bytes(path.stat().st_size))
        with pytest.raises(ld.DataError, match="all.h5.*(truncated|changed)"):
            for _ in range(100):
                assert all(np.count_nonzero(x[:, -1]) >= 3 for x in loader)


@pytest.mark.parametrize("replace", [os.mkdir, os.mkfifo, lambda path: os.symlink("/dev/zero", path)])
def test_a_cached_file_that_becomes_something_else_is_an_error(tmp_path, replace):
    for number in range(8):
        np.save(tmp_path / f"{number}.npy", np.full(3, number))
    with ld.Loader(ld.dataset(x=ld.npy("{n}.npy"), root=tmp_path), 2, framework="numpy", num_workers=0) as loader:
        for _ in range(3):
            assert [number for batch in loader for number in batch["x"][:, 0]] == list(range(8))
        os.remove(tmp_path / "5.npy")
        replace(tmp_path / "5.npy")
        with pytest.raises(ld.DataError, match="5.npy.*not a regular file"):
            list(loader)


@pytest.mark.parametrize("lengths", [[3], [3, 3, 3], [3, 3, 1], [3, 3, 0], [3, 3, 4], [3, 2, 3], [0, 0, 3]])
def test_rows_are_found_in_shards_of_any_lengths(tmp_path, lengths):
    for number, rows in enumerate(np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])):
        np.save(tmp_path / f"{number}.npy", rows)
    data = ld.dataset(x=ld.npy("{n}.npy").rows(), root=tmp_path)
    assert [data[at]["x"] for at in range(len(data))] == list(range(sum(lengths)))


def test_an_error_comes_with_its_own_batch_and_the_pass_goes_on(tmp_path, address):
    for number in range(400):
        np.save(tmp_path / f"{number}.npy", np.full(3, number))
    (tmp_path / "301.npy").write_bytes(b"")
    seen = []
    with ld.Loader(ld.dataset(x=ld.npy("{n}.npy"), root=tmp_path), 2, output="x", address=address) as loader:
        batches = iter(loader)
        with pytest.raises(ld.DataError, match="301.npy"):
            seen.extend(number for x in batches for number in x[:, 0].tolist())
        assert seen == list(range(300))
        assert [number for x in batches for number in x[:, 0].tolist()] == list(range(302, 400))


def slot_sizes():
    return {m.addr: m.size for m in psutil.Process().memory_maps(grouped=False) if "memfd:loaderd" in m.path}


def test_a_short_last_batch_does_not_inflate_the_slots(tmp_path, address, monkeypatch):
    monkeypatch.setattr(bundling, "BUNDLE_BYTES", 2**20)
    np.save(tmp_path / "x.npy", np.zeros((16 * 30 + 1, 2**16), "uint8"))
    earlier = slot_sizes()
    with ld.Loader(ld.dataset(x=ld.npy("x.npy").rows(), root=tmp_path), 16, output="x", address=address) as loader:
        assert [sum(map(len, loader)) for _ in range(3)] == [16 * 30 + 1] * 3
        assert 2**20 <= max(size for _, size in slot_sizes().items() - earlier.items()) < 2 * 2**20


def test_text_does_not_inflate_the_slots(tmp_path, address, monkeypatch):
    monkeypatch.setattr(bundling, "BUNDLE_BYTES", 2**20)
    monkeypatch.setattr(bundling, "BUNDLE_S", 60)
    (tmp_path / "x.pkl").write_bytes(pickle.dumps([f"{number:>50000}" for number in range(400)]))
    earlier = slot_sizes()
    with ld.Loader(ld.dataset(x=ld.pickle("x.pkl").rows(), root=tmp_path), 4, output="x", address=address) as loader:
        assert [int(text) for _ in range(2) for x in loader for text in x] == [*range(400)] * 2
        assert max(size for _, size in slot_sizes().items() - earlier.items()) < 2 * 2**20


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_kept_batches_do_not_keep_their_bundles(tmp_path, address, monkeypatch, dtype):
    import torch

    monkeypatch.setattr(bundling, "BUNDLE_BYTES", 2**21)
    torch.save(torch.arange(256, dtype=getattr(torch, dtype))[:, None].repeat(1, 2**16), tmp_path / "x.pt")
    with ld.Loader(ld.dataset(x=ld.pt("x.pt").rows(), root=tmp_path), 1, output="x", address=address) as loader:
        tracemalloc.start()
        kept = [x for _ in range(2) for x in itertools.islice(loader, 0, None, 16)]
        held_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert [x[0, -1].item() for x in kept] == [*range(0, 256, 16)] * 2
    assert held_bytes < 2 * sum(x.nbytes for x in kept)


def test_bundling_resumes_in_the_pass_after_an_error(tmp_path, address, monkeypatch):
    for number in range(400):
        np.save(tmp_path / f"{number}.npy", np.full(3, number))
    (tmp_path / "301.npy").write_bytes(b"")
    requests = spy(monkeypatch, tmp_path, Connection, "send")
    with ld.Loader(ld.dataset(x=ld.npy("{n}.npy"), root=tmp_path), 2, output="x", address=address) as loader:
        with pytest.raises(ld.DataError, match="301.npy"):
            list(loader)
        np.save(tmp_path / "301.npy", np.full(3, 301))
        earlier = len(requests.read())
        assert np.concatenate(list(loader))[:, 0].tolist() == list(range(400))
    assert len(requests.read()) - earlier < len(range(0, 400, 2))


def test_shapes_may_differ_between_batches(tmp_path, address):
    for number in range(300):
        np.save(tmp_path / f"{number}.npy", np.full(1 + number // 50, number))
    with ld.Loader(ld.dataset(x=ld.npy("{n}.npy"), root=tmp_path), 2, output="x", address=address) as loader:
        assert [row for x in loader for row in x.tolist()] == [[n] * (1 + n // 50) for n in range(300)]


@pytest.mark.parametrize("output", [None, ["name", ("record", {"again": "name"})]])
def test_lists_and_dicts_are_the_same_in_small_batches(tmp_path, address, output):
    np.save(tmp_path / "names.npy", [f"name {number}" for number in range(500)])
    np.save(tmp_path / "records.npy", np.array([(n, f"t{n}") for n in range(500)], [("n", "i4"), ("text", "U5")]))
    data = ld.dataset(name=ld.npy("names.npy").rows(), record=ld.npy("records.npy").rows(), root=tmp_path)
    with ld.Loader(data, 3, output=output, address=address) as loader:
        assert repr(list(loader)) == repr(list(ld.Loader(data, 3, output=output, num_workers=0)))
        assert loader.stats().samples == 500


def test_dicts_are_stacked_whatever_keys_the_next_batch_has(tmp_path, address):
    for number in range(400):
        (tmp_path / f"{number}.pkl").write_bytes(pickle.dumps({f"key {number // 2 % 2}": np.full(2, number)}))
    data = ld.dataset(x=ld.pickle("{n}.pkl"), root=tmp_path)
    with ld.Loader(data, 2, output="x", address=address) as loader:
        batches = [{key: values[:, 0].tolist() for key, values in batch.items()} for batch in loader]
    assert batches == [{f"key {step % 2}": [2 * step, 2 * step + 1]} for step in range(200)]


def test_a_torch_client_needs_no_extra_for_bfloat16(tmp_path, address):
    import torch

    torch.save(torch.arange(200).bfloat16()[:, None].repeat(1, 40), tmp_path / "x.pt")
    script = (
        "import sys; sys.modules['ml_dtypes'] = None; import loaderd as ld, torch\n"
        "data = ld.dataset(x=ld.pt('x.pt').rows(), root=sys.argv[1])\n"
        "x = torch.cat(list(ld.Loader(data, 2, output='x', address=sys.argv[2])))\n"
        "print(x.dtype, x[:, -1].tolist() == list(range(200)))"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path, address], capture_output=True, text=True)
    assert done.stdout == "torch.bfloat16 True\n", done.stderr


READ_ALL = """
import sys, loaderd as ld
data = ld.dataset(x=ld.npy("{n}.npy"), rows=ld.npy("{n}.npy").rows(), root=sys.argv[1])
with ld.Loader(data, 300, True, framework="numpy", num_workers=int(sys.argv[2])) as loader:
    print(sum(int((batch["x"][:, 0] == batch["rows"]).all(axis=1).sum()) for batch in loader))
"""


@pytest.mark.parametrize("workers", ["0", "2"])
def test_more_files_than_a_process_may_open(tmp_path, workers):
    for number in range(700):
        np.save(tmp_path / f"{number}.npy", np.full((2, 20), number))
    done = subprocess.run(
        [sys.executable, "-c", READ_ALL, tmp_path, workers],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)),
        env=os.environ | {"TQDM_DISABLE": "1"},  # on a busy machine, the scan takes long enough to show its bar
        capture_output=True,
        text=True,
    )
    assert (done.stdout, done.stderr) == ("1400\n", "")


@pytest.mark.parametrize("warm_batches", [0, 20])
def test_a_file_that_was_opened_ahead_is_not_read_after_its_replacement(tmp_path, warm_batches):
    for number, length in enumerate([2, 3, 2]):  # the odd one leaves the last file opened but unread
        np.save(tmp_path / f"{number}.npy", np.zeros(length))
    chosen = [[0, 1, 2], *[[0, 0]] * warm_batches, [0, 2]]
    data = ld.dataset(x=ld.npy("{n}.npy"), root=tmp_path)
    with ld.Loader(data, batch_sampler=chosen, pad=0, output="x", num_workers=0) as loader:
        batches = iter(loader)
        for _ in range(1 + warm_batches):
            next(batches)
        np.save(tmp_path / "new.npy", np.ones(2))
        os.replace(tmp_path / "new.npy", tmp_path / "2.npy")
        assert next(batches).tolist() == [[0, 0], [1, 1]]


def test_a_new_job_does_not_inherit_a_replaced_file(tmp_path, address):
    def write_and_load(value):
        np.save(tmp_path / "new.npy", np.full((64, 5000), value, "f4"))
        os.utime(tmp_path / "new.npy", (0, 0))  # as archives that are built reproducibly have it
        os.replace(tmp_path / "new.npy", tmp_path / "x.npy")
        return ld.Loader(ld.dataset(x=ld.npy("x.npy").rows(), root=tmp_path), 4, output="x", address=address)

    with write_and_load(1) as earlier:
        assert all((x == 1).all() for x in earlier)
        with write_and_load(2) as later:
            assert all((x == 2).all() for x in later)


@pytest.mark.parametrize(("route", "batches"), [("in place", 5), ("by sample", 0)])
def test_watched_workers_take_the_route_that_they_are_said_to(tmp_path, monkeypatch, route, batches):
    in_place = spy(monkeypatch, tmp_path, BatchMaker, "_read_in_place")
    with forked_loader(route, numbered(tmp_path, 50, SMALL_ROWS), 10, False) as loader:
        assert numbers_in(loader) == list(range(50))
    assert len(in_place.read()) == batches
