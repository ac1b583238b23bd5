"""Paths and patterns lead into archives, which are listed once and read where they lie."""

import io
import os
import threading
from functools import partial
from weakref import WeakValueDictionary

import numpy as np
import pytest
import zarr
from PIL import Image

import loaderd as ld
from every_route import check, refused, save
from loaderd.index import archives
from loaderd.storage.archives import file as member_files
from loaderd.storage.archives import listing
from storage.memory_store import upload
from storage.packing import KINDS, npy, pack, pack_folder, packed
from support import Served
from watching import forked_loader, spy


def members(*numbers, name="{}.npy"):
    return {name.format(number): npy(np.full(40, number)) for number in numbers}


def numbers(path, root, table=None):
    return [int(sample["x"][0]) for sample in ld.dataset(table, x=ld.npy(path), root=root)]


@pytest.fixture
def mixed(tmp_path):
    save(tmp_path, {"plain/0.npy": np.full(40, 0), "folder.zip/1.npy": np.full(40, 1)})
    pack(
        tmp_path / "backup.zip", members(2) | members(3, name="deep/er/{}.npy") | {"in.tar": packed(members(4), "tar")}
    )
    pack(tmp_path / "plain/shard.tar", members(5))
    np.savez(tmp_path / "arrays.npz", np.full(40, 6))
    return tmp_path


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("**/*.npy", [1, 0]),
        ("{folder}/{n}.npy", [1, 0]),
        ("*/*.npy", [1, 0]),
        ("{name}.zip/{n}.npy", [2, 1]),
        ("**/*.tar/*.npy", [5]),
        ("**/shard.tar/5.npy", [5]),
        ("backup.zip/**/*.npy", [2, 3]),
        ("backup.zip/{inner}.tar/{n}.npy", [4]),
        ("backup.zip/deep/.././2.npy", [2]),
    ],
)
def test_only_a_segment_that_spells_out_the_extension_enters_an_archive(mixed, path, expected):
    assert numbers(path, mixed) == expected


def test_npz_stays_a_file(mixed):
    refused(ld.dataset(x=ld.npy("arrays.npz/arr_0.npy"), root=mixed), None, "no file matches")


def test_a_table_may_name_members_beside_plain_files(mixed, address):
    paths = ["plain/shard.tar/5.npy", "plain/0.npy", "backup.zip/in.tar/4.npy", "folder.zip/1.npy", "backup.zip/9.npy"]
    field = ld.npy("{path}", missing=np.full(40, 9))
    check(ld.dataset({"path": paths}, x=field, root=mixed), address, x=[np.full(40, n) for n in (5, 0, 4, 1, 9)])
    rows = ld.dataset({"path": paths[:4]}, x=ld.npy("{path}").rows(), root=mixed)
    check(rows, address, x=list(np.repeat([5, 0, 4, 1], 40)))


def test_a_long_table_finds_archives_below_a_wildcard(tmp_path):
    for number in range(40):
        pack(tmp_path / f"site{number % 2}/{number}.tar", members(number))
    assert numbers("*/{id}.tar/{id}.npy", tmp_path, {"id": list(range(40))}) == list(range(40))


def test_macos_leftovers_are_passed_over(tmp_path):
    pack(tmp_path / "a.zip", members(1) | {"._1.npy": b"\0\5\26\7", "__MACOSX/x/1.npy": b"", ".DS_Store": b""})
    assert numbers("**/*", tmp_path / "a.zip") == [1]


def test_no_match_shows_what_the_archive_holds(tmp_path):
    pack(tmp_path / "a.tar", members(1, name="train/{}.npy"))
    refused(ld.dataset(x=ld.npy("a.tar/{n}.npy"), root=tmp_path), None, "a.tar holds train")


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_an_archive_that_is_read_as_a_file_says_how_to_enter_it(tmp_path, kind):
    pack(tmp_path / f"a.{kind}", members(1))
    refused(ld.dataset(x=ld.image(f"a.{kind}"), root=tmp_path), None, f"'data.{kind}/{{name}}.npy'")


def test_an_archive_that_is_compressed_inside_another_is_refused(tmp_path):
    root = pack(tmp_path / "a.deflated.zip", {"in.tar": packed(members(1), "tar")})
    assert refused(ld.dataset(x=ld.npy("in.tar/{n}.npy"), root=root), None, "outer").path == f"{root}/in.tar"


def test_a_shard_may_be_a_link_but_not_a_broken_one(tmp_path):
    (tmp_path / "0.tar").symlink_to(pack(tmp_path / "blobs/a.tar", members(1)).rename(tmp_path / "blobs/abc"))
    assert numbers("{shard}.tar/{n}.npy", tmp_path) == [1]
    (tmp_path / "1.tar").symlink_to("blobs/not-fetched")
    refused(ld.dataset(x=ld.npy("{shard}.tar/{n}.npy"), root=tmp_path), None, "1.tar", "does not exist")


def test_a_shared_daemon_enters_no_archive_outside_its_roots(tmp_path):
    outside = pack(tmp_path / "outside.tar", members(1, name="secret{}.npy"))
    (root := tmp_path / "served").mkdir()
    (root / "link.tar").symlink_to(outside)
    assert numbers("{n}.npy", outside) == numbers("{n}.npy", root / "link.tar") == [1]  # their listings are cached now
    with Served(tmp_path / "daemon", root) as served:
        for path in ("link.tar/{n}.npy", "{shard}.tar/secret1.npy", "link.tar/absent.npy", "../outside.tar/*"):
            with pytest.raises(ld.DataError, match="outside the folders that this daemon serves"):
                ld.Loader(ld.dataset(x=ld.npy(path), root=root), address=served.address)


def test_archives_are_read_from_any_store(tmp_path, monkeypatch):
    for shard, kind in enumerate(KINDS):
        pack(tmp_path / f"data/{shard}.{kind}", members(*range(5 * shard, 5 * shard + 5)))
    root = upload(tmp_path / "data", monkeypatch)
    data = ld.dataset(x=ld.npy("*.tar/{n}.npy"), root=root) + ld.dataset(x=ld.npy("*.zip/{n}.npy"), root=root)
    with ld.Loader(data, 5, num_workers=1, framework="numpy", output="x") as loader:
        np.testing.assert_array_equal(np.concatenate(list(loader)), np.arange(15).repeat(40).reshape(15, 40))


def test_archives_on_a_store_that_waits_are_listed_by_threads(tmp_path, monkeypatch):
    for shard in range(20):
        pack(tmp_path / f"data/{shard}.tar", members(shard))
    root = upload(tmp_path / "data", monkeypatch)
    threads = spy(monkeypatch, tmp_path, listing, "_list", lambda _: threading.get_ident())
    assert len(ld.dataset(x=ld.npy("{shard}.tar/{n}.npy"), root=root)) == len(threads.read()) == 20
    assert len(set(threads.read())) > 2


def png(number):
    Image.new("L", (4, 4), number).save(saved := io.BytesIO(), "PNG")
    return saved.getvalue()


@pytest.fixture
def declare(tmp_path):
    """Declares a dataset of a scanned and an unscanned field, in three shards."""
    for shard in range(3):
        pack(tmp_path / f"data/{shard}.tar", members(1, 2) | {"1.png": png(1), "2.png": png(2)})
    fields = {"x": ld.npy("{shard}.tar/{n}.npy").rows(), "picture": ld.image("{shard}.tar/{n}.png")}
    return partial(ld.dataset, **fields, root=tmp_path / "data")


def test_workers_get_the_listings_from_the_index(declare, tmp_path, monkeypatch):
    loads = spy(monkeypatch, tmp_path, listing, "_load")
    with forked_loader("in place", declare(), 16, True) as loader:  # whose index the daemon has built
        assert sum(len(batch["x"]) for batch in loader) == 240
    assert not loads.read()


@pytest.mark.parametrize(("path", "folder"), [("{year}.zip", ""), ("{year}.zip/*.zarr", "t.zarr")])
def test_zipped_zarr_stores_are_read_without_listing_them_again(tmp_path, monkeypatch, path, folder):
    values = np.arange(2 * 6 * 40).reshape(2, 6, 40)
    for year, part in enumerate(values):
        zarr.create_array(tmp_path / f"data/{year}/{folder}", data=part, chunks=(4, 40))
        pack_folder(tmp_path / f"data/{year}", "zip")
    loads = spy(monkeypatch, tmp_path, listing, "_load")
    with forked_loader("in place", ld.dataset(x=ld.zarr(path).rows(), root=tmp_path / "data"), 12, False) as loader:
        np.testing.assert_array_equal(next(iter(loader))["x"], np.concatenate(values))
    assert not loads.read()


def test_an_archive_is_listed_once_for_all_fields_and_runs(declare, tmp_path, monkeypatch):
    listings, loads = (spy(monkeypatch, tmp_path, listing, name) for name in ("_list", "_load"))
    for run in (1, 2):
        monkeypatch.setattr(listing.DIRECTORIES, "_known", WeakValueDictionary())  # as in a new process
        assert len(declare()) == 240
        assert (len(listings.read()), len(loads.read())) == (3, 3 * run)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("field", "content"),
    [(ld.npy("{n}"), npy), (ld.npy("{n}").rows(), npy), (ld.image("{n}"), lambda values: png(values.item(0)))],
    ids=["whole", "rows", "image"],
)
def test_an_archive_that_changes_is_an_error_until_it_is_declared_again(tmp_path, kind, field, content):
    def write(*values):
        return pack(tmp_path / f"a.{kind}", {str(n): content(np.full((2, 40), value)) for n, value in values})

    data = ld.dataset(x=field, root=write((0, 1), (1, 2)))
    assert np.max(data[0]["x"]) == 1
    root = write((1, 3), (0, 4))
    with pytest.raises(ld.DataError, match="changed since it was indexed"):
        data[0]
    assert np.max(ld.dataset(x=field, root=root)[0]["x"]) == 4


def test_a_new_dataset_notices_a_change_that_the_stat_hides(tmp_path, monkeypatch):
    root = pack(tmp_path / "a.tar", members(1))
    assert numbers("{n}.npy", root) == [1]
    status = root.stat()
    pack(root, members(2))

    def as_before(real, *arguments, **keywords):
        return status if os.path.samestat(now := real(*arguments, **keywords), status) else now

    for name in ("stat", "fstat"):
        monkeypatch.setattr(os, name, partial(as_before, getattr(os, name)))
    assert numbers("{n}.npy", root) == [2]


@pytest.mark.parametrize("kind", KINDS)
def test_bytes_and_labels_are_read_without_opening_each_member(tmp_path, monkeypatch, kind):
    samples = [{f"{n}.bin": bytes([n]) * n, f"{n}.cls": b"%d\n" % n} for n in range(100)]
    root = pack(tmp_path / f"a.{kind}", [member for sample in samples for member in sample.items()])
    data = ld.dataset(x=ld.binary("{key}.bin"), y=ld.text("{key}.cls", dtype="int64"), root=root)
    opened = spy(monkeypatch, tmp_path, member_files.Member, "__init__")
    with forked_loader("in place", data, 8, True) as loader:
        found = sorted(pair for batch in loader for pair in zip(batch["y"].tolist(), batch["x"], strict=True))
    assert found == [(n, bytes([n]) * n) for n in range(100)]
    assert len(opened.read()) < 20


def test_a_chmod_is_no_change(tmp_path):
    data = ld.dataset(x=ld.npy("{n}.npy"), root=(root := pack(tmp_path / "a.tar", members(0, 1))))
    assert len(data) == 2
    os.chmod(root, 0o400)
    check(data, None, x=[np.full(40, 0), np.full(40, 1)])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("resident", ["0", "1GiB"])
def test_arrays_are_read_without_opening_each(tmp_path, monkeypatch, kind, resident):
    monkeypatch.setenv("LOADERD_RESIDENT", resident)
    data = ld.dataset(
        x=ld.npy("{n}.npy"), n=ld.column("n", dtype="int64"), root=pack(tmp_path / f"a.{kind}", members(*range(400)))
    )
    opened = spy(monkeypatch, tmp_path, member_files.Member, "__init__")
    with forked_loader("in place", data, 8, True) as loader:
        batches = list(loader)
    assert len(batches) == 50 and all((batch["x"] == batch["n"][:, None]).all() for batch in batches)
    assert len(opened.read()) < 20


def test_members_with_another_header_of_the_same_length_are_not_taken_for_the_first(tmp_path, address):
    values = [np.arange(6).reshape(2, 3), np.arange(6.0).reshape(2, 3), np.asfortranarray(np.arange(6).reshape(2, 3))]
    root = pack(tmp_path / "a.tar", {f"{number}.npy": npy(value) for number, value in enumerate(values)})
    check(ld.dataset(x=ld.npy("{n}.npy"), root=root), address, x=[np.ascontiguousarray(value) for value in values])


def test_large_compressed_members_stay_within_a_limit_and_are_warned_of(tmp_path, monkeypatch, caplog):
    values = np.arange(4 * 30 * 1000).reshape(4, 30, 1000)
    for module in (member_files, archives):
        monkeypatch.setattr(module, "RETAINED_BYTES", 2.5 * values[0].nbytes)
    root = pack(tmp_path / "a.deflated.zip", {f"{number}.npy": npy(value) for number, value in enumerate(values)})
    data = ld.dataset(x=ld.npy("{n}.npy").rows(), root=root)
    for row in (0, 30, 60, 90, 1):
        np.testing.assert_array_equal(data[row]["x"], values.reshape(-1, 1000)[row])
        assert len(member_files._retaining) <= 2
    assert "decompressed again" in caplog.text and "zip -0" in caplog.text
