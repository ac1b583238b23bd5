"""How much of this machine a process may use, with container limits counted."""

from __future__ import annotations

import math
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

WORKERS_LIMIT = 256
DEFAULT_WORKERS_LIMIT = 8  # this many saturate a fast disk
SMALLEST_SIZE, LARGEST_SIZE = 1000, 2**62  # a smaller one, except 0, has lost its unit
CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Per cgroup version: the controller's folder, then the files with its limit and usage, then the reclaimable part.
_MEMORY_FILES = (
    ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def available_memory() -> int:
    """Bytes that can be allocated before the OOM killer acts."""
    room = [_counters(Path("/proc/meminfo"))["MemAvailable:"] * 1024]
    for controller, limit_file, usage_file, reclaimable in _MEMORY_FILES:
        for group in _groups(controller, limit_file):
            if (limit := (group / limit_file).read_text().strip()) != "max":
                cached = sum(map(_counters(group / "memory.stat").__getitem__, reclaimable))
                room.append(int(limit) - int((group / usage_file).read_text()) + cached)
    return max(0, min(room))


def resident_bytes(pid: int | None) -> int:
    """A process's own memory, without the files and rings that it maps. 0 once it is gone."""
    try:
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
    except OSError:
        return 0
    return (resident - shared) * mmap.PAGESIZE


def usable_cpus() -> int:
    counts = [len(os.sched_getaffinity(0))]
    for group in _groups("", "cpu.max"):
        quota, period = (group / "cpu.max").read_text().split()
        if quota != "max":
            counts.append(math.ceil(int(quota) / int(period)))
    return min(counts)


def default_workers() -> int:
    return max(2, min(usable_cpus() // local_ranks(), DEFAULT_WORKERS_LIMIT))


def local_ranks() -> int:
    """How many trainers torchrun has started on this machine."""
    return max(1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def parse_bytes(text: str) -> int:
    """Sizes such as "2GB" (powers of 1000) and "512MiB" (powers of 1024)."""
    if not (size := re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([KMGT])(I?))?B?\s*", text.upper())):
        raise ValueError(f"{text!r} is no size; write it like '2GB' or '512MiB'")
    count = float(size[1]) * (1024 if size[3] else 1000) ** " KMGT".index(size[2] or " ")
    if 0 < count < SMALLEST_SIZE or count > LARGEST_SIZE:
        raise ValueError(f"{text!r} is {count:g} bytes, which can hardly be meant; write it like '2GB' or '512MiB'")
    return int(count)


def resident_limit() -> float:
    """The most that workers keep in the page cache."""
    try:
        return parse_bytes(text) if (text := os.environ.get("LOADERD_RESIDENT")) else math.inf
    except ValueError as error:
        raise ValueError(f"LOADERD_RESIDENT is unusable: {error}") from None


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


def _groups(controller: str, file: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, as far as they have `file`."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers == controller:
            own = Path(path.lstrip("/"))
            groups = (CGROUPS / controller / group for group in (own, *own.parents))
            yield from (group for group in groups if (group / file).exists())


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
