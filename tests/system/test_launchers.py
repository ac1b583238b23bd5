"""A rank's place in its run, and the number of ranks on its node, under each launcher."""

import subprocess
import sys
import warnings

import pytest

import loaderd as ld
from loaderd.system.ranks import local_ranks
from support import numbered, numbers_in
from system.machines import (
    LAUNCHERS,
    environment,
    mpirun_variables,
    sbatch_variables,
    srun_variables,
    torchrun_variables,
)

COUNT = 24
NUMPY = {"framework": "numpy", "num_workers": 0}
UNEVEN = srun_variables(17, 20) | {"SLURM_STEP_TASKS_PER_NODE": "8(x2),4"}


@pytest.fixture
def data(tmp_path):
    return numbered(tmp_path, COUNT)


@pytest.fixture
def launch(monkeypatch):
    def launch(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return launch


def samples_without_warning(data, **keywords):
    with warnings.catch_warnings(action="error"), ld.Loader(data, 5, **NUMPY | keywords) as loader:
        return numbers_in(loader)


@pytest.mark.parametrize("variables_of", LAUNCHERS.values(), ids=LAUNCHERS)
def test_distributed_takes_the_ranks_from_the_launcher(data, launch, variables_of):
    for rank in range(3):
        launch(variables_of(rank, 3))
        assert samples_without_warning(data, distributed=True) == list(range(rank, COUNT, 3))


NESTED = {
    "torchrun in one srun task a node": srun_variables(0, 2) | torchrun_variables(1, 4),
    "mpirun, whose daemons srun starts": srun_variables(0, 2) | mpirun_variables(1, 4),
    "MPICH, whose proxies srun starts": srun_variables(0, 2) | {"PMI_RANK": 1, "PMI_SIZE": 4, "MPI_LOCALNRANKS": 4},
    "mpirun in a batch script": sbatch_variables(8) | mpirun_variables(1, 4),
    "a step that is smaller than its job": srun_variables(1, 4) | {"SLURM_NTASKS": 8},
    "blanks before the real ones": {"RANK": "", "WORLD_SIZE": " ", "OMPI_COMM_WORLD_RANK": ""} | srun_variables(1, 4),
}


@pytest.mark.parametrize("variables", NESTED.values(), ids=NESTED)
def test_the_innermost_launcher_counts(data, launch, variables):
    launch(variables)
    assert samples_without_warning(data, distributed=True) == list(range(1, COUNT, 4))
    assert local_ranks() == 4


@pytest.mark.parametrize("variables_of", [srun_variables, mpirun_variables])
def test_a_task_that_omits_distributed_is_warned_and_gets_every_sample(data, launch, variables_of):
    launch(variables_of(1, 3))
    with pytest.warns(UserWarning, match="one of 3 tasks.*distributed=True") as caught:
        assert numbers_in(ld.Loader(data, 5, **NUMPY)) == list(range(COUNT))
    assert [warning.filename for warning in caught] == [__file__]
    assert samples_without_warning(data, distributed=False) == list(range(COUNT))
    assert samples_without_warning(data, sampler=[3, 4]) == [3, 4]


def test_a_batch_script_is_no_rank(data, launch):
    """As rank 0 of 8 it would see an eighth of the samples, and nobody the rest."""
    launch(sbatch_variables(8))
    assert samples_without_warning(data) == list(range(COUNT)) and local_ranks() == 1
    with pytest.raises(ValueError, match="distributed=True needs"):
        ld.Loader(data, distributed=True, **NUMPY)


@pytest.mark.parametrize("blank", ["", " "])
def test_a_blank_variable_is_unset(data, launch, blank):
    own = ["LOADERD_ADDRESS", "LOADERD_WAIT", "LOADERD_RESIDENT"]
    launch(dict.fromkeys([*own, *(name for of in LAUNCHERS.values() for name in of(0, 1))], blank))
    assert samples_without_warning(data, num_workers=None) == list(range(COUNT)) and local_ranks() == 1
    with pytest.raises(ValueError, match="distributed=True needs"):
        ld.Loader(data, distributed=True, **NUMPY)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "${RANK}", "WORLD_SIZE": 2}, r"RANK and WORLD_SIZE must be whole numbers, not '\${RANK}' and '2'"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "rank 2, which a world of 2 does not have"),
    ],
)
def test_a_senseless_variable_is_named(data, launch, variables, message):
    launch(variables)
    with pytest.raises(ValueError, match=message):
        ld.Loader(data, distributed=True, **NUMPY)


@pytest.mark.parametrize(
    ("variables", "keywords"),
    [
        ({"RANK": -1, "WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": -1}, {}),
        ({"RANK": "gold"}, {}),
        ({"RANK": "${RANK}", "WORLD_SIZE": 2}, {"rank": 0, "world_size": 1}),
        (srun_variables(3, 1), {}),
    ],
)
def test_a_senseless_variable_is_harmless_where_no_rank_is_asked_for(data, launch, variables, keywords):
    launch(variables)
    assert samples_without_warning(data, **keywords) == list(range(COUNT))


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        (torchrun_variables(9, 16) | {"LOCAL_WORLD_SIZE": 8}, 8),
        (mpirun_variables(9, 16) | {"OMPI_COMM_WORLD_LOCAL_SIZE": 8}, 8),
        (UNEVEN | {"SLURM_NODEID": 1}, 8),
        (UNEVEN | {"SLURM_NODEID": 2}, 4),
        (UNEVEN | {"SLURM_NODEID": ""}, 8),
        (srun_variables(1, 2) | {"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_NODEID": 1}, 1),
    ],
)
def test_only_this_nodes_ranks_are_counted(launch, variables, count):
    launch(variables)
    assert local_ranks() == count


SPAWNING = """
import torch.multiprocessing as mp
import loaderd as ld
from loaderd.system.ranks import local_ranks

def train(rank, barrier):
    barrier.wait()
    try:
        ld.Loader(range(6), num_workers=0, distributed=True)
    except ValueError:
        print(f"{local_ranks()}\\n", end="", flush=True)
    barrier.wait()

if __name__ == "__main__":
    for ranks in 3, 1:
        mp.spawn(train, (mp.get_context("spawn").Barrier(ranks),), nprocs=ranks)
"""


@pytest.mark.torch
def test_the_processes_of_mp_spawn_are_counted_and_do_not_inherit_their_tasks_rank(tmp_path):
    (script := tmp_path / "train.py").write_text(SPAWNING)
    one_task_a_node = environment(srun_variables(1, 2), {"SLURM_STEP_TASKS_PER_NODE": "1(x2)"})
    command = [sys.executable, script]
    done = subprocess.run(command, env=one_task_a_node, capture_output=True, text=True, start_new_session=True)
    assert done.stdout.split() == ["3", "3", "3", "1"], done.stderr


LOOPING = 'for rank in 0 1 2; do RANK=$rank WORLD_SIZE=6 "$0" -c "$1" "$2" --local-rank=$rank & done; wait'
COUNTING = """
import os, signal, sys
from loaderd.system.ranks import local_ranks
from support import wait_until

def meet(stage):
    open(f"{sys.argv[1]}/{stage}{os.getpid()}", "w").close()
    wait_until(lambda: len(os.listdir(sys.argv[1])) >= 3 * stage)

if not (fork := os.fork()):  # as a DataLoader's worker is
    signal.pause()
meet(1)
print(f"{local_ranks()}\\n", end="", flush=True)
meet(2)
os.kill(fork, signal.SIGKILL)
os.wait()
"""


@pytest.mark.parametrize("outer", [{}, srun_variables(0, 1), mpirun_variables(0, 1)], ids=["alone", "srun", "mpirun"])
def test_ranks_that_a_shell_loop_starts_are_counted(tmp_path, outer):
    command = ["sh", "-c", LOOPING, sys.executable, COUNTING, tmp_path]
    done = subprocess.run(command, env=environment(outer), capture_output=True, text=True, start_new_session=True)
    assert done.stdout.split() == ["3"] * 3, done.stderr
