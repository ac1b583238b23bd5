"""Turn what Keras takes, generators and PyDatasets, into what a Loader takes."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

from loaderd_client.loader_options import check_batched_twice, start_method

Hooks = Mapping[str, Callable[[], object]]


def hooks_of(dataset: Any) -> Hooks:
    """Return the dataset's `on_epoch_begin` and `on_epoch_end` by name, unless they are PyDataset's empty ones."""
    base = sys.modules["keras"].utils.PyDataset
    found = {name: hook for name in ("on_epoch_begin", "on_epoch_end") if callable(hook := getattr(dataset, name, 0))}
    return {name: hook for name, hook in found.items() if getattr(hook, "__func__", None) is not getattr(base, name)}


def runs_once(dataset: Any) -> bool:
    """Say whether this is a generator or another iterator, as opposed to a dataset that is its own iterator."""
    is_torchs = (torch := sys.modules.get("torch")) and isinstance(dataset, torch.utils.data.IterableDataset)
    return isinstance(dataset, Iterator) and not hasattr(dataset, "__getitem__") and not is_torchs


def for_loader(dataset: Any, batch_size: int | None, keywords: Mapping[str, Any]) -> Any:
    """Return the dataset, or a stand-in for a generator or for a PyDataset without `__len__`."""
    if runs_once(dataset):
        if keywords.get("num_workers") != 0 and start_method(keywords.get("multiprocessing_context")) != "fork":
            raise TypeError("a generator reaches a worker only by fork. Pass the function that makes it.")
        return lambda: dataset
    if isinstance(dataset, Sized) or not isinstance(dataset, sys.modules["keras"].utils.PyDataset):
        return dataset
    check_batched_twice(dataset, batch_size, is_loader=False, is_reworked=False)
    if dataset.num_batches is not None:
        return _Counted(dataset)
    if hooks := hooks_of(dataset):
        raise TypeError(
            f"an endless PyDataset goes on in one worker, which would not see what its {' and '.join(hooks)} does. "
            "Give it a number of batches."
        )
    return dataset.__iter__


class _Counted:
    """A PyDataset that gives its length as `num_batches`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return int(self.dataset.num_batches)

    def __getitem__(self, number: int) -> Any:
        return self.dataset[number]
