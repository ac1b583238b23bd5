"""Credentials come from the usual places and go nowhere else, and a wrong way in is refused with its cause."""

import logging
import os
import socket
import traceback
from pathlib import Path

import numpy as np
import psutil
import pytest
from servers.s3 import ACCESS_KEY, SECRET_KEY

import loaderd as ld
from every_route import refused, save
from loaderd.storage.objects.wire import Greeting, frame

KEYS = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
QUICK = {"retry_config": {"max_retries": 1}, "client_options": {"read_timeout": "300ms"}}


@pytest.fixture
def root(bucket, tmp_path):
    save(tmp_path / "data", {f"{n}.npy": np.array([n]) for n in range(3)})
    return bucket.upload(tmp_path / "data")


def declared(root, table=None, **options):
    return ld.dataset(table, x=ld.npy("{n}.npy"), root=root, storage_options=options)


def forget(monkeypatch, *names):
    for name in names:
        monkeypatch.delenv(name)


@pytest.fixture
def unheard():
    """A port that is taken, and on which nothing listens."""
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        yield taken


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("table", [None, {"n": [0, 1]}], ids=["listed", "from a table"])
@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"access_key_id": ACCESS_KEY, "secret_access_key": "wrong"}, "access is denied (403 SignatureDoesNotMatch)"),
        ({"access_key_id": "WRONG", "secret_access_key": SECRET_KEY}, "access is denied (403 InvalidAccessKeyId)"),
        ({"skip_signature": True}, "access is denied"),
        ({"access_key_id": ACCESS_KEY + "\n", "secret_access_key": SECRET_KEY}, "access_key_id holds a space, a line"),
        ({"endpoint": "127.0.0.1:9"}, "the endpoint is no URL"),
        ({"endpoint": "http://127.0.0.1:99999"}, "there is no port 99999"),
        ({"retry_config": {"retries": 1}}, "retry_config has no key 'retries'"),
        ({"anon": True}, "obstore has no option 'anon'"),
    ],
)
def test_wrong_options_are_named(root, table, wrong, words):
    assert refused(declared(root, table, **wrong), None, words).path.startswith(root)


@pytest.mark.parametrize("table", [None, {"n": [0, 1]}], ids=["listed", "from a table"])
def test_a_wrong_bucket_is_named(table):
    with pytest.raises(ld.DataError, match="s3://no-such-bucket/x/.*the bucket does not exist"):
        ld.Loader(declared("s3://no-such-bucket/x", table))


def test_a_wrong_folder_shows_what_is_there(root):
    refused(declared(f"{root}/absent"), None, "no file matches", "holds 0.npy; 1.npy; 2.npy")


def test_a_wrong_endpoint_is_named(root, unheard, website):
    refused(declared(root, endpoint=url_of(unheard)), None, "the connection is refused")
    unheard.listen()
    refused(declared(root, endpoint=url_of(unheard), **QUICK), None, "does not answer in time")
    refused(declared(root, endpoint=website.proxy.url), None, "Check the URL, the endpoint")


def test_plain_http_says_what_it_lacks(website, tmp_path):
    save(tmp_path, {"0.npy": np.zeros((4, 100_000))})
    refused(declared(website.upload(tmp_path)), None, "cannot list", "table")
    refused(ld.dataset(x=ld.npy("0.npy").rows(), root=website.without("Range").root), None, "not serve byte ranges")


def test_options_come_before_the_environment(root, bucket, unheard, monkeypatch):
    for name in (*KEYS, "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "wrong")
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, url_of(unheard))
    assert declared(root, **bucket.options)[2]["x"] == 2
    assert declared(root, config={f"AWS_{name.upper()}": value for name, value in bucket.options.items()})[1]["x"] == 1


def test_a_profile_gives_the_keys_and_the_endpoint(root, bucket, unheard, tmp_path, monkeypatch):
    (config := tmp_path / "config").write_text(
        f"[profile work]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}\n"
        f"endpoint_url={bucket.proxy.url}\n"
    )
    forget(monkeypatch, *KEYS, "AWS_ENDPOINT_URL")
    monkeypatch.setenv("HTTPS_PROXY", url_of(unheard))  # so that no mistake leads to the real S3
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert declared(root)[2]["x"] == 2
    assert declared(root, access_key_id=ACCESS_KEY, secret_access_key=SECRET_KEY)[2]["x"] == 2
    monkeypatch.setenv("AWS_PROFILE", "play")
    refused(declared(root), None, "no credentials were found (ProfileNotFound)")


def test_absent_credentials_are_named(root, unheard, monkeypatch):
    forget(monkeypatch, *KEYS)
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", url_of(unheard))
    refused(declared(root), None, "no credentials were found", "skip_signature")
    refused(declared(root, metadata_endpoint=url_of(unheard), **QUICK), None, "none could be fetched")


def test_each_dataset_keeps_its_own_options(root, bucket):
    right, wrong = declared(root, **bucket.options), declared(root, **bucket.options | {"secret_access_key": "wrong"})
    assert right[0]["x"] == 0
    refused(wrong, None, "access is denied")
    assert right[1]["x"] == 1
    with pytest.raises(ValueError, match="need the same storage_options"):
        len(right + wrong)


def test_credentials_are_written_and_shown_nowhere(root, bucket, tmp_path, monkeypatch, caplog, capfd):
    forget(monkeypatch, *KEYS)
    caplog.set_level(logging.DEBUG, "loaderd")
    options, shown = bucket.options, []
    data = ld.dataset(x=ld.npy("{n}.npy").rows(), root=root, storage_options=options)
    with ld.Loader(data, 1, on_error="skip", framework="numpy", disk_cache=tmp_path / "cache") as loader:
        bucket.delete("1.npy")
        assert len(list(loader)) == 3
        processes = psutil.Process().children(recursive=True)
        shown += [each.as_dict(["cmdline"]) for each in processes]
        shown += [loader, vars(loader), loader.state_dict(), loader.stats(), data, vars(data)]
    with ld.Loader(declared(root, **options), 1, framework="numpy") as loader:
        ld.export(loader, tmp_path / "export")
    for wrong in [{"session_token": SECRET_KEY}, {"skip_signature": SECRET_KEY}, {"client_options": {"x": SECRET_KEY}}]:
        with pytest.raises(ld.DataError) as caught:
            len(declared(root, **options | wrong | {"secret_access_key": SECRET_KEY + "x"}))
        shown += traceback.format_exception(caught.value)
    files = [path for folder in (tmp_path, Path(os.environ["XDG_CACHE_HOME"])) for path in folder.rglob("*")]
    assert any(path.suffix == ".index" for path in files)
    text = repr(
        [shown, caplog.text, capfd.readouterr(), [path.read_bytes() for path in files if path.is_file()], files]
    )
    assert SECRET_KEY not in text and ACCESS_KEY not in text


def test_the_gateway_answers_nobody_who_lacks_its_secret(root):
    with ld.Loader(declared(root), framework="numpy") as loader:
        next(iter(loader))
        sockets = (link.laddr for child in psutil.Process().children() for link in child.net_connections("unix"))
        [name] = {name for name in sockets if "gateway" in name}
        with socket.socket(socket.AF_UNIX) as stranger:
            stranger.connect(name.replace("@", "\0"))
            stranger.sendall(frame(Greeting(bytes(16), "s3://x", {}, 1, False)) + frame(["list", ""]))
            assert stranger.recv(1) == b""


@pytest.mark.parametrize(
    ("scheme", "endpoint", "options"), [("gs", "base_url", {}), ("az", "endpoint", {"account_name": "dummy"})]
)
def test_the_other_clouds_clients_read_from_the_endpoint_that_they_are_given(
    website, tmp_path, scheme, endpoint, options
):
    save(tmp_path, {"0.npy": np.arange(50_000)})
    server, _, container = website.upload(tmp_path).rpartition("/")
    data = declared(f"{scheme}://{container}", {"n": [0]}, skip_signature=True, **{endpoint: server}, **options)
    assert (data[0]["x"] == np.arange(50_000)).all()
