"""A bucket gives the batches and the states of a local copy, in every order, with few requests."""

from itertools import islice

import numpy as np
import pytest

import loaderd as ld
from every_route import assert_same, save

ROWS = np.arange(4 * 6000 * 32, dtype="int32").reshape(4, 6000, 32)
ORDERS = {
    "in order": (lambda data: data, {}),
    "shuffled": (lambda data: data, {"shuffle": True}),
    "in blocks": (lambda data: data, {"shuffle": "blocks"}),
    "one rank": (lambda data: data, {"shuffle": True, "rank": 1, "world_size": 3}),
    "weights": (lambda data: data, {"weights": np.arange(1, 61)}),
    "buckets": (lambda data: data, {"bucket_by": "x"}),
    "mixture": (lambda data: ld.mix(data.split(0.5), [1, 3]), {"shuffle": True}),
    "stratified": (lambda data: data.split(0.5, stratify="y")[1], {"shuffle": True}),
    "packed": (lambda data: data.pack(50), {"shuffle": True, "pad": None}),
    "transformed": (lambda data: data, {"shuffle": True, "transform": {"x": np.negative}}),
}


def gets(place):
    return [request for request in place.proxy.requests() if request.method == "GET" and "?" not in request.path]


def rows_at(bucket, folder):
    save(folder, {f"{number}.npy": rows for number, rows in enumerate(ROWS)})
    return ld.dataset(x=ld.npy("{n}.npy").rows(), root=bucket.upload(folder), storage_options=bucket.options)


@pytest.mark.parametrize("order", ORDERS)
def test_batches_and_states_are_those_of_a_local_copy(bucket, tmp_path, order):
    save(tmp_path, {f"x/{n}.npy": np.arange(n, 2 * n + 3) for n in range(60)})
    save(tmp_path, {f"y/{n}.npy": np.array(n % 3) for n in range(60)})
    derive, options = ORDERS[order]
    fields = {"x": ld.npy("x/{n}.npy")} | ({} if order == "packed" else {"y": ld.npy("y/{n}.npy")})

    def loader(root):
        data = derive(ld.dataset(**fields, root=root))
        return ld.Loader(data, 4, seed=1, framework="numpy", **{"pad": 0} | options)

    with loader(tmp_path) as local, loader(bucket.upload(tmp_path)) as remote:
        assert_same(list(remote), list(local))
        assert_same(list(islice(remote, 2)), list(islice(batches := iter(local), 2)))
        state = local.state_dict()
        assert remote.state_dict() == state
        remote.load_state_dict(state)
        assert_same(list(remote), list(batches))


def test_an_epoch_of_whole_files_takes_one_conditional_request_for_each(bucket, tmp_path):
    save(tmp_path, {f"{n}.npy": np.full(500, n) for n in range(300)})
    data = ld.dataset(x=ld.npy("{n}.npy"), root=bucket.upload(tmp_path))
    bucket.proxy.delay(0.05)
    with ld.Loader(data, 20, True, num_workers=2, framework="numpy") as loader:
        bucket.proxy.forget()
        assert sorted(n for batch in loader for n in batch["x"][:, 0]) == [*range(300)]
        requests, counts = bucket.proxy.requests(), bucket.proxy.counts()
    assert all(request.method == "GET" and request.if_match for request in requests)
    assert len(requests) < 2 * 300, "the rest is the next epoch's beginning"
    assert counts.most_in_flight >= 40 and counts.round_trips < 30


@pytest.mark.parametrize("shuffle", [False, "blocks"])
def test_neighbouring_rows_share_requests(bucket, tmp_path, shuffle):
    with ld.Loader(rows_at(bucket, tmp_path), 200, shuffle, num_workers=2, framework="numpy") as loader:
        bucket.proxy.forget()
        rows = np.concatenate([batch["x"] for batch in loader])
        count, size = len(gets(bucket)), bucket.proxy.counts().bytes
    assert_same(rows[rows[:, 0].argsort()], ROWS.reshape(-1, 32))
    assert count < len(rows) / 50 and size < 2 * ROWS.nbytes


def test_an_exact_shuffle_of_small_rows_warns_of_its_requests(bucket, tmp_path):
    warning = pytest.warns(RuntimeWarning, match="'x' makes a request for each sample of 128 B.*shuffle='blocks'")
    with ld.Loader(rows_at(bucket, tmp_path), 8, True, framework="numpy") as loader, warning:
        next(iter(loader))


@pytest.mark.filterwarnings("error:.*makes a request")
def test_it_warns_only_if_the_disk_cache_lacks_the_room(bucket, tmp_path):
    data, options = rows_at(bucket, tmp_path / "data"), {"framework": "numpy", "disk_cache": tmp_path / "cache"}
    with ld.Loader(data, 8, True, **options) as loader:
        next(iter(loader))
    with ld.Loader(data, 8, True, disk_cache_size="1MB", **options) as loader, pytest.warns(match="makes a request"):
        next(iter(loader))


def test_a_long_listing_is_whole_and_keys_may_hold_anything(bucket, tmp_path):
    names = [f"{stem} {n}" for n in range(420) for stem in ("a b", "1+1", "50%", "%41", "é#?&=")]
    save(tmp_path, {f"in 100%+/{name}.npy": np.array(number) for number, name in enumerate(names)})
    data = ld.dataset(x=ld.npy("{name}.npy"), name=ld.column("name"), root=bucket.upload(tmp_path) + "/in 100%+")
    with ld.Loader(data, 300, framework="numpy") as loader:
        found = {name: x for batch in loader for name, x in zip(batch["name"], batch["x"], strict=True)}
    assert found == {name: number for number, name in enumerate(names)}
    bucket.put("in 100%+/z/nested.npy", (tmp_path / "in 100%+/a b 0.npy").read_bytes())
    assert len(ld.dataset(x=ld.npy("**/*.npy"), root=bucket.root)) == len(names) + 1


def test_folders_are_listed_in_parallel(bucket, tmp_path):
    save(tmp_path, {f"{folder}/{n}.npy": np.array(folder) for folder in range(80) for n in range(13)})
    data = ld.dataset(x=ld.npy("{folder}/{n}.npy"), root=bucket.upload(tmp_path))
    bucket.proxy.delay(0.05)
    assert len(data) == 80 * 13
    assert bucket.proxy.counts().requests > 80 and bucket.proxy.counts().round_trips < 30


def test_a_table_spares_the_listing(remote, tmp_path):
    save(tmp_path, {f"x/{name}.npy": np.array(len(name)) for name in ("a", "b b", "c+c%20")})
    (tmp_path / "table.csv").write_text("name\nb b\nc+c%20\n")
    data = ld.dataset("table.csv", x=ld.npy("./x/{name}.npy"), root=remote.upload(tmp_path) + "/")
    assert [sample["x"] for sample in data] == [3, 6]
    assert not any("list-type" in request.path for request in remote.proxy.requests())


def test_a_table_may_lie_elsewhere_than_its_files(bucket, tmp_path):
    save(tmp_path, {"a.npy": np.array(7)})
    (table := tmp_path / "table.csv").write_text("name\na\n")
    root = bucket.upload(tmp_path)
    for place, table_path in (root, table), (tmp_path, f"{root}/table.csv"), (tmp_path.as_uri(), table.as_uri()):
        assert ld.dataset(table_path, x=ld.npy("{name}.npy"), root=place)[0]["x"] == 7


def test_the_objects_that_mark_folders_are_no_files(bucket, tmp_path):
    save(tmp_path, {"x/0.npy": np.array(7)})
    for name in ("x/", "x/empty/"):
        bucket.put(name, b"")
    assert [sample["x"] for sample in ld.dataset(x=ld.npy("**/*"), root=bucket.upload(tmp_path))] == [7]
    bucket.put("x/nothing", b"")
    assert [len(sample["x"]) for sample in ld.dataset(x=ld.binary("x/*"), root=bucket.root)] == [136, 0]


def test_a_local_part_and_two_remote_ones_make_one_dataset(bucket, website, tmp_path):
    parts = []
    for number, publish in enumerate([str, bucket.upload, website.upload]):
        save(folder := tmp_path / str(number), {"a.npy": np.array(number)})
        parts.append(ld.dataset({"name": ["a"]}, x=ld.npy("{name}.npy"), root=publish(folder)))
    with ld.Loader(parts[0] + parts[1] + parts[2], 3, framework="numpy") as loader:
        assert next(iter(loader))["x"].tolist() == [0, 1, 2]
