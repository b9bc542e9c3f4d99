"""The "mpi" backend under Open MPI's mpirun. Each rank runs this file as a program."""

import os
import sys
from pathlib import Path

import pytest
import torch

import dist_c10d as dist
from conformance.member import Backend, Promise
from conformance.suite import conform
from support import mpi
from support.errors import raises
from support.models import RowParallel, assert_is_the_whole_layer


def subgroups(rank):
    assert (dist.get_backend(), dist.get_world_size()) == ("mpi", 3)
    assert rank == int(os.environ["OMPI_COMM_WORLD_RANK"])
    # Only members call new_group.
    for members in [1, 2], [0, 2], [1, 2]:
        if rank in members:
            group = dist.new_group(members, name="tp")
            assert dist.get_backend(group) == "mpi"
            assert_is_the_whole_layer(dist.jit.script(RowParallel(members.index(rank))))
            x = torch.tensor([rank])
            dist.broadcast(x, members[0], group)
            assert x.item() == members[0]
            dist.destroy_process_group(group)

    backwards = dist.ProcessGroup("world").split(0, -rank)
    assert dist.functional.all_gather(torch.tensor([rank]), 0, backwards).tolist() == [2, 1, 0]
    shared = dist.new_group(backend="shm")
    assert dist.functional.all_reduce(torch.tensor(10**rank), group=shared).item() == 111


def conformance(rank):
    conform(rank, Backend("mpi", exempt=Promise.ARITHMETIC))


def mismatches(rank):
    for length, told in (2, "sent 8 bytes"), (6, "sent more"):
        group = dist.new_group()
        if rank == 0:
            dist.send(torch.ones(length), 1, group)
        if rank == 1:
            with raises("Mismatch", told, "16 bytes"):
                dist.recv(torch.zeros(4), 0, group)
    with raises("Mismatch"):
        dist.all_reduce(torch.ones(4), "max" if rank == 1 else "sum", dist.new_group())


def gather_of_3_gib(rank):
    own = torch.full([1 << 28], rank + 1, dtype=torch.int32)
    own[-1] = -rank
    parts = [torch.empty_like(own) for _ in range(3)] if rank == 0 else None
    dist.gather(own, parts, 0)
    for sender, part in enumerate(parts or []):
        assert part[:-1].aminmax() == (sender + 1, sender + 1) and part[-1] == -sender


@pytest.mark.parametrize(
    "check",
    [
        subgroups,
        conformance,
        mismatches,
        pytest.param(gather_of_3_gib, marks=pytest.mark.on_request),
    ],
)
def test_under_mpirun(check):
    if "mpi" not in dist.available_backends():
        pytest.skip("needs a build that found Open MPI")
    env = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    output = mpi.run("openmpi", 3, sys.executable, __file__, check.__name__, env=env)
    assert output.count("passed") == 3


if __name__ == "__main__":
    dist.init_process_group("mpi")
    globals()[sys.argv[1]](dist.get_rank())
    dist.destroy_process_group()
    print("passed")
