"""Over NCCL a fault is an exception of one of our kinds, and the process lives on."""

import signal
from datetime import timedelta

import pytest
import torch

import dist_c10d as dist
from support import gpus, processes
from support.errors import raises

pytestmark = gpus.needs_nccl


def sum_of_ones(group=None):
    x = torch.ones(1, device="cuda")
    dist.all_reduce(x, group=group, async_op=True).wait(30_000)
    return x.item()


def connect_then_idle(rank):
    dist.init_process_group("nccl", timeout=timedelta(seconds=60))
    assert sum_of_ones() == 2
    processes.board().meet("connected", rank, range(2))
    if rank == 1:
        processes.board().read("never")


def outlive_a_peer(rank):
    connect_then_idle(rank)
    with raises("PeerLost", "rank 1"):
        sum_of_ones()
    world = dist.ProcessGroup("world")
    assert (world.error(), world.failed_ranks()) == ("PeerLost", [1])
    world.shrink([1])
    return sum_of_ones()


def test_a_survivor_names_the_dead_rank_and_carries_on_without_it():
    with processes.Job(2) as job:
        survivor, victim = gpus.start_all(job, outlive_a_peer)
        job.board.meet("connected", "test", range(2))
        victim.signal(signal.SIGKILL)
        assert survivor.result() == 1


def give_up_on_a_peer(rank, how):
    connect_then_idle(rank)
    work = dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)
    if how == "Aborted":
        dist.ProcessGroup("world").abort()
    with raises(how):
        work.wait(500)
    with raises(how):
        sum_of_ones()
    dist.destroy_process_group()
    return torch.ones(2, device="cuda").sum().item()


@pytest.mark.parametrize("how", ["Timeout", "Aborted"])
def test_a_call_that_a_peer_never_joins_ends_and_leaves_the_gpu_usable(how):
    with processes.Job(2) as job:
        waiter, _ = gpus.start_all(job, give_up_on_a_peer, how)
        assert waiter.result() == 2
        assert waiter.exit_code() == 0


def disagree_then_rebuild(rank):
    group = dist.new_group(check_calls=True)
    x = torch.ones(4 + 4 * rank, device="cuda")
    with raises("Mismatch"):
        dist.all_reduce(x, group=group)
    assert x.eq(1).all()
    group.rebuild()
    return sum_of_ones(group)


def test_calls_are_compared_on_request():
    assert gpus.run(disagree_then_rebuild, 2, "nccl") == [2, 2]
