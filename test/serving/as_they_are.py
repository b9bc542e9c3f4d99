"""Models that call torch.distributed, and know nothing of dist_c10d. They are for two ranks.

Each case gives a rank's model, its inputs, and what one process computes for that rank.
"""

import importlib
import importlib.util
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional
import torch.nn.functional as F
from torch import nn
from torch.distributed import ReduceOp, all_reduce

for package in ("fairscale", "open_clip"):
    if not importlib.util.find_spec(package):
        pytest.skip(f"these models use the layers of {package}", allow_module_level=True)

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def rows(rank, seed=0):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(10 * seed + rank))


class Reductions(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        total, largest, least = x * self.weight, x.clone(), x.clone()
        dist.all_reduce(total)
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(largest, op=dist.ReduceOp.MAX)
        all_reduce(least, ReduceOp.MIN, dist.group.WORLD)
        return torch.cat([total, largest, least])


@case
def reductions(rank, seed):
    a, b = rows(0, seed), rows(1, seed)
    return Reductions(), [(a, b)[rank]], torch.cat([2 * (a + b), a.max(b), a.min(b)])


class Slice(nn.Module):
    def forward(self, x):
        return x.chunk(dist.get_world_size())[dist.get_rank()] * 2


@case
def own_slice(rank, seed):
    return Slice(), [rows(0, seed)], rows(0, seed)[2 * rank : 2 * rank + 2] * 2


class Functional(nn.Module):
    def __init__(self, pair):
        super().__init__()
        self.pair = pair

    def forward(self, x):
        total = torch.distributed.nn.functional.all_reduce(x)
        largest = funcol.all_reduce(x, "max", dist.group.WORLD)
        mean = funcol.wait_tensor(funcol.all_reduce(x, "sum", self.pair)) / 2
        return torch.cat([total, largest, mean, funcol.all_gather_tensor(x, 0, self.pair)])


@case
def functional(rank, seed):
    a, b = rows(0, seed), rows(1, seed)
    expected = torch.cat([a + b, a.max(b), (a + b) / 2, a, b])
    return Functional(dist.new_group([0, 1], group_desc="pair")), [(a, b)[rank]], expected


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6))


@case
def dtensor(rank, seed):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    model, x = mlp(), rows(0, seed)
    expected = model(x)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan), [x], expected


@case
def fairscale(rank, seed):
    from fairscale.nn.model_parallel import initialize, layers

    if not initialize.model_parallel_is_initialized():
        initialize.initialize_model_parallel(2)
    whole, own, x = mlp(), slice(4 * rank, 4 * rank + 4), rows(0, seed)
    up = layers.ColumnParallelLinear(6, 8, gather_output=True)
    down = layers.RowParallelLinear(8, 6, input_is_parallel=False)
    up.load_state_dict({"weight": whole[0].weight[own], "bias": whole[0].bias[own]})
    down.load_state_dict({"weight": whole[2].weight[:, own], "bias": whole[2].bias})
    return nn.Sequential(up, nn.Tanh(), down), [x], whole(x)


def clip_loss():
    """open_clip's own, without the rest of the package, which takes seconds to import."""
    if "open_clip" not in sys.modules:
        package = sys.modules["open_clip"] = types.ModuleType("open_clip")
        package.__path__ = [
            importlib.machinery.PathFinder.find_spec("open_clip").submodule_search_locations[0]
        ]
    with mock.patch.dict(
        sys.modules, {"torchvision.ops.misc": mock.Mock(FrozenBatchNorm2d=nn.Module)}
    ):
        return importlib.import_module("open_clip.loss").ClipLoss


def clip(rank, seed, with_grad):
    images, texts = ([rows(r, seed + kind) for r in range(2)] for kind in (0, 100))
    labels, scale = torch.arange(4) + 4 * rank, torch.tensor(0.5)
    expected = sum(
        F.cross_entropy(scale * own[rank] @ torch.cat(other).T, labels) / 2
        for own, other in [(images, texts), (texts, images)]
    )
    loss = clip_loss()(local_loss=True, gather_with_grad=with_grad, rank=rank, world_size=2)
    return loss, [images[rank], texts[rank], scale], expected


@case
def open_clip(rank, seed):
    return clip(rank, seed, with_grad=False)


@case
def open_clip_with_grad(rank, seed):
    return clip(rank, seed, with_grad=True)


class BatchNorm(nn.Module):
    def forward(self, x):
        sums, squares = x.sum(0), (x * x).sum(0)
        first = dist.all_reduce(sums, async_op=True)
        second = dist.all_reduce(squares, async_op=True)
        first.wait()
        second.wait()
        count = x.shape[0] * dist.get_world_size()
        mean = sums / count
        return (x - mean) / torch.sqrt(squares / count - mean * mean)


@case
def batch_norm(rank, seed):
    whole = torch.cat([rows(0, seed), rows(1, seed)])
    normalised = (whole - whole.mean(0)) / whole.std(0, correction=0)
    return BatchNorm(), [rows(rank, seed)], normalised.chunk(2)[rank]


class Ring(nn.Module):
    """Both ways round at once, with messages that no buffer holds."""

    def forward(self, x):
        rank, size = dist.get_rank(), dist.get_world_size()
        after, before = (rank + 1) % size, (rank - 1) % size
        large = x.repeat(50_000, 1)
        first, second = torch.empty_like(large), torch.empty_like(large)
        ops = [
            dist.P2POp(dist.isend, large, after),
            dist.P2POp(dist.isend, -large, before),
            dist.P2POp(dist.irecv, first, before),
            dist.P2POp(dist.irecv, second, after),
        ]
        works = dist.batch_isend_irecv(ops)
        own = x * 3
        for work in works:
            work.wait()
        return own + first[-4:] * 10 + second[:4]


@case
def ring(rank, seed):
    return Ring(), [rows(rank, seed)], 3 * rows(rank, seed) + 9 * rows(1 - rank, seed)


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.empty_like(x)
        dist.all_to_all_single(result, x)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return AllToAll.apply(gradient)


all_to_all = AllToAll.apply


class Ulysses(nn.Module):
    def forward(self, x):
        return AllToAll.apply(all_to_all(x).cumsum(0))


@case
def ulysses(rank, seed):
    halves = [rows(r, seed).chunk(2) for r in range(2)]
    summed = [torch.cat([halves[0][r], halves[1][r]]).cumsum(0).chunk(2) for r in range(2)]
    return Ulysses(), [rows(rank, seed)], torch.cat([summed[0][rank], summed[1][rank]])


# torch cannot script a DTensor, an autograd.Function, or the rest of open_clip's loss.
SCRIPTABLE = ["reductions", "own_slice", "functional", "batch_norm", "ring"]
