"""Where this process stands in a distributed run, and how many of the run's ranks share its node."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from loaderd.system.environment import count_in, variable

Ranks = tuple[int, int]  # this process's rank, and the world size


class _Process(NamedTuple):
    """A process that runs the same command as this one, and so may be another rank."""

    parent: int
    started_with: bytes  # its arguments and its environment, which a fork inherits


def torch_ranks() -> Ranks | None:
    """Return the rank and world size from torch.distributed, or else from torchrun's variables, or else None."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return _ranks_in("RANK", "WORLD_SIZE")


def task_ranks() -> Ranks | None:
    """Return the rank and world size from mpirun or srun, or None.

    MPI comes first, since under SLURM it starts its own daemons with srun.
    """
    ranks = _ranks_in("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE") or _ranks_in("PMI_RANK", "PMI_SIZE")
    if ranks is None and _is_srun_task():
        ranks = _ranks_in("SLURM_PROCID", "SLURM_STEP_NUM_TASKS") or _ranks_in("SLURM_PROCID", "SLURM_NTASKS")
    # The processes that one task spawns all inherit its rank, which is therefore none of theirs.
    return None if _is_spawned() else ranks


def local_tasks() -> int:
    """How many tasks mpirun or srun has started on this node; 0 under neither."""
    of_mpi = count_in("OMPI_COMM_WORLD_LOCAL_SIZE") or count_in("MPI_LOCALNRANKS")
    return of_mpi or (_srun_tasks_here() if _is_srun_task() else 0)


def local_ranks(world_size: int = 1) -> int:
    """How many trainers share this node. `world_size` is the run's, if the caller was told it."""
    if counted := count_in("LOCAL_WORLD_SIZE"):
        return counted
    if (counted := max(local_tasks(), _count_siblings() if _is_spawned() else 0)) > 1:
        return counted  # a lone task, on the other hand, may have started the ranks itself
    with suppress(ValueError):
        world_size = max(world_size, (torch_ranks() or (0, 1))[1])
    # Lightning and shell loops leave no other trace than the processes themselves. A rank's forks are not ranks.
    return 1 if world_size == 1 else min(world_size, len({each.started_with for each in _running_this_command()}))


def set_local_ranks(count: int) -> None:
    """Fix `local_ranks` for a daemon and its workers, which cannot count the trainers themselves."""
    os.environ["LOCAL_WORLD_SIZE"] = str(count)


def _ranks_in(rank_name: str, size_name: str) -> Ranks | None:
    rank, size = variable(rank_name), variable(size_name)
    try:
        return (int(rank), int(size)) if rank and size else None
    except ValueError:
        raise ValueError(f"{rank_name} and {size_name} must be whole numbers, not {rank!r} and {size!r}") from None


def _is_srun_task() -> bool:
    """Whether SLURM's rank variables, if there are any, come from srun and not from a batch script.

    A batch script has a rank and the job's number of tasks too, though it runs alone. It belongs to no step.
    """
    is_in_step = any(map(variable, ("SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE")))
    return is_in_step or not variable("SLURM_JOB_ID")


def _srun_tasks_here() -> int:
    """Count srun's tasks on this node. SLURM lists each node's tasks, as in "8(x2),4"."""
    names = "SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE"
    listed = re.findall(r"(\d+)(?:\(x(\d+)\))?", next(filter(None, map(variable, names)), ""))
    by_node = [int(tasks) for tasks, nodes in listed for _ in range(int(nodes or 1))]
    node = count_in("SLURM_NODEID")
    return by_node[node] if node is not None and node < len(by_node) else max(by_node, default=0)


def _is_spawned() -> bool:
    """Whether multiprocessing has started this process, as `mp.spawn` does."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def _count_siblings() -> int:
    """Count the processes that this one's parent has started with the same command, this one included."""
    return sum(each.parent == os.getppid() for each in _running_this_command())


def _running_this_command() -> list[_Process]:
    """The processes of this session that run this one's command, itself included."""
    session, command, found = os.getsid(0), _command_of("self"), []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(ProcessLookupError, FileNotFoundError, PermissionError):  # it has ended, or is a stranger's
            if os.getsid(int(pid)) == session and _command_of(pid) == command:
                status, *start = (Path("/proc", pid, name).read_bytes() for name in ("stat", "cmdline", "environ"))
                found.append(_Process(int(status.rpartition(b")")[2].split()[1]), b"".join(start)))
    return found or [_Process(os.getppid(), b"")]


def _command_of(pid: str) -> list[bytes]:
    """A command line without what differs between ranks: numbers, and the folders of the interpreter and the script."""
    words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    return [re.sub(rb"[\d.]", b"", os.path.basename(word)) for word in words]
