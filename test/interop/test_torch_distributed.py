"""Programs written for torch.distributed run on our groups, as its backend or through to_torch."""

import contextlib
import itertools
from datetime import timedelta

import pytest
import torch
import torch.distributed as c10d
import warm_ranks
from torch.testing import assert_close

import dist_c10d as dist
from support import processes
from support.errors import raises

pytestmark = pytest.mark.deadline(300)

SIZE = 3
TIMEOUT = timedelta(seconds=60)

ranks = warm_ranks.fixture(SIZE, int)
_jobs = itertools.count()


def meeting_place():
    return f"file://{processes.board().folder}/store{next(_jobs)}"


@contextlib.contextmanager
def torch_job(rank, backend="dist_c10d"):
    c10d.init_process_group(backend, meeting_place(), TIMEOUT, SIZE, rank)
    yield c10d.group.WORLD
    c10d.barrier()
    c10d.destroy_process_group()


@contextlib.contextmanager
def our_job(rank):
    """torch.distributed itself is not initialised here."""
    dist.init_process_group(None, meeting_place(), TIMEOUT)
    yield dist.to_torch()
    dist.destroy_process_group()


@contextlib.contextmanager
def our_group_in_a_gloo_job(rank):
    with torch_job(rank, "gloo"), our_job(rank) as group:
        yield group


def collectives(rank, job):
    with job(rank) as group:
        assert (group.rank(), group.size()) == (rank, SIZE)
        mine, everyone = torch.tensor([10.0**rank]), torch.tensor([1.0, 10, 100])

        x = mine.clone()
        c10d.all_reduce(x, c10d.ReduceOp.AVG, group)
        assert x.item() == 37
        x = mine.clone()
        work = c10d.all_reduce(x, group=group, async_op=True)
        assert work.get_future().wait()[0].item() == 111
        assert work.wait() and work.is_completed()
        x = mine.clone()
        c10d.reduce(x, 1, c10d.ReduceOp.MAX, group)
        assert x.item() == [1, 100, 100][rank]
        c10d.broadcast(x, 0, group)
        assert x.item() == 1

        out = torch.zeros(SIZE)
        c10d.all_gather(list(out.split(1)), mine, group)
        assert_close(out, everyone)
        c10d.all_gather_into_tensor(out, mine * 2, group)
        assert_close(out, everyone * 2)
        c10d.gather(mine, list(out.split(1)) if rank == 2 else None, 2, group)
        assert_close(out, everyone * (1 if rank == 2 else 2))
        c10d.scatter(x, list(everyone.split(1)) if rank == 1 else None, 1, group)
        assert_close(x, mine)

        parts = mine * torch.arange(1.0, SIZE + 1)
        c10d.reduce_scatter_tensor(x, parts, group=group)
        assert x.item() == 111 * (rank + 1)
        c10d.reduce_scatter(x, list(parts.split(1)), c10d.ReduceOp.MIN, group)
        assert x.item() == rank + 1
        c10d.all_to_all_single(out, parts, group=group)
        assert_close(out, everyone * (rank + 1))
        c10d.all_to_all(list(out.split(1)), list((-parts).split(1)), group)
        assert_close(out, -everyone * (rank + 1))

        sending = c10d.isend(mine, (rank + 1) % SIZE, group, tag=5)
        assert c10d.recv(x, group=group, tag=5) == (rank - 1) % SIZE
        sending.wait()
        assert x.item() == everyone[rank - 1]
        c10d.barrier(group)


def objects(rank, job):
    with job(rank) as group:
        everyone = [{"rank": r, "padding": "x" * 1000 * r} for r in range(SIZE)]
        received = [None] * SIZE
        c10d.all_gather_object(received, everyone[rank], group)
        assert received == everyone
        received = [None] * SIZE if rank == 1 else None
        c10d.gather_object(everyone[rank], received, 1, group)
        assert received == (everyone if rank == 1 else None)
        received = [everyone[rank]]
        c10d.broadcast_object_list(received, 2, group)
        assert received == [everyone[2]]
        c10d.scatter_object_list(received, everyone, 0, group)
        assert received == [everyone[rank]]


@pytest.mark.parametrize("job", [torch_job, our_job, our_group_in_a_gloo_job])
@pytest.mark.parametrize("check", [collectives, objects])
def test_calls(ranks, check, job):
    ranks.check(check, job)


def talk_in_the_subgroup(rank, group):
    assert c10d.get_process_group_ranks(group) == [1, 2]
    x = torch.tensor([10**rank])
    c10d.all_reduce(x, group=group)
    assert x.item() == 110
    x = torch.tensor([rank])
    c10d.broadcast(x, 1, group)
    assert x.item() == 1
    if rank == 1:
        assert c10d.recv(x, group=group) == 2
    else:
        c10d.send(x, 1, group)


def subgroups(rank):
    with torch_job(rank):
        group = c10d.new_group([1, 2])
        if rank:
            talk_in_the_subgroup(rank, group)
            c10d.destroy_process_group(group)
    with our_group_in_a_gloo_job(rank):
        if rank:
            talk_in_the_subgroup(rank, dist.to_torch(dist.new_group([1, 2])))


def test_subgroups_translate_ranks(ranks):
    ranks.check(subgroups)


def our_checks(rank):
    with torch_job(rank):
        table = torch.arange(6).view(3, 2) + 10 * rank
        c10d.all_reduce(table[:, 0])
        assert table.t().tolist() == [[30, 36, 42], [10 * rank + n for n in (1, 3, 5)]]
        with raises("Mismatch", "444", "445"):
            c10d.all_reduce(torch.ones(444 + rank // 2), group=c10d.new_group())


def test_programs_gain_our_checks(ranks):
    ranks.check(our_checks)


def view_follows_its_name(rank):
    x = torch.ones(1)
    with our_job(rank) as view:
        dist.ProcessGroup("world").rebuild()
        c10d.all_reduce(x, group=view)
        assert x.item() == SIZE
    with raises("GroupNotFound", "world"):
        c10d.all_reduce(x, group=view)


def test_a_view_follows_a_rebuild_and_outlives_its_group(ranks):
    ranks.check(view_follows_its_name)


def train(wrap, ranks):
    """Three steps of SGD on the batches of `ranks`. Returns the whole parameters."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)]
    model = wrap(torch.nn.Sequential(*layers).double())
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batches in torch.randn(3, SIZE, 4, 5, dtype=torch.float64):
        optimiser.zero_grad()
        model(batches[ranks].flatten(0, 1)).square().mean().backward()
        optimiser.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def mesh_of(group):
    return c10d.device_mesh.DeviceMesh.from_group(group, "cpu")


def ddp(model, group):
    return torch.nn.parallel.DistributedDataParallel(model, process_group=group)


def fsdp2(model, group):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model[0], mesh=mesh_of(group))
    return fully_shard(model, mesh=mesh_of(group))


def training(rank, wrap, job):
    with job(rank) as group:
        ours = train(lambda model: wrap(model, group), [rank])
    with torch_job(rank, "gloo") as group:
        stock = train(lambda model: wrap(model, group), [rank])
    assert_close(ours, stock, rtol=0, atol=1e-14)
    assert_close(ours, train(lambda model: model, list(range(SIZE))), rtol=0, atol=1e-14)


@pytest.mark.parametrize("job", [torch_job, our_group_in_a_gloo_job])
@pytest.mark.parametrize("wrap", [ddp, fsdp2])
def test_training_matches_stock_gloo_and_one_process(ranks, wrap, job):
    ranks.check(training, wrap, job)


def test_ddp_needs_no_torch_distributed_job(ranks):
    ranks.check(training, ddp, our_job)


def dtensor(rank, job):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    a, b = torch.arange(42.0).view(6, 7), torch.arange(35.0).view(7, 5)
    with job(rank) as group:
        mesh = mesh_of(group)
        left = distribute_tensor(a + rank, mesh, [Shard(1)])  # rank 0's is scattered
        partial = left @ distribute_tensor(b, mesh, [Shard(0)])
        assert_close(partial.redistribute(mesh, [Replicate()]).to_local(), a @ b)
        assert_close(partial.redistribute(mesh, [Shard(0)]).to_local(), (a @ b).chunk(SIZE)[rank])
        assert_close(left.redistribute(mesh, [Shard(0)]).full_tensor(), a)


@pytest.mark.parametrize("job", [torch_job, our_group_in_a_gloo_job])
def test_dtensor(ranks, job):
    ranks.check(dtensor, job)


def device_mesh(rank):
    with torch_job(rank):
        mesh = c10d.device_mesh.init_device_mesh("cpu", (SIZE, 1), mesh_dim_names=("dp", "tp"))
        for axis, expected in ("dp", 111), ("tp", 10**rank):
            x = torch.tensor([10**rank])
            c10d.all_reduce(x, group=mesh.get_group(axis))
            assert x.item() == expected


def test_a_device_mesh_makes_its_subgroups_on_our_backend(ranks):
    ranks.check(device_mesh)
