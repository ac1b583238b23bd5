"""Broken requests, outages and changed objects never give a wrong or a skipped sample."""

import signal
import threading
from datetime import timedelta
from functools import reduce
from operator import add

import numpy as np
import psutil
import pytest
from servers.proxy import FAULTS, PAGES

import loaderd as ld
from every_route import assert_same, save
from formats.test_format_contract import CASES, field_of
from support import wait_until

COUNT = 400
VALUES = np.random.default_rng(0).integers(256, size=(COUNT, 3000), dtype=np.uint8)
QUICK_STALLS = {"client_options": {"read_timeout": timedelta(seconds=0.5)}}
IMPATIENT = {"retry_config": {"retry_timeout": timedelta(seconds=0.3)}}


def files_at(place, folder, count=COUNT, **options):
    save(folder, {f"{n}.npy": VALUES[n] for n in range(count)})
    return ld.dataset({"n": range(count)}, x=ld.npy("{n}.npy"), root=place.upload(folder), storage_options=options)


def rows_at(place, folder, **options):
    save(folder, {"rows.npy": np.tile(VALUES, 30)})
    return ld.dataset(x=ld.npy("rows.npy").rows()[:3000], root=place.upload(folder), storage_options=options)


def values_of(batches):
    return np.concatenate([batch["x"] for batch in batches])


def gateways():
    return [child for child in psutil.Process().children() if "gateway.server:main" in "".join(_command(child))]


def _command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


@pytest.mark.parametrize("declare", [files_at, rows_at])
def test_every_byte_is_right_when_one_request_in_ten_breaks(remote, tmp_path, declare):
    data = declare(remote, tmp_path, **QUICK_STALLS)
    remote.proxy.break_one_in(10)
    with ld.Loader(data, 16, on_error="skip", framework="numpy") as loader:
        assert_same(values_of(loader), VALUES)
    assert {request.fault for request in remote.proxy.requests()} == {None, *FAULTS}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_listing_is_repeated_too(bucket, tmp_path, fault):
    save(tmp_path, {f"{n}/0.npy": VALUES[n] for n in range(12)})
    root = bucket.upload(tmp_path)
    bucket.proxy.break_one_in(3, [fault], matching="list-type")
    parts = (ld.dataset(x=ld.npy(f"{n}/*.npy"), root=root, storage_options=QUICK_STALLS) for n in range(12))
    assert len(reduce(add, parts)) == 12
    assert fault in {request.fault for request in bucket.proxy.requests()}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("declare", [files_at, rows_at])
def test_an_object_that_is_overwritten_in_mid_epoch_is_an_error(remote, tmp_path, declare, workers):
    data, name = declare(remote, tmp_path), "390.npy" if declare is files_at else "rows.npy"
    with ld.Loader(data, 4, num_workers=workers, framework="numpy") as loader:
        delivered = [next(batches := iter(loader))]
        remote.put(name, (tmp_path / name).read_bytes()[:-1] + b"?")
        with pytest.raises(ld.DataError, match="changed since it was indexed") as caught:
            delivered.extend(batches)
    assert caught.value.path == f"{remote.root}/{name}"
    assert_same(values_of(delivered), VALUES[: 4 * len(delivered)])


@pytest.mark.parametrize("headers", [["If-Match"], ["If-Match", "ETag"]])
def test_a_change_is_noticed_on_a_server_that_ignores_conditions(website, tmp_path, headers):
    data = files_at(careless := website.without(*headers), tmp_path, 8)
    assert_same(data[5]["x"], VALUES[5])
    careless.put("6.npy", (tmp_path / "6.npy").read_bytes() + b"more")
    with pytest.raises(ld.DataError, match="6.npy: the object has changed"):
        data[6]


def test_a_deleted_object_is_an_error_that_may_be_skipped(bucket, tmp_path):
    with ld.Loader(files_at(bucket, tmp_path, 20), 5, on_error="skip", framework="numpy") as loader:
        bucket.delete("7.npy")
        assert_same(values_of(loader), np.delete(VALUES[:20], 7, 0))
        assert (
            "7.npy: the object has changed since it was indexed, or has been deleted" in loader.stats().skipped[0].error
        )


def test_an_outage_is_waited_out(bucket, tmp_path):
    with ld.Loader(files_at(bucket, tmp_path), 4, on_error="skip", framework="numpy") as loader:
        delivered = [next(batches := iter(loader))]
        bucket.proxy.go_down()
        (recovery := threading.Timer(4, bucket.proxy.come_up)).start()  # longer than a first contact may take
        delivered += batches
        recovery.join()
    assert_same(values_of(delivered), VALUES)


def take_until_the_outage_shows(batches, delivered, words):
    with pytest.raises(ld.DaemonError, match=words):
        delivered.extend(batches)


def take_after_recovery(batches, delivered):
    def is_finished():
        try:
            delivered.extend(batches)
        except ld.DaemonError:  # an outage stands for a moment
            return False
        return True

    wait_until(is_finished)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 0}, {"transform": {"x": np.copy}}, {"timeout": 4}],
    ids=["workers", "no workers", "user code", "timeout"],
)
def test_a_long_outage_is_an_error_after_which_the_epoch_goes_on(bucket, tmp_path, options):
    data = files_at(bucket, tmp_path, **({} if "timeout" in options else IMPATIENT))
    with ld.Loader(data, 4, on_error="skip", framework="numpy", **options) as loader:
        delivered = [next(batches := iter(loader))]
        bucket.proxy.break_one_in(1, ["stalled headers" if "timeout" in options else "503"])
        take_until_the_outage_shows(
            batches, delivered, rf"{bucket.root}/\d+.npy: the store (keeps answering 503|does n)"
        )
        bucket.proxy.break_one_in(0)
        take_after_recovery(batches, delivered)
        assert (loader.stats().skipped, loader.stats().worker_restarts) == ([], 0)
    assert_same(values_of(delivered), VALUES)


@pytest.mark.parametrize("fault", [*PAGES, "stalled body"])
def test_no_sample_is_skipped_however_an_outage_looks(bucket, tmp_path, fault):
    data = files_at(bucket, tmp_path, client_options={"read_timeout": "60s"})
    with ld.Loader(data, 4, on_error="skip", timeout=3, framework="numpy") as loader:
        delivered = [next(batches := iter(loader))]
        bucket.proxy.break_one_in(1, [fault])
        take_until_the_outage_shows(batches, delivered, "not an object store's|not as an object store|in time")
        bucket.proxy.break_one_in(0)
        take_after_recovery(batches, delivered)
        assert loader.stats().worker_restarts == 0
    assert_same(values_of(delivered), VALUES)


def test_a_proxys_404_makes_no_file_missing(bucket, tmp_path):
    save(tmp_path, {f"{n}.npy": np.array(n) for n in range(1, 40)})
    data = ld.dataset({"n": range(40)}, x=ld.npy("{n}.npy", missing=-1), root=bucket.upload(tmp_path))
    bucket.proxy.break_one_in(4, ["404"])
    assert [sample["x"] for sample in data] == [-1, *range(1, 40)]


def test_throttling_at_the_start_is_waited_out(bucket, tmp_path):
    data = files_at(bucket, tmp_path, 3)
    bucket.proxy.break_one_in(1, ["429"])
    (recovery := threading.Timer(6, bucket.proxy.break_one_in, [0])).start()  # longer than a first contact may take
    assert len(data) == 3
    recovery.join()


def test_a_server_that_names_no_versions_draws_a_warning(website, tmp_path, caplog):
    assert len(files_at(website, tmp_path, 3)) == 3 and not caplog.text
    assert len(files_at(website.without("ETag", "Last-Modified"), tmp_path, 3)) == 3 and "neither ETag" in caplog.text


def test_no_format_takes_an_outage_for_damage(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("loaderd.storage.objects.connection.OUTAGE_STANDS_S", 0)
    options = {"retry_config": {"max_retries": 0}}
    for name, case in CASES.items():
        (folder := tmp_path / name).mkdir()
        case.write(folder / f"0{case.extension}", case.values[0])
    root = bucket.upload(tmp_path)
    for name, case in CASES.items():
        data = ld.dataset(x=field_of(case), root=f"{root}/{name}", storage_options=options)
        assert len(data) == 1
        bucket.proxy.break_one_in(1, ["503"])
        try:
            sample = data[0]
        except ld.DaemonError as error:
            assert "503" in str(error), name
        else:  # the index holds it
            assert_same(sample["x"], case.values[0], name)
        bucket.proxy.break_one_in(0)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_gateway_is_replaced_or_continued(bucket, tmp_path, number):
    earlier = gateways()
    with ld.Loader(files_at(bucket, tmp_path), 4, framework="numpy") as loader:
        delivered = [next(batches := iter(loader))]
        [gateway] = {*gateways()} - {*earlier}
        gateway.send_signal(number)
        delivered += batches
    assert_same(values_of(delivered), VALUES)
