"""Limits are read as systems set them. The files are laid out as the kernel's are."""

import os

import pytest

from loaderd.system import limits

GIB = 2**30
MACHINE_GIB, MACHINE_CPUS = 64, 64
V2, V1 = "0::/pod/own\n", "5:cpuset:/pod/own\n4:memory:/pod/own\n3:cpu,cpuacct:/pod/own\n1:name=systemd:/other\n"


def stat(**gibibytes):
    return "\n".join(f"{name} {size * GIB}" for name, size in gibibytes.items())


def in_folder(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


FULL_V2 = {
    "memory.max": 10 * GIB,
    "memory.high": 9 * GIB,
    "memory.current": 8 * GIB,
    "memory.stat": stat(anon=2, active_file=1, inactive_file=2, slab_reclaimable=3, slab_unreclaimable=1),
    "cpu.max": "400000 100000",
    "cpuset.cpus.effective": "0-63",
}
FULL_V1 = {
    "memory/pod/own/memory.limit_in_bytes": 9 * GIB,
    "memory/pod/own/memory.usage_in_bytes": 8 * GIB,
    "memory/pod/own/memory.kmem.usage_in_bytes": 3 * GIB,
    "memory/pod/own/memory.stat": stat(total_rss=2, total_active_file=1, total_inactive_file=2),
    "cpu,cpuacct/pod/own/cpu.cfs_quota_us": 400000,
    "cpu,cpuacct/pod/own/cpu.cfs_period_us": 100000,
    "cpuset/pod/own/cpuset.effective_cpus": "0-63",
}


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Lays out a cgroup tree, on a machine of 64 GiB and 64 CPUs."""

    def mount(membership, files):
        files = {"cgroup": membership, "meminfo": f"MemAvailable: {MACHINE_GIB * 2**20} kB"} | files
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}".rstrip() + "\n" * bool(content != ""))

    for name, path in {"CGROUPS": tmp_path, "MEMBERSHIP": tmp_path / "cgroup", "MEMINFO": tmp_path / "meminfo"}.items():
        monkeypatch.setattr(limits, name, path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(MACHINE_CPUS))
    monkeypatch.setattr(os, "cpu_count", lambda: MACHINE_CPUS)
    return mount


MEMORY = {
    "no cgroups": ("", {}, MACHINE_GIB),
    "v2, unlimited": (V2, {"pod/own/memory.max": "max", "pod/own/memory.current": GIB}, MACHINE_GIB),
    "v2, cache and slab are free": (V2, in_folder("pod/own", FULL_V2), 7),
    "v2, only memory.high": (V2, {"pod/own/memory.max": "max", "pod/own/memory.high": 2 * GIB}, 2),
    "v2, beyond memory.high": (V2, {"pod/own/memory.high": GIB, "pod/own/memory.current": 2 * GIB}, 0),
    "v2, an ancestor's limit": (V2, {"pod/own/memory.max": 8 * GIB, "pod/memory.max": 3 * GIB}, 3),
    "v2, a container sees only its own": (V2, {"memory.max": 8 * GIB, "memory.current": GIB}, 7),
    "v2, more than the machine": (V2, {"pod/own/memory.max": 100 * GIB}, MACHINE_GIB),
    "v1, unlimited, as under gVisor": (V1, {"memory/memory.limit_in_bytes": 2**63 - 1}, MACHINE_GIB),
    "v1, cache and slab are free": (V1, FULL_V1, 7),
    "v1, a hidden ancestor's limit": (
        V1,
        {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/memory.stat": stat(hierarchical_memory_limit=5)},
        5,
    ),
    "both versions": (V1 + V2, {"memory/pod/memory.limit_in_bytes": 6 * GIB}, 6),
    "a colon in the name": ("0::/cri:pod:1\n", {"cri:pod:1/memory.max": GIB}, 1),
    "no MemAvailable": ("", {"meminfo": "MemTotal: 4194304 kB\nMemFree: 1048576 kB"}, 1),
}


@pytest.mark.parametrize(("membership", "files", "gibibytes"), MEMORY.values(), ids=MEMORY)
def test_available_memory(mount, membership, files, gibibytes):
    mount(membership, files)
    assert limits.available_memory() == gibibytes * GIB


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


CPUS = {
    "v2, unlimited": (V2, {"pod/own/cpu.max": "max 100000"}, MACHINE_CPUS),
    "v2, a fraction rounds up": (V2, {"pod/own/cpu.max": "250000 100000"}, 3),
    "v2, an ancestor's quota": (V2, {"pod/own/cpu.max": "max 100000", "pod/cpu.max": "10000 100000"}, 1),
    "v1, unlimited": (V1, v1_quota("cpu,cpuacct/pod/own", -1), MACHINE_CPUS),
    "v1, mounted together": (V1, v1_quota("cpu,cpuacct/pod", 200000), 2),
    "v1, mounted by one name": (V1, v1_quota("cpu", 200000), 2),
}


@pytest.mark.parametrize(("membership", "files", "cpus"), CPUS.values(), ids=CPUS)
def test_usable_cpus(mount, membership, files, cpus):
    mount(membership, files)
    assert limits.usable_cpus() == cpus


@pytest.mark.parametrize(
    ("membership", "files"), [(V2, in_folder("pod/own", FULL_V2)), (V1, FULL_V1)], ids=["v2", "v1"]
)
@pytest.mark.parametrize("fate", ["absent", "empty", "unreadable"])
def test_any_file_may_be_missing_and_the_others_still_count(mount, tmp_path, membership, files, fate):
    for name in ["cgroup", *files]:
        mount(membership, files)
        (path := tmp_path / name).unlink()
        {"absent": lambda: None, "empty": path.touch, "unreadable": path.mkdir}[fate]()
        keeps_memory_limit = not name.endswith(("cgroup", "limit_in_bytes"))
        keeps_cpu_quota = not name.endswith(("cgroup", "cpu.max", "_us"))
        assert GIB <= limits.available_memory() <= (9 if keeps_memory_limit else MACHINE_GIB) * GIB, name
        assert limits.usable_cpus() == (4 if keeps_cpu_quota else MACHINE_CPUS), name
        if fate == "unreadable":
            path.rmdir()


@pytest.mark.parametrize(
    ("variables", "bound_to", "cpuset", "workers"),
    [
        ({}, 1, "0-63", 2),
        ({}, 64, "0-63", 8),
        ({"LOCAL_WORLD_SIZE": "8"}, 32, "0-63", 4),
        ({"LOCAL_WORLD_SIZE": "8"}, 2, "0-63", 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 4, "0-63", 4),  # each task has four CPUs of its own
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 16, "0-7,16-23", 2),  # all tasks share the job's
    ],
)
def test_ranks_divide_the_cpus_that_they_share(mount, monkeypatch, variables, bound_to, cpuset, workers):
    mount(V2, {"pod/own/cpuset.cpus.effective": cpuset})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(bound_to))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert limits.plain_workers(limits.local_ranks()) == workers
