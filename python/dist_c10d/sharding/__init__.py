"""Turns a model into one rank's tensor-parallel shard, and a set of shards back into the model."""

import gc
import os
from collections.abc import Mapping
from typing import Any, overload

from torch import nn

from .._classes import ProcessGroup
from ..nn.cuts import Place, invalid
from . import pretrained
from .checkpoints import Checkpoint, empty_model
from .files import locate
from .merging import merge
from .plans import Plan
from .state import ShardState
from .tensors import Model, copy_with, like
from .weights import with_parts

__all__ = ["Plan", "merge", "plan", "shard"]

Source = str | os.PathLike[str]
Styles = Mapping[str, Any] | str | None


def plan(model: nn.Module | Source, size: int, plan: Styles = None, *, example: Any = None) -> Plan:
    """How `shard` would split the model among `size` ranks. It prints as a table."""
    if not isinstance(model, nn.Module):
        model = empty_model(locate(model, with_weights=False))
    return _proved(model, size, plan, example)


def _proved(model: nn.Module, size: int, plan: Styles, example: Any) -> Plan:
    if isinstance(plan, Plan):
        return plan.fitted_to(model, size, example)
    return Plan(model, size, plan, example)


@overload
def shard(
    model: Model,
    rank: int,
    size: int,
    group: "str | ProcessGroup" = ...,
    plan: Styles = ...,
    *,
    weights: Source | None = ...,
    example: Any = ...,
) -> Model: ...
@overload
def shard(
    model: Source,
    rank: int,
    size: int,
    group: "str | ProcessGroup" = ...,
    plan: Styles = ...,
    *,
    weights: Source | None = ...,
    example: Any = ...,
) -> Any: ...
def shard(
    model: Any,
    rank: int,
    size: int,
    group: "str | ProcessGroup" = "tp",
    plan: Styles = None,
    *,
    weights: Source | None = None,
    example: Any = None,
) -> Any:
    """A copy of `model` with this rank's part of each split layer. It needs no live group.

    `model` is a module, or the name or folder of a transformers model. `plan` gives styles by layer
    name, as in `{"layers.*.up": "colwise"}`; by default one is found. Either way it is proved by
    running the model, on `example` if that is given: a tensor, a tuple of arguments or a dict of
    keywords. With `weights`, a safetensors file, a folder or a name, the values come from there, so
    `model` may be on the meta device.
    """
    place = Place(group if isinstance(group, str) else group.name(), rank, size)
    place.handle()  # It checks the place.
    if not isinstance(model, (nn.Module, str, os.PathLike)):
        raise invalid(f"shard takes a module, a name or a folder, not a {type(model).__name__}")
    if not isinstance(model, nn.Module):
        folder = locate(model, with_weights=weights is None)
        model, weights = empty_model(folder), folder if weights is None else weights
    checkpoint = None
    if weights is not None:
        model = copy_with(model, lambda _, tensor: like(tensor, tensor.detach()))
        checkpoint = Checkpoint(locate(weights), model)
    proved = _proved(model, size, plan, example)
    proved.warn()
    if checkpoint:
        gc.collect()  # The proof's copies of the model have cycles, and their memory is needed.
    result, origin = with_parts(model, proved.cuts, rank, checkpoint)
    pretrained.adapt(result, ShardState(result, proved, place, origin))
    return result
