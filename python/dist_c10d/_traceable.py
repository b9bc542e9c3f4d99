"""The forms of functional.py that go into torch.compile and torch.export graphs."""

import operator
from typing import Any

import torch
from torch import Tensor

from . import _baked, _graph_ops, _handles
from ._graph_ops import Sizes


def _read(group: Any) -> _handles.Expected:
    handle = _handles.read(group)
    if handle.is_inert:
        raise torch.distributed.DistError(
            f"[dist_c10d:InvalidArgument] this process is no member of {handle.name!r}"
        )
    return handle


def _call(x: Tensor, name: str, group: Any, is_cut: bool = False, **arguments: Any) -> Any:
    """With `is_cut`, the result's shape depends on the group's size."""
    handle = _read(group)
    # torch 2.11 cannot trace bool() of a list of run-time sizes.
    is_uneven = (not arguments.get("split_sizes")) != (not arguments.get("join_sizes"))
    handle = _baked.placed(handle, rank=is_uneven, size=is_cut)
    return _graph_ops.functional(handle, name, x, **arguments)


def all_reduce(x: Tensor, op: str = "sum", group: Any = None) -> Any:
    return _call(x, "all_reduce", group, op=op)


def all_gather(x: Tensor, dim: int = 0, group: Any = None, sizes: Sizes = None) -> Any:
    return _call(x, "all_gather", group, True, join_dim=dim, join_sizes=sizes or [])


def reduce_scatter(
    x: Tensor, op: str = "sum", dim: int = 0, group: Any = None, sizes: Sizes = None
) -> Any:
    return _call(x, "reduce_scatter", group, True, op=op, split_dim=dim, split_sizes=sizes or [])


def broadcast(
    x: Tensor, src: int | None = None, group: Any = None, group_src: int | None = None
) -> Any:
    handle = _read(group)
    if (src is None) == (group_src is None):
        raise torch.distributed.DistError(
            "[dist_c10d:InvalidArgument] give either src or group_src"
        )
    return _graph_ops.functional(handle, "broadcast", x, src=src, group_src=group_src)


def all_to_all_single(
    x: Tensor, output_split_sizes: Sizes = None, input_split_sizes: Sizes = None, group: Any = None
) -> Any:
    sent, received = input_split_sizes or [], output_split_sizes or []
    return _call(x, "all_to_all_single", group, True, split_sizes=sent, join_sizes=received)


def shard_dim_all_to_all(x: Tensor, gather_dim: int, shard_dim: int, group: Any = None) -> Any:
    return _call(x, "shard_dim_all_to_all", group, True, split_dim=shard_dim, join_dim=gather_dim)


def send_recv(
    x: Tensor,
    dst: int | None = None,
    src: int | None = None,
    group: Any = None,
    group_dst: int | None = None,
    group_src: int | None = None,
) -> Any:
    return _graph_ops.functional(
        _read(group), "send_recv", x, "sum", src, group_src, dst, group_dst
    )


def exchange(x: Tensor, counts: Tensor, group: Any = None) -> Any:
    handle, members = _read(group), operator.index(counts.size(0))
    if handle.size < 0:
        handle = _handles.with_place(handle, handle.rank, members)
    # The counts sent come back too, so that nothing asserts on them before the call has.
    room = counts.new_empty(2, members)
    both = _graph_ops.new_values(handle, "exchange", [room], [counts], {"rows": x.size(0)})[0]
    if members == 1:
        # A lone count would take on the tracer's assumption that x has at least two rows.
        sent = received = [x.size(0)]
    else:
        sent, received = both[0].tolist(), both[1].tolist()
    rows = _graph_ops.functional(handle, "exchange", x, split_sizes=sent, join_sizes=received)
    return rows, both[1].clone()


def copy_to_group(x: Tensor, group: Any = None) -> Any:
    return _call(x, "copy_to_group", group)


def reduce_from_group(x: Tensor, group: Any = None) -> Any:
    return _call(x, "reduce_from_group", group)


def gather_from_group(x: Tensor, dim: int = -1, group: Any = None, sizes: Sizes = None) -> Any:
    return _call(x, "gather_from_group", group, True, join_dim=dim, join_sizes=sizes or [])
