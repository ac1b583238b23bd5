"""Linux's native asynchronous reads: one system call starts hundreds, and no thread waits for each.

Unlike io_uring, container runtimes allow it. It is asynchronous only for descriptors opened with O_DIRECT.
"""

import ctypes
import errno
import itertools
import os
import platform
from dataclasses import dataclass

import numpy as np

from loaderd.system.mapping import address_of

DEPTH = 512  # reads under way; more than a disk's own queue, and little of the machine's fs.aio-max-nr
# The numbers of io_setup, io_submit and io_getevents, for which libc has no functions.
_CALLS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}
# struct iocb and struct io_event. A request of zeros is a read.
_REQUEST = np.dtype(
    {
        "names": ["needed", "serial", "fd", "address", "size", "offset"],
        "formats": ["u4", "u4", "u4", "u8", "u8", "i8"],
        "offsets": [0, 4, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
_EVENT = np.dtype(
    {"names": ["needed", "serial", "result"], "formats": ["u4", "u4", "i8"], "offsets": [0, 4, 16], "itemsize": 32}
)

_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.restype, _syscall.argtypes = ctypes.c_long, [ctypes.c_long] * 6


@dataclass
class Submission:
    """The state of some reads into one buffer."""

    memory: np.ndarray  # kept alive for as long as the disk may write to it
    pending: int = 0
    error: int = 0  # an errno


class ReadQueue:
    """A worker's queue of reads in the kernel."""

    def __init__(self) -> None:
        """Set up the queue. Raises OSError where the kernel or a sandbox refuses."""
        if platform.machine() not in _CALLS:
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        setup, self._submit, self._get_events = _CALLS[platform.machine()]
        context = np.zeros(1, np.uint64)
        _call(setup, DEPTH, address_of(context))
        self._context, self._events = context.item(), np.zeros(DEPTH, _EVENT)
        self._serials = itertools.count()
        self._submissions: dict[int, Submission] = {}
        self._pending = 0

    def submit(
        self,
        submission: Submission,
        fds: np.ndarray,
        offsets: np.ndarray,
        places: np.ndarray,
        sizes: np.ndarray,
        needed: np.ndarray,
    ) -> None:
        """Start reads into the submission's memory. One that brings less than `needed` fails. `fds` may then close."""
        if self._pending:
            self._collect(0)  # frees the memory of finished reads that nobody waits for any more
        requests, serial = np.zeros(len(fds), _REQUEST), next(self._serials) % 2**32
        requests["needed"], requests["serial"], requests["fd"] = needed, serial, fds
        requests["address"], requests["size"] = address_of(submission.memory) + places, sizes
        requests["offset"] = offsets
        pointers = address_of(requests) + _REQUEST.itemsize * np.arange(len(requests))
        while len(pointers):
            if self._pending == DEPTH:
                self._collect(min(len(pointers), DEPTH // 4))
            count = min(len(pointers), DEPTH - self._pending)
            count = _call(self._submit, self._context, count, address_of(pointers))
            self._submissions[serial] = submission
            submission.pending += count
            self._pending += count
            pointers = pointers[count:]

    def wait(self, submission: Submission) -> None:
        while submission.pending:
            self._collect(submission.pending)
        if submission.error:
            raise OSError(submission.error, os.strerror(submission.error))

    def drain(self) -> None:
        while self._pending:
            self._collect(self._pending)

    def _collect(self, least: int) -> None:
        events = self._events[: _call(self._get_events, self._context, least, DEPTH, address_of(self._events))]
        self._pending -= len(events)
        for event in events[events["result"] < events["needed"]]:
            self._submissions[event["serial"]].error = -int(event["result"]) if event["result"] < 0 else errno.ENODATA
        serials = events["serial"].tolist()
        for serial in set(serials):
            self._submissions[serial].pending -= serials.count(serial)
        self._submissions = {serial: each for serial, each in self._submissions.items() if each.pending}


def _call(number: int, *arguments: int) -> int:
    while (result := _syscall(number, *arguments, *[0] * (5 - len(arguments)))) < 0:
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return int(result)
