"""How much of this machine a process may use, with container limits counted."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from loaderd.system.environment import variable
from loaderd.system.ranks import local_ranks, local_tasks
from loaderd.system.shortage import shortage_behind
from loaderd.system.sizes import parse_bytes

WORKERS_LIMIT = 256
LEAST_NODE_WORKERS = 2  # one waits for the disk while the other copies
PLAIN_WORKERS_LIMIT = 8  # this many saturate a fast disk
WORKER_BYTES = 512 * 2**20  # of available memory for each default worker beyond those
CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
MEMINFO, VMSTAT = Path("/proc/meminfo"), Path("/proc/vmstat")
_UNIFIED = ""  # cgroups version 2 names no controller


def available_memory() -> int:
    """Bytes that can be allocated before the kernel kills or throttles this process."""
    machine = _counters(MEMINFO)
    return max(0, min([machine.get("MemAvailable:", machine.get("MemFree:", 0)) * 1024, *_memory_left_by_cgroups()]))


def oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory, in any cgroup."""
    return _counters(VMSTAT).get("oom_kill", 0)


def usable_cpus(ranks: int | None = None) -> int:
    """Count the CPUs that one of the node's `ranks` may use, at least one. The ranks are counted if not given."""
    ranks, own = ranks or local_ranks(), len(os.sched_getaffinity(0))
    # srun and mpirun may have bound each task to CPUs of its own, and those must not be divided again.
    node = min([own * max(1, local_tasks()), max(own, _cpuset_size()), *_cpu_quotas()])
    return max(1, min(own, node // ranks))


def plain_workers(ranks: int) -> int:
    """Choose how many workers each of the node's `ranks` gets for plain bytes: one for each of its CPUs, but few."""
    return min(max(usable_cpus(ranks), LEAST_NODE_WORKERS // ranks), PLAIN_WORKERS_LIMIT)


def computing_workers(ranks: int, inherited_bytes: int = 0) -> int:
    """Choose how many each gets for decoding or user code: one for each of its CPUs, within half of its memory.

    A forked worker may come to copy all of the `inherited_bytes`.
    """
    affordable = available_memory() // ranks // 2 // (WORKER_BYTES + inherited_bytes)
    return max(plain_workers(ranks), min(usable_cpus(ranks), affordable, WORKERS_LIMIT))


def resident_limit() -> float:
    """Return the most bytes that workers may keep in the page cache: LOADERD_RESIDENT, or else infinity."""
    try:
        return parse_bytes(text) if (text := variable("LOADERD_RESIDENT")) else math.inf
    except ValueError as error:
        raise ValueError(f"LOADERD_RESIDENT is unusable: {error}") from None


def _memory_left_by_cgroups() -> Iterator[int]:
    """Yield the bytes left under each cgroup limit, counting the page cache and closed files' inodes as free."""
    for group in _groups(_UNIFIED):
        if limits := _numbers(group / "memory.max") + _numbers(group / "memory.high"):
            stat = _counters(group / "memory.stat")
            reclaimable = sum(stat.get(name, 0) for name in ("active_file", "inactive_file", "slab_reclaimable"))
            yield min(limits) - max(0, sum(_numbers(group / "memory.current")) - reclaimable)
    for group in _groups("memory"):
        if limits := _numbers(group / "memory.limit_in_bytes"):
            stat = _counters(group / "memory.stat")
            limits.append(stat.get("hierarchical_memory_limit", limits[0]))  # a container cannot see its ancestors
            reclaimable = sum(stat.get(name, 0) for name in ("total_active_file", "total_inactive_file"))
            reclaimable += sum(_numbers(group / "memory.kmem.usage_in_bytes"))  # not itemised, but mostly inodes
            yield min(limits) - max(0, sum(_numbers(group / "memory.usage_in_bytes")) - reclaimable)


def _cpu_quotas() -> Iterator[int]:
    """Yield each cgroup's CPU quota in whole CPUs. An unlimited one, written "max" or -1, is left out."""
    pairs = [_numbers(group / "cpu.max") for group in _groups(_UNIFIED)]
    pairs += [_numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us") for group in _groups("cpu")]
    return (math.ceil(pair[0] / pair[1]) for pair in pairs if len(pair) == 2 and all(pair))


def _cpuset_size() -> int:
    """Count the CPUs of this process's cgroup, which lists them as in "0-3,8"; or else those of the machine."""
    files = [group / "cpuset.cpus.effective" for group in _groups(_UNIFIED)]
    files += [group / "cpuset.effective_cpus" for group in _groups("cpuset")]
    spans = re.findall(r"(\d+)(?:-(\d+))?", next(filter(None, map(_read, files)), ""))
    return sum(int(last or first) - int(first) + 1 for first, last in spans) or os.cpu_count() or 1


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors. A container sees only some of them."""
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for mount in dict.fromkeys((controller, controllers)):  # controllers that are mounted together have either
                yield from (CGROUPS / mount / group for group in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _read(path).split() if word.isdecimal()]


def _counters(path: Path) -> dict[str, int]:
    lines = map(str.split, _read(path).splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) > 1 and words[1].isdecimal()}


def _read(path: Path) -> str:
    """Read one of the kernel's files, or return "" if that fails: sandboxes hide or leave out any of them."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError as error:
        if shortage_behind(error):
            raise
        return ""
