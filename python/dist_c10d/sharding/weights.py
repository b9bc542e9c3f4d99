"""Gives values to a shard that was split on the meta device."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.tensor_parallel import SplitLayer, invalid
from .plan import cannot_split

Index = tuple[slice, ...]


class Checkpoint:
    """A safetensors file, or a folder of them. They are mapped, so only slices are read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        import safetensors

        self.path = Path(path)
        self.files: dict[str, Any] = {}
        paths = sorted(self.path.glob("*.safetensors")) if self.path.is_dir() else [self.path]
        if not paths:
            raise invalid(f"{self.path} holds no .safetensors file")
        for each in paths:
            try:
                file = safetensors.safe_open(each, framework="pt")
            except (OSError, safetensors.SafetensorError) as error:
                raise invalid(f"{each} cannot be read as safetensors: {error}") from None
            if twice := self.files.keys() & file.keys():
                raise invalid(f'{each} is not the only file in its folder with "{min(twice)}"')
            self.files |= dict.fromkeys(file.keys(), file)

    def read(self, names: Sequence[str], whole: Tensor, index: Index) -> Tensor:
        """A file holds a tied tensor under only one of its names."""
        name = next((name for name in names if name in self.files), None)
        if name is None:
            raise cannot_split(names[0], f"{self.path} does not hold it")
        stored = self.files[name].get_slice(name)
        if (shape := stored.get_shape()) != list(whole.shape):
            raise cannot_split(name, f"it is {list(whole.shape)}, but {shape} in {self.path}")
        return stored[index or ...]


def meta_twins(model: nn.Module) -> dict[int, Tensor]:
    """A memo with which `copy.deepcopy` leaves out the model's data."""
    return {
        id(tensor): _like(tensor, torch.empty_like(tensor, device="meta"))
        for _, tensor in _tensors(model)
    }


def fill(shard: nn.Module, model: nn.Module, weights: str | os.PathLike[str] | None) -> None:
    checkpoint = None if weights is None else Checkpoint(weights)
    saved = model.state_dict(keep_vars=True)
    aliases: dict[Tensor, list[str]] = {}
    for name, tensor in _tensors(model):
        aliases.setdefault(tensor, []).append(name)

    for whole, names in aliases.items():
        index = _common_index(shard, names)
        device = whole.device
        if checkpoint and names[0] in saved:
            part = checkpoint.read(names, whole, index)
        elif checkpoint and whole.is_meta:
            part = _initial_value(shard, names[0], whole)
        else:
            part = whole.detach()[index]
        if checkpoint and whole.is_meta:
            device = torch.device("cpu")
        part = part.to(device, whole.dtype, copy=True, memory_format=torch.contiguous_format)
        part = _like(whole, part)
        for name in names:
            setattr(*_owner(shard, name), part)


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The buffers come first, since initialising one may initialise the parameters beside it."""
    yield from model.named_buffers(remove_duplicate=False)
    yield from model.named_parameters(remove_duplicate=False)


def _like(original: Tensor, data: Tensor) -> Tensor:
    is_parameter = isinstance(original, nn.Parameter)
    return nn.Parameter(data, original.requires_grad) if is_parameter else data


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    parent, _, attribute = name.rpartition(".")
    return model.get_submodule(parent), attribute


def _common_index(shard: nn.Module, names: Sequence[str]) -> Index:
    indices = []
    for name in names:
        layer, attribute = _owner(shard, name)
        indices.append(layer.index_of(attribute) if isinstance(layer, SplitLayer) else ())
        if indices[-1] != indices[0]:
            raise cannot_split(name, f'it is tied to "{names[0]}", which is split differently')
    return indices[0]


def _initial_value(shard: nn.Module, name: str, whole: Tensor) -> Tensor:
    """Of a buffer that no checkpoint holds, like rotary frequencies, which transformers makes."""
    layer, attribute = _owner(shard, name)
    initialise = getattr(shard, "_init_weights", lambda _: None)
    values = []
    for before in (0, 1):  # They end up equal only if both are overwritten.
        setattr(layer, attribute, torch.full_like(whole, before, device="cpu"))
        initialise(layer)
        values.append(getattr(layer, attribute))
    if not torch.equal(*values):
        raise cannot_split(name, "it is a buffer that checkpoints leave out, so it cannot be meta")
    return values[0]
