"""A model's tensors by name, and copies of a model that hold other ones."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import DistError

from ..nn.cuts import invalid

Model = TypeVar("Model", bound=nn.Module)


def cannot_split(name: str, reason: str) -> DistError:
    return invalid(f'cannot shard "{name}": {reason}')


def join(parent: str, child: str) -> str:
    return f"{parent}.{child}".strip(".")


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def is_within(name: str, ancestor: str) -> bool:
    return not ancestor or f"{name}.".startswith(f"{ancestor}.")


def python_modules(model: nn.Module) -> dict[str, Any]:
    """Those that are not scripted, and so can be watched and changed."""
    return {k: v for k, v in model.named_modules() if "_c" not in vars(v)}


def aliases(model: nn.Module) -> dict[Tensor, list[str]]:
    """Each parameter, buffer and plain tensor attribute, with its name in each of its holders."""
    names: dict[Tensor, list[str]] = {}
    for prefix, module in model.named_modules():
        for key, value in {**module._parameters, **module._buffers, **vars(module)}.items():
            if isinstance(value, Tensor):
                names.setdefault(value, []).append(join(prefix, key))
    return names


def copy_with(model: Model, value_of: Callable[[list[str], Tensor], Tensor]) -> Model:
    """A deep copy, in which each tensor is what `value_of` makes of its names and itself."""
    tensors = aliases(model)
    memo: dict[int, Any] = {
        id(tensor): value_of(names, tensor) for tensor, names in tensors.items()
    }
    result = copy.deepcopy(model, memo)
    ordinary = python_modules(result)
    for tensor, names in tensors.items():
        for owner, _, key in (name.rpartition(".") for name in names):
            if owner not in ordinary:  # A script copies its tensors by itself.
                setattr(result.get_submodule(owner), key, memo[id(tensor)])
    return result


def like(original: Tensor, data: Tensor) -> Tensor:
    is_parameter = isinstance(original, nn.Parameter)
    return nn.Parameter(data, original.requires_grad) if is_parameter else data


def on_meta(model: Model) -> Model:
    return copy_with(model, lambda _, tensor: like(tensor, torch.empty_like(tensor, device="meta")))


def set_training(model: Model, is_training: bool) -> Model:
    """But for `nn.Dropout`, whose masks no two runs would share."""
    for module in model.modules():
        module.training = is_training and type(module) is not nn.Dropout
    return model


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif hasattr(value, "__dataclass_fields__"):
        yield from tensors_in(vars(value))
