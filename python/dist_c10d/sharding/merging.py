"""Puts the parts of a set of shards together again."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import functional
from ..nn.cuts import Cut, invalid, wrong_shard
from ..nn.parts import plain
from .state import KEY, ShardState, read_label
from .tensors import join


def merge(shards: Iterable[nn.Module | Mapping[str, Any]]) -> dict[str, Any]:
    """The whole model's `state_dict`, from all shards of a set, or from their `state_dict`s."""
    states = [each.state_dict() if isinstance(each, nn.Module) else each for each in shards]
    if not states or not all(isinstance(state, Mapping) for state in states):
        raise invalid("merge takes a list of all shards, or of their state_dicts")
    keys = [key for key in states[0] if key.rpartition(".")[2] == KEY]
    if not keys or any(state.keys() != states[0].keys() for state in states):
        raise invalid(
            f'merge needs state_dicts with the same keys, "{KEY}" among them. Load one that lacks '
            "it into its shard first"
        )
    states.sort(key=lambda state: read_label(state[keys[0]])["rank"])
    cuts: dict[str, Cut] = {}
    for key in keys:
        labels = [read_label(state[key]) for state in states]
        if len({(label["origin"], label["layout"]) for label in labels}) > 1:
            raise wrong_shard("these shards come from different models, or different plans")
        if (ranks := [label["rank"] for label in labels]) != list(range(labels[0]["size"])):
            raise wrong_shard(f"merge needs each of {labels[0]['size']} ranks once, not {ranks}")
        cuts |= {key.removesuffix(KEY) + name: Cut(*cut) for name, cut in labels[0]["cuts"].items()}

    result, tied = {}, dict[object, Tensor]()
    for name in (name for name in states[0] if name not in keys):
        first = result[name] = states[0][name]
        if isinstance(first, Tensor):
            parts = [plain(state[name]).detach().to(first.device) for state in states]
            if name not in cuts and not all(_is_copy(part, parts[0]) for part in parts[1:]):
                raise wrong_shard(f'"{name}" should be the same on every rank, but differs')
            if (identity := _identity(first)) not in tied:
                tied[identity] = cuts[name].join(parts) if name in cuts else parts[0].clone()
            result[name] = tied[identity]
    return result


def gather_state(shard: ShardState, path: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """The whole `state_dict` of the module at `path`, on rank 0. Every rank must call it."""
    result, tied = {}, dict[object, Tensor]()
    for name, value in state.items():
        if cut := shard.cuts.get(join(path, name)):
            if (identity := _identity(value)) not in tied:
                parts = functional.all_gather(plain(value), cut.dim, shard.group, cut.sizes)
                is_kept = shard.place.rank == 0
                tied[identity] = (
                    cut.join(parts.cpu().split(cut.sizes, cut.dim)) if is_kept else value
                )
            value = tied[identity]
        if name != KEY:
            result[name] = value
    return result


def _identity(tensor: Tensor) -> object:
    return tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype


def _is_copy(first: Tensor, second: Tensor) -> bool:
    """Kernels that are not deterministic leave the ranks' copies a rounding apart."""
    return first.shape == second.shape and torch.allclose(first, second, 2e-2, 1e-4, equal_nan=True)
