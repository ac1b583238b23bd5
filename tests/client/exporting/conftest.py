import pytest

from loaderd_client.exporting import folder as export_folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out {x} [*]"


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(export_folder, "SHARD_SAMPLES", 4)
