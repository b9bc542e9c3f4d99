"""torch.distributed on our backend, with CUDA tensors, beside stock NCCL."""

import pytest
import torch
import torch.distributed as c10d
import torch_calls
from torch import nn

from support import gpus
from support.errors import raises

pytestmark = [pytest.mark.gpu, pytest.mark.deadline(300)]


@pytest.mark.parametrize("size", [2, 4])
def test_every_call(size):
    gpus.run_with_torch(torch_calls.make_every_call, size, "dist_c10d")


def coalesce(rank):
    seen = []
    for device in ("cuda", "cpu"):
        a, b, c, inbox = (torch.full((2,), rank + 1.0, device=device) for _ in range(4))
        if rank == 1:
            gpus.occupy_the_stream()
        with c10d._coalescing_manager(device=a.device, async_ops=True) as manager:
            c10d.all_reduce(a)
            c10d.all_reduce(b)
        manager.wait()
        with c10d._coalescing_manager(device=a.device):
            c10d.irecv(inbox, 1 - rank)
            c10d.isend(c, 1 - rank)
        seen.append(torch.stack([a, b, inbox])[:, 0].tolist())
    return seen


def test_the_coalescing_manager():
    assert gpus.run_with_torch(coalesce, 2, "dist_c10d") == [[[3, 3, 2]] * 2, [[3, 3, 1]] * 2]


def premultiply(rank):
    seen = []
    for device in ("cuda", "cpu"):
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            factor = 0.5 * (rank + 1)
            for given in (factor, torch.tensor([factor], dtype=dtype, device=device)):
                op = c10d._make_nccl_premul_sum(given)
                x, y, whole = (
                    torch.full((2,), 4 + 4 * rank, dtype=dtype, device=device) for _ in range(3)
                )
                part = torch.empty_like(whole[:1])
                c10d.all_reduce(x, op)
                c10d.reduce(y, 0, op, async_op=True).wait()
                c10d.reduce_scatter_tensor(part, whole, op)
                seen.append([t[0].item() for t in (x, y, part, whole)])
    with raises("InvalidArgument", "premultiplied"):
        c10d.all_reduce(torch.ones(1, dtype=torch.int64).cuda(), c10d._make_nccl_premul_sum(2.0))
    return seen


def test_premul_sum():
    expected = [[[10, 10, 10, 4]] * 16, [[10, 8, 10, 8]] * 16]
    assert gpus.run_with_torch(premultiply, 2, "dist_c10d") == expected


def make_subgroups(rank):
    def total(group):
        x = torch.tensor([10.0**rank], device="cuda")
        c10d.all_reduce(x, group=group)
        return x.item()

    without_last = c10d.new_group([0, 1, 2])
    if torch.__version__ < "2.14":  # It names a split by how many groups each rank is in.
        c10d.new_group([3])
    halves = c10d.split_group(split_ranks=[[0, 2], [1, 3]])
    return total(halves), total(without_last) if rank < 3 else None


def test_subgroups_of_a_group_that_is_bound_to_a_device():
    expected = [(101, 111), (1010, 111), (101, 111), (1010, None)]
    assert gpus.run_with_torch(make_subgroups, 4, "dist_c10d", bound=True) == expected


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).cuda()


def batches(seed):
    return torch.randn(3, 4, 8, generator=torch.Generator().manual_seed(seed)).cuda()


def weights(model):
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([p.detach().flatten() for p in whole]).cpu()


def train(model, data, backward=None):
    before, optimiser = weights(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for x in data:
        optimiser.zero_grad()
        backward(x) if backward else model(x).square().mean().backward()
        optimiser.step()
    return weights(model) - before


def ddp(rank):
    return train(nn.parallel.DistributedDataParallel(network(), bucket_cap_mb=1e-4), batches(rank))


def fsdp2(rank):
    from torch.distributed.fsdp import fully_shard

    model = network()
    for module in (model[0], model[2], model):
        fully_shard(module).set_gradient_divide_factor(4.0)  # This takes PREMUL_SUM.
    return train(model, batches(rank))


def mesh(_rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    grid = c10d.device_mesh.init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = fully_shard(parallel.parallelize_module(network(), grid["tp"], plan), mesh=grid["dp"])
    return train(model, batches(grid["dp"].get_local_rank()))


def pipeline(rank):
    from torch.distributed import pipelining

    part = network()[:2] if rank == 0 else network()[2:]
    stage = pipelining.PipelineStage(
        part, rank, 2, torch.device("cuda", torch.cuda.current_device())
    )
    schedule = pipelining.Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    return train(
        part, batches(0), lambda x: schedule.step(x) if rank == 0 else schedule.step(target=x)
    )


@pytest.mark.parametrize(("way", "size"), [(ddp, 2), (fsdp2, 2), (mesh, 4), (pipeline, 2)])
def test_training_gives_what_stock_nccl_gives(way, size):
    stock, ours = (
        gpus.run_with_torch(way, size, backend, bound=way is mesh, within=140)
        for backend in ("nccl", "dist_c10d")
    )
    for mine, theirs in zip(ours, stock, strict=True):
        assert theirs.abs().min() > 0, "every weight has been trained"
        assert torch.equal(mine, theirs)
