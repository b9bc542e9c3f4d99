"""A scripted module inside an ordinary torch.distributed job uses the job's groups."""

import gc

import pytest
import torch
import torch.distributed as c10d

import dist_c10d as dist
from conformance.member import Backend, Promise
from conformance.suite import conform
from support import processes
from support.errors import raises
from support.models import RowParallel, assert_is_the_whole_layer, reloaded


def _in_torch_job(rank, size, backend, fn, args):
    c10d.init_process_group(backend)
    fn(rank, *args)
    # Stock Gloo takes an early exit for a failure.
    processes.board().meet("done", rank, range(size))


def in_torch_job(fn, size, backend="gloo", *args):
    with processes.Job(size) as job:
        job.start_all(_in_torch_job, size, backend, fn, args)
        job.results()


def serve_on_a_subgroup(rank):
    group = dist.adopt(c10d.new_group([1, 2]), "tp")
    if rank == 0:
        assert (group.rank(), group.size()) == (-1, -1)
        return
    assert (group.rank(), group.ranks()) == (rank - 1, [1, 2])
    assert_is_the_whole_layer(reloaded(dist.jit.script(RowParallel(rank - 1))))
    x = torch.tensor([rank])
    dist.broadcast(x, 1, "tp")
    assert x.item() == 1
    with raises("WrongShard"):
        RowParallel(2 - rank)(torch.arange(6.0))


@pytest.mark.parametrize("backend", ["gloo", "dist_c10d"])
def test_a_scripted_module_runs_on_an_adopted_subgroup(backend):
    in_torch_job(serve_on_a_subgroup, 3, backend)


def take_turns(rank):
    dist.adopt(c10d.group.WORLD, "world")
    assert (dist.get_rank(), dist.get_world_size()) == (rank, 2)
    x = torch.ones(1)
    for _ in range(3):
        dist.all_reduce(x)
        c10d.all_reduce(x)
    assert x.item() == 2**6
    with raises("InvalidArgument", "world"):
        dist.adopt(c10d.group.WORLD, "world")


def test_a_number_is_no_group():
    with raises("InvalidArgument", "expected a c10d backend or process group, not 0"):
        dist.adopt(0, "tp")


def test_both_sides_take_turns_on_one_group():
    in_torch_job(take_turns, 2)


def destroy_ours(_rank):
    x = torch.ones(1)
    dist.all_reduce(x, group=dist.adopt(c10d.group.WORLD, "tp"), async_op=True)
    dist.destroy_process_group()
    c10d.all_reduce(x)
    assert x.item() == 4
    with raises("GroupNotFound"):
        dist.all_reduce(x, group="tp")


@pytest.mark.parametrize("backend", ["gloo", "dist_c10d"])
def test_destroying_the_name_leaves_their_group_running(backend):
    in_torch_job(destroy_ours, 2, backend)


def destroy_theirs(rank):
    dist.adopt(c10d.new_group(), "tp")
    processes.board().meet("adopted", rank, range(2))
    c10d.destroy_process_group()
    gc.collect()
    x = torch.ones(1)
    # Whether a backend still talks after its shutdown is its own affair.
    try:
        dist.all_reduce(x, group="tp", timeout_ms=10_000)
    except RuntimeError as error:
        assert dist.error_kind(error), error
    else:
        assert x.item() == 2
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["gloo", "dist_c10d"])
def test_destroying_their_group_leaves_the_name_safe(backend):
    in_torch_job(destroy_theirs, 2, backend)


def adopt_and_conform(rank):
    dist.adopt(c10d.group.WORLD, "adopted")
    exempt = Promise.ARITHMETIC | Promise.ORDER | Promise.POLLING | Promise.SUBGROUPS
    conform(rank, Backend("adopted", exempt, group="adopted"))


def test_adopted_gloo_conforms():
    in_torch_job(adopt_and_conform, 3)
