"""The forms of functional.py that go into torch.compile and torch.export graphs.

A call on a handle becomes one of `_graph_ops`. One on a bare name becomes an op defined here, which
the core decomposes into torch's own. These schemas are saved format: exported programs name them.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _baked, _graph_ops, _handles
from ._graph_ops import Sizes

_library = torch.library.Library("dist_c10d_traced", "FRAGMENT")
_ops = torch.ops.dist_c10d_traced


def _define(signature: str, decomposition: Callable[..., Tensor] | None = None) -> None:
    name = _library.define(f"{signature} -> Tensor")
    if decomposition is not None:
        _library.impl(name, decomposition, "CompositeImplicitAutograd")
    # The other members wait for the call, even if this one ignores the result.
    torch.fx.node.has_side_effect(getattr(_ops, name).default)


_define(
    "call(Tensor x, str name, str group, int rank, int size, str op='sum', int root=0, "
    "int split_dim=0, SymInt[] split_sizes=[], int join_dim=0, SymInt[] join_sizes=[], "
    "int global_root=-1)"
)

# The ops of the programs that 0.1.0 exported. A rank or a size of -1 is one that they do not give.
_define(
    "all_reduce(Tensor x, str op, str group)",
    lambda x, op, group: _ops.call(x, "all_reduce", group, -1, -1, op),
)
_define(
    "all_gather(Tensor x, int size, str group)",
    lambda x, size, group: _ops.call(x, "all_gather", group, -1, size),
)
_define(
    "reduce_scatter(Tensor x, str op, int size, str group)",
    lambda x, op, size, group: _ops.call(x, "reduce_scatter", group, -1, size, op),
)
_define(
    "broadcast(Tensor x, int root, int rank, str group)",
    lambda x, root, rank, group: _ops.call(x, "broadcast", group, rank, -1, root=root),
)
_define(
    "all_to_all(Tensor x, SymInt[] received, SymInt[] sent, str group)",
    lambda x, received, sent, group: _ops.call(
        x, "all_to_all_single", group, -1, len(sent), split_sizes=sent, join_sizes=received
    ),
)
_define(
    "copy_to_group(Tensor x, str group)",
    lambda x, group: _ops.call(x, "copy_to_group", group, -1, -1),
)
_define(
    "reduce_from_group(Tensor x, str group)",
    lambda x, group: _ops.call(x, "reduce_from_group", group, -1, -1),
)
_define(
    "gather_from_group(Tensor x, int rank, int size, str group)",
    lambda x, rank, size, group: _ops.call(x, "gather_from_group", group, rank, size),
)


def _read(group: Any) -> _handles.Expected:
    handle = _handles.read(group)
    if handle.is_inert:
        raise torch.distributed.DistError(
            f'[dist_c10d:InvalidArgument] this process is no member of "{handle.name}"'
        )
    return handle


def _call(x: Tensor, name: str, group: Any, is_cut: bool = False, **arguments: Any) -> Any:
    """With `is_cut`, the result's shape depends on the group's size."""
    handle = _read(group)
    is_name = _handles.is_name(group)
    if is_name or (_graph_ops.would_be_recomputed() and _baked.offer_to_torch(handle.name)):
        if not is_name:
            _graph_ops.expect(handle)
        needs_place = _baked.offer_to_torch(handle.name) or is_cut
        handle = _baked.placed(handle, rank=needs_place, size=needs_place)
        return _ops.call(x, name, handle.name, handle.rank, handle.size, **arguments)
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
    # Through torch's ops, the root and the backward pass need the live group.
    if not (_handles.is_name(group) and _baked.offer_to_torch(handle.name)):
        return _graph_ops.functional(handle, "broadcast", x, src=src, group_src=group_src)
    if group_src is not None:
        _baked.ask_live("get_global_rank", handle.name, group_src)  # It is a member.
        return _call(x, "broadcast", group, root=group_src)
    assert src is not None
    root = _baked.ask_live("get_group_rank", handle.name, src)
    return _call(x, "broadcast", group, root=root, global_root=src)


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
    if _graph_ops.would_be_recomputed():
        return NotImplemented
    handle, members = _read(group), operator.index(counts.size(0))
    if handle.size < 0:
        handle = _handles.Expected(handle.name, handle.rank, members)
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
