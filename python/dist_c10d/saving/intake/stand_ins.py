"""torch.distributed's calls in terms of ours, with its arguments. All are scriptable.

In a script an in-place one always gives a Work, since it could not wait for an optional one.
"""

from typing import Optional, cast

import torch
from torch import Tensor

from ... import collectives, functional
from ..._classes import Group, Work

Sizes = Optional[list[int]]


def _as_work(work: Optional[Work]) -> Work:
    if torch.jit.is_scripting():
        return Work() if work is None else work
    return cast(Work, work)  # The tracer would refuse to make one.


def _to_update(tensor: Tensor, call: str) -> Tensor:
    """torch writes to it unseen by autograd, and so gives a gradient that may be wrong."""
    torch.ops.dist_c10d_graph.refuse_backward(tensor, "torch.distributed." + call)
    return tensor.detach()


def all_reduce(
    tensor: Tensor, op: str = "sum", group: Group = None, async_op: bool = False
) -> Work:
    return _as_work(collectives.all_reduce(_to_update(tensor, "all_reduce"), op, group, async_op))


def reduce(
    tensor: Tensor,
    dst: Optional[int] = None,
    op: str = "sum",
    group: Group = None,
    async_op: bool = False,
    group_dst: Optional[int] = None,
) -> Work:
    own = _to_update(tensor, "reduce")
    return _as_work(collectives.reduce(own, dst, op, group, async_op, group_dst))


def broadcast(
    tensor: Tensor,
    src: Optional[int] = None,
    group: Group = None,
    async_op: bool = False,
    group_src: Optional[int] = None,
) -> Work:
    own = _to_update(tensor, "broadcast")
    return _as_work(collectives.broadcast(own, src, group, async_op, group_src))


def all_gather(
    tensor_list: list[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work:
    # Megatron puts the input itself in its slot.
    outputs = [
        _to_update(output, "all_gather") if output is tensor else output for output in tensor_list
    ]
    return _as_work(collectives.all_gather(outputs, tensor, group, async_op))


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work:
    return _as_work(
        collectives.all_gather_into_tensor(output_tensor, input_tensor, group, async_op)
    )


def gather(
    tensor: Tensor,
    gather_list: Optional[list[Tensor]] = None,
    dst: Optional[int] = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: Optional[int] = None,
) -> Work:
    return _as_work(collectives.gather(tensor, gather_list, dst, group, async_op, group_dst))


def scatter(
    tensor: Tensor,
    scatter_list: Optional[list[Tensor]] = None,
    src: Optional[int] = None,
    group: Group = None,
    async_op: bool = False,
    group_src: Optional[int] = None,
) -> Work:
    return _as_work(collectives.scatter(tensor, scatter_list, src, group, async_op, group_src))


def reduce_scatter(
    output: Tensor,
    input_list: list[Tensor],
    op: str = "sum",
    group: Group = None,
    async_op: bool = False,
) -> Work:
    return _as_work(collectives.reduce_scatter(output, input_list, op, group, async_op))


def reduce_scatter_tensor(
    output: Tensor, input: Tensor, op: str = "sum", group: Group = None, async_op: bool = False
) -> Work:
    return _as_work(collectives.reduce_scatter_tensor(output, input, op, group, async_op))


def all_to_all(
    output_tensor_list: list[Tensor],
    input_tensor_list: list[Tensor],
    group: Group = None,
    async_op: bool = False,
) -> Work:
    return _as_work(collectives.all_to_all(output_tensor_list, input_tensor_list, group, async_op))


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sizes = None,
    input_split_sizes: Sizes = None,
    group: Group = None,
    async_op: bool = False,
) -> Work:
    return _as_work(
        collectives.all_to_all_single(
            output, input, output_split_sizes, input_split_sizes, group, async_op
        )
    )


def barrier(group: Group = None, async_op: bool = False, device_ids: Sizes = None) -> Work:
    return _as_work(collectives.barrier(group, async_op))


# Those of torch.distributed.nn.functional.


def nn_all_reduce(tensor: Tensor, op: str = "sum", group: Group = None) -> Tensor:
    return functional.all_reduce(tensor, op, group)


def nn_broadcast(tensor: Tensor, src: int, group: Group = None) -> Tensor:
    return functional.broadcast(tensor, src, group)


def nn_all_gather(tensor: Tensor, group: Group = None) -> list[Tensor]:
    return list(functional.all_gather(tensor.unsqueeze(0), 0, group).unbind())


# torch's functional collectives.


def functional_all_reduce(x: Tensor, reduceOp: str, group: Group, tag: str = "") -> Tensor:
    return functional.all_reduce(x, reduceOp, group)


def functional_broadcast(x: Tensor, src: int, group: Group, tag: str = "") -> Tensor:
    return functional.broadcast(x, None, group, src)


def functional_all_gather(x: Tensor, gather_dim: int, group: Group, tag: str = "") -> Tensor:
    return functional.all_gather(x, gather_dim, group)


def functional_reduce_scatter(
    x: Tensor, reduceOp: str, scatter_dim: int, group: Group, tag: str = ""
) -> Tensor:
    return functional.reduce_scatter(x, reduceOp, scatter_dim, group)


def functional_all_to_all_single(
    x: Tensor, output_split_sizes: Sizes, input_split_sizes: Sizes, group: Group, tag: str = ""
) -> Tensor:
    return functional.all_to_all_single(x, output_split_sizes, input_split_sizes, group)


def wait_tensor(tensor: Tensor) -> Tensor:
    return tensor


IN_PLACE = {
    "all_reduce": all_reduce,
    "reduce": reduce,
    "broadcast": broadcast,
    "all_gather": all_gather,
    "all_gather_into_tensor all_gather_single _all_gather_base": all_gather_into_tensor,
    "gather": gather,
    "scatter": scatter,
    "reduce_scatter": reduce_scatter,
    "reduce_scatter_tensor reduce_scatter_single _reduce_scatter_base": reduce_scatter_tensor,
    "all_to_all": all_to_all,
    "all_to_all_single": all_to_all_single,
    "barrier": barrier,
}
"""By the names that each has in one version of torch or another."""

OF_NN = {"all_reduce": nn_all_reduce, "broadcast": nn_broadcast, "all_gather": nn_all_gather}

FUNCTIONAL = {
    "all_reduce": functional_all_reduce,
    "broadcast": functional_broadcast,
    "all_gather_tensor all_gather_tensor_autograd": functional_all_gather,
    "all_gather_single all_gather_single_autograd": functional_all_gather,
    "reduce_scatter_tensor reduce_scatter_tensor_autograd": functional_reduce_scatter,
    "reduce_scatter_single reduce_scatter_single_autograd": functional_reduce_scatter,
    "all_to_all_single all_to_all_single_autograd": functional_all_to_all_single,
}

# Unlike `get_rank`, they give every member the same answer.
GROUP_QUERIES = "get_world_size get_process_group_ranks get_group_rank get_global_rank"
