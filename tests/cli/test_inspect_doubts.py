"""Folders that can be read in two ways: inspect takes the safer one, or says that it is unsure."""

import re

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import loaderd as ld
from cli.inspecting import NAMES, NUMBERS, filled, inspect, left_out, other_reading, paint, pasted, rows, save


def doubts(output):
    return "\n".join(re.findall("Unsure: (.*)", output))


def test_tables_with_a_key_are_not_joined_by_position(tmp_path):
    pq.write_table(pa.table({"id": NUMBERS, "text": [name * 50 for name in NAMES]}), tmp_path / "texts.parquet")
    pq.write_table(pa.table({"id": NUMBERS[::-1], "label": NUMBERS[::-1]}), tmp_path / "labels.parquet")
    output = inspect(tmp_path)
    assert pasted(output)[0].keys() == {"id", "text"}
    assert "labels.parquet" in left_out(output) and "join them by their key" in doubts(output)


def test_a_join_by_position_is_in_doubt(tmp_path):
    pq.write_table(pa.table({"text": NAMES}), tmp_path / "texts.parquet")
    pq.write_table(pa.table({"label": NUMBERS}), tmp_path / "labels.parquet")
    assert "joined row by row" in doubts(inspect(tmp_path))


def paint_folders(root, folders):
    for folder in folders:
        for number in NUMBERS:
            paint(root / folder / f"{number}.png", number)


def test_a_few_classes_may_be_called_like_roles(tmp_path):
    paint_folders(tmp_path, ["left", "right", "up", "down", "stop"])
    dataset = pasted(inspect(tmp_path))
    assert len(dataset) == 60 and dataset[0].keys() == {"image", "label"}


@pytest.mark.parametrize(
    ("folders", "is_in_doubt"),
    [(["clean", "dirty"], True), (["with_mask", "without_mask", "other"], True), (["noisy", "clean"], False)],
)
def test_folders_that_may_be_classes(tmp_path, folders, is_in_doubt):
    paint_folders(tmp_path, folders)
    assert ("If the folders are classes" in doubts(inspect(tmp_path))) == is_in_doubt


def test_point_clouds_may_be_whole_samples(tmp_path):
    for number in NUMBERS:
        points = 300 + number
        save(tmp_path / f"{number}.npz", {"points": filled(number, points, 3), "labels": np.zeros(points, "int64")})
    assert len(other_reading(inspect(tmp_path), tmp_path)) == 12


def test_tokens_beside_their_larger_source_are_named(tmp_path):
    save(tmp_path / "raw.npy", rows(NUMBERS, 5000))
    np.arange(3000, dtype="uint16").tofile(tmp_path / "train.bin")
    assert "train.bin may hold tokens" in doubts(inspect(tmp_path))


def test_a_short_run_of_integers_may_be_tokens(tmp_path):
    save(tmp_path / "ids.npy", np.arange(30_000, dtype="uint16"))
    assert other_reading(inspect(tmp_path), tmp_path)[1]["x"].tolist() == list(range(256, 512))


def test_packed_netcdf_is_unpacked(tmp_path):
    with h5py.File(tmp_path / "air.nc", "w") as file:
        file["t2m"] = np.full((12, 4, 5), 10, "int16")
        file["t2m"].attrs.update(scale_factor=0.5, add_offset=275.0)
    [value] = pasted(inspect(tmp_path))[0].values()
    assert (value == 280).all()


def test_a_column_of_splits_is_pointed_out(tmp_path):
    paint_folders(tmp_path, ["pictures"])
    lines = [f"pictures/{number}.png,{'train' if number % 3 else 'test'}" for number in NUMBERS]
    (tmp_path / "index.csv").write_text("\n".join(["file,part", *lines]))
    assert "'part' seems to divide the rows into test; train" in doubts(inspect(tmp_path))


@pytest.mark.parametrize(("other", "is_in_doubt"), [("dogs/puppies/0.png", True), ("preview.png", False)])
def test_pictures_at_another_depth_may_be_samples(tmp_path, other, is_in_doubt):
    paint_folders(tmp_path, ["cats"])
    for name in NAMES:
        paint(tmp_path / f"dogs/{name}.png", 0)
    paint(tmp_path / other, 0)
    output = inspect(tmp_path)
    assert len(pasted(output)) == 24 and other in left_out(output)
    assert (other in doubts(output)) == is_in_doubt


@pytest.mark.parametrize(("shape", "is_in_doubt"), [((3, 5), True), ((7,), False)])
def test_only_arrays_like_the_declared_ones_may_be_samples(tmp_path, shape, is_in_doubt):
    for number in NUMBERS:
        save(tmp_path / f"{number}.npy", filled(number, 3, 5))
    for name in NAMES[:3]:
        save(tmp_path / f"late/{name}.npy", filled(0, *shape))
    assert ("late/{id}.npy" in doubts(inspect(tmp_path))) == is_in_doubt


@pytest.mark.parametrize("other", ["test/{}.png", "masks/{}/0.png"])
def test_held_out_pictures_and_masks_are_no_further_samples(tmp_path, other):
    paint_folders(tmp_path, ["images/cats/all", "images/dogs/all"])
    for name in NAMES[:3]:
        paint(tmp_path / other.format(name), 0)
    output = inspect(tmp_path)
    assert other[:5] in left_out(output) and not doubts(output)


@pytest.mark.parametrize(("length", "longer"), [(13, ["other"]), (11, ["frames"]), (40, [])])
def test_cutting_is_advised_for_the_array_that_is_a_step_longer(tmp_path, length, longer):
    save(tmp_path / "a.npz", {"frames": rows(NUMBERS, 50, 6), "other": rows(range(length), 2)})
    said = doubts(inspect(tmp_path))
    assert "key other: left out" in said and re.findall(r"key (\w+) is only a step longer", said) == longer


def list_pictures(root, cells):
    paint_folders(root, ["pictures"])
    lines = [f"pictures/{number}.png,{cell}" for number, cell in zip(NUMBERS, cells, strict=True)]
    (root / "boxes.csv").write_text("\n".join(["file,left", *lines]))


@pytest.mark.parametrize("blank", ["", "NaN"])
def test_numbers_with_a_blank_stay_numbers_and_prevent_a_crop(tmp_path, blank):
    list_pictures(tmp_path, [blank, *(number + 0.5 for number in NUMBERS[1:])])
    samples = list(pasted(inspect(tmp_path)))
    assert [sample["left"] for sample in samples] == [None, *(number + 0.5 for number in NUMBERS[1:])]
    assert samples[0]["image"].shape == (90, 70, 3)


def test_numbers_with_na_are_no_classes_and_prevent_a_crop(tmp_path):
    list_pictures(tmp_path, ["NA", *[2.5] * 11])
    output = inspect(tmp_path)
    sample = pasted(output)[1]
    assert "numbers in left stay text" in doubts(output)
    assert sample["left"] == "2.5" and sample["image"].shape == (90, 70, 3)


def test_large_whole_numbers_are_not_rounded(tmp_path):
    list_pictures(tmp_path, ["", *(123456789.0 + number for number in NUMBERS[1:])])
    assert int(pasted(inspect(tmp_path))[1]["left"]) == 123456790


def test_a_table_without_files_gets_a_remedy_that_works(tmp_path):
    (tmp_path / "table.csv").write_text("x,y\n1.5,0\n2.5,1\n")
    [remedy] = re.findall(r"own cells are the data.* as in (ld\.dataset.*)\)\.", inspect(tmp_path))
    assert [sample["x"] for sample in eval(f"{remedy}, root=root)", {"ld": ld, "root": tmp_path})] == [1.5, 2.5]
