"""`loaderd inspect` on columns, JSON, text, Zarr stores and archives. The code that it prints is executed."""

import gzip
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import xarray
import zarr
from PIL import Image

import loaderd as ld
from cli.inspecting import NAMES, NUMBERS, code_of, filled, inspect, numbers_of, only_batch, paint, pasted, rows, save

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
CROPPED = (12, 3, 224, 224)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def save_rows(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        write(path, "".join(f"{json.dumps(record)}\n" for record in records))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=5)
    else:
        table = pa.Table.from_pylist(records)
        with pa.ipc.new_stream(path, table.schema) as stream:
            stream.write_table(table)


def encoded(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


def grey(number, size=(70, 90)):
    return encoded(Image.new("RGB", size, (number,) * 3))


def pack(folder, archive):
    """Move a folder's files into an archive."""
    shutil.make_archive(archive.with_suffix(""), archive.suffix[1:], folder)
    shutil.rmtree(folder)


EACH_FORMAT_OF_ROWS = pytest.mark.parametrize("extension", [".parquet", ".arrow", ".jsonl"])


@EACH_FORMAT_OF_ROWS
def test_each_column_of_the_training_shards_is_a_field(tmp_path, extension):
    for part, numbers in enumerate([NUMBERS[:7], NUMBERS[7:]]):
        records = [{"emb": [n / 1] * 3, "text": str(n), "a1": n, "a2": n, "{odd} name": n} for n in numbers]
        save_rows(tmp_path / f"data/train-0000{part}-of-00002{extension}", records)
    save_rows(tmp_path / f"data/test-00000-of-00001{extension}", records * 9)
    write(tmp_path / "data/dataset_info.json", "{}")
    output = inspect(tmp_path)
    assert "  emb: 12 rows of float64 (3,)" in output
    assert "  text: 12 rows of text" in output
    shapes = {"emb": (3,), "text": (), "a1": (), "a2": (), "odd_name": ()}
    assert numbers_of(pasted(output), shapes) == NUMBERS
    assert numbers_of(pasted(inspect(tmp_path / f"data/train-00001-of-00002{extension}")), shapes) == NUMBERS[7:]


@EACH_FORMAT_OF_ROWS
def test_ragged_lists_are_padded_and_nulls_are_delivered(tmp_path, extension):
    records = [{"input_ids": [n] * (n + 1), "note": "even" if n % 2 == 0 else None} for n in NUMBERS]
    save_rows(tmp_path / f"tokens{extension}", records)
    output = inspect(tmp_path)
    assert "input_ids: 12 rows of int64 (1..12,)" in output
    assert re.search("note: 12 rows of text, .*, with nulls", output)
    assert "give the Loader pad=0" in output
    (batch,) = ld.Loader(pasted(output), 12, pad=0, num_workers=0, framework="numpy")
    assert batch["input_ids"].sum(axis=1).tolist() == [n * (n + 1) for n in NUMBERS]
    assert batch["note"] == ["even", None] * 6


@EACH_FORMAT_OF_ROWS
def test_a_column_that_a_shard_lacks_is_left_out(tmp_path, extension):
    for part in range(3):
        extra = {"extra": [0] * 50} if part else {}
        save_rows(tmp_path / f"part-{part}{extension}", [extra | {"n": n} for n in NUMBERS[part::3]])
    output = inspect(tmp_path)
    assert numbers_of(pasted(output), {"n": ()}) == NUMBERS
    assert re.search("# Left out: .*key extra", output)


def test_other_tables_and_copies_are_not_mixed_in(tmp_path):
    for extension in ".parquet", ".jsonl":
        save_rows(tmp_path / f"plays{extension}", [{"song": [n] * 9, "user": n} for n in NUMBERS])
    save_rows(tmp_path / "users.parquet", [{"age": 30}] * 5)
    assert numbers_of(pasted(inspect(tmp_path)), {"song": (9,), "user": ()}) == NUMBERS


@pytest.mark.parametrize("extension", [".parquet", ".arrow"])
@pytest.mark.parametrize("is_struct", [True, False])
def test_a_column_of_pictures_is_decoded_and_cropped(tmp_path, extension, is_struct):
    images = [grey(n, (70 + n, 90)) if is_struct else grey(n, (70 + n, 90))["bytes"] for n in NUMBERS]
    save_rows(tmp_path / f"train{extension}", [{"img": images[n], "label": n, "caption": "grey"} for n in NUMBERS])
    output = inspect(tmp_path)
    assert "img: 12 rows of uint8 (90, 70..81, 3)" in output
    assert f'img=ld.image(ld.{extension[1:]}("train{extension}", "img").rows()).random_resized_crop(224)' in output
    batch = only_batch(output)
    assert batch["img"].shape == CROPPED
    assert batch["img"][:, 0, 0, 0].tolist() == batch["label"].tolist() == NUMBERS


def test_columns_of_masks_keep_their_numbers_and_boxes_forbid_a_crop(tmp_path):
    masks = [{"image": grey(n), "annotation": encoded(Image.new("L", (70, 90), n))} for n in NUMBERS]
    save_rows(tmp_path / "masks/a.parquet", masks)
    save_rows(tmp_path / "boxes/a.parquet", [{"image": grey(n), "box": [0, 0, n, n]} for n in NUMBERS])
    batch = only_batch(inspect(tmp_path / "masks"))
    assert (batch["image"].shape, batch["annotation"].shape) == (CROPPED, (12, 224, 224))
    assert batch["annotation"][:, 0, 0].tolist() == NUMBERS
    assert only_batch(inspect(tmp_path / "boxes"))["image"].shape == (12, 90, 70, 3)


def test_a_column_of_sounds_is_decoded_and_other_bytes_are_not(tmp_path):
    records = []
    for n in NUMBERS:
        rate = 8000 if n % 3 else 16000
        soundfile.write(file := io.BytesIO(), filled(n / 16, rate // 10 + n), rate, format="FLAC")
        records.append({"audio": {"bytes": file.getvalue(), "path": f"{n}.flac"}, "hash": bytes([n])})
    save_rows(tmp_path / "a.parquet", records)
    output = inspect(tmp_path)
    assert 'audio=ld.audio(ld.parquet("a.parquet", "audio").rows(), rate=8000, mono=True)' in output
    (batch,) = ld.Loader(pasted(output), 12, pad=0, num_workers=0, framework="numpy")
    assert (batch["audio"][:, 400] * 16).round().tolist() == list(map(ord, batch["hash"])) == NUMBERS


def test_pictures_that_are_not_embedded_get_the_remedy(tmp_path):
    image = pa.array([{"bytes": None, "path": "a.png"}], pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    pq.write_table(pa.table({"image": image}), tmp_path / "a.parquet")
    assert re.search(r"Broken \(1\):\n.*not embedded", inspect(tmp_path))


@EACH_FORMAT_OF_ROWS
def test_a_truncated_shard_is_never_a_shorter_dataset(tmp_path, extension):
    for part in range(3):
        save_rows(path := tmp_path / f"part-{part}{extension}", [{"n": n} for n in NUMBERS])
    path.write_bytes(path.read_bytes()[:-12])
    output = inspect(tmp_path)
    assert re.search(r"It fails: .*part-2.*truncated", output)
    assert "import loaderd" not in output


def test_json_lines_that_are_bare_bad_or_compressed(tmp_path):
    write(tmp_path / "a.jsonl", "".join("{oops\n" if n == 5 else f"[{n}, {n}]\n\n" for n in NUMBERS))
    (tmp_path / "more.jsonl.gz").write_bytes(gzip.compress(b'{"a": 1}\n'))
    assert re.search("more.jsonl.gz: .*Decompress it", inspect(tmp_path))
    output = inspect(tmp_path / "a.jsonl")
    assert re.search("a.jsonl: in line 11, it is not JSON", output)
    (batch,) = ld.Loader(pasted(output), 12, on_error="skip", num_workers=0, framework="numpy")
    assert batch["x"][:, 0].tolist() == [n for n in NUMBERS if n != 5]


@pytest.mark.parametrize("folder", ["mel", "beside"])
def test_sidecars_are_fields(tmp_path, folder):
    for n in NUMBERS:
        save(tmp_path / f"mel/{n}.npy", filled(n, 3))
        write(tmp_path / f"{folder}/{n}.cls", f"{n}\n")
        write(tmp_path / f"{folder}/{n}.txt", f"00{n}")
        write(tmp_path / f"{folder}/{n}.json", json.dumps({"box": [n] * 4, "rare": n or None}))
    samples = list(pasted(output := inspect(tmp_path)))
    label, text = ("label", "text") if folder == "mel" else ("beside", "beside_")
    assert [sample.keys() for sample in samples] == [{"x", "box", label, text}] * 12
    assert [(s["x"][0], s["box"][3], s[label], s[text]) for s in samples] == [(n, n, n, f"00{n}") for n in NUMBERS]
    assert re.search("# Left out: .*key rare", output)


def test_captions_do_not_displace_the_class_folders(tmp_path):
    for n in NUMBERS:
        paint(tmp_path / f"class_{n % 3}/img_{n}.png", n)
        write(tmp_path / f"class_{n % 3}/img_{n}.txt", f"grey {n}")
    batch = only_batch(inspect(tmp_path))
    assert batch["image"].shape == CROPPED
    numbers = batch["image"][:, 0, 0, 0]
    assert (batch["label"].tolist(), batch["text"]) == ((numbers % 3).tolist(), [f"grey {n}" for n in numbers])


def test_sidecars_that_a_sample_lacks_are_not_used(tmp_path):
    for n in NUMBERS:
        save(tmp_path / f"{n}.npy", filled(n, 3))
        write(tmp_path / f"{n}.txt", "words")
    (tmp_path / "7.txt").unlink()
    output = inspect(tmp_path)
    assert re.search(r"\{id\}.txt is not used: .*no partner", output)
    assert numbers_of(pasted(output), {"x": (3,)}) == NUMBERS


@pytest.mark.parametrize("layout", ["classes", "pairs", "shards", "one array"])
def test_paperwork_and_the_download_change_nothing(tmp_path, layout):
    root = tmp_path / "data"
    for n in NUMBERS:
        if layout == "classes":
            paint(root / f"{NAMES[n % 3]}/{n}.png", n)
        elif layout == "pairs":
            save(root / f"x/{n}.npy", filled(n, 3))
            save(root / f"y/{n}.npy", filled(n, 2))
        else:
            save(root / (f"shard_{n}.npy" if layout == "shards" else "all.npy"), rows(NUMBERS, 3))
    before = code_of(inspect(root))
    for format in "zip", "tar", "gztar":
        download = shutil.move(shutil.make_archive(tmp_path / "download", format, root), root)
        for name in "README.txt", "classes.txt", "dataset_info.json", "state.json", "all.json", "logs/1.txt":
            write(root / name, "[1, 2]")
        output = inspect(root)
        assert code_of(output) == before
        assert "Broken" not in output
        shutil.move(download, tmp_path)


def test_texts_and_documents_are_data_where_nothing_else_is(tmp_path):
    write(tmp_path / "corpus/wiki.txt", "\n".join(NAMES))
    write(tmp_path / "corpus/README.txt", "A long story.\n" * 100)
    write(tmp_path / "all.json", json.dumps([{"x": [n, n], "y": n} for n in NUMBERS]))
    for n, name in enumerate(NAMES):
        write(tmp_path / f"reviews/{('neg', 'pos')[n % 2]}/{n}.txt", name)
    for path in tmp_path / "corpus", tmp_path / "corpus/wiki.txt":
        assert only_batch(inspect(path))["text"] == NAMES
    assert numbers_of(pasted(inspect(tmp_path / "all.json")), {"x": (2,), "y": ()}) == NUMBERS
    reviews = {sample["text"]: sample["label"] for sample in pasted(inspect(tmp_path / "reviews"))}
    assert reviews == {name: n % 2 for n, name in enumerate(NAMES)}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", ["data.zarr", "store", "data.zip"])
def test_a_zarr_store_is_its_arrays(tmp_path, version, name):
    group = zarr.create_group(tmp_path / name.removesuffix(".zip"), zarr_format=version)
    group.create_array("obs/camera", data=rows(NUMBERS, 4, 3), chunks=(2, 4, 3))
    group.create_array("y", data=np.arange(12))
    if name == "data.zip":
        pack(tmp_path / "data", tmp_path / name)
    for path in tmp_path, tmp_path / name:
        output = inspect(path)
        assert f"{name}: 1 zarr store\n" in output
        assert "  obs/camera: float32 (12, 4, 3), chunks of (2, 4, 3)" in output
        assert "Not read" not in output
        assert numbers_of(pasted(output), {"obs_camera": (4, 3), "y": ()}) == NUMBERS


def test_stores_that_are_arrays_or_have_lost_their_metadata(tmp_path):
    for field in "xy":
        zarr.create_array(tmp_path / f"{field}.zarr", data=rows(NUMBERS, 2), zarr_format=2)
    assert numbers_of(pasted(inspect(tmp_path)), {"x": (2,), "y": (2,)}) == NUMBERS
    (tmp_path / "y.zarr/.zarray").unlink()
    assert re.search("y.zarr: .*must include the hidden files", inspect(tmp_path))


@pytest.mark.parametrize("version", [2, 3])
def test_xarrays_coordinates_are_no_samples(tmp_path, version):
    for year, steps in {2020: NUMBERS[:6], 2021: NUMBERS[6:]}.items():
        variables = {name: (("time", "lat", "lon"), rows(steps, 6, 2)) for name in ("t2m", "u10")}
        variables["land"] = ("lat", "lon"), filled(-1, 6, 2)  # as long as the time axis
        coordinates = {"time": -np.arange(6), "lat": np.arange(6), "season": ("time", -np.ones(6))}
        packing = {"t2m": {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}}
        weather = xarray.Dataset(variables, coordinates)
        weather.to_zarr(tmp_path / f"{year}.zarr", zarr_format=version, encoding=packing)
    output = inspect(tmp_path)
    assert len(re.findall(r"(time|lat|season): .*, a coordinate", output)) == 3
    assert "Warning" not in output
    assert numbers_of(pasted(output), {"t2m": (6, 2), "u10": (6, 2)}) == NUMBERS
    windows = re.search(r"use (\.windows.*) in place of", output)[1]
    assert len(pasted(output.replace(").rows()", f"){windows}"))) == 6


@pytest.mark.parametrize("sample", [".png", ".npy"])
@pytest.mark.parametrize("has_labels", [True, False])
def test_webdataset_shards(tmp_path, sample, has_labels):
    for part in range(3):
        for n in NUMBERS[part::3]:
            save(tmp_path / f"loose/{n:04}{sample}", filled(n, 4, 4, 3))
            if has_labels:
                write(tmp_path / f"loose/{n:04}.cls", str(n))
        pack(tmp_path / "loose", tmp_path / f"shard-00{part}.tar")
    shapes = {"image" if sample == ".png" else "x": (4, 4, 3)} | ({"label": ()} if has_labels else {})
    output = inspect(tmp_path)
    assert f'("shard-{{shard}}.tar/{{id}}{sample}")' in output
    assert numbers_of(pasted(output), shapes) == NUMBERS
    assert numbers_of(pasted(inspect(tmp_path / "shard-001.tar")), shapes) == NUMBERS[1::3]


@pytest.mark.parametrize("archives", [["all.zip"], ["all.tar"], ["inner.tar", "outer.tar"]], ids=" in ".join)
def test_an_archive_is_a_folder(tmp_path, archives):
    for n in NUMBERS:
        save(tmp_path / f"0/x/x_{n}.npy", filled(n, 3))
        save(tmp_path / f"0/y/y_{n}.npy", filled(n, 2))
    for level, name in enumerate(archives):
        pack(tmp_path / str(level), archive := tmp_path / str(level + 1) / name)
    for path in tmp_path, archive:
        assert numbers_of(pasted(inspect(path)), {"x": (3,), "y": (2,)}) == NUMBERS


def test_classes_and_tables_reach_into_an_archive(tmp_path):
    for n in NUMBERS:
        paint(tmp_path / f"loose/{NAMES[n % 3]}/{n}.png", n % 3, (4, 4))
    pack(tmp_path / "loose", tmp_path / "photos.zip")
    shapes = {"image": (4, 4, 3), "label": ()}
    assert numbers_of(pasted(inspect(tmp_path)), shapes) == sorted([0, 1, 2] * 4)
    write(tmp_path / "list.csv", "file,label\n" + "".join(f"{NAMES[n % 3]}/{n}.png,{n % 3}\n" for n in range(5)))
    assert numbers_of(pasted(inspect(tmp_path)), shapes) == [0, 0, 1, 1, 2]


def test_a_compressed_tar_gets_the_remedy(tmp_path):
    with tarfile.open(tmp_path / "shard.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("0.cls"))
    for path in tmp_path, tmp_path / "shard.tar.gz":
        assert re.search("shard.tar.gz: it is compressed as a whole with gzip.*Decompress it", inspect(path))


def test_a_truncated_archive_is_never_a_shorter_dataset(tmp_path):
    for part in range(3):
        for n in NUMBERS:
            save(tmp_path / f"loose/{n}.npy", filled(n, 3))
        pack(tmp_path / "loose", archive := tmp_path / f"shard-{part}.tar")
    archive.write_bytes(archive.read_bytes()[:3000])
    output = inspect(tmp_path)
    assert re.search("It fails: .*shard-2.tar: .*truncated", output)
    assert "import loaderd" not in output


def test_a_missing_library_is_a_line_that_names_the_extra(tmp_path):
    for part in range(3):
        save_rows(tmp_path / f"{part}.parquet", [{"n": 1}])
    zarr.create_array(tmp_path / "a.zarr", data=np.arange(3))
    program = "import sys; sys.modules.update(pyarrow=None, zarr=None); from loaderd.cli import main; main()"
    output = subprocess.check_output([sys.executable, "-c", program, "inspect", tmp_path], text=True)
    assert re.search(r"Not read: 3 parquet files, since .*pyarrow.*loaderd\[parquet\]", output)
    assert re.search(r"Not read: 1 zarr store, since .*loaderd\[zarr\]", output)
    assert "Broken" not in output


def test_an_empty_shard_does_not_make_shapes_differ(tmp_path):
    table = pa.table({"ids": [[1, 2], [3, 4]]})
    pq.write_table(table[:0], tmp_path / "part-0.parquet")
    pq.write_table(table, tmp_path / "part-1.parquet")
    output = inspect(tmp_path)
    assert "2 rows of int64 (2,)" in output and "differ" not in output
    assert only_batch(output)["ids"].tolist() == [[1, 2], [3, 4]]
