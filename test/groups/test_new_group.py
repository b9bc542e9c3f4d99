"""Creating, naming, finding and destroying groups."""

import concurrent.futures
import time
from datetime import timedelta

import pytest
import torch

import dist_c10d as dist
from support import processes
from support.errors import raises


def members_by_exchange(group):
    """The global ranks, in group rank order, found by asking the members."""
    return dist.functional.all_gather(torch.tensor([dist.get_rank()]), group=group).tolist()


def test_ranks_are_sorted_and_translated(backend):
    def create(rank):
        if rank not in (1, 3):
            return None  # Only members need to call.
        group = dist.new_group([3, 1])
        assert dist.get_process_group_ranks(group) == group.ranks() == [1, 3]
        assert members_by_exchange(group) == [1, 3]
        assert [dist.get_global_rank(group, r) for r in (0, 1)] == [1, 3]
        assert [dist.get_group_rank(group, r) for r in (1, 3)] == [0, 1]
        for translate, outsider in ((dist.get_group_rank, 0), (dist.get_global_rank, 2)):
            with raises("InvalidArgument"):
                translate(group, outsider)
        return dist.get_rank(group), dist.get_world_size(group), dist.get_backend(group)

    assert dist.run_local(create, 4, backend) == [None, (0, 2, backend), None, (1, 2, backend)]


def test_a_name_is_local_to_a_process(backend):
    def create(rank):
        dist.new_group([0, 1] if rank < 2 else [2, 3], name="tp")
        return members_by_exchange("tp")

    assert dist.run_local(create, 4, backend) == [[0, 1], [0, 1], [2, 3], [2, 3]]


def test_an_unnamed_group_is_named_for_its_ranks_and_its_turn():
    def create(rank):
        if rank < 2:
            dist.new_group([0, 1])  # Unknown to rank 2, and must not shift its count.
        return [dist.new_group([1, 2]).name() for _ in range(2)] if rank > 0 else None

    _, first, second = dist.run_local(create, 3)
    assert first == second == dist.run_local(create, 3)[1]
    assert len(set(first)) == 2
    assert not any(name.isdigit() for name in first)


@pytest.mark.parametrize("name", ["tp", "world"])
def test_a_live_name_is_refused(name):
    def create(_rank):
        dist.new_group(name="tp")
        with raises("InvalidArgument", name):
            dist.new_group(name=name)
        return members_by_exchange(name)

    assert dist.run_local(create, 2) == [[0, 1]] * 2


@pytest.mark.parametrize(
    "arguments",
    [
        {"ranks": []},
        {"ranks": [0, 0]},
        {"ranks": [0, 2]},
        {"ranks": [-1, 0]},
        {"ranks": [0, 2**32 + 1]},
        {"backend": "carrier-pigeon"},
        {"timeout": timedelta(seconds=-1)},
        {"timeout": 30},
        {"name": ""},
        {"name": "x" * 256},
    ],
    ids=lambda arguments: str(arguments)[:40],
)
def test_a_bad_group_is_refused_and_changes_nothing(arguments):
    def create(_rank):
        with raises("InvalidArgument"):
            dist.new_group(**{"name": "tp", **arguments})
        return members_by_exchange(dist.new_group(name="tp"))

    assert dist.run_local(create, 2) == [[0, 1]] * 2


def test_an_unknown_name_lists_the_live_ones():
    def use(_rank):
        dist.new_group(name="tensor-parallel")
        dist.all_reduce(torch.ones(1), group="pipeline")

    with raises("GroupNotFound", "pipeline", "tensor-parallel", "world"):
        dist.run_local(use, 1)


def test_nothing_works_before_initialising():
    assert not dist.is_initialized()
    for call in (dist.get_rank, dist.barrier, dist.new_group, lambda: dist.new_mesh({"tp": 1})):
        with raises("GroupNotFound"):
            call()


def test_groups_of_one_job_may_differ_in_backend():
    def create(_rank):
        groups = [None, *(dist.new_group(backend=name) for name in (None, "GLOO", "Shm"))]
        assert all(members_by_exchange(group) == [0, 1] for group in groups)
        return [dist.get_backend(group) for group in groups]

    assert dist.run_local(create, 2) == [["cpu:shm,cuda:nccl"] * 2 + ["gloo", "shm"]] * 2
    assert {"gloo", "shm"} <= set(dist.available_backends())


def test_destroying_finishes_pending_work_and_frees_the_name(backend):
    def destroy(rank):
        group, x = dist.new_group(name="tp"), torch.ones(50_000)
        time.sleep(0.1 * rank)
        work = dist.all_reduce(x, group=group, async_op=True)
        dist.destroy_process_group(group)
        assert work.is_completed() and x.eq(2).all()
        dist.destroy_process_group(group)
        with raises("GroupNotFound"):
            dist.barrier(group)
        dist.new_group(name="tp")
        return members_by_exchange(group)

    assert dist.run_local(destroy, 2, backend) == [[0, 1]] * 2


def test_destroying_none_destroys_every_group(backend):
    def destroy(_rank):
        dist.new_group(name="tp")
        dist.destroy_process_group()
        dist.destroy_process_group()
        assert not dist.is_initialized()
        for name in ("tp", "world"):
            with raises("GroupNotFound"):
                dist.get_rank(name)

    dist.run_local(destroy, 2, backend)


def serve_on_threads(rank):
    def serve(thread):
        group = dist.new_group(name=f"request-{thread}")
        totals = [
            dist.functional.all_reduce(torch.tensor(100 * thread + step + rank), group=group).item()
            for step in range(20)
        ]
        dist.destroy_process_group(group)
        return totals

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        return list(pool.map(serve, range(4)))


def test_threads_each_create_use_and_destroy_a_group(backend):
    expected = [[2 * (100 * thread + step) + 1 for step in range(20)] for thread in range(4)]
    assert processes.run(serve_on_threads, 2, backend) == [expected] * 2
