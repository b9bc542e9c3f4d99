"""The form in which TorchScript compiles a shard. It takes few hooks and no parametrizations."""

import copy
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._errors import invalid
from ..nn.tensor_parallel import SplitLayer
from .layers import SharedRows, SummedGradient
from .tensors import aliases, python_modules

DRAWS = (
    "this model draws random numbers outside nn.Dropout, or in one that it calls twice, and a "
    "saved graph could not keep the ranks' numbers together. Call eval() first, or use an "
    "nn.Dropout for each draw"
)


def scriptable(shard: Any) -> nn.Module:
    """A copy that shares the shard's tensors. Where it would train wrongly, it refuses to."""
    if shard.shard_state.draws.in_eval:
        raise invalid(DRAWS)
    shard.shard_state.refresh(shard)
    result = copy.deepcopy(shard, {id(tensor): tensor for tensor in aliases(shard)})
    for hook in result.shard_state.hooks:
        hook.remove()
    del result.shard_state, result.__prepare_scriptable__
    refusal = DRAWS if shard.shard_state.draws.in_training else None
    for name, module in python_modules(result).items():
        if hasattr(module, "shard_group"):
            raise invalid(
                f'TorchScript cannot compile "{name}", a {type(module).__name__}, once it is '
                'split. Trace or export the shard, or make that layer "replicate"'
            )
        vars(module).pop("generate", None)
        if _freeze_summed(module):
            refusal = f'a script cannot sum the gradients in "{name}". Call eval(), or trace it'
    for layer in result.modules():
        if refusal and isinstance(layer, SplitLayer):
            vars(layer)["refusal"] = str(invalid(refusal))
            layer.register_forward_pre_hook(_refuse_training)
    return result


def _freeze_summed(module: Any) -> bool:
    lists = dict(module.parametrizations) if parametrize.is_parametrized(module) else {}
    if not any(isinstance(each[-1], (SharedRows, SummedGradient)) for each in lists.values()):
        return False
    # torch's own way would change the class, which the shard has too.
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, each in lists.items():
        module.register_parameter(name, nn.Parameter(each.original.detach(), False))
    return True


def _refuse_training(self, _input: tuple[Tensor]) -> None:  # type: ignore[no-untyped-def]
    if self.training:
        raise RuntimeError(self.refusal)
