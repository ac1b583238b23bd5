"""A path names the file that the kernel would open: `link/..` is the folder above the link's target."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loaderd as ld
from every_route import check, save
from loaderd.cli._inspection.surveying.survey import survey
from loaderd.system.paths import absolute
from support import Served


@pytest.fixture
def linked(tmp_path, monkeypatch):
    """The working directory, in which `link/../data` is `far/data`."""
    save(tmp_path, {"near/data/x.npy": 1, "far/data/x.npy": 2, "far/deep/y.npy": 3})
    (tmp_path / "near/link").symlink_to("../far/deep")
    (tmp_path / "near/data/table.csv").write_text("n\n1\n")
    (tmp_path / "far/data/table.csv").write_text("n\n2\n")
    monkeypatch.chdir(tmp_path / "near")
    return tmp_path


@given(st.lists(st.sampled_from(["link", "..", "..", ".", "", "data", "far", "near", "deep"]), min_size=1, max_size=6))
def test_an_absolute_path_leads_to_the_same_place(linked, names):
    path = "/".join(names) or "."
    assert os.path.isabs(absolute(path)) and os.path.exists(absolute(path)) == os.path.exists(path)
    assert os.path.realpath(absolute(path)) == os.path.realpath(path)


def test_a_step_up_from_a_plain_folder_is_still_left_out(linked):
    assert absolute("data/../../far/./data/") == str(linked / "far/data")


def test_roots_patterns_and_tables_follow_the_link(linked, address):
    check(ld.dataset(x=ld.npy("x.npy"), root="link/../data"), address, x=[2])
    check(ld.dataset(x=ld.npy("link/../data/*.npy")), address, x=[2])
    check(ld.dataset("link/../data/table.csv", n=ld.column("n")), address, n=["2"])
    assert Path(survey("link/../data").root).samefile(linked / "far/data")


def test_an_export_follows_the_link(linked):
    ld.export(ld.Loader(ld.dataset(x=ld.npy("data/x.npy")), framework="numpy", num_workers=0), "link/../out")
    assert (linked / "far/out/export.json").exists() and ld.exported("link/../out")[0]["x"] == 1


def test_a_shared_daemon_is_not_led_out_of_its_root(linked):
    datasets = [ld.dataset(x=ld.npy("x.npy"), root="link/../data"), ld.dataset(x=ld.npy("link/../data/*.npy"))]
    with Served(linked / "daemon", linked / "near", "--workers", "1") as served:
        for dataset in [*datasets, ld.dataset("link/../data/table.csv", n=ld.column("n"))]:
            with pytest.raises(ld.DataError, match="outside the folders"):
                list(ld.Loader(dataset, framework="numpy", address=served.address))
