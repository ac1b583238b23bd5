"""Images, sounds and arrays that lie in another file as its values, against the same files on their own."""

import io
import pickle

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

import loaderd as ld
from every_route import assert_same, check, refused

PLAIN = {"compression": "none", "use_dictionary": False}


def encoded(save):
    save(buffer := io.BytesIO())
    return buffer.getvalue()


def picture(number, format="JPEG", **options):
    pixels = np.random.default_rng(number).integers(256, size=(30 + number, 40, 3), dtype=np.uint8)
    return encoded(lambda file: Image.fromarray(pixels).save(file, format, **options))


def sound(number, rate=8000):
    wave = np.random.default_rng(number).uniform(-1, 1, 100 * (number + 1))
    return encoded(lambda file: soundfile.write(file, wave, rate, format="FLAC"))


def in_parquet(folder, values, **options):
    pq.write_table(pa.table({"x": values}), folder / "data.parquet", row_group_size=2, **options)
    return ld.parquet(folder / "data.parquet", "x").rows()


def in_structs(folder, contents):
    return in_parquet(folder, [{"bytes": content, "path": "name"} for content in contents], **PLAIN)


def in_pickle(folder, contents):
    (folder / "data.pkl").write_bytes(pickle.dumps([{"bytes": content, "path": None} for content in contents]))
    return ld.pickle(folder / "data.pkl").rows()


def in_h5(folder, contents):
    with h5py.File(folder / "data.h5", "w") as file:
        rows = file.create_dataset("x", (len(contents),), h5py.vlen_dtype(np.uint8))
        for number, content in enumerate(contents):
            rows[number] = np.frombuffer(content, np.uint8)
    return ld.h5(folder / "data.h5", "x").rows()


def as_files(folder, contents):
    for number, content in enumerate(contents):
        (folder / f"{number}.file").write_bytes(content)
    return folder / "{n}.file"


def in_binary(folder, contents):
    return ld.binary(as_files(folder, contents))


def assert_alike(field, on_its_own, address):
    def batches(x, **where):
        with ld.Loader(ld.dataset(x=x), 2, True, seed=1, pad=0, framework="numpy", **where) as loader:
            return [*loader, *loader]

    assert_same(list(ld.dataset(x=field)), list(ld.dataset(x=on_its_own)))
    assert_same(batches(field, address=address), batches(on_its_own, num_workers=0))


@pytest.mark.parametrize("holder", [in_parquet, in_structs, in_pickle, in_h5, in_binary])
def test_a_value_decodes_like_its_file(tmp_path, address, holder):
    arrays = [encoded(lambda file, n=n: np.save(file, np.arange(n + 2.0))) for n in range(3)]
    for name, declare, contents in (
        ("image", lambda where: ld.image(where, "L", dtype="float32")[::2], [picture(0), picture(1, "PNG")]),
        ("crop", lambda where: ld.image(where).random_resized_crop(16).channels_first(), map(picture, range(5))),
        ("audio", lambda where: ld.audio(where, rate=4000, mono=True), [sound(0), sound(1, 16000)]),
        ("npy", lambda where: ld.npy(where)[1:], arrays),
    ):
        (folder := tmp_path / name).mkdir()
        contents = list(contents)
        assert_alike(declare(holder(folder, contents)), declare(as_files(folder, contents)), address)


@pytest.mark.parametrize("holder", [in_parquet, in_structs])
def test_windows_are_cut_from_encoded_sounds(tmp_path, address, holder):
    contents = [sound(number) for number in range(5)]
    field, files = (ld.audio(where(tmp_path, contents), mono=True) for where in (holder, as_files))
    assert_alike(field.windows(150, stride=100), files.windows(150, stride=100), address)
    assert_alike(field.random_window(250), files.random_window(250), address)


def test_values_whose_length_the_index_cannot_know_have_no_windows(tmp_path):
    refused(ld.dataset(x=ld.audio(in_pickle(tmp_path, [sound(1)])).random_window(9)), None, "Parquet or Arrow")


@pytest.mark.parametrize("holder", [in_structs, in_h5])
@pytest.mark.parametrize(
    ("declare", "contents", "words"),
    [
        (ld.image, [picture(0), picture(0), picture(0)[:700]], ["truncated"]),
        (ld.image, [picture(0), picture(0), sound(0)], ["FLAC", "ld.audio"]),
        (ld.audio, [sound(0), sound(0), sound(0, 16000)], ["16000 Hz", "8000 Hz", "rate="]),
    ],
    ids=["cut", "other format", "other rate"],
)
def test_a_bad_value_is_named_with_its_row(tmp_path, address, holder, declare, contents, words):
    refused(ld.dataset(x=declare(holder(tmp_path, contents))), address, "data.", "in row 2", *words)


def test_a_null_is_missing(tmp_path, address):
    field = in_parquet(tmp_path, [picture(0, "PNG"), None])
    refused(ld.dataset(x=ld.image(field)), address, "row 1", "null", "missing=")
    pixels = np.asarray(Image.open(io.BytesIO(picture(0, "PNG"))))
    check(ld.dataset(x=ld.image(field, missing=None)), address, x=[pixels, None])
    check(ld.dataset(x=ld.image(field, size=(30, 40), missing=0)), address, x=[pixels, np.zeros_like(pixels)])
    refused(ld.dataset(x=ld.image(field, missing=0)), address, "no shape to fill")


def test_what_holds_no_file_is_refused(tmp_path):
    refused(ld.dataset(x=ld.image(in_parquet(tmp_path, ["cat.jpg"]))), None, "row 0", "holds a str", "pattern")
    whole = ld.image(ld.parquet(tmp_path / "data.parquet", "x"))
    for field in whole, whole.rows():
        refused(ld.dataset(x=field), None, "ld.image(field.rows())")
    with pytest.raises(TypeError, match="column of paths"):
        ld.image(ld.column("file"))
    with pytest.raises(ValueError, match="dtype"):
        ld.image(ld.npy("x.npy", dtype="float32"))


def test_a_surprise_is_reported_with_its_row(tmp_path, address):
    (exif := Image.Exif())[0x0112] = 3
    data = ld.dataset(x=ld.image(in_structs(tmp_path, [picture(0), picture(0, exif=exif)])))
    warns = pytest.warns(RuntimeWarning, match="data.parquet, row 1: .*exif=")
    with warns, ld.Loader(data, 2, framework="numpy", address=address) as loader:
        list(loader)


@pytest.mark.parametrize("shards", [[[], [1, None]], [[None] * 2000 + [1]]], ids=["empty shard", "many nulls"])
def test_missing_is_shaped_like_the_first_value_wherever_that_lies(tmp_path, shards):
    for number, rows in enumerate(shards):
        column = pa.array([row and picture(0, "PNG") for row in rows], pa.binary())
        pq.write_table(pa.table({"x": column}), tmp_path / f"{number}.parquet")
    data = ld.dataset(x=ld.image(ld.parquet(tmp_path / "{n}.parquet", "x").rows(), size=(2, 2), missing=0))
    assert {(data[at]["x"].shape, data[at]["x"].dtype.name) for at in (0, len(data) - 1)} == {((2, 2, 3), "uint8")}


def test_missing_has_no_shape_if_no_value_can_be_read(tmp_path):
    field = ld.image(in_parquet(tmp_path, [None, b"junk"]), size=(2, 2), missing=0)
    refused(ld.dataset(x=field), None, "no shape to fill", batch_size=1)


def test_the_rate_is_that_of_the_first_sound_after_an_empty_shard(tmp_path):
    for number, rows in enumerate([[], [sound(0), sound(0, 16000)]]):
        pq.write_table(pa.table({"x": pa.array(rows, pa.binary())}), tmp_path / f"{number}.parquet")
    with pytest.raises(ld.DataError, match="8000 Hz"):
        ld.dataset(x=ld.audio(ld.parquet(tmp_path / "{n}.parquet", "x").rows()))[1]


def test_a_shared_daemon_refuses_trust_in_a_value_before_it_reads_any(tmp_path, address):
    data = ld.dataset(x=ld.npy(in_binary(tmp_path, [b""]), trust=True))
    with pytest.raises(ld.DaemonError, match="'x' has trust=True"), ld.Loader(data, 1, address=address) as loader:
        len(loader)
