"""What torch.export and AOTInductor offer only under private names.

Needed by torch 2.10 to 2.16.
"""

import sys
from typing import Any

import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.utils import _pytree as pytree  # noqa: F401

from . import inductor, regions


def keep_in_order(op: Any) -> None:
    """No pass of torch.compile or AOTInductor may drop, merge or reorder the op."""
    torch.fx.node.has_side_effect(op)
    _register_effectful_op(op, _EffectType.ORDERED)
    inductor.mend_before_lowering(op)
    regions.guard(op)


def parameters_of(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def written_by(node: Any) -> list[Any]:
    """The arguments that the node's op may write to."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return []
    given = dict(zip(parameters_of(node.target), node.args, strict=False), **node.kwargs)
    if given.get("training") or given.get("use_input_stats"):  # No schema says so.
        return [given.get("running_mean")]
    return [given.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write]


assert_in_graph = torch._assert_async


def is_asked_to_lift_constants() -> bool:
    """Whether the caller was called by the pass that takes equal hashes for one object."""
    return sys._getframe(2).f_globals.get("__name__") == "torch._export.passes.lift_constants_pass"


def flatten_call(spec: Any, args: Any, kwargs: Any) -> list[Any]:
    from torch.export._tree_utils import reorder_kwargs

    return spec.flatten_up_to((args, reorder_kwargs(kwargs, spec)))


def compile_and_package(program: Any, path: str, configs: dict[str, Any]) -> str:
    from torch._inductor import aoti_compile_and_package

    inductor.mend()
    return aoti_compile_and_package(program, package_path=path, inductor_configs=configs)
