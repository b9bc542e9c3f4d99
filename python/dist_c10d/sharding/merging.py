"""Puts the parts of a set of shards together again."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import functional
from .._errors import invalid, wrong_shard
from ..nn.cuts import Cut
from ..nn.parts import plain
from .labels import KEY, Label, is_label
from .state import ShardState
from .tensors import join


def merge(shards: Iterable[nn.Module | Mapping[str, Any]]) -> dict[str, Any]:
    """The whole model's `state_dict`, from all shards of a set, or from their `state_dict`s."""
    states = [each.state_dict() if isinstance(each, nn.Module) else each for each in shards]
    if not states or not all(isinstance(state, Mapping) for state in states):
        raise invalid("merge takes a list of all shards, or of their state_dicts")
    keys = [key for key in states[0] if is_label(key)]
    if not keys or any(state.keys() != states[0].keys() for state in states):
        raise invalid(
            f'merge needs state_dicts with the same keys, "{KEY}" among them. Load one that lacks '
            "it into its shard first"
        )
    states.sort(key=lambda state: Label.read(state[keys[0]]).rank)
    cuts: dict[str, Cut] = {}
    for key in keys:
        first, *_ = labels = [Label.read(state[key]) for state in states]
        if any((label.origin, label.cuts) != (first.origin, first.cuts) for label in labels):
            raise wrong_shard("these shards come from different models, or different plans")
        if (ranks := [label.rank for label in labels]) != list(range(first.size)):
            raise wrong_shard(f"merge needs each of {first.size} ranks once, not {ranks}")
        cuts |= {key.removesuffix(KEY) + name: cut for name, cut in first.cuts.items()}

    def whole(name: str, first: Tensor) -> Tensor:
        parts = [plain(state[name]).detach().to(first.device) for state in states]
        if name not in cuts and not all(_is_copy(part, parts[0]) for part in parts[1:]):
            raise wrong_shard(f'"{name}" should be the same on every rank, but differs')
        return cuts[name].join(parts) if name in cuts else parts[0].clone()

    return _made_whole(states[0], whole)


def gather_state(shard: ShardState, path: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """The whole `state_dict` of the module at `path`, on rank 0. Every rank must call it."""

    def whole(name: str, part: Tensor) -> Tensor:
        if not (cut := shard.label.cuts.get(join(path, name))):
            return part
        parts = functional.all_gather(plain(part), cut.dim, shard.group, cut.sizes)
        return cut.join(parts.cpu().split(cut.sizes, cut.dim)) if shard.place.rank == 0 else part

    return _made_whole(state, whole)


def _made_whole(state: Mapping[str, Any], whole: Callable[[str, Tensor], Tensor]) -> dict[str, Any]:
    """It has no labels, and tensors that were tied still are."""
    result = {name: value for name, value in state.items() if not is_label(name)}
    first_names: dict[object, str] = {}
    for name, x in result.items():
        if isinstance(x, Tensor):
            identity = x.data_ptr() or id(x), x.shape, x.stride(), x.dtype
            first = first_names.setdefault(identity, name)
            result[name] = whole(name, x) if first == name else result[first]
    return result


def _is_copy(first: Tensor, second: Tensor) -> bool:
    """Kernels that are not deterministic leave the ranks' copies a rounding apart."""
    return first.shape == second.shape and torch.allclose(first, second, 2e-2, 1e-4, equal_nan=True)
