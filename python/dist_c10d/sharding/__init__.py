"""Turns a model into one rank's tensor-parallel shard, and a set of shards back into the model.

`trace` runs the model on `sketch`es of its weights. In what it records, `search` finds `regions`
and lone layers to split, until they pass the `proof`. A shard is then a copy of the model with its
part of the `weights`, with `layers` that make the calls, and with a `state` that guards it.
"""

import gc
import os
from collections.abc import Mapping
from typing import Any

from torch import nn
from typing_extensions import TypeVar

from .._classes import ProcessGroup
from .._errors import invalid
from ..nn.cuts import Place
from . import pretrained
from .checkpoints import Checkpoint, empty_model
from .files import locate
from .merging import merge
from .plans import Plan, proved
from .state import ShardState
from .weights import with_parts

__all__ = ["Plan", "merge", "plan", "shard"]

Model = TypeVar("Model", bound=nn.Module, default=Any)
Source = str | os.PathLike[str]
Styles = Mapping[str, Any] | str | None


def plan(model: nn.Module | Source, size: int, plan: Styles = None, *, example: Any = None) -> Plan:
    """How `shard` would split the model among `size` ranks. It prints as a table."""
    if not isinstance(model, nn.Module):
        model = empty_model(locate(model, with_weights=False))
    return proved(model, size, plan, example)


def shard(
    model: Model | Source,
    rank: int,
    size: int,
    group: "str | ProcessGroup" = "tp",
    plan: Styles = None,
    *,
    weights: Source | None = None,
    example: Any = None,
) -> Model:
    """A copy of `model` with this rank's part of each split layer. It needs no live group.

    `model` is a module, or the name or folder of a transformers model. `plan` gives styles by layer
    name, as in `{"layers.*.up": "colwise"}`; by default one is found. Either way it is proved by
    running the model, on `example` if that is given: a tensor, a tuple of arguments or a dict of
    keywords. With `weights`, a safetensors file, a folder or a name, the values come from there, so
    `model` may be on the meta device.
    """
    place = Place(group if isinstance(group, str) else group.name(), rank, size)
    place.handle()  # It checks the place.
    whole: Any = model
    if isinstance(model, (str, os.PathLike)):
        folder = locate(model, with_weights=weights is None)
        whole, weights = empty_model(folder), folder if weights is None else weights
    elif not isinstance(model, nn.Module):
        raise invalid(f"shard takes a module, a name or a folder, not a {type(model).__name__}")
    checkpoint = None if weights is None else Checkpoint(locate(weights), whole)
    whole = checkpoint.model if checkpoint else whole
    plan = proved(whole, size, plan, example)
    plan.warn()
    if checkpoint:
        gc.collect()  # The proof's copies of the model have cycles, and their memory is needed.
    result, origin = with_parts(whole, plan.cuts, rank, checkpoint)
    pretrained.adapt(result, ShardState(result, plan, place, origin))
    return result
