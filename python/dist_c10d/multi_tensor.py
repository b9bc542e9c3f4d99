"""In-place collectives on several tensors per member. Arguments are as in collectives.py.

A coalesced call is many independent calls for the latency of one. In a multigpu call each member
brings `k` like tensors, and tensor `i` of group rank `r` takes part as participant `r * k + i`.
"""

from typing import Optional

import torch
from torch import Tensor

from ._calls import core_call
from ._classes import Group, Work


@core_call
def all_reduce_coalesced(
    tensors: list[Tensor],
    op: str = "sum",
    group: Group = None,
    async_op: bool = False,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """`all_reduce` of each tensor."""
    return torch.ops.dist_c10d.all_reduce_coalesced(tensors, op, group, async_op, timeout_ms)


@core_call
def all_gather_coalesced(
    output_tensor_lists: list[list[Tensor]],
    input_tensor_list: list[Tensor],
    group: Group = None,
    async_op: bool = False,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """Fills `output_tensor_lists[r][i]` with input `i` of group rank `r`."""
    return torch.ops.dist_c10d.all_gather_coalesced(
        output_tensor_lists, input_tensor_list, group, async_op, timeout_ms
    )


@core_call
def all_gather_into_tensor_coalesced(
    output_tensors: list[Tensor],
    input_tensors: list[Tensor],
    group: Group = None,
    async_op: bool = False,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """`all_gather_into_tensor` of each pair of an output and an input."""
    return torch.ops.dist_c10d.all_gather_into_tensor_coalesced(
        output_tensors, input_tensors, group, async_op, timeout_ms
    )


@core_call
def reduce_scatter_tensor_coalesced(
    outputs: list[Tensor],
    inputs: list[Tensor],
    op: str = "sum",
    group: Group = None,
    async_op: bool = False,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """`reduce_scatter_tensor` of each pair of an output and an input."""
    return torch.ops.dist_c10d.reduce_scatter_tensor_coalesced(
        outputs, inputs, op, group, async_op, timeout_ms
    )


@core_call
def broadcast_multigpu(
    tensor_list: list[Tensor],
    src: Optional[int] = None,
    group: Group = None,
    async_op: bool = False,
    src_tensor: int = 0,
    group_src: Optional[int] = None,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """Copies the source's `tensor_list[src_tensor]` into every other tensor."""
    return torch.ops.dist_c10d.broadcast_multigpu(
        tensor_list, src, group, async_op, src_tensor, group_src, timeout_ms
    )


@core_call
def all_reduce_multigpu(
    tensor_list: list[Tensor],
    op: str = "sum",
    group: Group = None,
    async_op: bool = False,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """Replaces every participant's tensor with the reduction of all of them."""
    return torch.ops.dist_c10d.all_reduce_multigpu(tensor_list, op, group, async_op, timeout_ms)


@core_call
def reduce_multigpu(
    tensor_list: list[Tensor],
    dst: Optional[int] = None,
    op: str = "sum",
    group: Group = None,
    async_op: bool = False,
    dst_tensor: int = 0,
    group_dst: Optional[int] = None,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """Replaces the destination's `tensor_list[dst_tensor]` with the reduction."""
    return torch.ops.dist_c10d.reduce_multigpu(
        tensor_list, dst, op, group, async_op, dst_tensor, group_dst, timeout_ms
    )


@core_call
def all_gather_multigpu(
    output_tensor_lists: list[list[Tensor]],
    input_tensor_list: list[Tensor],
    group: Group = None,
    async_op: bool = False,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """Fills each of the output lists with every participant's input."""
    return torch.ops.dist_c10d.all_gather_multigpu(
        output_tensor_lists, input_tensor_list, group, async_op, timeout_ms
    )


@core_call
def reduce_scatter_multigpu(
    output_tensor_list: list[Tensor],
    input_tensor_lists: list[list[Tensor]],
    op: str = "sum",
    group: Group = None,
    async_op: bool = False,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """Gives participant `p` the reduction of item `p` of every participant's input list."""
    return torch.ops.dist_c10d.reduce_scatter_multigpu(
        output_tensor_list, input_tensor_lists, op, group, async_op, timeout_ms
    )
