"""Run a snippet: index its dataset, build its Loader and take a batch, at a bounded cost and in this process."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import loaderd as ld
from loaderd.cli._inspection.snippet import LoaderCall, Snippet
from loaderd.cli._inspection.surveying.survey import Survey
from loaderd.cli._inspection.wording import counted
from loaderd.errors import DataError, LoaderError, ShortageError
from loaderd.protocol.urls import url_scheme
from loaderd.system.sizes import format_bytes

SAMPLES_TRIED = 4
FIELDS_TRIED = 64  # each one parses its file's schema anew, so a wide table's cost grows with the square
LOCAL_BYTES, REMOTE_BYTES = 2**30, 2**28  # the most that a trial may read and decode

_FAULTS = (LoaderError, ValueError, IndexError, TypeError)


@dataclass(frozen=True)
class Trial:
    """How a snippet fared.

    Attributes:
        snippet: The one to print. Its Loader may differ from the proposed one, if that gave no batch.
        fault: Why its declaration is unsound, if it is.
        outcome: A sentence on whether its Loader gave a batch.
    """

    snippet: Snippet
    samples: int = 0
    fault: str = ""
    outcome: str = ""


def try_out(snippet: Snippet, found: Survey) -> Trial:
    """Index a snippet, compare its length with the survey's, and take a batch from across its samples."""
    affordable = (REMOTE_BYTES if url_scheme(found.root) else LOCAL_BYTES) // max(1, snippet.read_bytes)
    count = min(SAMPLES_TRIED, affordable)
    try:
        dataset = snippet.narrowed(FIELDS_TRIED).build()
        # The Loader goes first, since the dataset then knows its length and is indexed only once.
        failure = _take_batch(dataset, snippet.loader, count) if count else None
        is_counted = not (found.unopened and snippet.cuts)  # a file that was not opened may hold any number of rows
        if (samples := len(dataset)) != snippet.samples and is_counted:
            return Trial(
                snippet, fault=f"it makes {counted(samples, 'sample')} where the files hold {snippet.samples:,}."
            )
        if not samples:
            return Trial(snippet, fault="it makes no samples.")
        if count and (failure or snippet.loader.skips):
            _read_ends(dataset, found)
    except ShortageError:  # it says nothing of the data
        raise
    except _FAULTS as problem:
        return Trial(snippet, fault=str(problem))
    if not count:
        cost = format_bytes(snippet.read_bytes)
        return Trial(snippet, samples, outcome=f"The Loader was NOT checked: one sample takes about {cost} to read.")
    if not failure:
        return Trial(snippet, samples, outcome=_success(snippet, samples, count))
    return _retried(snippet, dataset, count, failure)


def _retried(snippet: Snippet, dataset: ld.Dataset, count: int, failure: str) -> Trial:
    """Try padding and then single samples, for values whose headers did not show that they differ."""
    samples = len(dataset)
    padded = replace(snippet, loader=replace(snippet.loader, pads=True))
    single = replace(snippet, loader=replace(snippet.loader, batch_size=None))
    if padded.loader != snippet.loader and not _take_batch(dataset, padded.loader, count):
        return Trial(padded, samples, outcome=_success(padded, samples, count))
    if single.loader != snippet.loader and not _take_batch(dataset, single.loader, count):
        return Trial(single, samples, outcome=f"Taking a batch FAILED, so the Loader gives single samples: {failure}")
    return Trial(snippet, samples, outcome=f"Taking a batch FAILED, so the Loader's line will fail too: {failure}")


def _success(snippet: Snippet, samples: int, count: int) -> str:
    size = snippet.loader.batch_size
    taken = counted(min(samples, count), "sample")
    what = f"{taken} singly" if size is None else f"a batch of {counted(min(samples, count, size), 'sample')}"
    fields = len(snippet.parts[0])
    limit = f" Only {FIELDS_TRIED} of the {fields:,} fields were indexed and read." * (fields > FIELDS_TRIED)
    return f"The Loader was checked: it gave {what} from across the data.{limit}"


class _Spread:
    """A sampler of evenly spaced samples, from the first to the last. It asks for the length only when it is drawn."""

    def __init__(self, dataset: ld.Dataset, count: int) -> None:
        self._dataset, self._count = dataset, count

    def __iter__(self) -> Iterator[int]:
        count = min(self._count, length := len(self._dataset))
        yield from (number * (length - 1) // max(1, count - 1) for number in range(count))


def _take_batch(dataset: ld.Dataset, call: LoaderCall, count: int) -> str | None:
    """Build the Loader without workers, caches or torch, and draw `count` samples. Returns any error's text."""
    here = {"num_workers": 0, "framework": "numpy", "distributed": False, "cache": False, "disk_cache": False}
    keywords = call.keywords | here | {"shuffle": False, "sampler": _Spread(dataset, count)}
    try:
        with ld.Loader(dataset, **keywords) as loader:  # type: ignore[arg-type]
            return None if sum(1 for _ in loader) else "none of the samples that were tried can be read."
    except ShortageError:
        raise
    except _FAULTS as problem:
        return str(problem)


def _read_ends(dataset: ld.Dataset, found: Survey) -> None:
    """Raise if the first or the last sample cannot be read, unless its file is known to be broken."""
    for end in 0, -1:
        try:
            dataset[end]
        except DataError as problem:
            if problem.path not in found.broken_paths:
                raise
