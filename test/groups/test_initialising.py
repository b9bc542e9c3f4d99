"""The ways in which real processes find each other, and what they then know of the world."""

import os
from datetime import timedelta

import pytest
import torch

import dist_c10d as dist
from support import processes
from support.errors import raises

NO_LAUNCHER = dict.fromkeys(["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"])
NO_MASTER = dict.fromkeys(["MASTER_ADDR", "MASTER_PORT"])


def all_ranks():
    return dist.functional.all_gather(torch.tensor([dist.get_rank()])).tolist()


def meet(rank, route, port, path):
    place = {"rank": rank, "world_size": 2}
    arguments = {
        "tcp": lambda: {"init_method": f"tcp://127.0.0.1:{port}", **place},
        "query": lambda: {"init_method": f"tcp://127.0.0.1:{port}?rank={rank}&world_size=2"},
        "file": lambda: {"init_method": f"file://{path}", **place},
        "FileStore": lambda: {"store": dist.FileStore(path, 2), **place},
        "TCPStore": lambda: {"store": dist.TCPStore("127.0.0.1", port, 2, rank == 0), **place},
        "PrefixStore": lambda: {"store": dist.PrefixStore("job", dist.FileStore(path)), **place},
        "Store": lambda: {"store": dist.FileStore(path).as_store(), **place},
        "torch": lambda: {"store": torch.distributed.FileStore(path, 2), **place},
    }[route]()
    world = dist.init_process_group(timeout=timedelta(seconds=30), **arguments)
    result = world.name(), world.rank(), all_ranks()
    dist.destroy_process_group()
    return result


@pytest.mark.parametrize(
    "route", ["tcp", "query", "file", "FileStore", "TCPStore", "PrefixStore", "Store", "torch"]
)
def test_processes_meet_through(route, tmp_path):
    with processes.Job(2) as job:
        job.start_all(meet, route, job.port, str(tmp_path / "store"), env=NO_LAUNCHER | NO_MASTER)
        assert job.results() == [("world", rank, [0, 1]) for rank in range(2)]


def describe_the_world(_rank):
    before = dist.world_info()
    dist.init_process_group()
    result = before, dist.world_info(), all_ranks()
    dist.destroy_process_group()
    return result


LAUNCHERS = {
    "torchrun": "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE",
    "Open MPI": "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE"
    " OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPICH": "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
    "Slurm": "SLURM_PROCID SLURM_NTASKS SLURM_LOCALID SLURM_STEP_TASKS_PER_NODE",
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_world_info_follows_the_variables_of(launcher):
    with processes.Job(2) as job:
        for rank in range(2):
            variables = dict(zip(LAUNCHERS[launcher].split(), [rank, 2, rank, 2], strict=True))
            job.start(rank, describe_the_world, env=NO_LAUNCHER | variables | {"SLURM_NODEID": 0})
        for rank, (before, after, ranks) in enumerate(job.results()):
            assert before == after == dist.WorldInfo(rank, 2, rank, 2, "127.0.0.1", job.port)
            assert ranks == [0, 1]


def name_the_world(_rank):
    world = dist.init_process_group(group_name="everyone")
    assert world.name() == dist.frontend().get_name_of_process_group(dist.ProcessGroup("world"))
    ids = {dist.ProcessGroup(name).stats()["id"] for name in ("everyone", "world")}
    with raises("InvalidArgument"):
        dist.init_process_group(group_name="again")
    ranks = all_ranks()
    dist.destroy_process_group("everyone")
    return world.name(), len(ids), ranks, dist.is_initialized()


def test_the_default_group_has_its_own_name_and_answers_to_world():
    with processes.Job(2) as job:
        job.start_all(name_the_world)
        assert job.results() == [("everyone", 1, [0, 1], False)] * 2


def refuse_then_initialise(_rank):
    for arguments, fragment in [
        ({"backend": "carrier-pigeon"}, "carrier-pigeon"),
        ({"init_method": "http://127.0.0.1:1"}, "http"),
        ({"init_method": "tcp://127.0.0.1"}, "port"),
        ({"init_method": "env://", "store": dist.HashStore()}, "store"),
        ({"rank": 1, "world_size": 1}, "rank"),
        ({"rank": 0, "world_size": 0}, "size"),
        ({"rank": 0, "world_size": 2**32 + 1}, "size"),
        ({"group_name": "x" * 256}, "name"),
    ]:
        with raises("InvalidArgument", fragment):
            dist.init_process_group(**arguments)
        assert not dist.is_initialized()
    for variable in ("RANK", "WORLD_SIZE", "MASTER_PORT"):
        value = os.environ.pop(variable)
        with raises("InvalidArgument", variable):
            dist.init_process_group()
        os.environ[variable] = value
    dist.init_process_group()
    return all_ranks()


def test_bad_settings_are_named_and_change_nothing():
    with processes.Job(1) as job:
        assert job.start(0, refuse_then_initialise).result() == [0]
