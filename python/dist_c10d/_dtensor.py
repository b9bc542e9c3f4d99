"""Lets torch.export record the making of a DTensor, whose spec it otherwise refuses as an argument.

Registering `DTensorSpec` as a pytree constant would do, but hides the specs from DTensor's own
rules for ops on lists, and needs a slow import. So a spec is a constant only while it is recorded.
"""

import sys
from dataclasses import dataclass
from typing import Any

from torch._export import wrappers
from torch._higher_order_ops.flat_apply import to_graphable
from torch.utils import _pytree


@dataclass
class _Constant:
    """Flattens to nothing, and unflattens to the bare value."""

    value: object


def _to_graphable(arguments: Any) -> Any:
    if specs := sys.modules.get("torch.distributed.tensor._dtensor_spec"):
        arguments = _pytree.tree_map_only(specs.DTensorSpec, _Constant, arguments)
    return to_graphable(arguments)


_pytree.register_pytree_node(_Constant, lambda it: ([], it.value), lambda _, value: value)
wrappers.to_graphable = _to_graphable  # type: ignore[assignment]
