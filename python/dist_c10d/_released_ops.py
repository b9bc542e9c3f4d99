"""The ops that 0.1.0 and 0.2.0 exported for a functional call on a bare name.

No new graph has them. Each decomposes into one of `_graph_ops`. Their schemas are saved format.
"""

from collections.abc import Callable

import torch
from torch import Tensor

NAMESPACE = "dist_c10d_traced"

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_ops = getattr(torch.ops, NAMESPACE)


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
