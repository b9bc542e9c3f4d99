"""The names that let a program port with `import dist_c10d as dist`."""

import inspect
import threading

import pytest
import torch

import dist_c10d as dist
from support import gpus, processes
from support.errors import raises

UNPICKLABLE = threading.Lock()


def value_of(rank):
    return {"rank": rank, "padding": "x" * 100_000 * rank}


def exchange_objects(rank, group=None):
    if dist.get_rank(group) < 0:
        untouched = [None]
        dist.all_gather_object(untouched, UNPICKLABLE, group)
        dist.gather_object(UNPICKLABLE, untouched, group=group)
        dist.broadcast_object_list(untouched, group=group)
        dist.scatter_object_list(untouched, group=group)
        dist.send_object_list(untouched, 1, group)
        assert (dist.recv_object_list(untouched, group=group), untouched) == (-1, [None])
        return
    ranks = dist.get_process_group_ranks(group)
    first, last, everyone = ranks[0], ranks[-1], [value_of(r) for r in ranks]

    received = [None] * len(ranks)
    dist.all_gather_object(received, value_of(rank), group)
    assert received == everyone

    for root in {"dst": last}, {"group_dst": len(ranks) - 1}:
        received = [None] * len(ranks) if rank == last else None
        dist.gather_object(value_of(rank), received, group=group, **root)
        assert received == (everyone if rank == last else None)

    received = [value_of(rank), torch.tensor([rank]), None]
    dist.broadcast_object_list(received, last, group, weights_only=True)
    assert received == [value_of(last), last, None]

    received = [None, "kept"]
    dist.scatter_object_list(received, everyone if rank == first else None, None, group, 0)
    assert received == [value_of(rank), "kept"]

    if rank == first:
        senders = set()
        for _ in ranks[1:]:
            sender = dist.recv_object_list(received, group=group)
            assert received == [value_of(sender), "sent"]
            senders.add(sender)
        assert senders == set(ranks[1:])
    else:
        dist.send_object_list([value_of(rank), "sent"], first, group)


def exchange_in_the_world_and_a_subgroup(rank):
    exchange_objects(rank)
    exchange_objects(rank, dist.new_group([1, 2]))
    by_default = [rank]
    dist.broadcast_object_list(by_default)
    assert by_default == [0]


def test_object_calls(backend):
    processes.run(exchange_in_the_world_and_a_subgroup, 3, backend)


@pytest.mark.gpu
def test_objects_travel_through_the_gpu_on_nccl():
    gpus.run(exchange_objects_between_two, 2, "nccl")


def exchange_objects_between_two(rank):
    received = [None, None]
    dist.all_gather_object(received, value_of(rank))
    assert received == [value_of(0), value_of(1)]
    dist.broadcast_object_list(received := [rank], 1)
    assert received == [1]
    if rank == 0:
        dist.send_object_list(["sent"], 1)
    else:
        assert (dist.recv_object_list(received, 0), received) == (0, ["sent"])


COLLECTIVES = {
    "all_gather_object": lambda x, group: dist.all_gather_object([0, 0], x, group),
    "gather_object": lambda x, group: dist.gather_object(x, [0, 0], 0, group),
    "broadcast_object_list": lambda x, group: dist.broadcast_object_list([x], 1, group),
    "scatter_object_list": lambda x, group: dist.scatter_object_list([0], [x, x], 1, group),
}


def fail_to_pickle_on_one_rank(rank):
    for name, call in COLLECTIVES.items():
        group = dist.new_group()
        if rank == 1:
            with pytest.raises(TypeError, match="cannot pickle"):
                call(UNPICKLABLE, group)
        # Rank 1 has moved on to its next call, which must not be taken for the one that failed.
        with raises("Mismatch", name, "rank 1", "cannot pickle") as caught:
            call("fine", group)
        assert isinstance(caught.value, dist.DistBackendError)


def test_an_object_that_cannot_be_pickled_keeps_its_place():
    processes.run(fail_to_pickle_on_one_rank, 2)


def fail_and_carry_on(rank):
    with pytest.raises(TypeError, match="cannot pickle"):
        dist.all_gather_object([0, 0], UNPICKLABLE)
    with raises("InvalidArgument", "object_list has 1 items, but needs 2"):
        dist.all_gather_object([0], rank)

    if rank == 1:
        with pytest.raises(TypeError, match="cannot pickle"):
            dist.send_object_list([UNPICKLABLE], 0)
        dist.send_object_list([1, 2], 0)
        dist.broadcast_object_list([range(3)], 1, weights_only=True)
    else:
        with raises("Mismatch", "rank 1", "cannot pickle"):
            dist.recv_object_list([None], 1)
        with raises("InvalidArgument", "has 1 items, but needs 2"):
            dist.recv_object_list([None], 1)
        with pytest.raises(Exception, match="Weights only load failed"):
            dist.broadcast_object_list([None], 1, weights_only=True)
    exchange_objects(rank)


def test_a_group_outlives_failures_that_leave_its_members_in_step():
    processes.run(fail_and_carry_on, 2)


@pytest.mark.parametrize("name", dist.objects.__all__)
def test_object_calls_take_the_arguments_of_torch_distributed(name):
    theirs = list(inspect.signature(getattr(torch.distributed, name)).parameters)
    assert list(inspect.signature(getattr(dist, name)).parameters)[: len(theirs)] == theirs


def test_availability():
    assert dist.is_available() and dist.is_gloo_available()
    assert dist.is_backend_available("SHM") and dist.is_backend_available("cpu:gloo")
    assert dist.is_nccl_available() == ("nccl" in dist.available_backends())
    assert dist.is_backend_available("cpu:gloo,cuda:nccl") == dist.is_nccl_available()
    assert not (dist.is_ucc_available() or dist.is_xccl_available())


def test_the_local_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert dist.get_node_local_rank(fallback_rank=5) == 3
    monkeypatch.delenv("LOCAL_RANK")
    assert dist.get_node_local_rank(fallback_rank=5) == 5
    with raises("InvalidArgument", "LOCAL_RANK"):
        dist.get_node_local_rank()


def ported_program(rank):
    world = dist.init_process_group(dist.Backend.GLOO, device_id=None)
    assert dist.get_backend() == dist.Backend.GLOO
    assert dist.get_node_local_rank() == rank
    assert world == dist.group.WORLD and world in {None, dist.group.WORLD}
    assert world and (world.size(), dist.get_rank(dist.GroupMember.WORLD)) == (4, rank)
    assert dist.new_group(use_local_synchronization=True, group_desc="all").size() == 4

    pair, pairs = dist.new_subgroups(2)
    assert [group.size() for group in pairs] == ([2, -1] if rank < 2 else [-1, 2])
    assert pair != world and pair not in [None, world] and pairs.index(pair) == rank // 2
    x = torch.tensor(10**rank)
    dist.all_reduce(x, group=pair)
    assert dist.new_subgroups()[0].size() == 4
    mine, _ = dist.new_subgroups_by_enumeration([[3, 0], [1]])
    with raises("InvalidArgument", "groups of 3"):
        dist.new_subgroups(3)
    with raises("InvalidArgument", "overlap"):
        dist.new_subgroups_by_enumeration([[0, 1], [1, 2]])
    result = x.item(), mine and mine.ranks()
    dist.destroy_process_group(dist.group.WORLD)
    return result


def test_groups_by_their_torch_names():
    with processes.Job(4) as job:
        job.start_all(ported_program, env={"LOCAL_RANK": None, "LOCAL_WORLD_SIZE": None})
        assert job.results() == [(11, [0, 3]), (11, [1]), (1100, None), (1100, [0, 3])]
