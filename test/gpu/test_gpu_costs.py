"""A call on dense tensors asks no more of the GPU than it does on stock NCCL."""

import collections

import pytest
import torch
import torch.distributed as c10d
import torch.distributed._functional_collectives as funcol
from torch_calls import send_recv

import dist_c10d as dist
from dist_c10d import functional
from support import gpus

pytestmark = [pytest.mark.gpu, pytest.mark.double]


def in_place_calls(api, rank, size, **options):
    """With the same arguments for us and for torch.distributed."""

    def ones(*counts):
        return [torch.ones(count, device="cuda") for count in counts]

    (x, y), (whole, other) = ones(8, 8), ones(8 * size, 8 * size)
    parts, more, uneven = ones(*[8] * size), ones(*[8] * size), ones(*range(1, size + 1))
    at_root, (own,) = parts if rank == 0 else None, ones(rank + 1)
    (rows, columns), splits = ones(size * (rank + 1), sum(range(size + 1))), range(1, size + 1)
    calls = {
        "broadcast": (x, 0),
        "all_reduce": (x,),
        "reduce": (x, 0),
        "all_gather": (parts, x),
        "all_gather, uneven": (uneven, own),
        "all_gather_into_tensor": (whole, x),
        "gather": (x, at_root, 0),
        "scatter": (x, at_root, 0),
        "reduce_scatter": (x, parts),
        "reduce_scatter, uneven": (own, uneven),
        "reduce_scatter_tensor": (x, whole),
        "all_to_all": (parts, more),
        "all_to_all_single": (whole, other),
        "all_to_all_single, uneven": (rows, columns, [rank + 1] * size, list(splits)),
        "all_reduce_coalesced": ([x, y],),
    }
    return {
        name: lambda name=name, args=args: getattr(api, name.partition(",")[0])(*args, **options)
        for name, args in calls.items()
    }


def other_calls(is_ours, rank, size):
    x, y = torch.ones(2, size, 2 * size, device="cuda")
    big, world = torch.ones(2, size * size, 2 * size, device="cuda"), c10d.group.WORLD
    after, before = (rank + 1) % size, (rank - 1) % size

    def coalesced(call, outputs, inputs):
        with c10d._coalescing_manager():
            for output, input in zip(outputs, inputs, strict=True):
                call(output, input)

    ours_and_stock = {
        "send_recv": (
            lambda: dist.send_recv(x, after, y, before),
            lambda: send_recv(x, y, after, before),
        ),
        "all_gather_into_tensor_coalesced": (
            lambda: dist.all_gather_into_tensor_coalesced(list(big), [x, y]),
            lambda: coalesced(c10d.all_gather_into_tensor, big, [x, y]),
        ),
        "reduce_scatter_tensor_coalesced": (
            lambda: dist.reduce_scatter_tensor_coalesced([x, y], list(big)),
            lambda: coalesced(c10d.reduce_scatter_tensor, [x, y], big),
        ),
        "functional all_reduce": (
            lambda: functional.all_reduce(x),
            lambda: funcol.all_reduce(x, "sum", world),
        ),
        "functional broadcast": (
            lambda: functional.broadcast(x, 0),
            lambda: funcol.broadcast(x, 0, world),
        ),
        "functional all_to_all_single": (
            lambda: functional.all_to_all_single(x),
            lambda: funcol.all_to_all_single(x, None, None, world),
        ),
        "barrier": (dist.barrier, c10d.barrier),
    }
    for dim in (0, 1):
        ours_and_stock[f"functional all_gather, dim {dim}"] = (
            lambda dim=dim: functional.all_gather(x, dim),
            lambda dim=dim: funcol.all_gather_tensor(x, dim, world),
        )
        ours_and_stock[f"functional reduce_scatter, dim {dim}"] = (
            lambda dim=dim: functional.reduce_scatter(x, "sum", dim),
            lambda dim=dim: funcol.reduce_scatter_tensor(x, "sum", dim, world),
        )
    return {name: pair[0 if is_ours else 1] for name, pair in ours_and_stock.items()}


def totals():
    counts = gpus.counts()
    return collections.Counter(
        # A copy with gaps is a kernel, and so is a concatenation.
        copies_and_kernels=counts.copies + counts.kernels,
        allocations=torch.cuda.memory_stats()["allocation.all.allocated"],
        synchronisations=counts.synchronizations,
    )


def finish(call):
    result = call()
    if hasattr(result, "wait"):
        result.wait()


def measure(rank, size, is_ours):
    api = dist if is_ours else c10d
    asynchronous = in_place_calls(api, rank, size, async_op=True)
    calls = {
        **in_place_calls(api, rank, size),
        **{f"{name}, async": call for name, call in asynchronous.items()},
        **other_calls(is_ours, rank, size),
    }
    for call in calls.values():
        finish(call)
    costs = {name: collections.Counter() for name in calls}
    # Polling is no synchronisation that the double can count, but it would outlast this.
    gpus.occupy_the_stream(1)
    busy = torch.cuda.current_stream().record_event()
    for name in sorted(calls, key="barrier".__eq__):
        before = totals()
        finish(calls[name])
        costs[name] = totals() - before
        costs[name]["synchronisations"] = max(costs[name]["synchronisations"], busy.query())
    return costs


@pytest.mark.parametrize("size", [2, 4])
def test_no_more_copies_allocations_or_synchronisations_than_stock(size):
    stock = gpus.run_with_torch(measure, size, "nccl", size, False)
    assert stock[0]["functional all_reduce"]["copies_and_kernels"] == 1, "the counts are alive"
    through_torch = gpus.run_with_torch(measure, size, "dist_c10d", size, False)
    for ours in (gpus.run(measure, size, "nccl", size, True), through_torch):
        for mine, theirs in zip(ours, stock, strict=True):
            assert {name: excess for name in mine if (excess := mine[name] - theirs[name])} == {}
