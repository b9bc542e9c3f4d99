"""Every call that names a member, in a subgroup whose group ranks differ from its global ones."""

import itertools
import random

import torch

import dist_c10d as dist
from conformance import calls
from conformance.member import Backend, Member
from conformance.sampling import draw_case
from conformance.trial import Trial
from support import processes
from support.errors import raises

ROOTED = [
    calls.broadcast,
    calls.share,
    calls.reduce,
    calls.gather,
    calls.scatter,
    calls.broadcast_multigpu,
    calls.reduce_multigpu,
    calls.functional_broadcast,
    calls.pass_round_the_ring,
]


def make_rooted_calls(rank, backend):
    subgroup = dist.new_group([1, 2, 3])
    if rank == 0:
        return None
    member, rng = Member(Backend(backend), subgroup), random.Random(0)
    for call, root, global_ranks in itertools.product(ROOTED, range(3), (True, False)):
        fixed = {"root": root, "global_ranks": global_ranks, "shape": (3,), "scripted": True}
        Trial(member, draw_case(rng, member.backend, 3, call, [torch.float32], **fixed)).finish()
    return member.rank, member.ranks


def test_a_subgroup_without_rank_zero_translates_every_rooted_call(backend):
    results = processes.run(make_rooted_calls, 4, backend, backend)
    assert results == [None, (0, [1, 2, 3]), (1, [1, 2, 3]), (2, [1, 2, 3])]


def test_messages_are_addressed_either_way_and_report_global_ranks(backend):
    def exchange(rank):
        pair, x = dist.new_group([1, 2]), torch.tensor(rank)
        if rank == 1:
            dist.send(x, 2, pair)
            dist.send(x, group=pair, group_dst=1)
            dist.isend(x, 2, pair).wait()
            dist.isend(x, group=pair, group_dst=1).wait()
        if rank == 2:
            return [
                dist.recv(x, group=pair, group_src=0),
                dist.recv(x, group=pair),
                dist.irecv(x, 1, pair).source_rank(),
                dist.irecv(x, group=pair).source_rank(),
                x.item(),
            ]
        return None

    assert dist.run_local(exchange, 3, backend) == [None, None, [1] * 5]


def test_a_global_rank_outside_the_subgroup_is_refused(backend):
    def refuse(rank):
        pair, x = dist.new_group([1, 2]), torch.tensor(rank)
        if rank > 0:
            for call in (dist.broadcast, dist.share, dist.reduce, dist.send, dist.recv):
                with raises("InvalidArgument", "rank 0"):
                    call(x, 0, group=pair)
            dist.all_reduce(x, group=pair)
        return x.item()

    assert dist.run_local(refuse, 3, backend) == [0, 3, 3]


def test_gather_and_scatter_default_to_global_rank_zero(backend):
    def round_trip(rank):
        reversed_world = dist.ProcessGroup("world").split(0, -rank)
        x = torch.tensor(rank)
        parts = [torch.tensor(-1) for _ in range(2)] if rank == 0 else None
        dist.gather(x, parts, group=reversed_world)
        dist.scatter(x, parts and [10 + part for part in parts], group=reversed_world)
        return x.item()

    assert dist.run_local(round_trip, 2, backend) == [10, 11]
