"""Check the Loader's `weights`, `bucket_by` and `max_tokens`, and make the plan for its own order from them."""

from __future__ import annotations

import hashlib
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from loaderd.protocol.requests import Outline
from loaderd_client.argument_checks import integer, shares
from loaderd_client.dataset import Dataset
from loaderd_client.mixture import MixedDataset
from loaderd_client.sampling.plan import Plan, Shard
from loaderd_client.sampling.sharded_plan import SampleOrder, ShardedPlan

LENGTH_LIMIT = 2**53


@dataclass(frozen=True)
class OwnOrder:
    """What decides a loader's order beside `shuffle`. Make one with `checked`."""

    weights: np.ndarray | None
    source_weights: tuple[float, ...] | None  # of a mixture
    lengths: np.ndarray | None
    field: str | None  # whose lengths the index is to report instead
    max_tokens: int | None

    @staticmethod
    def checked(dataset: Any, weights: Any, bucket_by: Any, max_tokens: int | None) -> OwnOrder:
        """Check each argument by itself, and against the dataset's declaration."""
        source_weights = dataset._weights if isinstance(dataset, MixedDataset) else None
        if weights is not None and source_weights is not None:
            raise ValueError("a mixture draws by its sources' weights, so its Loader takes no weights")
        if max_tokens is not None and bucket_by is None:
            raise ValueError("max_tokens needs bucket_by, which tells it the samples' lengths")
        if is_field := isinstance(bucket_by, str):
            if not isinstance(dataset, Dataset):
                raise ValueError("only a declared dataset knows its fields' lengths. Give bucket_by an array of them.")
            if dataset._pack_step():
                raise ValueError("packed rows all have one length, so there is nothing to bucket them by")
            dataset._check_measurable(bucket_by)
        return OwnOrder(
            None if weights is None else shares("weights", weights),
            source_weights,
            None if is_field or bucket_by is None else _checked_lengths(bucket_by),
            bucket_by if is_field else None,
            None if max_tokens is None else integer("max_tokens", max_tokens, least=1),
        )

    @property
    def has_buckets(self) -> bool:
        return self.lengths is not None or self.field is not None

    @property
    def repeats_samples(self) -> bool:
        return self.weights is not None or self.source_weights is not None

    @property
    def is_plain(self) -> bool:
        return not (self.has_buckets or self.repeats_samples)

    def check_with(self, batch_size: int | None, shuffle: object, *, has_other_order: bool) -> None:
        """Refuse what does not combine with the Loader's other arguments."""
        name = "bucket_by" if self.has_buckets else "weights" if self.weights is not None else ""
        if has_other_order and (name or self.source_weights):
            raise ValueError(
                f"{name or 'a mixture'} decides the order, so it cannot go with any sampler or an iterable"
            )
        if name and shuffle == "blocks":
            raise ValueError(f"{name} takes samples from all over the dataset, so it cannot go with shuffle='blocks'")
        if self.has_buckets and batch_size is None:
            raise ValueError("batch_size=None makes no batches, so it takes no bucket_by")
        if self.max_tokens and batch_size == 1:
            warnings.warn("batch_size is the most samples in a batch, so with 1 max_tokens does nothing", stacklevel=3)

    def plan(self, shard: Shard, pad_multiple: int | None, size: int, outline: Outline) -> Plan:
        """Make the plan for epochs of `size` samples, now that the dataset is indexed."""
        drawn = self._drawn(size, outline)
        if (lengths := self.lengths if self.field is None else outline.sample_lengths) is None:
            return ShardedPlan(shard, drawn)
        from loaderd.order.buckets import BucketOrder
        from loaderd_client.sampling.bucket_plan import BucketPlan

        _check_count("bucket_by", lengths, size if outline.source_lengths is None else outline.source_lengths.sum())
        if self.max_tokens:
            lengths = _fitted(lengths, self.max_tokens, pad_multiple or 1)
        buckets = BucketOrder(lengths, shard.batch_size, self.max_tokens, drawn.samples_at if drawn else None)
        name = f"buckets by lengths {_digest(lengths)}, batch_size={shard.batch_size}, max_tokens={self.max_tokens}"
        return BucketPlan(
            shard, buckets, SampleOrder(f"{drawn.name}, {name}" if drawn else name, buckets.samples_at, size)
        )

    def _drawn(self, size: int, outline: Outline) -> SampleOrder | None:
        if self.source_weights is not None and outline.source_lengths is not None:
            from loaderd.order.mixing import Mixture

            mixture = Mixture.of(outline.source_lengths, self.source_weights)
            return SampleOrder(f"mixed by weights {_digest(mixture.edges)}", mixture.samples_at, size, is_sent=False)
        if self.weights is not None:
            from loaderd.order.weights import Weights

            _check_count("weights", self.weights, size)
            weights = Weights(self.weights)
            return SampleOrder(f"drawn by weights {_digest(weights.ends)}", weights.samples_at, size)
        return None


def _checked_lengths(bucket_by: Any) -> np.ndarray:
    lengths = np.asarray(bucket_by)
    if lengths.ndim != 1 or lengths.dtype.kind not in "iuf":
        raise TypeError(f"bucket_by must be a field's name or an array of lengths, not {bucket_by!r:.80}")
    for at in np.flatnonzero(~((lengths >= 0) & (lengths < LENGTH_LIMIT) & (lengths == np.floor(lengths))))[:1]:
        raise ValueError(
            f"bucket_by must hold whole numbers from 0 on, but that of sample {at:,} is {lengths[at]}. "
            "Turn seconds into frames."
        )
    return lengths.astype(np.int64)


def _check_count(name: str, values: np.ndarray, samples: int) -> None:
    if len(values) != samples:
        raise ValueError(f"{name} needs a number for each of {samples:,} samples, but has {len(values):,}")


def _fitted(lengths: np.ndarray, max_tokens: int, multiple: int) -> np.ndarray:
    """Return the lengths as they count once padded. Raises ValueError if one is over `max_tokens`."""
    padded = lengths if multiple == 1 else -(-lengths.astype(np.int64) // multiple) * multiple
    if (too_long := np.flatnonzero(padded > np.int64(min(max_tokens, LENGTH_LIMIT)))).size:
        raise ValueError(
            f"{len(too_long):,} sample(s) are longer than max_tokens={max_tokens:,}; the first is sample "
            f"{too_long[0]:,} with {padded[too_long[0]]:,}{' once it is padded' * (multiple > 1)}. Raise max_tokens, "
            "or leave them out, as with ds.subset(ds.lengths(field) <= limit)."
        )
    return padded


def _digest(numbers: np.ndarray) -> str:
    return hashlib.blake2b(numbers.astype("<i8").data, digest_size=8).hexdigest()
