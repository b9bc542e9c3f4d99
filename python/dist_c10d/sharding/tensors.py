"""A model's layers and tensors by name, and copies of a model that hold other tensors."""

import copy
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed import DistError

from .._errors import invalid
from .._torch_compat.sharding import is_script


def cannot_split(name: str, reason: str) -> DistError:
    return invalid(f'cannot shard "{name}": {reason}')


def digest(*things: object) -> int:
    """A number from 1 to 2**63 - 1."""
    return int.from_bytes(hashlib.sha256(repr(things).encode()).digest()[:8], "little") >> 1 or 1


def join(parent: str, child: str) -> str:
    return f"{parent}.{child}".strip(".")


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def is_within(name: str, ancestor: str) -> bool:
    return not ancestor or f"{name}.".startswith(f"{ancestor}.")


def pattern_of(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def python_modules(model: nn.Module) -> dict[str, Any]:
    """Those that are not scripted, and so can be watched and changed."""
    return {name: module for name, module in model.named_modules() if not is_script(module)}


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters, buffers and plain tensor attributes."""
    members = (module.named_parameters, module.named_buffers)
    registered = [each for named in members for each in named("", False, False)]
    return {k: v for k, v in [*registered, *vars(module).items()] if isinstance(v, Tensor)}


def aliases(model: nn.Module) -> dict[Tensor, list[str]]:
    """Each tensor, with its name in each of its holders."""
    names: dict[Tensor, list[str]] = {}
    for prefix, module in model.named_modules():
        for key, tensor in own_tensors(module).items():
            names.setdefault(tensor, []).append(join(prefix, key))
    return names


def copy_with(model: nn.Module, value_of: Callable[[list[str], Tensor], Tensor]) -> Any:
    """A deep copy, in which each tensor is what `value_of` makes of its names and itself."""
    tensors = aliases(model)
    memo = {id(tensor): value_of(names, tensor) for tensor, names in tensors.items()}
    result = copy.deepcopy(model, memo)
    for tensor, names in tensors.items():
        for path, _, key in (name.rpartition(".") for name in names):
            if is_script(owner := result.get_submodule(path)):  # It copies its tensors by itself.
                setattr(owner, key, memo[id(tensor)])
    return result


def like(original: Tensor, data: Tensor) -> Tensor:
    is_parameter = isinstance(original, nn.Parameter)
    return nn.Parameter(data, original.requires_grad) if is_parameter else data


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif hasattr(value, "__dataclass_fields__"):
        yield from tensors_in(vars(value))
