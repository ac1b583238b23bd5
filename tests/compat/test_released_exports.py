"""A folder that a release exported can still be read, or continued if it is unfinished."""

import shutil

import pytest

import loaderd as ld

from .exports import EXPORTS, loader_over, run_export, samples_in
from .releases import each_recorded
from .sources import skip_unless_installed
from .states import resume

pytestmark = each_recorded("exports")


@pytest.fixture
def copied(release, name, tmp_path):
    """The export's `finished` and `unfinished` folders. Tests get only this copy, since exporting writes."""
    return shutil.copytree(release.folder / "exports" / name, tmp_path / name)


def test_a_finished_export_holds_the_same_samples(copied, recorded):
    assert samples_in(copied / "finished") == recorded["samples"]


def test_a_state_over_an_export_resumes_with_the_same_samples(copied, recorded):
    with loader_over(copied / "finished") as loader:
        assert resume(loader, recorded["state"]) == recorded["outcome"]


def test_a_finished_export_is_not_written_again(root, name, copied, recorded):
    skip_unless_installed(EXPORTS[name][0])
    assert run_export(name, root, copied / "finished") == 0
    assert samples_in(copied / "finished") == recorded["samples"]


def test_an_unfinished_export_continues_where_it_stopped(root, name, copied, recorded):
    skip_unless_installed(EXPORTS[name][0])
    with pytest.raises(ld.DataError):
        ld.exported(copied / "unfinished")
    assert run_export(name, root, copied / "unfinished") == recorded["batches left"]
    assert samples_in(copied / "unfinished") == recorded["samples"]
