"""The records that a loader and its workers exchange. The daemon never reads them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgpack
import numpy as np

from loaderd.protocol.parcel import ADDED, portable

BATCH_LIMIT = 2**22  # samples; the bookkeeping of a larger batch would itself take gigabytes


@portable
@dataclass(frozen=True)
class DiskCacheSettings:
    """Where a job's disk cache lies, and how large it may grow."""

    folder: str
    size: int | None = None  # None: half of the free space
    claim: str = ""  # the name of the claim on the job's files, if the loader holds it too


@portable
@dataclass(frozen=True)
class Settings:
    """How samples become batches; fixed for a loader's life."""

    output: Any = None  # None, a name, or nested tuples, lists and dicts of names
    pad: Any = None  # None, a fill value, or a dict of them by field
    batched: bool = True
    skip_errors: bool = False
    max_growth: int | None = None  # bytes by which a worker that runs user code may grow
    substitutes: bool = False  # a batch whose samples were all skipped is replaced, and not dropped
    pad_multiple: int | None = field(default=None, metadata=ADDED)
    ragged: str | dict[str, str] | None = field(default=None, metadata=ADDED)  # "concat", or that by field
    # A sample may come twice in an epoch, so its random windows and crops go by its position.
    repeats_samples: bool = field(default=False, metadata=ADDED)
    disk_cache: DiskCacheSettings | None = field(default=None, metadata=ADDED)  # a shared daemon ignores it


@portable
@dataclass(frozen=True)
class Summary:
    """What the indexer tells a loader about its dataset: its length, fingerprints, block sizes and warnings."""

    count: int
    fingerprint: str
    part_fingerprints: list[str]  # as each part has it alone
    sample_bytes: int  # of the first sample
    block_length: int
    lane_blocks: int
    warnings: list[str]


class Identity(NamedTuple):
    """What tells apart datasets that have one fingerprint. `index/identity.py` says how each digest is made.

    A Summary's fields are fixed by wire protocol 1, so this travels in the daemon's status report.
    """

    placement: str
    folders: str
    contents: str
    unordered_contents: str
    values: dict[str, str]
    versions: dict[str, str]
    groupings: list[dict[str, str]]


class Outline(NamedTuple):
    """What a loader needs to know of its dataset to work out an order. Unlike a Summary, it may be large."""

    source_lengths: np.ndarray | None = None  # of a mixture
    sample_lengths: np.ndarray | None = None  # of the field that is to be reported


class Order(NamedTuple):
    """The parameters of a sample order. With an epoch, they decide which sample stands at which position."""

    size: int  # of the dataset
    seed: int
    shuffle: bool = False
    block_length: int = 1  # neighbours that stay together; 1 in an exact shuffle
    lane_blocks: int = 1  # blocks that each lane mixes at a time


class Request(NamedTuple):
    """A loader's request for one batch: `range(start, stop, step)` of an epoch's positions.

    Positions past the epoch's end wrap around. An iterable has no `indices`, so its first request may carry `[epoch]`
    there, for its `set_epoch`.
    """

    order: Order
    epoch: int
    start: int
    stop: int
    step: int
    indices: list[int] | bytes | None = None  # the client's choice instead of the order; pickled unless they are ints
    fatal: tuple[int, ...] = ()  # positions that killed workers, and are skipped

    @property
    def is_in_blocks(self) -> bool:
        """Whether the samples come in block order, as opposed to an exact shuffle or a sampler's choice."""
        return self.order.block_length > 1 and self.indices is None

    @property
    def positions(self) -> range:
        return range(self.start, self.stop, self.step)

    def to_bytes(self) -> bytes:
        return msgpack.packb(self)


class Bundle(NamedTuple):
    """The requests that share a slot: neighbours in one epoch. The worker may answer with only the first few."""

    requests: list[Request]
    slot_bytes: int = 0  # to have ready for them
    # The worker begins no further batch past either of these.
    overrun_bytes: int = 0
    overrun_s: float = 0.0
    client_widens: bool = False  # a `dtype=` that only widens may be left to the client

    def joined(self) -> Request:
        """Return one request for the samples of all. Its positions are theirs only if they follow one another."""
        first = self.requests[0]
        if len(self.requests) == 1:
            return first
        if first.indices is None:
            return first._replace(stop=self.requests[-1].stop)
        indices = [index for each in self.requests for index in each.indices or ()]
        return first._replace(stop=first.start + len(indices) * first.step, indices=indices)

    def to_bytes(self) -> bytes:
        """Encode it. A plain single request goes bare, which is all that a daemon of the first release reads."""
        is_plain = len(self.requests) == 1 and not self.client_widens
        return self.requests[0].to_bytes() if is_plain else msgpack.packb(self._asdict())

    @staticmethod
    def from_bytes(data: bytes) -> Bundle:
        fields = content if isinstance(content := msgpack.unpackb(data), dict) else {"requests": [content]}
        return Bundle(**fields | {"requests": [Request(Order(*order), *rest) for order, *rest in fields["requests"]]})


class Report(NamedTuple):
    """A worker's statistics, skipped samples and warnings for one batch. It travels in the slot, beside the batch."""

    samples: int
    disk_s: float
    decode_s: float
    transform_s: float
    bytes_read: int  # from storage, as the kernel counts them
    bytes_used: int
    skipped: list[tuple[int | str, str]]  # each sample's index (as text, unless it is an integer) and its error
    warnings: list[tuple[str, str]]  # a topic that is warned of only once (or none), and the text
    is_exhausted: bool  # an iterable has ended, and there is no batch
    is_substitute: bool = False  # it stands in for a batch whose samples were all skipped
    traffic: dict[str, float] | None = None  # by the names in `storage.traffic.Traffic`; "network_s" only for buckets
    memory: tuple[int, int] | None = None  # the id of a worker that runs user code, and its bytes after this batch

    def to_list(self, *, with_traffic: bool) -> list[Any]:
        """Return what goes into the slot.

        The first release's client takes neither `traffic` nor `memory`. Only user code sets the latter, and that always
        comes with a daemon of the client's own release.
        """
        return list(self if self.memory or (with_traffic and self.traffic) else self[:-2])


NO_WORK = Report(0, 0.0, 0.0, 0.0, 0, 0, [], [], False)


def add_traffic(totals: dict[str, float], more: dict[str, float]) -> None:
    for name, amount in more.items():
        totals[name] = totals.get(name, 0) + amount


def for_field(option: Any, name: Any) -> Any:
    """Return one field's share of a setting such as `pad`, which is a value for all fields or a dict by field."""
    return option.get(name) if isinstance(option, dict) else option


def output_names(output: Any) -> list[str]:
    """List the field names in a loader's `output=`, depth first. Raises TypeError if it holds anything else."""
    if isinstance(output, str):
        return [output]
    if isinstance(output, dict | tuple | list) and output:
        members = output.values() if isinstance(output, dict) else output
        return [name for member in members for name in output_names(member)]
    raise TypeError(f"output must be a field's name, or tuples and dicts of names, not {output!r}")
