"""Machines that the tests do not run on: other launchers, little memory, few descriptors."""

import glob
import inspect
import multiprocessing
import os
import resource
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from support import REPOSITORY, wait_until

MODULES = os.pathsep.join(filter(None, [f"{REPOSITORY}/tests", os.environ.get("PYTHONPATH")]))


def torchrun_variables(rank, ranks):
    return {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}


def sbatch_variables(ranks):
    """What the batch script has, though it runs alone."""
    counts = {"SLURM_NTASKS": ranks, "SLURM_TASKS_PER_NODE": ranks}
    return counts | {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0}


def srun_variables(rank, ranks):
    step = {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": ranks, "SLURM_STEP_TASKS_PER_NODE": ranks}
    return sbatch_variables(ranks) | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}


def mpirun_variables(rank, ranks):
    values = {"RANK": rank, "LOCAL_RANK": rank, "SIZE": ranks, "LOCAL_SIZE": ranks}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in values.items()}


LAUNCHERS = {"torchrun": torchrun_variables, "srun": srun_variables, "mpirun": mpirun_variables}


def environment(*variables):
    """This process's, with the tests' modules and those variables."""
    merged = {"PYTHONPATH": MODULES} | {name: value for some in variables for name, value in some.items()}
    return os.environ | {name: str(value) for name, value in merged.items()}


def mocked(folder, **kernel_files):
    """The variables with which every Python process reads these texts in place of the kernel's, such as MEMINFO."""
    lines = ["from pathlib import Path", "from loaderd.system import limits"]
    for name, text in kernel_files.items():
        (folder / name).write_text(text)
        lines.append(f"limits.{name} = Path({str(folder / name)!r})")
    (folder / "sitecustomize.py").write_text("\n".join(lines))
    return {"PYTHONPATH": f"{folder}:{MODULES}"}


def with_memory(folder, size):
    """The figure never falls, which is the worst case: so it seems to ranks that all start at once."""
    return mocked(folder, MEMINFO=f"MemAvailable: {size // 1024} kB\n")


def run(script, *arguments, variables=(), prefix=()):
    """The lines that a script prints. It must end by itself, and well."""
    command = [*prefix, sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, env=environment(dict(variables)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def in_fresh_process(check, *arguments):
    """Call a test file's function in a new Python. The heap that earlier tests leave here blurs memory's figures."""
    file = Path(inspect.getfile(check))
    imports = f"import sys\nsys.path.insert(0, sys.argv[1])\nimport {file.stem}\nfrom pathlib import PosixPath"
    run(f"{imports}\n{file.stem}.{check.__name__}(*{arguments!r})", file.parent)


@contextmanager
def forks(count, function):
    """Call `function(report)` in so many forks. Yields them, and a function that returns the next report."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    processes = [context.Process(target=function, args=(theirs.send,)) for _ in range(count)]
    with ours, theirs:
        try:
            for process in processes:
                process.start()
            yield processes, lambda: wait_until(ours.poll) and ours.recv()
        finally:
            for process in processes:
                process.kill()
                process.join()
                process.close()


@contextmanager
def limited(kind, limit):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextmanager
def descriptors_left(count):
    """Take all the others, as a trainer with a leak does. Yields a function that gives them back."""
    taken = []

    def give_back(keep=0):
        while len(taken) > keep:
            os.close(taken.pop())

    with limited(resource.RLIMIT_NOFILE, max(map(int, os.listdir("/proc/self/fd"))) + count + 16):
        try:
            with suppress(OSError):
                while True:
                    taken.append(os.open(os.devnull, os.O_RDONLY))
            give_back(keep=len(taken) - count)
            yield give_back
        finally:
            give_back()


def descendants(pids):
    return [child for pid in pids for child in psutil.Process(pid).children(recursive=True)]


def shared_bytes(*pids):
    """What the rings, caches, windows and indexes of those trainers hold."""
    return sum(memfd_bytes(*pids))


def memfd_bytes(*pids, name=""):
    """What each distinct memfd of those trainers' processes holds, if its name begins so."""
    sizes = {}
    for process in descendants(pids):
        for link in glob.glob(f"/proc/{process.pid}/fd/*"):  # none if it has ended
            with suppress(FileNotFoundError):
                if os.readlink(link).startswith(f"/memfd:{name}"):
                    status = os.stat(link)
                    sizes[status.st_ino] = status.st_blocks * 512
    return list(sizes.values())


def count_workers(*pids):
    """Those that a fork server has made, which have its command line."""
    forks = [child for child in descendants(pids) if "loaderd.worker.fork_server:" in str(child.cmdline())]
    return sum(fork.parent() in forks for fork in forks)
