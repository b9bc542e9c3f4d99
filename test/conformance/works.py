"""Asynchronous calls: their order, and what can be done with a Work."""

import time

import torch

import dist_c10d as dist
from support.board import wait_until

from .member import Promise
from .registry import check


@check(Promise.ORDER, world_sizes=(2, 3))
def calls_take_effect_in_the_order_issued(member):
    """Each call reads what the one before wrote, through a view that has to be staged."""
    for length in (3, 50_001):
        x = member.full((2 * length,), member.rank + 1, dtype=torch.int64)[::2]
        gathered = member.full((length, member.size), 0, dtype=torch.int64).t()
        for _ in range(3):
            dist.all_reduce(x, "max", member.group, async_op=True)
            dist.all_gather_into_tensor(gathered, x, member.group, async_op=True)
            dist.reduce_scatter_tensor(x, gathered, group=member.group, async_op=True)
        dist.all_reduce(x, group=member.group)
        assert x.eq(member.size**5).all()


@check(Promise.POLLING | Promise.DUPLEX)
def work_completes_while_it_is_only_polled(member):
    total, received = member.full((2,), 1), member.full((2,), -1)
    part = member.full((2,), 0)
    works = [
        dist.all_reduce(total, group=member.group, async_op=True),
        dist.reduce_scatter(part, [part + 1] * member.size, group=member.group, async_op=True),
        dist.isend(member.full((2,), member.rank), group=member.group, group_dst=member.next),
        dist.irecv(received, group=member.group, group_src=member.previous),
    ]
    wait_until(lambda: all(work.is_completed() for work in works), 30, "the works")
    assert total.tolist() == part.tolist() == [member.size] * 2
    assert received.tolist() == [member.previous] * 2


@check(Promise.ORDER)
def work_is_pending_until_the_last_member_arrives(member):
    go = member.tensor([1])
    if member.rank == 1:
        dist.recv(go, group=member.group, group_src=0)
        assert go.item() == 1
    work = dist.barrier(member.group, async_op=True)
    if member.rank == 0:
        time.sleep(0.02)
        assert not work.is_completed()
        dist.send(go, group=member.group, group_dst=1)
    assert work.wait()
    assert work.is_completed()


@check(Promise.POLLING | Promise.DUPLEX)
def work_outlives_its_handle_and_its_tensor(member):
    for length in (1, 400_003):
        dist.isend(member.full((length,), member.rank), group=member.group, group_dst=member.next)
        dist.all_reduce(member.full((length,), 1), group=member.group, async_op=True)
        # Would land in the tensors' memory, had it been freed.
        litter = [member.full((length,), -1) for _ in range(3)]
        dist.recv(litter[0], group=member.group, group_src=member.previous)
        dist.barrier(member.group)
        assert litter[0].eq(member.previous).all()
        assert all(tensor.eq(-1).all() for tensor in litter[1:])


@check()
def work_is_waited_for_twice_and_writes_once(member):
    x = member.full((4,), 1)[::2]
    work = dist.all_reduce(x, group=member.group, async_op=True)
    assert work.wait()
    assert x.tolist() == [member.size] * 2
    x.fill_(-1)
    assert work.wait()
    assert x.tolist() == [-1] * 2


@check()
def result_and_future_give_the_outputs(member):
    everyone = [[r] for r in range(member.size)]
    for outputs_of in (lambda work: work.result(), lambda work: work.get_future().wait()):
        outputs = [member.full((1,), -1) for _ in member.ranks]
        work = dist.all_gather(outputs, member.full((1,), member.rank), member.group, async_op=True)
        results = outputs_of(work)
        assert [result.tolist() for result in results] == everyone
        assert [result.data_ptr() for result in results] == [x.data_ptr() for x in outputs]
