"""Every Python block of the guide to buckets runs against the S3 server, and gives what the page says."""

import numpy as np

from guides import Guide, everything_in, make_data


def test_the_guide(bucket, tmp_path, capsys):
    local = tmp_path / "local"
    make_data("npy-files", local / "data")
    make_data("npy-shards", local / "shards")
    stand_ins = {
        "s3://my-bucket": bucket.upload(local),
        "http://minio:9000": bucket.proxy.url,
        "/nvme/loaderd": tmp_path / "cache",
    }
    with Guide("docs/guides/buckets.md", stand_ins) as guide:
        guide.run("Training from a bucket")
        stats = guide.loader.stats()
        assert stats.samples == 3 * 200 and guide.x.shape == (200 % 64, 20, 12)
        assert 400 <= stats.requests < 2 * 400 and stats.disk_cache_hits > 0  # three epochs of 400 files
        assert "requests" in capsys.readouterr().out

        guide.run("Credentials and other providers")
        assert np.array_equal(guide.data[7]["x"], np.load(local / "data/x/x_7.npy"))

        guide.run("My samples are small rows of large files")
        labels = np.concatenate([batch["y"] for batch in guide.loader])
        assert sorted(labels) == sorted(np.concatenate([np.load(path) for path in local.glob("shards/labels_*")]))
        assert guide.loader.stats().requests < 600 / 10

        guide.run("It takes long to start")
        expected = [np.load(local / f"data/y/y_{number}.npy") for number in (3, 14, 15, 92)]
        assert np.array_equal(everything_in(guide.few)["y"], expected)
