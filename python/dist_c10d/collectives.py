"""In-place collectives, with torch.distributed's names and leading arguments. All are scriptable.

`group` is a handle, a name, or None for the default group. `src` and `dst` are global ranks, and
`group_src` and `group_dst` group ranks. `timeout_ms` is 0 for the group's and -1 for no limit.
With `async_op` a call returns a Work, and otherwise None.
"""

from typing import Optional

import torch
from torch import Tensor

from ._calls import core_call
from ._classes import Group, Work


@core_call
def barrier(
    group: Group = None,
    async_op: bool = False,
    device_ids: Optional[list[int]] = None,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """Waits for every member. `device_ids` is accepted for ported programs, and ignored."""
    return torch.ops.dist_c10d.barrier(group, async_op, device_ids, timeout_ms)


@core_call
def monitored_barrier(
    group: Group = None, timeout_ms: int = 0, wait_all_ranks: bool = False
) -> None:
    """A blocking barrier. Whatever `wait_all_ranks` says, a timeout names every missing rank."""
    torch.ops.dist_c10d.monitored_barrier(group, timeout_ms, wait_all_ranks)


@core_call
def broadcast(
    tensor: Tensor,
    src: Optional[int] = None,
    group: Group = None,
    async_op: bool = False,
    group_src: Optional[int] = None,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """Copies the source's tensor into everyone's."""
    return torch.ops.dist_c10d.broadcast(tensor, src, group, async_op, group_src, timeout_ms)


@core_call
def share(
    tensor: Optional[Tensor],
    src: Optional[int] = None,
    group: Group = None,
    group_src: Optional[int] = None,
    timeout_ms: int = 0,
) -> Tensor:
    """Returns the source's tensor. The others pass None, and need not know its shape or dtype."""
    return torch.ops.dist_c10d.share(tensor, src, group, group_src, timeout_ms)


@core_call
def all_reduce(
    tensor: Tensor,
    op: str = "sum",
    group: Group = None,
    async_op: bool = False,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """Replaces everyone's tensor with the reduction of all of them."""
    return torch.ops.dist_c10d.all_reduce(tensor, op, group, async_op, timeout_ms)


@core_call
def reduce(
    tensor: Tensor,
    dst: Optional[int] = None,
    op: str = "sum",
    group: Group = None,
    async_op: bool = False,
    group_dst: Optional[int] = None,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """Replaces the destination's tensor with the reduction, and leaves the others alone."""
    return torch.ops.dist_c10d.reduce(tensor, dst, op, group, async_op, group_dst, timeout_ms)


@core_call
def all_gather(
    tensor_list: list[Tensor],
    tensor: Tensor,
    group: Group = None,
    async_op: bool = False,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """Fills `tensor_list[r]` with the tensor of group rank `r`."""
    return torch.ops.dist_c10d.all_gather(tensor_list, tensor, group, async_op, timeout_ms)


@core_call
def all_gather_into_tensor(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: Group = None,
    async_op: bool = False,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """Fills the output with the members' inputs, concatenated or stacked."""
    return torch.ops.dist_c10d.all_gather_into_tensor(
        output_tensor, input_tensor, group, async_op, timeout_ms
    )


@core_call
def gather(
    tensor: Tensor,
    gather_list: Optional[list[Tensor]] = None,
    dst: Optional[int] = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: Optional[int] = None,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """Fills the list of the destination, global rank 0 by default, with the members' tensors."""
    return torch.ops.dist_c10d.gather(
        tensor, gather_list, dst, group, async_op, group_dst, timeout_ms
    )


@core_call
def scatter(
    tensor: Tensor,
    scatter_list: Optional[list[Tensor]] = None,
    src: Optional[int] = None,
    group: Group = None,
    async_op: bool = False,
    group_src: Optional[int] = None,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """Gives group rank `r` item `r` of the list of the source, global rank 0 by default."""
    return torch.ops.dist_c10d.scatter(
        tensor, scatter_list, src, group, async_op, group_src, timeout_ms
    )


@core_call
def reduce_scatter(
    output: Tensor,
    input_list: list[Tensor],
    op: str = "sum",
    group: Group = None,
    async_op: bool = False,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """Gives group rank `r` the reduction of everyone's `input_list[r]`."""
    return torch.ops.dist_c10d.reduce_scatter(output, input_list, op, group, async_op, timeout_ms)


@core_call
def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: str = "sum",
    group: Group = None,
    async_op: bool = False,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """`reduce_scatter` whose inputs are one tensor, concatenated or stacked."""
    return torch.ops.dist_c10d.reduce_scatter_tensor(output, input, op, group, async_op, timeout_ms)


@core_call
def all_to_all(
    output_tensor_list: list[Tensor],
    input_tensor_list: list[Tensor],
    group: Group = None,
    async_op: bool = False,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """Sends input `r` to group rank `r`, and receives output `r` from it."""
    return torch.ops.dist_c10d.all_to_all(
        output_tensor_list, input_tensor_list, group, async_op, timeout_ms
    )


@core_call
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Optional[list[int]] = None,
    input_split_sizes: Optional[list[int]] = None,
    group: Group = None,
    async_op: bool = False,
    timeout_ms: int = 0,
) -> Optional[Work]:
    """`all_to_all` on the rows of two tensors, split equally unless sizes are given."""
    return torch.ops.dist_c10d.all_to_all_single(
        output, input, output_split_sizes, input_split_sizes, group, async_op, timeout_ms
    )
