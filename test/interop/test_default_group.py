"""With no default group of our own, that of torch.distributed stands in."""

from datetime import timedelta

import torch
import torch.distributed as c10d

import dist_c10d as dist
from conformance.member import Backend
from conformance.suite import conform
from support import processes
from support.errors import raises

PATIENCE = timedelta(seconds=60)


def init_torch(rank, backend="dist_c10d", store="store"):
    c10d.init_process_group(
        backend, f"file://{processes.board().folder}/{store}", PATIENCE, 2, rank
    )


def run(fn):
    with processes.Job(2) as job:
        job.start_all(fn, env={"GLOO_SOCKET_IFNAME": "lo"})
        return job.results()


def total(group: dist._classes.Group = None) -> int:
    x = torch.tensor(10 ** dist.get_rank(group)).long()
    dist.all_reduce(x, group=group)
    return int(x)


def ask_about_the_world(rank):
    assert not dist.is_initialized()
    init_torch(rank)
    assert dist.is_initialized()
    assert (dist.get_rank(), dist.get_world_size()) == (rank, 2) == dist.world_info()[:2]
    assert dist.get_process_group_ranks() == dist.group.WORLD.ranks() == [0, 1]
    assert total() == total("world") == total(dist.ProcessGroup("world", rank, 2)) == 11
    assert dist.jit.script(total)() == 11
    assert dist.functional.all_gather(torch.tensor([rank])).tolist() == [0, 1]

    finished = []
    dist.on_completion(None, lambda call: finished.append(call.name))
    c10d.barrier()
    assert finished == ["barrier"]

    x = torch.ones(1)
    c10d.all_reduce(x, group=dist.to_torch())
    ops = torch.ops._c10d_functional
    assert ops.wait_tensor(ops.all_reduce(x, "sum", "world")).item() == 4

    dist.destroy_process_group()
    assert total() == 11, "the group is torch's to destroy"
    c10d.destroy_process_group()
    assert not dist.is_initialized()
    with raises("GroupNotFound", "world"):
        total()


def test_the_default_group_of_torch_answers_to_world():
    run(ask_about_the_world)


def make_every_call(rank):
    init_torch(rank)
    conform(rank, Backend("auto"))
    objects = [None, None]
    dist.all_gather_object(objects, rank)
    assert objects == [0, 1]
    c10d.destroy_process_group()


def test_every_call_conforms_on_it():
    run(make_every_call)


def make_subgroups(rank):
    init_torch(rank)
    first, second, alone = dist.new_group(), dist.new_group(), dist.new_group([1])
    assert first.name() != second.name()
    assert total(first) == total(second) == total(dist.new_mesh({"tp": 2})["tp"]) == 11
    assert alone.rank() == rank - 1
    assert total(dist.group.WORLD.split(rank).merge("merged", 2)) == 11
    dist.destroy_process_group()
    c10d.destroy_process_group()


def test_our_subgroups_can_be_made_of_it():
    run(make_subgroups)


def initialise_both(rank):
    init_torch(rank)
    dist.init_process_group(rank=1 - rank, timeout=PATIENCE)
    assert (dist.get_rank(), c10d.get_rank(), total()) == (1 - rank, rank, 11)
    dist.destroy_process_group()
    assert (dist.get_rank(), total()) == (rank, 11)

    store = dist.FileStore(f"{processes.board().folder}/classic")
    dist.frontend().new_process_group_helper(2, 1 - rank, [], "gloo", store, "classic", 0)
    c10d.destroy_process_group()
    assert (dist.get_rank(), total()) == (1 - rank, 11)
    dist.destroy_process_group()


def test_a_default_group_of_our_own_comes_first():
    run(initialise_both)


def initialise_at_the_second_attempt(rank):
    with raises("StoreError") as caught:
        c10d.init_process_group(
            "dist_c10d",
            store=c10d.HashStore(),
            timeout=timedelta(seconds=0.1),
            world_size=2,
            rank=rank,
        )
    assert caught.type is c10d.DistStoreError
    init_torch(rank)
    assert total() == 11
    c10d.destroy_process_group()

    init_torch(rank, "gloo", "another")
    assert not dist.is_initialized()
    c10d.barrier()


def test_it_is_found_after_a_failed_attempt_but_only_on_our_backend():
    run(initialise_at_the_second_attempt)
