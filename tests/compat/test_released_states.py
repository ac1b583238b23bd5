"""A state that a release saved still means the same samples."""

import pytest

import loaderd as ld

from .releases import Release, each_recorded, each_release
from .sources import make_loader, skip_unless_installed
from .states import resume


@each_recorded("states")
def test_a_state_resumes_with_the_same_samples(root, release, name, recorded):
    skip_unless_installed(recorded["recipe"])
    for resumed in recorded["resumed"]:
        with make_loader(root, recorded["recipe"] | resumed["change"]) as loader:
            assert resume(loader, recorded["state"]) == resumed["outcome"], resumed["change"]


@each_release
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("npz shuffled", {"shuffle": False}),
        ("rows shuffled", {"dataset": "gzip"}),
        ("map shuffled", {"dataset": "list"}),
        ("map with a sampler", {"sampler": "indices"}),
        ("iterable", {"batch_size": 4}),
    ],
    ids=["order", "files", "class", "sampler", "batches of an iterable"],
)
def test_a_state_refuses_a_loader_that_differs(root, release, name, change):
    recorded = release.read("states")[name]
    with make_loader(root, recorded["recipe"] | change) as loader, pytest.raises(ld.LoaderError):
        loader.load_state_dict(recorded["state"])


@pytest.mark.parametrize(
    ("dataset", "other"), [("absolute folder", "other absolute folder"), ("like parts", "like parts swapped")]
)
def test_a_state_of_version_2_refuses_other_data_with_the_same_names(root, dataset, other):
    recorded = Release("2").read("states")[f"{dataset} shuffled"]
    assert recorded["state"]["version"] == 2
    with make_loader(root, recorded["recipe"] | {"dataset": other}) as loader, pytest.raises(ld.LoaderError):
        loader.load_state_dict(recorded["state"])
