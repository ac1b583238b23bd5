"""Whichever open, stat, listing or read fails, the outcome is the right data or an error."""

import json
import pickle
import re
import shutil
import subprocess

import h5py
import numpy as np
import pytest

import loaderd as ld
from every_route import save
from storage import failing_calls

ERRORS = ["EACCES", "EIO", "ESTALE", "EMFILE"]
ROWS = np.random.default_rng(0).integers(1, 100, (2, 20))

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


def class_folders(folder):
    save(folder, {"a/0.npy": ROWS[0], "far/b/1.npy": ROWS[1], "y/0.npy": 5, "y/1.npy": 6})
    (folder / "x").mkdir()
    (folder / "a").rename(folder / "x/a")
    (folder / "x/b").symlink_to("../far/b")
    fields = {"x": ld.npy("x/{kind}/{n}.npy"), "y": ld.npy("y/{n}.npy", missing=0), "kind": ld.column("kind")}
    return fields, {"x": ROWS.tolist(), "y": [5, 6], "kind": ["a", "b"]}


def table_and_named_files(folder):
    save(folder, {"a/scan.npy": ROWS[0], "b/scan.npy": ROWS[1]})
    (folder / "table.csv").write_text("case\na\nb\n")
    return {"table": "table.csv", "x": ld.npy("{case}/scan.npy", missing=0)}, {"x": ROWS.tolist()}


def rows_and_labels(folder):
    save(folder, {"x.npy": ROWS})
    np.savez(folder / "y.npz", y=[5, 6])
    return {"x": ld.npy("x.npy").rows(), "y": ld.npz("y.npz", "y").rows()}, {"x": ROWS.tolist(), "y": [5, 6]}


def compressed_members(folder):
    np.savez_compressed(folder / "x.npz", a=ROWS[0], b=ROWS[1])
    return {"x": ld.npz("x.npz", "{key}")}, {"x": ROWS.tolist()}


def several_dumps(folder):
    (folder / "x.pkl").write_bytes(b"".join(map(pickle.dumps, ROWS)))
    return {"x": ld.pickle("x.pkl").rows()}, {"x": ROWS.tolist()}


def hdf5_keys(folder):
    with h5py.File(folder / "x.h5", "w") as file:
        for name, row in zip("ab", ROWS, strict=True):
            file.create_dataset(f"{name}/x", data=row, chunks=(10,), compression="gzip")
    return {"x": ld.h5("x.h5", "{group}/x")}, {"x": ROWS.tolist()}


def hdf5_virtual(folder):
    layout = h5py.VirtualLayout(ROWS.shape, ROWS.dtype)
    with h5py.File(folder / "source.h5", "w") as file:
        file["x"] = ROWS
    layout[:] = h5py.VirtualSource("source.h5", "x", ROWS.shape)
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    return {"x": ld.h5("x.h5", "x").rows()}, {"x": ROWS.tolist()}


def hdf5_link(folder):
    with h5py.File(folder / "target.h5", "w") as target, h5py.File(folder / "x.h5", "w") as file:
        target["x"], file["x"] = ROWS[0], h5py.ExternalLink("target.h5", "x")
    return {"x": ld.h5("x.h5", "{key}")}, {"x": ROWS[:1].tolist()}


def sound(folder):
    pytest.importorskip("soundfile").write(folder / "x.flac", wave := ROWS[0] / 128, 8000)
    return {"x": ld.audio("x.flac", mono=True)}, {"x": [wave.tolist()]}


def lossy_sound(folder):
    (soundfile := pytest.importorskip("soundfile")).write(folder / "x.mp3", ROWS[0] / 128, 8000)
    with soundfile.SoundFile(folder / "x.mp3") as file:
        return {"x": ld.audio("x.mp3", mono=True)}, {"x": [file.read(dtype="float32").tolist()]}


def picture(folder):
    pytest.importorskip("PIL.Image").fromarray(ROWS.astype("uint8")).save(folder / "x.png")
    return {"x": ld.image("x.png", mode="L")}, {"x": [ROWS[..., None].tolist()]}


CASES = [class_folders, table_and_named_files, rows_and_labels, compressed_members, several_dumps]
CASES += [hdf5_keys, hdf5_virtual, hdf5_link, sound, lossy_sound, picture]


def turns(error, *, exhaustive):
    """Which calls fail with this error: all, or else those that a seed deals to it, so that each fails once."""
    return (0, 1) if exhaustive else (np.random.default_rng(0).permutation(ERRORS).tolist().index(error), len(ERRORS))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("error", ERRORS)
def test_each_call_fails_in_turn(tmp_path, request, error):
    datasets, expected = {}, {}
    for case, write in ((write.__name__, write) for write in CASES):
        (data := tmp_path / "data" / case).mkdir(parents=True)
        fields, expected[case] = write(data)
        roots = data, shutil.copytree(data, tmp_path / "copy" / case, symlinks=True)
        datasets[case] = [ld.dataset(root=root, **fields) for root in roots]
    (tmp_path / "datasets.pickle").write_bytes(pickle.dumps(datasets))

    command = failing_calls.command(tmp_path, error, *turns(error, exhaustive=request.config.getoption("--exhaustive")))
    outcomes = list(map(json.loads, subprocess.check_output(command).splitlines()))

    refusals = [(case, place, outcome) for case, place, outcome in outcomes if isinstance(outcome, str)]
    assert [(case, place, outcome) for case, place, outcome in outcomes if outcome != expected[case]] == refusals
    assert refusals, "no call has failed"
    assert not [refusal for refusal in refusals if refusal[1].startswith("no call")]
    assert not [refusal for refusal in refusals if re.search(r"not exist|no file|is missing|no array", refusal[2])]
