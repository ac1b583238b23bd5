"""Manage the shared-memory slots, and keep a request in flight for each free one.

free ──Fill──► requested ──Filled──► taken ──its last batch──► free
                   │                   ├─────► leased to the user ──last view dies──► free
                   │                   └─────► copying to a GPU ──its event──► free
                   └──Cancel──► abandoned ──any answer──► free
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from time import perf_counter
from typing import Any, ClassVar, Protocol

import numpy as np

from loaderd.protocol.messages import SHORTAGE, SLOT_LIMIT, Buffer, Cancel, Cancelled, Failed, Fill, Filled, Message
from loaderd.protocol.parcel import Manifest, list_manifests, parcel_size
from loaderd.protocol.requests import Report, Request
from loaderd.system.descriptors import closing_fd
from loaderd.system.mapping import address_of, map_file
from loaderd_client.sampling.request_queue import PlannedRequest, RequestQueue
from loaderd_client.transport.bundling import Bundler
from loaderd_client.transport.connection import Connection

LEASE_LIMIT = 4  # a loop holds two batches at a time; a user who keeps more gets copies
COPYING_LIMIT = 2  # further slots that a GPU still reads take the place of requests
DEPTH_LIMIT = SLOT_LIMIT // 2
OVERSIZE_FACTOR = 8  # a slot that grew for one huge batch is given up again
OVERSIZE_BYTES = 64 * 2**20


class Fence(Protocol):
    """Work that still reads a slot, such as a copy to a GPU."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


@dataclass(eq=False)
class Slot:
    """One buffer of shared memory, which holds the batches of one request at a time. Workers allocate its memory."""

    number: int
    memory: np.ndarray | None = None
    serial: int = -1
    needs_new_memory: bool = False  # its memory must not be used again
    planned: deque[PlannedRequest] = field(default_factory=deque)  # its batches that are still to be handed out
    answer: Message | None = None
    manifests: deque[Manifest] = field(default_factory=deque)  # of those batches, once it is taken
    lent: np.ndarray | None = None  # its memory under a lease, until its last batch is handed out
    fence: Fence | None = None
    staged: Any = None  # what the delivery has made of its contents so far
    unpin: Callable[[], None] | None = None  # must be called before the memory is unmapped

    def drop_memory(self) -> None:
        """Let go of the memory, once no copy to a GPU reads it any more."""
        if self.fence is not None:
            self.fence.synchronize()
        if self.unpin is not None:
            self.unpin()
        self.memory = self.fence = self.staged = self.unpin = None


class Lease:
    """The NumPy base of every view into a lent slot. It has no finalizer, in which Python would drop a Ctrl-C."""

    def __init__(self, memory: np.ndarray) -> None:
        self._memory = memory
        self.__array_interface__ = {
            "data": (address_of(memory), False),
            "shape": memory.shape,
            "typestr": "|u1",
            "version": 3,
        }


class Ring:
    """Keeps requests in flight, one in each slot, and tracks each slot until it is free again."""

    _all: ClassVar[weakref.WeakSet[Ring]] = weakref.WeakSet()

    def __init__(
        self, connection: Connection, bundler: Bundler, depth: int, budget_bytes: int, batch_bytes: int
    ) -> None:
        self._connection, self._bundler, self._budget_bytes = connection, bundler, budget_bytes
        self._wanted_depth = depth
        self._taken: Slot | None = None
        self._slots: list[Slot] = []
        self._free: list[Slot] = []
        self._requested: deque[Slot] = deque()
        self._abandoned: set[Slot] = set()
        self._copying: deque[Slot] = deque()
        self._leased: dict[Slot, weakref.ref[Lease]] = {}
        self._fit_to(batch_bytes)
        Ring._all.add(self)

    def take(self, head: PlannedRequest, queue: RequestQueue) -> Slot:
        """Return the slot with the answer to `head`, the first of `queue`, and keep the requests behind it in flight.

        What was read ahead is abandoned unless it begins with `head`. Call `advance`, `release` or `redo` next.
        """
        if (first := self._taken or (self._requested and self._requested[0])) and first.planned[0] != head:
            self.abandon()
        waited_s = 0.0
        while self._taken is None:
            if self._requested and self._requested[0].answer is not None:
                self._open(self._requested.popleft(), waited_s)
                self._request_more(queue)
                continue
            if len(self._requested) < self._depth:
                self._request_more(queue)
            if not (self._requested or self._abandoned) and self._copying and (fence := self._copying[0].fence):
                fence.synchronize()  # no batch is ready or on its way, since the GPU has all the slots
            else:
                began = perf_counter()
                self._receive(wait=True)
                waited_s += perf_counter() - began
        return self._taken

    def advance(self, slot: Slot, report: Report) -> None:
        """Move on from a batch that has been unpacked. After the slot's last one, release it."""
        self._bundler.note_batch(report)
        slot.planned.popleft()
        slot.manifests.popleft()
        if not slot.planned:
            self.release(slot)

    def filled_ahead(self, count: int) -> Iterator[Slot]:
        """Return those of the next `count` slots that are filled already, without waiting."""
        while self._receive(wait=False):
            pass
        return (slot for slot in islice(self._requested, count) if isinstance(slot.answer, Filled))

    def redo(self, slot: Slot, request: Request) -> None:
        """Ask for a failed batch again, with a changed request. `take` still knows it as it was planned."""
        self._taken = None
        self._submit(slot, request.to_bytes())
        self._requested.appendleft(slot)

    def release(self, slot: Slot) -> None:
        """Give a slot back. It is free at once, or when its views have died, or when its copy to a GPU is done."""
        self._taken = None if slot is self._taken else self._taken
        slot.staged = slot.lent = None
        if slot not in self._leased:
            (self._free if slot.fence is None else self._copying).append(slot)

    def lend(self, slot: Slot) -> np.ndarray | None:
        """Return the taken slot's memory as an array whose views lease it. Returns None if too many are lent."""
        assert slot.memory is not None
        if slot.lent is None and len(self._leased) < self._lease_limit:
            self._leased[slot] = weakref.ref(lease := Lease(slot.memory))
            slot.lent = np.asarray(lease)
        return slot.lent

    def abandon(self) -> None:
        """Cancel what was read ahead."""
        if self._taken:
            self.release(self._taken)
        self._bundler.start_over()
        pending = {slot for slot in self._requested if slot.answer is None}
        while self._requested:
            if (slot := self._requested.pop()) not in pending:
                self.release(slot)
        if pending:
            self._abandoned |= pending
            self._connection.send(Cancel())

    def close(self) -> None:
        """Let go of every slot. Leased memory lives on, for as long as its views do."""
        for slot in self._slots:
            slot.drop_memory()

    def _fit_to(self, slot_bytes: int) -> None:
        """Set how many slots of this size may be in flight and lent, within the memory budget."""
        affordable = max(2, self._budget_bytes // max(1, slot_bytes))
        self._depth = max(1, min(self._wanted_depth, affordable - 3))
        self._lease_limit = min(LEASE_LIMIT, affordable - self._depth - 1)

    def _open(self, slot: Slot, waited_s: float) -> None:
        """Take an answered slot. Batches that its bundle lacks are asked for singly, so a failure is one batch's."""
        asked = len(slot.planned)
        if isinstance(slot.answer, Filled):
            assert slot.memory is not None
            slot.manifests = deque(list_manifests(slot.memory, is_single=asked == 1))
            used_bytes = parcel_size(slot.memory)
            while len(slot.planned) > len(slot.manifests):
                slot.planned.pop()
            slot.needs_new_memory |= len(slot.memory) > max(OVERSIZE_BYTES, OVERSIZE_FACTOR * used_bytes)
            self._bundler.note_slot(slot.planned, used_bytes, waited_s)
            self._fit_to(used_bytes)
        elif asked > 1:
            slot.planned.clear()
        if missing := asked - len(slot.planned):
            self.abandon()
            is_short_of_memory = isinstance(slot.answer, Failed) and slot.answer.fatal_position == SHORTAGE
            self._bundler.start_over(missing, is_short_of_memory=is_short_of_memory)
        if slot.planned:
            self._taken = slot
        else:
            self.release(slot)

    def _reclaim(self) -> None:
        """Free the slots whose views have died, and those whose copy to a GPU is done."""
        for slot in [slot for slot, lease in self._leased.items() if lease() is None]:
            del self._leased[slot]
            self._free.append(slot)
        while self._copying and (fence := self._copying[0].fence) is not None and fence.query():
            self._copying[0].fence = None
            self._free.append(self._copying.popleft())

    def _request_more(self, queue: RequestQueue) -> None:
        """Fill the ring to its depth. The taken slot and those in flight stand for the queue's requests, in order."""
        self._reclaim()
        covered = len(self._taken.planned) if self._taken else 0
        covered += sum([len(slot.planned) for slot in self._requested])
        busy = len(self._requested) + len(self._abandoned) + max(0, len(self._copying) - COPYING_LIMIT)
        for _ in range(self._depth - busy):
            slot = self._free[-1] if self._free else Slot(len(self._slots))
            size = 0 if slot.memory is None or slot.needs_new_memory else len(slot.memory)
            run, request = self._bundler.choose(queue, covered, size, self._depth)
            if not run:
                return
            if self._free:
                self._free.pop()
            else:
                self._slots.append(slot)
            slot.planned, covered = deque(run), covered + len(run)
            self._requested.append(slot)
            self._submit(slot, request)

    def _submit(self, slot: Slot, request: bytes) -> None:
        if slot.needs_new_memory:
            slot.drop_memory()
        self._connection.send(Fill(slot.number, request, slot.needs_new_memory, slot.planned[0].worker))
        slot.answer, slot.needs_new_memory = None, False

    def _receive(self, *, wait: bool) -> bool:
        if (received := self._connection.receive(wait=wait)) is None:
            return False
        message, fd = received
        if not isinstance(message, Filled | Failed | Cancelled):
            self.accept(message, fd)
            return True
        slot = self._slots[message.slot]
        while isinstance(message, Filled) and slot.serial != message.serial:  # the two sockets keep no common order
            self.accept(*self._connection.hear())
        slot.answer = message
        if slot in self._abandoned:
            self._abandoned.remove(slot)
            self.release(slot)
        return True

    def accept(self, message: Message, fd: int | None) -> None:
        """Handle a message from the channel: map a slot's new memory, and ignore any other."""
        with closing_fd(fd):
            if isinstance(message, Buffer) and fd is not None:
                slot = self._slots[message.slot]
                slot.drop_memory()
                slot.memory, slot.serial = map_file(fd, writable=True), message.serial


def _renew_leased_slots() -> None:
    """Before a fork, mark the leased slots for new memory.

    The child shares the views that exist, and would see them change once the parent has let go.
    """
    for ring in list(Ring._all):
        for slot, lease in ring._leased.copy().items():
            slot.needs_new_memory |= lease() is not None


os.register_at_fork(before=_renew_leased_slots)
