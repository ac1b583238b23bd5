"""Turn what Keras takes, generators and PyDatasets, into what a Loader takes."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial
from itertools import count
from typing import Any

from loaderd_client.keras.own_place import keeps_own_place
from loaderd_client.keras.reach import Reach
from loaderd_client.loader_options import check_batched_twice, start_method, warn_of_stored_generators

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


def choose_workers(dataset: Any, num_workers: int | None) -> int | None:
    """Return `num_workers`. If it is left out, a PyDataset that keeps its own place gets none, as under Keras."""
    if num_workers == 0 or not _is_counted_py_dataset(dataset) or not keeps_own_place(dataset):
        return num_workers
    if num_workers is None:
        return 0
    warnings.warn(
        f"{type(dataset).__name__}.__getitem__ seems to ignore its index and keep its own place. Each worker goes on "
        "from a copy of that place, so batches are repeated and missed. Pass num_workers=0, or let the index choose "
        "the batch.",
        stacklevel=3,
    )
    return num_workers


def for_loader(dataset: Any, batch_size: int | None, keywords: Mapping[str, Any]) -> Any:
    """Return the dataset, or a stand-in for a generator or a PyDataset."""
    if runs_once(dataset):
        if keywords.get("num_workers") != 0 and start_method(keywords.get("multiprocessing_context")) != "fork":
            raise TypeError("a generator reaches a worker only by fork. Pass the function that makes it.")
        return lambda: dataset
    if not isinstance(dataset, sys.modules["keras"].utils.PyDataset):
        return dataset
    is_searched = keywords.get("num_workers") != 0 and keywords.get("worker_init_fn") is None
    if isinstance(dataset, Sized) and not is_searched:
        return dataset
    check_batched_twice(dataset, batch_size, is_loader=False, is_reworked=False)
    if _is_counted_py_dataset(dataset):
        if is_searched:
            warn_of_stored_generators(_part_in_workers(dataset))
        return _Counted(dataset)
    if hooks := hooks_of(dataset):
        raise TypeError(
            f"an endless PyDataset goes on in one worker, which would not see what its {' and '.join(hooks)} does. "
            "Give it a number of batches."
        )
    return partial(_endless, dataset)


def _endless(dataset: Any) -> Iterator[Any]:
    yield from map(dataset.__getitem__, count())


def _is_counted_py_dataset(dataset: Any) -> bool:
    is_py_dataset = isinstance(dataset, sys.modules["keras"].utils.PyDataset)
    return is_py_dataset and (isinstance(dataset, Sized) or dataset.num_batches is not None)


def _part_in_workers(dataset: Any) -> Any:
    """Return a namesake of the dataset with its `__getitem__`, and only the attributes that this leads to."""
    part, reach = type(type(dataset).__name__, (), {"__getitem__": type(dataset).__getitem__})(), Reach(dataset)
    vars(part).update(item for item in vars(dataset).items() if item[0] in reach.words or not reach.codes)
    return part


class _Counted:
    """A PyDataset with a number of batches. The loader does not search it for generators, which hooks may use."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset) if isinstance(self._dataset, Sized) else int(self._dataset.num_batches)

    def __getitem__(self, number: int) -> Any:
        return self._dataset[number]
