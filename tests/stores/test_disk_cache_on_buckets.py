"""With a disk cache that holds the data, only the first epoch of the first run fetches anything."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import loaderd as ld
from storage.caching import on_disk
from storage.packing import packed

COUNT, WIDTH = 96, 8000  # 3 MB, so a shard has several stripes
ROWS = np.random.default_rng(0).integers(2**31, size=(COUNT, WIDTH), dtype="int32")


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def parquet(rows):
    column = pa.FixedSizeListArray.from_arrays(rows.ravel(), WIDTH)
    pq.write_table(pa.table({"x": column}), content := io.BytesIO(), row_group_size=16)
    return content.getvalue()


def one_file_each(rows):
    return {f"{number}.npy": npy(row) for number, row in enumerate(rows)}


KINDS = {
    "npy files": (ld.npy("{n}.npy"), one_file_each),
    "rows of shards": (ld.npy("{n}.npy").rows(), lambda rows: {"0.npy": npy(rows[:40]), "1.npy": npy(rows[40:])}),
    "tar members": (ld.npy("all.tar/{n}.npy"), lambda rows: {"all.tar": packed(one_file_each(rows), "tar")}),
    "parquet": (ld.parquet("all.parquet", "x").rows(), lambda rows: {"all.parquet": parquet(rows)}),
}


def publish(bucket, kind, rows=ROWS):
    field, files = KINDS[kind]
    for name, content in files(rows).items():
        bucket.put(name, content)
    return lambda: ld.dataset(x=field, root=bucket.root, storage_options=bucket.options)


def loader_of(data, cache, **options):
    return ld.Loader(data, 8, framework="numpy", output="x", cache=False, disk_cache=cache, **options)


def fetches_in_an_epoch(loader, bucket, rows=ROWS):
    """Check every byte of an epoch, and return the requests since the last call."""
    assert sorted(row.tobytes() for batch in loader for row in batch) == sorted(row.tobytes() for row in rows)
    requests = bucket.proxy.requests()
    bucket.proxy.forget()
    return requests


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("shuffle", "workers"), [(True, 0), ("blocks", 2)])
def test_a_second_epoch_and_a_second_run_fetch_nothing(bucket, tmp_path, kind, shuffle, workers):
    declare = publish(bucket, kind)
    with loader_of(declare(), tmp_path, shuffle=shuffle, num_workers=workers) as loader:
        assert fetches_in_an_epoch(loader, bucket)
        assert fetches_in_an_epoch(loader, bucket) == []
    with loader_of(declare(), tmp_path, shuffle=shuffle, num_workers=workers) as loader:
        bucket.proxy.forget()  # indexing asks the bucket itself, to learn of any change
        assert fetches_in_an_epoch(loader, bucket) == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_rewritten_object_is_fetched_again(bucket, tmp_path, kind):
    for rows in ROWS, ROWS + 1:
        with loader_of(publish(bucket, kind, rows)(), tmp_path, num_workers=0) as loader:
            assert fetches_in_an_epoch(loader, bucket, rows)


def test_each_epoch_fetches_only_what_the_cache_has_no_room_for(bucket, tmp_path):
    data, limit = publish(bucket, "npy files")(), ROWS.nbytes // 2
    with loader_of(data, tmp_path, disk_cache_size=limit, shuffle=True, num_workers=0) as loader:
        _, second, third = [sorted(each.path for each in fetches_in_an_epoch(loader, bucket)) for _ in range(3)]
    assert second == third and 0.5 * COUNT < len(second) < 0.6 * COUNT and on_disk(tmp_path) <= limit


def test_faults_of_the_network_leave_no_wrong_entry(bucket, tmp_path):
    with loader_of(publish(bucket, "npy files")(), tmp_path, shuffle=True, num_workers=2) as loader:
        bucket.proxy.break_one_in(5, ("503", "reset", "cut body"))
        assert any(request.fault for request in fetches_in_an_epoch(loader, bucket))
        bucket.proxy.go_down()
        assert fetches_in_an_epoch(loader, bucket) == []
