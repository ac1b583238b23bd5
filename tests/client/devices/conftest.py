import pytest

from loaderd_client.transport import bundling
from support import Served


@pytest.fixture(scope="session")
def address(tmp_path_factory):
    """A shared daemon with two workers on any machine. With many, a short pass would have a slot for each batch."""
    with Served(tmp_path_factory.mktemp("daemon"), tmp_path_factory.getbasetemp(), "--workers", "2") as served:
        yield served.address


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
