"""The benchmark's workloads that a format's own library writes, and its check of each loader's batches."""

from contextlib import closing
from functools import cache

import pytest
from comparison import report
from comparison.contestants import LOADERD
from comparison.library_peers import BASELINES, LIBRARY_PEERS
from comparison.library_workloads import LIBRARY_WORKLOADS
from comparison.turns import take

# tensorstore is left out, since this process could not fork afterwards, and its array with it.
NAMES = ["tar", "parquet-tokens", "parquet-jpegs"]
COUNT = 128


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmark")
    return cache(lambda name: type("Few", (LIBRARY_WORKLOADS[name],), {"distinct": 8})(folder, COUNT).make())


def first_batch(workload):
    [peer] = (peer for peer in BASELINES if workload.name in peer.workloads)
    with closing(peer.batches(workload, workers=0)) as batches:
        return workload.received(*next(batches))


@pytest.fixture(autouse=True)
def _with_the_usual_allocator(monkeypatch):
    monkeypatch.setattr("comparison.library_peers.keep_freed_memory", lambda: None)


@pytest.mark.parametrize(
    ("name", "contestant"),
    [
        pytest.param(name, contestant, id=f"{name}, {contestant.name}")
        for contestant in (*LIBRARY_PEERS, LOADERD)
        for name in NAMES
        if name in contestant.workloads
    ],
)
def test_two_epochs_of_a_contestant_pass_the_check(made, name, contestant):
    with closing(contestant.batches(made(name), **contestant.in_memory[0])) as batches:
        assert take(batches, made(name), 0, 2 * COUNT, starts_an_epoch=True)["samples"] == 2 * COUNT


@pytest.mark.parametrize(
    "spoil",
    [lambda x: x[1], lambda x: x[0][:10] + x[0][11:], lambda x: x[0][:-9] + x[1][-9:]],
    ids=["another file", "a lost byte", "another file's end"],
)
def test_the_check_of_jpegs_notices(made, spoil):
    x, y = first_batch(workload := made("parquet-jpegs"))
    assert workload.is_right(x, y)
    assert not workload.is_right([spoil(x), *x[1:]], y)


@pytest.mark.parametrize("place", [1, "last token", -1], ids=["another number", "another last token", "no padding"])
def test_the_check_of_tokens_notices(made, place):
    x, y = first_batch(workload := made("parquet-tokens"))
    assert workload.is_right(x, y)
    lengths = y[:, 1]
    row = lengths.argmin()
    x[row, lengths[row] - 1 if place == "last token" else place] = x[row, 1] % COUNT + 1
    assert not workload.is_right(*workload.received(x, lengths))


def test_each_loader_has_only_its_own_files_cached(made):
    workload = made("parquet-jpegs")
    assert {path.rpartition(".")[2] for path in workload.files_of("datasets")} == {"arrow"}
    assert len(workload.files_of("loaderd")) == workload.parts


def test_the_report_holds_loaderd_against_the_library():
    turns = {
        name: [{"samples_per_s": rate, "cpu_us": 1, "disk_bytes": 0}]
        for name, rate in {"zarr-python": 10, "tensorstore": 200, "loaderd": 250}.items()
    }
    race = {"workload": "zarr-rows", "mode": "in-memory", "turns": turns, "settings": {}, "absent": {}, "failed": {}}
    table = report.race_table(race)
    assert "Against zarr-python" in table
    assert "| loaderd |  | 250 | 0% | 25.0x |" in table
