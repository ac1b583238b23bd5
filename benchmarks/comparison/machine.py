"""The machine's meters, its limits, and control over its memory."""

import ctypes
import json
import mmap
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

CPUS = len(os.sched_getaffinity(0))
MIB = 2**20
BALLAST_STEP = 64 * MIB
READING_THREADS = 8
FIO_DEPTH = 64  # for each CPU
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8


class Meters(NamedTuple):
    """For the whole machine, so that daemons, workers and the kernel's own threads all count."""

    wall_s: float
    cpu_s: float
    disk_bytes: int

    @classmethod
    def now(cls):
        cpu = psutil.cpu_times()
        read_kib = re.search(r"pgpgin (\d+)", Path("/proc/vmstat").read_text())[1]
        return cls(time.perf_counter(), cpu.user + cpu.nice + cpu.system + cpu.irq + cpu.softirq, int(read_kib) << 10)

    def since(self):
        return Meters(*(now - then for now, then in zip(Meters.now(), self, strict=True)))


def available_bytes():
    return int(re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1]) << 10


@contextmanager
def memory_limited_to(left_bytes):
    """Holds the rest as ballast. Unlike a cgroup this needs no privileges, but it does need a machine without swap."""
    Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, the benchmark goes and nothing else
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    with ExitStack() as ballast:
        while available_bytes() > left_bytes + BALLAST_STEP // 2:
            block = ballast.enter_context(mmap.mmap(-1, BALLAST_STEP, flags))
            block.madvise(mmap.MADV_HUGEPAGE)
            np.frombuffer(block, np.uint8)[:: mmap.PAGESIZE] = 1
        yield


def keep_freed_memory():
    """Otherwise glibc returns each batch's memory to the kernel, and the next batch faults all its pages in again."""
    for parameter, value in (M_TRIM_THRESHOLD, 1024 * MIB), (M_MMAP_MAX, 0), (M_ARENA_MAX, 1):
        ctypes.CDLL(None).mallopt(parameter, value)


def evict(paths):
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def cache(paths, most_bytes=2**62):
    """Reads the files into the page cache, from the first on, until `most_bytes` are there."""
    parts = []
    for path in paths:
        if most_bytes > 0:
            parts.append((path, min(os.path.getsize(path), most_bytes)))
            most_bytes -= parts[-1][1]
    with ThreadPoolExecutor(READING_THREADS) as threads:
        list(threads.map(_read, (parts[first::READING_THREADS] for first in range(READING_THREADS))))


def _read(parts):
    with open(os.devnull, "wb") as nowhere:
        for path, size in parts:
            descriptor = os.open(path, os.O_RDONLY)
            while size:
                size -= os.sendfile(nowhere.fileno(), descriptor, None, size)
            os.close(descriptor)


def memcpy_rate(size=128 * MIB, copies=8):
    """Bytes a second, on all CPUs together, between buffers too large for their caches."""

    def copy(pair):
        for _ in range(copies):
            np.copyto(*pair)

    pairs = np.ones((CPUS, 2, size), np.uint8)
    with ThreadPoolExecutor(CPUS) as threads:
        began = time.perf_counter()
        list(threads.map(copy, pairs))
        return CPUS * copies * size / (time.perf_counter() - began)


def make_fio_file(folder, gib):
    path = folder / f"fio-{gib:g}GiB"
    if not path.exists():
        draft = path.with_name(f"{path.name}.draft")
        _fio(draft, rw="write", bs="1M", size=int(gib * 1024) * MIB, refill_buffers=1, end_fsync=1)
        draft.rename(path)
    return path


def fio_rate(path, request_bytes, seconds):
    """Bytes a second of random reads with a deep queue. The sizes are equally frequent, and rounded up to pages."""
    sizes = ":".join(f"{size + -size % mmap.PAGESIZE}/" for size in request_bytes)
    queue = {"ioengine": "libaio", "iodepth": FIO_DEPTH, "numjobs": CPUS, "group_reporting": 1}
    span = {"time_based": 1, "runtime": f"{seconds * 1000:.0f}ms"}
    return _fio(path, rw="randread", bssplit=sizes, norandommap=1, **queue, **span)["read"]["bw_bytes"]


def _fio(path, **options):
    options = {"name": "limit", "filename": path.name, "direct": 1, "output-format": "json"} | options
    command = ["fio", *(f"--{option}={value}" for option, value in options.items())]
    return json.loads(subprocess.check_output(command, cwd=path.parent))["jobs"][0]
