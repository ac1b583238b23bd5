"""The queue of planned requests. A pass takes from its head, and the feed looks further along it to read ahead."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from loaderd.protocol.requests import Request


class PlannedRequest(NamedTuple):
    """The request for one batch, with its place in the plan."""

    request: Request
    cursor: int  # after this batch
    worker: int = -1  # the one that must make it; -1 for any
    may_bundle: bool = False  # it may be drawn early, and share a request with its neighbours


class RequestQueue:
    """Requests in the order in which their batches are due. Only the queue's owner pops; anyone may look ahead.

    Each is drawn from `requests` when it is first looked at, and only once, since a sampler may not repeat itself.
    """

    def __init__(self, requests: Iterable[PlannedRequest]) -> None:
        self._source = _with_error_last(requests)
        self._entries: deque[PlannedRequest | Exception | None] = deque()
        self.is_broken = False  # Ctrl-C has ended the source, so the owner must make a new queue

    def entry(self, ahead: int) -> PlannedRequest | Exception | None:
        """Return what stands `ahead` places behind the head: a request, a sampler's error, or None past the end."""
        while ahead >= len(self._entries):
            self.is_broken = True  # stays set if the next line is interrupted
            self._entries.append(next(self._source, None))
            self.is_broken = False
        return self._entries[ahead]

    def peek(self, ahead: int) -> PlannedRequest | None:
        """Return the request that stands `ahead` places behind the head. An error is None: it waits for its turn."""
        return entry if isinstance(entry := self.entry(ahead), PlannedRequest) else None

    def pop(self) -> None:
        """Remove the head, which must have been looked at."""
        self._entries.popleft()


def _with_error_last(requests: Iterable[PlannedRequest]) -> Iterator[PlannedRequest | Exception]:
    """Turn an error into a last entry. Caught in a generator, its traceback holds no caller, and so no loader."""
    try:
        yield from requests
    except Exception as error:
        yield error
