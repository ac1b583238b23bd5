"""`loaderd inspect`, `ld.export` and `ld.exported` on URLs."""

import io
import tarfile

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import loaderd as ld
from every_route import save
from loaderd.cli import main
from loaderd.cli._inspection.surveying import sampling
from support import numbered, numbers_in


def inspect(location, status=0):
    result = CliRunner().invoke(main, ["inspect", str(location)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output if status else result.stdout


def pasted(output):
    exec(output[output.index("\nimport loaderd as ld\n") :], scope := {})
    return scope["ds"]


def fetched(bucket):
    return {request.path for request in bucket.proxy.requests() if "?" not in request.path}


def test_a_bucket_is_described_like_a_folder_from_its_headers(bucket, tmp_path):
    numbered(tmp_path / "data", 1000, 4096)
    (tmp_path / "data/broken.npy").write_bytes(b"nothing")
    output = inspect(bucket.upload(tmp_path / "data") + "/")
    assert bucket.proxy.counts().bytes < 2**20  # of 16 MB
    assert output == inspect(tmp_path / "data").replace(str(tmp_path / "data"), bucket.root)
    assert numbers_in(ld.Loader(pasted(output), 500, num_workers=0, framework="numpy")) == list(range(1000))


def test_of_many_pictures_and_their_labels_a_sample_is_opened(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLED_FILES", 10)
    (folder := tmp_path / "data").mkdir()
    for number in range(100):
        Image.new("RGB", (8 + number % 3, 8), (number,) * 3).save(folder / f"{number}.png")
        (folder / f"{number}.cls").write_text(str(number))
    output = inspect(bucket.upload(folder))
    assert len(fetched(bucket)) < 40 and "Not opened: " in output and "has 100 samples" in output
    assert output[output.index("import loaderd") :].replace(bucket.root, str(folder)) in inspect(folder)


@pytest.mark.parametrize("odd", [8, 29])
def test_rows_are_counted_whether_or_not_the_odd_shard_is_in_the_sample(bucket, tmp_path, monkeypatch, odd):
    monkeypatch.setattr(sampling, "SAMPLED_FILES", 2)
    save(tmp_path / "data", {f"shard_{n}.npy": np.zeros((3 if n == odd else 5, 2)) for n in range(30)})
    output = inspect(bucket.upload(tmp_path / "data"))
    assert ("Not opened" in output) == (odd == 8) and "has 148 samples" in output and len(pasted(output)) == 148


def test_one_file_or_archive(remote, tmp_path):
    save(tmp_path / "data", {f"{n}.npy": np.full((2, 3), n) for n in range(12)})
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as writer:
        writer.add(tmp_path / "data", "data")
    for name, content, count in ("a.tar", archive.getvalue(), 12), ("a.npy", (tmp_path / "data/1.npy").read_bytes(), 2):
        url = remote.put(f"50%25 off/{name}", content)
        data = pasted(inspect(url.replace("%", "%25") if url.startswith("http") else url))
        assert len(list(data)) == count


def test_what_cannot_be_inspected_says_why(bucket, website, monkeypatch):
    website.put("page", b"<html>")
    for url in website.root, f"{website.root}/page", website.proxy.url:
        assert "plain HTTP cannot list a folder" in inspect(url, 1)
    assert "no such object or folder" in inspect(bucket.root, 1)
    assert "hidden" not in inspect(f"{website.root}/a.npy?token=hidden", 2)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "access is denied" in inspect(bucket.root, 1)


def test_an_export_from_a_bucket_is_read_back_from_one(bucket, remote, tmp_path):
    numbered(tmp_path / "data", 50)
    data = ld.dataset(x=ld.npy("x_{n}.npy").rows(), y=ld.npy("y_{n}.npy").rows(), root=bucket.upload(tmp_path / "data"))
    with ld.Loader(data, 8, num_workers=1, framework="numpy") as loader:
        ld.export(loader, tmp_path / "out", lambda batch: batch | {"text": [str(n) for n in batch["y"]]})
    with pytest.raises(ld.DataError, match="Name a folder that ld.export wrote"):
        ld.exported(remote.root)
    with ld.Loader(ld.exported(remote.upload(tmp_path / "out")), 50, num_workers=1, framework="numpy") as loader:
        [batch] = loader
    assert numbers_in([batch]) == list(map(int, batch["text"])) == list(range(50))
    remote.delete("y-000000.npy")
    with pytest.raises(ld.DataError, match="y-000000.npy"):
        len(ld.exported(remote.root))
