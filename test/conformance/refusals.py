"""Bad arguments are found locally, change nothing, and leave the group usable if all pass them."""

import torch

import dist_c10d as dist
from dist_c10d import functional
from support.errors import raises

from .registry import check


def _all_refuse(member, x, calls):
    before = x.clone()
    for call in calls:
        with raises("InvalidArgument"):
            call()
        assert torch.equal(x, before)
        member.assert_in_step()


@check()
def bad_roots_are_refused(member):
    x, group = member.full((2,), member.rank), member.group
    outside = max(member.ranks) + 1
    _all_refuse(member, x, [
        lambda: dist.broadcast(x, outside, group),
        lambda: dist.broadcast(x, -1, group),
        lambda: dist.broadcast(x, 2**32 + member.ranks[0], group),
        lambda: dist.broadcast(x, group=group),
        lambda: dist.broadcast(x, member.ranks[0], group, group_src=0),
        lambda: dist.reduce(x, group=group, group_dst=member.size),
        lambda: dist.gather(x, dst=outside, group=group),
        lambda: dist.scatter(x, group=group, group_src=-1),
        lambda: dist.share(x, outside, group),
        lambda: dist.broadcast_multigpu([x], group=group, group_src=0, src_tensor=1),
        lambda: dist.reduce_multigpu([x], group=group, group_dst=0, dst_tensor=-1),
        lambda: functional.broadcast(x, outside, group),
    ])  # fmt: skip


@check()
def bad_peers_are_refused(member):
    x, group = member.full((2,), member.rank), member.group
    for peer in (max(member.ranks) + 1, -1, member.ranks[member.rank]):
        for call in (dist.send, dist.isend, dist.recv, dist.irecv):
            with raises("InvalidArgument"):
                call(x, peer, group)
    _all_refuse(member, x, [
        lambda: dist.send(x, group=group),
        lambda: dist.send(x, member.ranks[member.next], group, group_dst=member.next),
        lambda: dist.send(x, group=group, tag=-1, group_dst=member.next),
    ])  # fmt: skip


@check()
def bad_lists_are_refused(member):
    x, group, size = member.full((2,), member.rank), member.group, member.size

    def copies(count):
        return [x.clone() for _ in range(count)]

    _all_refuse(member, x, [
        lambda: dist.all_gather(copies(size + 1), x, group),
        lambda: dist.all_gather([], x, group),
        lambda: dist.all_gather(copies(size), x[:1], group),
        lambda: dist.reduce_scatter(x, copies(size - 1), group=group),
        lambda: dist.reduce_scatter(x[:1], copies(size), group=group),
        lambda: dist.all_to_all(copies(size), copies(size + 1), group),
        lambda: dist.gather(x, copies(size + 1), group=group, group_dst=0),
        lambda: dist.scatter(x, copies(size + 1), group=group, group_src=0),
        lambda: dist.all_gather_coalesced([copies(2) for _ in range(size)], [x], group),
        lambda: dist.all_gather_into_tensor_coalesced([x.repeat(size)], copies(2), group),
        lambda: dist.all_reduce_multigpu([], group=group),
        lambda: dist.all_reduce_multigpu([x, x[:1].clone()], group=group),
        lambda: dist.all_gather_multigpu([copies(size + 1)], [x], group),
    ])  # fmt: skip


@check()
def bad_sizes_are_refused(member):
    group, size = member.group, member.size
    x = member.full((2 * size,), member.rank)
    odd, twos = member.full((2 * size + 1,), 0), [2] * size
    _all_refuse(member, x, [
        lambda: dist.all_gather_into_tensor(x, odd[:3], group),
        lambda: dist.reduce_scatter_tensor(x[:2], odd, group=group),
        lambda: dist.all_to_all_single(odd, odd.clone(), group=group),
        lambda: dist.all_to_all_single(x, odd, twos, twos, group),
        lambda: dist.all_to_all_single(x, x.clone(), [2 * size], [2 * size], group),
        lambda: dist.all_to_all_single(x, x.clone(), [-1, 5, *twos[2:]], twos, group),
        lambda: functional.all_gather(x, 1, group),
        lambda: functional.all_gather(x, 0, group, sizes=[1] * size),
        lambda: functional.reduce_scatter(odd, group=group),
        lambda: functional.reduce_scatter(odd, group=group, sizes=twos),
        lambda: functional.shard_dim_all_to_all(x, 0, 3, group),
    ])  # fmt: skip


@check()
def bad_dtypes_ops_and_devices_are_refused(member):
    x, group, size = member.full((member.size,), member.rank), member.group, member.size
    _all_refuse(member, x, [
        lambda: dist.all_to_all_single(x, x.int(), group=group),
        lambda: dist.all_gather_into_tensor(x, x[:1].double(), group),
        lambda: dist.all_gather([x.int() for _ in range(size)], x, group),
        lambda: dist.reduce_scatter(x, [x.half()] * size, group=group),
        lambda: dist.all_reduce(x, "median", group),
        lambda: dist.all_reduce(x, "median", group, async_op=True),
        lambda: dist.all_reduce(x, group=group, timeout_ms=-2),
        lambda: dist.all_gather_into_tensor(x, x[:1].to("meta"), group),
    ])  # fmt: skip


@check()
def a_handle_for_another_shard_is_refused(member):
    name = member.group if isinstance(member.group, str) else member.group.name()
    x = member.full((2,), member.rank)
    for handle in (
        dist.ProcessGroup(name, rank=member.next),
        dist.ProcessGroup(name, size=member.size + 1),
    ):
        with raises("WrongShard", name):
            dist.all_reduce(x, group=handle)
        assert x.eq(member.rank).all()
        member.assert_in_step()
