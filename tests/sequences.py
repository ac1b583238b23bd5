"""Save arrays of different lengths in the ways that users do, each as a dataset with the field `x`."""

import io
import json
import pickle
import tarfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import loaderd as ld

WAYS = ["npy", "raw", "tar", "parquet", "plain parquet", "arrow", "jsonl", "h5", "gzip h5", "npz", "pickle", "encoded"]


def save_documents(folder, way, documents, cut=lambda field: field, **keywords):
    """`keywords` go to the field, and `cut` adds operations to it."""
    folder.mkdir(parents=True, exist_ok=True)
    return ld.dataset(x=cut(_saved(folder, way, documents, keywords)), root=folder)


def _saved(folder, way, documents, keywords):
    by_name = {str(number): document for number, document in enumerate(documents)}
    if way == "npy":
        for name, document in by_name.items():
            np.save(folder / name, document)
        return ld.npy("{n}.npy", **keywords)
    if way == "raw":
        for name, document in by_name.items():
            document.tofile(folder / f"{name}.bin")
        return ld.raw("{n}.bin", documents[0].dtype, **keywords)
    if way == "tar":
        with tarfile.open(folder / "all.tar", "w") as archive:
            for name, document in by_name.items():
                (member := tarfile.TarInfo(f"{name}.npy")).size = len(content := _npy_bytes(document))
                archive.addfile(member, io.BytesIO(content))
        return ld.npy("all.tar/{n}.npy", **keywords)
    if way in ("parquet", "plain parquet"):
        options = {"compression": None, "use_dictionary": False} if way == "plain parquet" else {}
        pq.write_table(pa.table({"x": documents}), folder / "all.parquet", row_group_size=7, **options)
        return ld.parquet("all.parquet", "x", **keywords).rows()
    if way == "encoded":
        pq.write_table(pa.table({"x": list(map(_npy_bytes, documents))}), folder / "all.parquet")
        return ld.npy(ld.parquet("all.parquet", "x").rows(), **keywords)
    if way == "arrow":
        with pa.ipc.new_file(str(folder / "all.arrow"), (table := pa.table({"x": documents})).schema) as writer:
            writer.write_table(table, 7)
        return ld.arrow("all.arrow", "x", **keywords).rows()
    if way == "jsonl":
        (folder / "all.jsonl").write_text("".join(json.dumps({"x": each.tolist()}) + "\n" for each in documents))
        return ld.jsonl("all.jsonl", "x", **keywords).rows()
    if way in ("h5", "gzip h5"):
        with h5py.File(folder / "all.h5", "w") as file:
            for name, document in by_name.items():
                file.create_dataset(name, data=document, compression="gzip" if way != "h5" and document.size else None)
        return ld.h5("all.h5", "{n}", **keywords)
    if way == "npz":
        np.savez_compressed(folder / "all.npz", **by_name)
        return ld.npz("all.npz", "{n}", **keywords)
    (folder / "all.pkl").write_bytes(pickle.dumps(documents))
    return ld.pickle("all.pkl", **keywords).rows()


def _npy_bytes(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()
