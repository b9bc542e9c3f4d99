"""Turns a model into one rank's tensor-parallel shard."""

import copy
import os
from collections.abc import Mapping
from typing import TypeVar

from torch import nn

from ..nn.tensor_parallel import check_place
from .blocks import Place, split_blocks, sum_gradients
from .plan import styles_by_layer
from .weights import fill, meta_twins

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    rank: int,
    size: int,
    group: str = "tp",
    plan: Mapping[str, str] | None = None,
    *,
    weights: str | os.PathLike[str] | None = None,
) -> Model:
    """A copy of `model` with this rank's part of each layer in `plan`. It needs no live group.

    `plan` gives styles by layer name, as in `{"layers.*.up": "colwise"}`; the default is the plan
    that a transformers model declares. With `weights`, a safetensors file or a folder of them, the
    values come from there, so `model` may be on the meta device.
    """
    check_place(rank, size)
    place, styles = Place(rank, size, group), styles_by_layer(model, plan)
    # Splitting a copy that has no data leaves only this rank's parts to be copied or read.
    result = copy.deepcopy(model, meta_twins(model))
    split_blocks(result, styles, place)
    fill(result, model, weights)
    sum_gradients(result, styles, place)
    return result
