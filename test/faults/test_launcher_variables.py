"""What launchers say in the environment, alone and inside each other."""

import os

import pytest
from remote_ranks import group_of, join, on_both_backends, processes_of, total

import dist_c10d as dist

NO_RANKS = dict.fromkeys(["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"])
NO_ADDRESS = dict.fromkeys(["MASTER_ADDR", "MASTER_PORT"])
BATCH_SCRIPT = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 2, "SLURM_NNODES": 1}
LAUNCHERS = {
    "Open MPI": lambda rank: {
        "OMPI_COMM_WORLD_RANK": rank,
        "OMPI_COMM_WORLD_SIZE": 2,
        "OMPI_COMM_WORLD_LOCAL_RANK": rank,
        "OMPI_COMM_WORLD_LOCAL_SIZE": 2,
    },
    "MPICH": lambda rank: {
        "PMI_RANK": rank,
        "PMI_SIZE": 2,
        "MPI_LOCALRANKID": rank,
        "MPI_LOCALNRANKS": 2,
    },
    "Slurm": lambda rank: {
        "SLURM_PROCID": rank,
        "SLURM_NTASKS": 2,
        "SLURM_LOCALID": rank,
        "SLURM_NNODES": 1,
    },
    "srun --mpi=pmi2": lambda rank: LAUNCHERS["Slurm"](rank) | {"PMI_RANK": rank, "PMI_SIZE": 2},
    # There Slurm's variables describe MPICH's helper on each host.
    "MPICH inside Slurm": lambda rank: (
        LAUNCHERS["MPICH"](rank) | {"SLURM_PROCID": 0, "SLURM_NTASKS": 1}
    ),
    # In a batch script, Slurm's variables describe the script and not the processes it starts.
    "torchrun inside Slurm": lambda rank: {
        "SLURM_PROCID": 0,
        "SLURM_NTASKS": 1,
        "RANK": rank,
        "WORLD_SIZE": 2,
    },
    "a script that starts the ranks of an allocation by itself": lambda rank: (
        BATCH_SCRIPT | {"SLURM_NTASKS": 8, "RANK": rank, "WORLD_SIZE": 2}
    ),
    "RANK made of Open MPI's": lambda rank: (
        LAUNCHERS["Open MPI"](rank) | {"RANK": rank, "WORLD_SIZE": 2}
    ),
    "a torchrun of its own in each task of srun's": lambda rank: (
        LAUNCHERS["torchrun inside Slurm"](rank)
        | {"SLURM_PROCID": 5, "SLURM_NTASKS": 8, "TORCHELASTIC_RUN_ID": "none"}
    ),
    "srun --preserve-env": lambda rank: (
        LAUNCHERS["Slurm"](rank) | {"SLURM_NTASKS": 4, "SLURM_STEP_NUM_TASKS": 2}
    ),
}


@on_both_backends
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launchers_variables(backend, launcher):
    with group_of(2, backend, lambda rank: NO_RANKS | LAUNCHERS[launcher](rank)) as ranks:
        assert ranks.run(total) == [11, 11]
        assert ranks.run(lambda: dist.world_info()[:4]) == [(0, 2, 0, 2), (1, 2, 1, 2)]


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (
            LAUNCHERS["Open MPI"](0) | {"RANK": 0, "WORLD_SIZE": 1},
            ["WORLD_SIZE=1", "OMPI_COMM_WORLD_SIZE=2"],
        ),
        (LAUNCHERS["MPICH"](1) | {"RANK": 0, "WORLD_SIZE": 1}, ["RANK=0", "PMI_RANK=1"]),
        (LAUNCHERS["Slurm"](1) | {"RANK": 0, "WORLD_SIZE": 2}, ["RANK=0", "SLURM_PROCID=1"]),
        (BATCH_SCRIPT, ["SLURM_NTASKS is 2", "srun"]),
        (BATCH_SCRIPT | {"SLURM_STEP_ID": 0xFFFFFFFA, "SLURM_STEP_NUM_TASKS": 1}, ["srun"]),
    ],
    ids=["Open MPI", "MPICH", "srun", "sbatch", "salloc's shell"],
)
def test_a_launch_that_cannot_work_is_refused(env, words, tmp_path):
    url = f"file://{tmp_path}/store"
    with processes_of(1, NO_RANKS | env) as (rank,):
        rank.start(join, None, init_method=url).fail_with("InvalidArgument", *words)
        rank.run(join, None, init_method=url, rank=0, world_size=1)


def test_srun_on_several_nodes_meets_on_the_first():
    def info(nodes):
        os.environ["SLURM_STEP_NODELIST"] = nodes
        return dist.world_info()[:5]

    srun = {
        "PMI_RANK": 3,
        "PMI_SIZE": 5,
        "SLURM_PROCID": 3,
        "SLURM_NTASKS": 5,
        "SLURM_LOCALID": 1,
        "SLURM_NODEID": 1,
        "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
        "SLURM_JOB_NODELIST": "outside[1-9]",
    }
    first_nodes = {
        "a,b,c": "a",
        "gpu-a,gpu-b[1-2]": "gpu-a",
        "node[007-009]": "node007",
        "node[3,5],other": "node3",
        "rack[1-2]-n[04,06-07].lan": "rack1-n04.lan",
        "": "outside1",
    }
    with processes_of(1, NO_RANKS | NO_ADDRESS | srun) as (rank,):
        for nodes, first in first_nodes.items():
            assert rank.run(info, nodes) == (3, 5, 1, 2, first)


def test_a_batch_script_may_ask_for_a_world_of_one():
    with processes_of(1, NO_RANKS | BATCH_SCRIPT) as (rank,):
        rank.run(join, None, world_size=1)
        assert rank.run(total) == 1
