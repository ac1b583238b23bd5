"""Scanning takes few requests, and every format has its reads under way together."""

import io
import json
import pickle

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import zarr
from PIL import Image

import loaderd as ld
from every_route import save
from formats.columns import write_arrow, write_parquet
from storage.packing import packed

COUNT = 128
# So large that neighbours in a batch are too far apart to share a request.
ROWS = np.random.default_rng(0).integers(256, size=(COUNT, 200, 500), dtype="uint8")


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def one_each(extension, write):
    return lambda folder: [write(folder / f"{number}{extension}", row) for number, row in enumerate(ROWS)]


def hdf5(**options):
    def write(folder):
        with h5py.File(folder / "all.h5", "w") as file:
            file.create_dataset("x", data=ROWS, **options)

    return write


def hdf5_groups(folder):
    with h5py.File(folder / "all.h5", "w") as file:
        for number, row in enumerate(ROWS):
            file[f"{number}/x"] = row


def columns(write, name):
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(ROWS.ravel(), ROWS[0].size)})
    return lambda folder: write(folder / name, table, groups=[2] * (COUNT // 2))


def archive(kind):
    members = {f"{number}.npy": npy(row) for number, row in enumerate(ROWS)}
    return lambda folder: (folder / f"all.{kind}").write_bytes(packed(members, kind))


def zarr_array(**options):
    return lambda folder: zarr.create_array(folder / "all.zarr", data=ROWS, chunks=(1, *ROWS.shape[1:]), **options)


def jsonl(folder):
    (folder / "all.jsonl").write_text("".join(json.dumps({"x": row.tobytes().hex()[::2]}) + "\n" for row in ROWS))


KINDS = {
    "npy files": (ld.npy("{n}.npy"), one_each(".npy", np.save)),
    "npz files": (ld.npz("{n}.npz", "x"), one_each(".npz", lambda path, row: np.savez_compressed(path, x=row))),
    "pickles": (ld.pickle("{n}.pkl"), one_each(".pkl", lambda path, row: path.write_bytes(pickle.dumps(row)))),
    "pictures": (ld.image("{n}.png"), one_each(".png", lambda path, row: Image.fromarray(row).save(path))),
    "sounds": (
        ld.audio("{n}.flac"),
        one_each(".flac", lambda path, row: soundfile.write(path, row.ravel() / 256, 8000)),
    ),
    "npy rows": (ld.npy("all.npy").rows(), lambda folder: np.save(folder / "all.npy", ROWS)),
    "h5": (ld.h5("all.h5", "x").rows(), hdf5()),
    "h5 gzip": (ld.h5("all.h5", "x").rows(), hdf5(chunks=(1, *ROWS.shape[1:]), compression="gzip")),
    "h5 lzf": (ld.h5("all.h5", "x").rows(), hdf5(chunks=(1, *ROWS.shape[1:]), compression="lzf")),
    "h5 groups": (ld.h5("all.h5", "{n}/x"), hdf5_groups),
    "parquet": (ld.parquet("all.parquet", "x").rows(), columns(write_parquet, "all.parquet")),
    "arrow": (ld.arrow("all.arrow", "x").rows(), columns(write_arrow, "all.arrow")),
    "jsonl": (ld.jsonl("all.jsonl", "x").rows(), jsonl),
    "tar": (ld.npy("all.tar/{n}.npy"), archive("tar")),
    "zip": (ld.npy("all.zip/{n}.npy"), archive("zip")),
    "deflated zip": (ld.npy("all.deflated.zip/{n}.npy"), archive("deflated.zip")),
    "zarr": (ld.zarr("all.zarr").rows(), zarr_array()),
    "zarr shards": (ld.zarr("all.zarr").rows(), zarr_array(shards=(32, *ROWS.shape[1:]))),
}
# These have their headers all over them.
READ_THROUGH = {"h5 groups", "jsonl", "tar", "zip", "deflated zip"}


def published(bucket, folder, write):
    (folder := folder / "data").mkdir()
    write(folder)
    root = bucket.upload(folder)
    bucket.proxy.delay(0.05)
    return root


def cost(bucket, work):
    bucket.proxy.forget()
    work()
    return bucket.proxy.counts()


@pytest.mark.parametrize("kind", KINDS)
def test_no_sample_takes_a_round_trip_of_its_own(bucket, tmp_path, kind):
    field, write = KINDS[kind]
    root = published(bucket, tmp_path, write)
    first, second = (cost(bucket, lambda: len(ld.dataset(x=field, root=root))) for _ in range(2))
    assert first.round_trips < COUNT / 3 and first.requests <= COUNT + 1
    assert second.requests < 10 and second.bytes < ROWS.nbytes / 20
    if len([*(tmp_path / "data").iterdir()]) == 1:
        assert kind in READ_THROUGH or first.bytes < ROWS.nbytes / 20
    order = iter(np.random.default_rng(0).permutation(COUNT).tolist())  # there is no next epoch to read ahead into
    with ld.Loader(ld.dataset(x=field, root=root), 32, sampler=order, framework="numpy", num_workers=1) as loader:
        epoch = cost(bucket, lambda: list(loader))
    assert epoch.round_trips < COUNT / 3 and epoch.requests < 1.1 * COUNT and epoch.bytes < 1.5 * ROWS.nbytes


@pytest.mark.parametrize("kind", ["h5", "h5 gzip", "parquet", "zip", "tar", "zarr"])
def test_scanning_takes_few_requests(bucket, tmp_path, kind):
    field, write = KINDS[kind]
    data = ld.dataset(x=field, root=published(bucket, tmp_path, write))
    assert cost(bucket, lambda: len(data)).requests < 15 and len(data) == COUNT


def test_parquet_with_large_plain_values_takes_no_request_for_each(bucket, tmp_path):
    table = pa.table({"x": [row.tobytes() for row in ROWS]})
    root = published(bucket, tmp_path, lambda folder: pq.write_table(table, folder / "a.parquet", compression="none"))
    data = ld.dataset(x=ld.parquet("a.parquet", "x").rows(), root=root)
    assert cost(bucket, lambda: len(data)).requests < 20 and data[77]["x"] == ROWS[77].tobytes()


def test_of_a_zip_with_large_members_only_the_headers_are_read(bucket, tmp_path):
    members = {f"{number}.npy": npy(np.full(2**16, number)) for number in range(40)}
    bucket.put("all.zip", content := packed(members, "zip"))
    bucket.proxy.delay(0.05)
    data = ld.dataset(x=ld.npy("all.zip/{n}.npy"), root=bucket.root)
    scan = cost(bucket, lambda: len(data))
    assert scan.round_trips < 15 and scan.bytes < len(content) / 10 and data[33]["x"][-1] == 33


def test_a_folder_for_each_sample_takes_no_request_for_each(bucket, tmp_path):
    save(tmp_path, {f"case_{n}/{name}.npy": np.array(n) for n in range(600) for name in "xy"})
    data = ld.dataset(x=ld.npy("case_{n}/x.npy"), y=ld.npy("case_{n}/y.npy"), root=bucket.upload(tmp_path))
    assert cost(bucket, lambda: len(data)).requests < 15
    assert len(data) == 600 and data[599] == {"x": 599, "y": 599}


def test_labels_in_files_are_read_side_by_side(bucket, tmp_path):
    root = published(bucket, tmp_path, lambda folder: [(folder / f"{n}.txt").write_text(str(n % 3)) for n in range(99)])
    data = ld.dataset(y=ld.text("{n}.txt", dtype="int64"), root=root)
    assert cost(bucket, lambda: len(data.split(0.5, stratify="y")[0])).round_trips < COUNT / 3
    assert cost(bucket, lambda: data.column("y")).round_trips < COUNT / 3
    assert data.column("y").tolist() == [n % 3 for n in range(99)]
