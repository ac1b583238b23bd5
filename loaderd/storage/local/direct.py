"""Read past the page cache, with O_DIRECT and the kernel's own queue."""

import fcntl
import mmap
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import cast

import numpy as np

from loaderd.storage.byte_runs import by_value
from loaderd.storage.local.aio import ReadQueue, Submission
from loaderd.storage.local.file import LocalFile
from loaderd.storage.open_files import concurrency
from loaderd.storage.ranges.file_list import FileList
from loaderd.storage.ranges.prefetch import Reads, Wait

SECTOR_BYTES = (512, 4096)  # O_DIRECT reads whole sectors, and only a refusal tells their size

# Given the descriptors by file number, and the file and offset of each read.
AfterSubmitting = Callable[[dict[int, int], np.ndarray, np.ndarray], None]


def start_direct_reads(
    queue: ReadQueue, files: FileList, after: AfterSubmitting, reads: Reads, memory: np.ndarray
) -> Wait:
    """Start reading ranges into `memory`. Their offsets, places and sizes must be aligned to sectors."""
    submission, by_file, at_once = Submission(memory), list(by_value(reads.files)), concurrency()
    for first in range(0, len(by_file), at_once):
        some = by_file[first : first + at_once]
        part = reads.select(slice(some[0][1].start, some[-1][1].stop))
        with ExitStack() as borrowed:
            opened = {number: borrowed.enter_context(files.borrow(number, DirectFile)) for number, _ in some}
            for number, own in some:
                files.check_whole(opened[number], reads.needed.item(own.start))
            fds = {number: cast(LocalFile, file).fd for number, file in opened.items()}
            queue.submit(submission, np.repeat([*fds.values()], [own.stop - own.start for _, own in some]), *part[1:])
            after(fds, part.files, part.offsets)

    def wait() -> None:
        queue.wait(submission)
        for number, _ in by_file if len(files.stamps) else ():
            with files.borrow(number, DirectFile) as file:
                file.check_unchanged(files.key(number).stamp)

    return wait


class DirectFile(LocalFile):
    """A file that is open with O_DIRECT. Raises OSError if the file system refuses that."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        try:
            fcntl.fcntl(self.fd, fcntl.F_SETFL, os.O_DIRECT)
        except BaseException:
            self.close()
            raise

    def read(self, offset: int, size: int) -> bytes:
        """Read the whole pages round the range, into aligned memory, as O_DIRECT demands."""
        before = offset % mmap.PAGESIZE
        with mmap.mmap(-1, ((before + size) // mmap.PAGESIZE + 1) * mmap.PAGESIZE) as pages:
            return pages[before : min(before + size, os.preadv(self.fd, [pages], offset - before))]
