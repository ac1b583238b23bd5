"""The user's own objects, and what a worker must set up so that they behave as they do under DataLoader."""

import fcntl
import os
import stat
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Literal

from threadpoolctl import threadpool_limits

from loaderd.batch.datapipes import PipeSettings
from loaderd.batch.field_transforms import FieldTransforms
from loaderd.system.descriptors import O_TMPFILE
from loaderd.system.shortage import naming_shortages


@dataclass
class UserCode:
    """The user's dataset and functions, with the loader's settings that they need.

    It reaches workers by fork, never through the daemon.
    """

    kind: Literal["declared", "map", "iterable", "generator"]
    dataset: Any
    transform: Callable[[Any], Any] | None
    collate_fn: Callable[[Any], Any] | None
    worker_init_fn: Callable[[int], None] | None
    workers: int
    rank: int
    shard: dict[str, int]  # the keywords for a generator function
    drop_last: bool
    channels_first: Collection[str] = ()  # the image fields whose channels come first
    pipe: PipeSettings | None = None  # if the dataset is a DataPipe
    epoch: int | None = None  # the last that this process's copy of an iterable got from `set_epoch`

    @property
    def is_stream(self) -> bool:
        return self.kind in ("iterable", "generator")

    @property
    def transformed(self) -> list[Any] | None:
        """The fields that the transform changes, or None if it may change anything."""
        if isinstance(self.transform, FieldTransforms):
            return list(self.transform.functions)
        return [] if self.transform is None else None

    def stream(self) -> Iterator[Any]:
        """Start a new pass over the iterable, or call the generator function for this shard."""
        samples = self.dataset(**self.shard) if self.kind == "generator" else self.dataset
        # Only `next` may be used on the iterator: its `__iter__` may be missing, or start it again.
        is_bare = hasattr(samples, "__next__") and not hasattr(samples, "__iter__")
        return map(next, repeat(samples if is_bare else iter(samples)))

    def begin_pass(self, epoch: int | None) -> None:
        """Settle in the trainer what new workers inherit: the iterable's epoch, and this rank's share of a DataPipe."""
        self.epoch = epoch
        if self.pipe:
            self.pipe.join_process_group()
            if not self.workers:
                self.pipe.shard(0, 1)

    def start_worker(self, number: int, seed: int) -> None:
        """Set what torch's `get_worker_info()` returns, shard a DataPipe, and call `worker_init_fn`."""
        if "torch" in sys.modules:
            from torch.utils.data._utils import worker  # get_worker_info() has no public setter

            worker._worker_info = worker.WorkerInfo(
                id=number, num_workers=self.workers, seed=seed, dataset=self.dataset
            )
        if self.pipe:
            self.pipe.shard(number, self.workers)
        if self.worker_init_fn is not None:
            try:
                self.worker_init_fn(number)
            except Exception as error:
                note_origin(error, f"worker_init_fn in worker {number}")
                raise


def limit_threads() -> None:
    """Limit OpenMP, BLAS, torch and OpenCV to one thread, and keep `default_collate` out of shared memory.

    Workers are the parallelism. After a fork, OpenMP would also hang on the parent's missing threads.
    """
    threadpool_limits(1)
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        # In a worker, default_collate would stack into /dev/shm, which is small in containers and of no use here.
        collate = torch.utils.data._utils.collate
        if collate.default_collate_fn_map[torch.Tensor] is collate.collate_tensor_fn:
            collate.default_collate_fn_map[torch.Tensor] = lambda batch, **_: torch.stack(batch)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)


def readable_files() -> dict[int, int]:
    """Return the offset of each file that this process has open for reading, by descriptor, for `reopen`.

    Its standard output and error are left out, since workers must not print over each other.
    """
    offsets, outputs = {}, list(_output_files())
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            status, access = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
            is_output = access != os.O_RDONLY and any(os.path.samestat(status, output) for output in outputs)
            if stat.S_ISREG(status.st_mode) and access != os.O_WRONLY and not is_output:
                offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)
    return offsets


def _output_files() -> Iterator[os.stat_result]:
    for output in (1, 2, sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # closed, or no file at all
            yield os.fstat(output if isinstance(output, int) else output.fileno())


def reopen(offsets: dict[int, int]) -> None:
    """Open these descriptors' files again, so that this process has offsets of its own.

    Forked processes share their files' offsets, so one's seek would corrupt another's read.
    """
    for fd, offset in offsets.items():
        with suppress(OSError), naming_shortages("a worker cannot open the trainer's files"):
            own = os.open(f"/proc/self/fd/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL) & ~(os.O_NOFOLLOW | O_TMPFILE))
            os.lseek(own, offset, os.SEEK_SET)
            os.dup2(own, fd, inheritable=False)
            os.close(own)


def note_origin(error: Exception, what: str) -> None:
    """Add a note to an exception that says which work raised it. For StopIteration, raise a RuntimeError instead."""
    error.add_note(f"Raised by {what}.")
    if isinstance(error, StopIteration):  # it would end the caller's loop as if the epoch were over
        raise RuntimeError(f"{what} raised StopIteration") from error
