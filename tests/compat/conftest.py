import pytest

from .daemons import serving
from .sources import write_files


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """The files that the recordings are about."""
    return write_files(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="package")
def daemon(root, tmp_path_factory):
    """Today's `loaderd serve`."""
    with serving(root, tmp_path_factory.mktemp("daemon")) as running:
        yield running
