"""Reductions whose result shows the order and the width of the arithmetic; sparse sums."""

import itertools
import math

import torch

import dist_c10d as dist
from support.errors import raises

from . import oracle
from .member import Promise
from .registry import check

ORDINARY_FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@check(Promise.ARITHMETIC, world_sizes=(3, 5))
def sums_run_in_rank_order(member):
    # Added to 2**24 one at a time, the ones vanish. Added to each other first, they would not.
    for length in (1, 100_003):
        x = member.full((length,), 2.0**24 if member.rank == 0 else 1.0)
        dist.all_reduce(x, group=member.group)
        assert x.eq(2.0**24).all()


@check(Promise.ARITHMETIC, world_sizes=(3, 5))
def narrow_floats_round_once(member):
    for (dtype, large), length in itertools.product(
        [(torch.float16, 2048.0), (torch.bfloat16, 256.0)], (1, 100_003)
    ):
        x = member.full((length,), large if member.rank == 0 else 1.0, dtype=dtype)
        dist.all_reduce(x, group=member.group)
        assert x.eq(member.tensor(large + member.size - 1).to(dtype)).all()


@check(Promise.ARITHMETIC, world_sizes=(3,))
def nan_wins_min_and_max_from_any_rank(member):
    positions = torch.arange(67, device=member.device) % (member.size + 1)
    for op, dtype in itertools.product(("min", "max"), ORDINARY_FLOATS):
        x = member.full((67,), member.rank, dtype=dtype)
        x[positions == member.rank] = math.nan
        dist.all_reduce(x, op, member.group)
        assert torch.equal(x.isnan(), positions < member.size), (op, dtype)
        assert x[~x.isnan()].eq(0 if op == "min" else member.size - 1).all()


@check(Promise.ARITHMETIC)
def infinities_subnormals_and_negative_zero_survive_a_sum(member):
    for dtype in ORDINARY_FLOATS:
        limits = torch.finfo(dtype)
        edges = [math.inf, -math.inf, limits.max, limits.tiny * limits.eps, -0.0]
        values = torch.tensor(edges * 13, dtype=torch.float64).to(dtype)
        x = values.to(member.device, copy=True)
        dist.all_reduce(x, group=member.group)
        expected = oracle.reduce("sum", [values] * member.size)
        assert oracle.to_bytes(x) == oracle.to_bytes(expected), dtype


@check()
def undefined_reductions_are_refused(member):
    for op, dtype in itertools.product(oracle.OPS, oracle.DTYPES):
        if not oracle.is_defined(op, dtype):
            before = oracle.draw(member.rank, (3,), dtype)
            x = before.to(member.device, copy=True)
            with raises("InvalidArgument"):
                dist.all_reduce(x, op, member.group)
            assert oracle.to_bytes(x) == oracle.to_bytes(before)


@check(Promise.ARITHMETIC)
def a_coalesced_call_takes_mixed_dtypes(member):
    dtypes = [torch.float32, torch.int64, torch.bfloat16, torch.float32, torch.int8]
    values = [
        [oracle.draw([r, i], (i + 1,), dtype) for r in range(member.size)]
        for i, dtype in enumerate(dtypes)
    ]
    tensors = [by_rank[member.rank].to(member.device, copy=True) for by_rank in values]
    dist.all_reduce_coalesced(tensors, group=member.group)
    for tensor, by_rank in zip(tensors, values, strict=True):
        assert torch.equal(tensor.cpu(), oracle.reduce("sum", by_rank))


def _sparse(rank, dense_shape):
    """Uncoalesced, with more entries on each later rank and none on the first."""
    indices = oracle.draw([rank, 0], (2, 3 * rank), torch.int64) % 3
    values = oracle.draw([rank, 1], (3 * rank, *dense_shape), torch.float32, any_order=True)
    return torch.sparse_coo_tensor(indices, values, (3, 4, *dense_shape), check_invariants=True)


@check(world_sizes=(1, 3))
def sparse_tensors_are_summed(member):
    for dense_shape, asynchronous in itertools.product([(), (2,)], (False, True)):
        x = _sparse(member.rank, dense_shape).to(member.device)
        work = dist.all_reduce(x, group=member.group, async_op=asynchronous)
        if asynchronous:
            work.wait()
        expected = sum(_sparse(r, dense_shape).to_dense() for r in range(member.size))
        assert x.is_sparse
        assert torch.equal(x.to_dense().cpu(), expected)


@check()
def sparse_tensors_are_refused_elsewhere(member):
    x, group = _sparse(1, ()).to(member.device), member.group
    for call in (
        lambda: dist.all_reduce(x, "max", group),
        lambda: dist.broadcast(x, group=group, group_src=0),
        lambda: dist.all_gather([x.clone() for _ in member.ranks], x, group),
        lambda: dist.send(x, group=group, group_dst=member.next),
    ):
        with raises("InvalidArgument") as caught:
            call()
        assert "sparse" in str(caught.value).lower()
