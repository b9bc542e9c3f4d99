"""Backward through each functional call, against autograd on the unsharded computation."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor

import dist_c10d as dist
from dist_c10d import functional
from support.errors import raises

SIZE = 3
RANKS = range(SIZE)
UNEVEN = [2, 0, 4]
# Member `r` sends `SPLITS[r][s]` rows to member `s`.
SPLITS = [[1, 0, 2], [3, 1, 1], [0, 2, 2]]


def random(seed, shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


class Call(NamedTuple):
    function: object
    unsharded: object  # From all the members' inputs to all their outputs.
    arguments: object = lambda rank: {}
    shape: object = lambda rank: (3, 6)


def exchange(parts, dim=0):
    return [torch.cat([parts[source][r] for source in RANKS], dim) for r in RANKS]


ADJOINT_CALLS = {
    "all_reduce": Call(functional.all_reduce, lambda xs: [sum(xs)] * SIZE),
    "all_reduce avg": Call(
        functional.all_reduce, lambda xs: [sum(xs) / SIZE] * SIZE, lambda _: {"op": "avg"}
    ),
    "all_gather": Call(functional.all_gather, lambda xs: [torch.cat(xs)] * SIZE),
    "all_gather uneven": Call(
        functional.all_gather,
        lambda xs: [torch.cat(xs, -1)] * SIZE,
        lambda _: {"dim": -1, "sizes": UNEVEN},
        lambda rank: (3, UNEVEN[rank]),
    ),
    "reduce_scatter": Call(functional.reduce_scatter, lambda xs: sum(xs).chunk(SIZE)),
    "reduce_scatter avg uneven": Call(
        functional.reduce_scatter,
        lambda xs: (sum(xs) / SIZE).split(UNEVEN, 1),
        lambda _: {"op": "avg", "dim": 1, "sizes": UNEVEN},
    ),
    "broadcast": Call(
        functional.broadcast, lambda xs: [xs[1] + 0 * x for x in xs], lambda _: {"src": 1}
    ),
    "all_to_all_single": Call(
        functional.all_to_all_single, lambda xs: exchange([x.chunk(SIZE) for x in xs])
    ),
    "all_to_all_single uneven": Call(
        functional.all_to_all_single,
        lambda xs: exchange([x.split(splits) for x, splits in zip(xs, SPLITS, strict=True)]),
        lambda rank: {
            "output_split_sizes": [splits[rank] for splits in SPLITS],
            "input_split_sizes": SPLITS[rank],
        },
        lambda rank: (sum(SPLITS[rank]), 2),
    ),
    "shard_dim_all_to_all": Call(
        functional.shard_dim_all_to_all,
        lambda xs: torch.cat(xs, 0).chunk(SIZE, 1),
        lambda _: {"gather_dim": 0, "shard_dim": -1},
    ),
}


def loss_of(y, seed):
    return (y.sin() * random(seed, y.shape)).sum()


def derivatives(loss, inputs):
    """The gradients, and then those of their squared norm, which differentiates backward itself."""
    first = torch.autograd.grad(loss, inputs, create_graph=True)
    second = torch.autograd.grad(sum(g.square().sum() for g in first), inputs)
    return first, second


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", ADJOINT_CALLS)
def test_backward_is_the_adjoint(name, backend):
    """The job's loss is the sum of the members' losses."""
    call = ADJOINT_CALLS[name]
    inputs = [random(r, call.shape(r)).requires_grad_() for r in RANKS]
    outputs = call.unsharded(inputs)
    first, second = derivatives(sum(loss_of(outputs[r], 10 + r) for r in RANKS), inputs)
    scripted = dist.jit.script(call.function)

    def compare(rank):
        # The third scripted run is the first optimised one.
        for function in (call.function, scripted, scripted, scripted):
            x = inputs[rank].detach().clone().requires_grad_()
            y = function(x, **call.arguments(rank))
            assert_close(y, outputs[rank])
            assert_close(derivatives(loss_of(y, 10 + rank), [x]), ((first[rank],), (second[rank],)))
            assert torch.equal(x, inputs[rank])

    dist.run_local(compare, SIZE, backend)


def sharded_layers(x: Tensor, up: Tensor, down: Tensor, head: Tensor, sizes: list[int]) -> Tensor:
    hidden = (functional.copy_to_group(x) @ up).tanh()
    y = functional.reduce_from_group(hidden @ down)
    return functional.gather_from_group(functional.copy_to_group(y) @ head, -1, None, sizes)


@pytest.mark.parametrize("sizes", [[2, 2, 2], UNEVEN], ids=["even", "uneven"])
def test_tensor_parallel_calls_give_the_gradients_of_one_shared_loss(sizes, backend):
    shapes = [(5, 4), (4, 6), (6, 3), (3, 6)]
    x, up, down, head = whole = [random(i, s).requires_grad_() for i, s in enumerate(shapes)]
    logits = (x @ up).tanh() @ down @ head
    gradients = torch.autograd.grad(loss_of(logits, 9), whole)
    scripted = dist.jit.script(sharded_layers)

    def shard(tensors, rank):
        x, *weights = tensors
        return [x, *(w.split(sizes, dim)[rank] for w, dim in zip(weights, (1, 0, 1), strict=True))]

    def compare(rank):
        for function in (sharded_layers, scripted, scripted, scripted):
            mine = [tensor.detach().requires_grad_() for tensor in shard(whole, rank)]
            y = function(*mine, sizes)
            assert_close(y, logits)
            assert_close(list(torch.autograd.grad(loss_of(y, 9), mine)), shard(gradients, rank))

    dist.run_local(compare, SIZE, backend)


def test_backward_uses_the_group_and_the_root_of_forward(backend):
    def step(rank):
        pair = dist.new_group([1, 2])
        if rank == 0:
            return None
        x = torch.ones(2, requires_grad=True)
        # The gradient of `sum` is an expanded tensor, which must only be read.
        (
            functional.broadcast(x, 2, pair).sum() + functional.all_reduce(x, group=pair).sum()
        ).backward()
        return x.grad.tolist()

    assert dist.run_local(step, 3, backend) == [None, [2, 2], [4, 4]]


class WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, x):
        return x.clone()

    @staticmethod
    def backward(_ctx, _gradient):
        return None


def test_a_member_whose_gradient_is_undefined_still_makes_the_call():
    def step(rank):
        x = torch.ones(1, requires_grad=True)
        y = functional.all_reduce(x)
        (WithoutGradient.apply(y) if rank == 0 else 5 * y).backward()
        return x.grad.item()

    assert dist.run_local(step, 2) == [5, 5]


@pytest.mark.parametrize("op", ["max", "min", "product"])
@pytest.mark.parametrize("function", [functional.all_reduce, functional.reduce_scatter])
def test_an_op_without_a_gradient_raises_instead_of_giving_a_wrong_one(function, op):
    def step(_rank):
        x = torch.ones(2, requires_grad=True)
        with torch.no_grad():
            assert function(x, op).eq(1).all()
        with raises("InvalidArgument", op):
            function(x, op).sum().backward()
        assert x.grad is None

    dist.run_local(step, 2)


@pytest.mark.parametrize("world_size", [1, 2])
def test_results_are_new_tensors(world_size):
    def check(_rank):
        x = torch.ones(2, 2)
        for y in (
            functional.all_reduce(x),
            functional.all_gather(x),
            functional.reduce_scatter(x),
            functional.broadcast(x, 0),
            functional.all_to_all_single(x),
            functional.shard_dim_all_to_all(x, 0, 1),
            functional.copy_to_group(x),
            functional.reduce_from_group(x),
            functional.gather_from_group(x),
        ):
            y.zero_()
            assert x.eq(1).all()

    dist.run_local(check, world_size)


def test_a_backward_pass_is_not_paired_with_a_forward_one():
    def run(rank):
        y = dist.functional.all_reduce(torch.ones(1, requires_grad=True))
        with raises("Mismatch", "a gradient"):
            y.backward() if rank == 0 else dist.functional.all_reduce(torch.ones(1))

    dist.run_local(run, 2)


def test_a_gradient_is_not_taken_for_the_next_message():
    def run(rank):
        x = torch.tensor([1.0 + rank], requires_grad=rank == 1)
        if rank == 0:
            dist.functional.send_recv(x, 1)
            return dist.functional.send_recv(x, None, 1).item()
        (7 * dist.functional.send_recv(x, None, 0)).backward()
        return dist.functional.send_recv(x.detach(), 0).item()

    assert dist.run_local(run, 2, "shm") == [2, 0]
