import pytest

from loaderd_client.transport import bundling


@pytest.fixture
def gpu():
    from late_cuda import LateCuda

    with LateCuda() as cuda:
        yield cuda
    assert not cuda.faults
    assert not cuda.registered


@pytest.fixture
def singly(monkeypatch):
    """Gives every batch a slot of its own."""
    monkeypatch.setattr(bundling, "BUNDLE_BATCHES", 1)
