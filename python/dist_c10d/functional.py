"""Blocking collectives that return a new tensor, and have gradients.

Backward is the adjoint across ranks; of the reductions, "sum" and "avg" have one. All can be
scripted, traced, compiled and exported. `sizes` gives each member's extent along `dim`, where those
differ.
"""

from typing import Optional

import torch
from torch import Tensor

from ._calls import functional_call
from ._classes import Group


@functional_call
def all_reduce(x: Tensor, op: str = "sum", group: Group = None) -> Tensor:
    """The reduction of everyone's tensor."""
    return torch.ops.dist_c10d.functional_all_reduce(x, op, group)


@functional_call
def all_gather(
    x: Tensor, dim: int = 0, group: Group = None, sizes: Optional[list[int]] = None
) -> Tensor:
    """The members' tensors, concatenated along `dim`."""
    return torch.ops.dist_c10d.functional_all_gather(x, dim, group, sizes)


@functional_call
def reduce_scatter(
    x: Tensor, op: str = "sum", dim: int = 0, group: Group = None, sizes: Optional[list[int]] = None
) -> Tensor:
    """This member's part, along `dim`, of the reduction."""
    return torch.ops.dist_c10d.functional_reduce_scatter(x, op, dim, group, sizes)


@functional_call
def broadcast(
    x: Tensor, src: Optional[int] = None, group: Group = None, group_src: Optional[int] = None
) -> Tensor:
    """The source's tensor. The others' give only the shape and dtype."""
    return torch.ops.dist_c10d.functional_broadcast(x, src, group, group_src)


@functional_call
def all_to_all_single(
    x: Tensor,
    output_split_sizes: Optional[list[int]] = None,
    input_split_sizes: Optional[list[int]] = None,
    group: Group = None,
) -> Tensor:
    """The rows that the members hold for this one, in group rank order."""
    return torch.ops.dist_c10d.functional_all_to_all_single(
        x, output_split_sizes, input_split_sizes, group
    )


@functional_call
def shard_dim_all_to_all(x: Tensor, gather_dim: int, shard_dim: int, group: Group = None) -> Tensor:
    """Turns a tensor that is sharded along `gather_dim` into one sharded along `shard_dim`."""
    return torch.ops.dist_c10d.functional_shard_dim_all_to_all(x, gather_dim, shard_dim, group)


@functional_call
def send_recv(
    x: Tensor,
    dst: Optional[int] = None,
    src: Optional[int] = None,
    group: Group = None,
    group_dst: Optional[int] = None,
    group_src: Optional[int] = None,
) -> Tensor:
    """Sends `x` to `dst`, and returns what `src` sent, which has its shape; with no `src`, zeros.

    The gradient goes the other way, so both ends must run backward through the call.
    """
    return torch.ops.dist_c10d.functional_send_recv(x, dst, src, group, group_dst, group_src)


@functional_call
def exchange(x: Tensor, counts: Tensor, group: Group = None) -> tuple[Tensor, Tensor]:
    """Sends `counts[i]` consecutive rows to group rank `i`. `counts` is an int64 tensor.

    Returns the rows received, in group rank order, and how many came from each member.
    """
    return torch.ops.dist_c10d.functional_exchange(x, counts, group)


@functional_call
def copy_to_group(x: Tensor, group: Group = None) -> Tensor:
    """Enters a tensor-parallel region: the identity, which sums in backward."""
    return torch.ops.dist_c10d.functional_copy_to_group(x, group)


@functional_call
def reduce_from_group(x: Tensor, group: Group = None) -> Tensor:
    """Leaves a tensor-parallel region: a sum, which is the identity in backward."""
    return torch.ops.dist_c10d.functional_reduce_from_group(x, group)


@functional_call
def gather_from_group(
    x: Tensor, dim: int = -1, group: Group = None, sizes: Optional[list[int]] = None
) -> Tensor:
    """Leaves a tensor-parallel region: a gather, which slices in backward."""
    return torch.ops.dist_c10d.functional_gather_from_group(x, dim, group, sizes)
