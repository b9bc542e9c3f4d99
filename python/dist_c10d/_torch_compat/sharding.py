"""What the sharder and the layers of `dist.nn` need of torch, and torch has no public name for.

Needed by torch 2.10 to 2.16, each piece for the reason that it gives.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

# torch's tools, such as `torch.optim.swa_utils.update_bn`, know a batch norm by this class.
BatchNorm = _BatchNorm

# A tensor subclass is shown these functions, not the public ones that call them.
GROUPED_PRODUCT = "_grouped_mm"
NORMS_OF_A_LIST = "_foreach_norm"
UNSCALE_GRADIENTS = "_amp_foreach_non_finite_check_and_unscale_"

# `Tensor.__torch_function__` does this too, but then makes every result a subclass.
without_subclasses = torch._C.DisableTorchFunctionSubclass


class DispatchMode(TorchDispatchMode):
    """Only a mode of this kind sees the random draws inside a kernel, such as attention's."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it imports it, which takes seconds.


def uncompiled() -> Any:
    """Meanwhile nothing is compiled. The public call imports Dynamo, which takes seconds."""
    is_in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_in_use else contextlib.nullcontext()


def after_backward(callback: Callable[[], None]) -> None:
    """No public hook runs after those of DistributedDataParallel."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def call_hooks(module: nn.Module) -> list[int]:
    """The numbers of its hooks on `forward`. Hooks can be added in public, but not listed."""
    return [*module._forward_pre_hooks, *module._forward_hooks]


def is_script(module: nn.Module) -> bool:
    """It must also work where torch has no TorchScript, and so no class to ask about."""
    return "_c" in vars(module)


def script_tensors(script: nn.Module) -> dict[str, Tensor]:
    """Its own parameters and buffers, which the public ways lack while it is being loaded."""
    kinds: Any = (torch._C.ParameterDict, torch._C.BufferDict)
    return {name: tensor for kind in kinds for name, tensor in kind(script._c).items()}
