"""Keeps every pass of torch.compile and AOTInductor from dropping, merging or reordering an op."""

import functools
import sys
from typing import Any

import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op, with_effects
from torch._subclasses.fake_tensor import FakeTensorMode


def keep_in_order(op: Any) -> None:
    torch.fx.node.has_side_effect(op)
    _register_effectful_op(op, _EffectType.ORDERED)
    if torch.__version__ < "2.16":
        torch.library.register_torch_dispatch(op, FakeTensorMode, _before_inductor)


def _before_inductor(mode: Any, *call: Any) -> Any:
    """Inductor takes seconds to import, and runs each op on fake tensors before it lowers any."""
    if "torch._inductor.graph" in sys.modules:
        _mend_inductor()
    return mode.__torch_dispatch__(*call)


@functools.cache
def _mend_inductor() -> None:
    """It files the order of effects under the names of buffers, and then looks for operations."""
    from torch._inductor.ir import FallbackKernel
    from torch._inductor.lowering import lowerings
    from torch._inductor.virtualized import V

    lower = lowerings[with_effects]

    def lower_after_the_last(*args: Any, **kwargs: Any) -> Any:
        last, known = V.graph.effectful_ops.get(_EffectType.ORDERED), len(V.graph.operations)
        result = lower(*args, **kwargs)
        for new in V.graph.operations[known:]:
            if last is not None and isinstance(new, FallbackKernel):
                V.graph.additional_buffer_deps[new.get_operation_name()].add(last.get_name())
        return result

    lowerings[with_effects] = lower_after_the_last
