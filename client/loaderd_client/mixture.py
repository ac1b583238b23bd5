"""`ld.mix` and the dataset that it returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from loaderd.protocol.declaration import SOURCE_FIELD, Mix
from loaderd_client.argument_checks import integer, shares
from loaderd_client.dataset import Dataset

SIZE_LIMIT = 2**53  # JSON keeps no larger cursor everywhere


class MixedDataset(Dataset):
    """Several datasets that a Loader draws from by their weights. Make one with `ld.mix`."""

    def __init__(
        self, sources: Sequence[Dataset], weights: tuple[float, ...], size: int | None, keys: list[Any]
    ) -> None:
        step = Mix(tuple(source._declaration for source in sources), weights, size, has_source_field=bool(keys))
        sights = [sight for source in sources for sight in source._sights]
        super().__init__(step, sights, selects=any(source._selects for source in sources))
        self._weights, self._size, self._keys = weights, size, keys

    def __len__(self) -> int:
        return self._size or super().__len__()

    def classes(self, name: str) -> list[Any]:
        return self._keys.copy() if self._keys and name == SOURCE_FIELD else super().classes(name)

    def _names(self) -> list[str]:
        return super()._names() + [SOURCE_FIELD] * bool(self._keys)

    def _require_numbered(self, action: str) -> NoReturn:
        raise ValueError(
            f"a mixture cannot be {action}: its samples have no numbers, since a Loader draws them anew in each epoch. "
            "Do that to its sources."
        )


def mix(
    datasets: Sequence[Dataset] | Mapping[Any, Dataset],
    weights: Sequence[float] | Mapping[Any, float],
    *,
    size: int | None = None,
) -> Dataset:
    """Mix declared datasets into one source for a Loader. Every rank sees them in the shares of their weights.

    Within a source nothing repeats until all of it has come, across epochs too.

    Args:
        datasets: A list or a dict of datasets with the same fields. A dict adds the field `source`, which is the number
            of each sample's entry.
        weights: A number for each, in their order or by the dict's keys. Only their ratios matter.
        size: The samples in an epoch. By default the sum of the datasets' lengths.
    """
    if isinstance(datasets, Dataset | str):
        raise TypeError(f"mix takes a list or a dict of datasets, not a single {type(datasets).__name__}")
    keys = list(datasets) if isinstance(datasets, Mapping) else []
    if not (sources := list(datasets.values() if isinstance(datasets, Mapping) else datasets)):
        raise ValueError("mix needs at least one dataset")
    for source in sources:
        if not isinstance(source, Dataset):
            raise ValueError(
                f"only declared datasets can be mixed, not a {type(source).__module__}.{type(source).__name__}. "
                "Declare its files, as with ld.arrow or ld.parquet. Or use a ConcatDataset and weights=."
            )
        sources[0]._check_joinable(source, "mixed")
    if keys and SOURCE_FIELD in sources[0]._names():
        raise ValueError(f"a dict of datasets adds the field '{SOURCE_FIELD}', which these have. Pass a list instead.")
    if isinstance(weights, Mapping):
        if weights.keys() != {*keys}:
            raise ValueError(f"weights has the keys {list(weights)}, but the datasets have {keys or 'none'}")
        weights = [weights[key] for key in keys]
    if len(numbers := shares("weights", weights)) != len(sources):
        raise ValueError(f"mix has {len(sources):,} dataset(s), but {len(numbers):,} weight(s)")
    size = None if size is None else integer("size", size, least=1, most=SIZE_LIMIT)
    return MixedDataset(sources, tuple(numbers.tolist()), size, keys)
