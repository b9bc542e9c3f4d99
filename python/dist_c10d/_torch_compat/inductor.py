"""Mends faults of Inductor that would reorder calls or lose their errors.

Needed by torch 2.10 to 2.15.
"""

import functools
import sys
from typing import Any

import torch
from torch._higher_order_ops.effects import _EffectType, with_effects
from torch._subclasses.fake_tensor import FakeTensorMode

_HAS_FAULTS = torch.__version__ < "2.16"


def mend_before_lowering(op: Any) -> None:
    """Inductor takes seconds to import, and runs each op on fake tensors before it lowers any."""

    def run_on_fakes(mode: Any, *call: Any) -> Any:
        if "torch._inductor.graph" in sys.modules:
            mend()
        return mode.__torch_dispatch__(*call)

    if _HAS_FAULTS:
        torch.library.register_torch_dispatch(op, FakeTensorMode, run_on_fakes)


@functools.cache
def mend() -> None:
    if _HAS_FAULTS:
        _keep_effects_in_order()
        _stop_packages_at_an_error()


def _keep_effects_in_order() -> None:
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


def _stop_packages_at_an_error() -> None:
    """The code that torch 2.11 generates ignores an op's status, and goes on without its result."""
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    write = CppWrapperCpu.writeline

    def write_checked(self: Any, line: Any) -> None:
        if isinstance(line, str) and line.startswith("aoti_torch_proxy_executor_call_function("):
            line = f"AOTI_TORCH_ERROR_CODE_CHECK({line.removesuffix(';')});"
        write(self, line)

    CppWrapperCpu.writeline = write_checked  # type: ignore[method-assign]
