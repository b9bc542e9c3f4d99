"""Replaces the layers of a plan. Those of one parent, a block, are split at the same places."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import DistError
from torch.nn.utils import parametrize

from .. import functional
from .._classes import ProcessGroup
from ..nn.tensor_parallel import ColumnParallelLinear, split_evenly
from .plan import SPLITS, SUMMED, WHOLE, cannot_split

# The attributes in which attention modules describe their heads.
HEAD_SIZES = ("head_dim", "head_size")
HEAD_COUNTS = ("num_heads", "num_attention_heads", "num_key_value_heads")
QUERIES_PER_KEY = "num_key_value_groups"


class Place(NamedTuple):
    rank: int
    size: int
    group: str

    def handle(self) -> ProcessGroup:
        return ProcessGroup(self.group, self.rank, self.size)


class SharedHead(ColumnParallelLinear):
    """The projection of one key or value head, which `holders` ranks have for their queries."""

    def __init__(self, linear: nn.Linear, place: Place, head: int, holders: list[int]) -> None:
        super().__init__(linear, head, len(holders))
        self.group, self.holders = place.handle(), holders[head]

    def forward(self, x: Tensor) -> Tensor:
        # Each holder gets the head's whole gradient, so it passes only its share of that on to x.
        x = torch.lerp(x.detach(), functional.copy_to_group(x, self.group), 1 / self.holders)
        in_place = F.pad(F.linear(x, self.weight, self.bias), [self.start, self.whole - self.stop])
        return functional.copy_to_group(in_place, self.group)[..., self.start : self.stop]


class SummedGradient(nn.Module):
    """Parametrizes a whole parameter that sees only this rank's part of the features."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.group = place.handle()

    def forward(self, parameter: Tensor) -> Tensor:
        return functional.copy_to_group(parameter, self.group)


class Block(NamedTuple):
    name: str
    module: nn.Module
    styles: dict[str, str]
    """By attribute."""

    def path_of(self, child: str) -> str:
        return f"{self.name}.{child}".lstrip(".")

    def head_size(self) -> int:
        """0 unless this is attention."""
        return next(filter(None, (getattr(self.module, word, 0) for word in HEAD_SIZES)), 0)

    def widths(self) -> dict[str, int]:
        """Of the layers between which the features stay split."""
        sides = {"colwise": "out_features", "rowwise": "in_features"}
        return {
            child: getattr(self.module.get_submodule(child), sides[style])
            for child, style in self.styles.items()
            if style in sides
        }

    def split(self, child: str, place: Place, sizes: list[int] | None = None) -> None:
        with _naming(self.path_of(child)):
            layer = SPLITS[self.styles[child]].makes(getattr(self.module, child), *place, sizes)
        setattr(self.module, child, layer)


def split_blocks(model: nn.Module, styles: Mapping[str, str], place: Place) -> None:
    for block in _blocks(model, styles):
        unsplit = [child for child, style in block.styles.items() if style in SPLITS]
        if widths := block.widths():
            _check_unplanned_parameters(block)
            if block.head_size():
                _split_attention(block, place)
                unsplit = [child for child in unsplit if child not in widths]
        for child in unsplit:
            block.split(child, place)


def sum_gradients(model: nn.Module, styles: Mapping[str, str], place: Place) -> None:
    layers = [model.get_submodule(name) for name, style in styles.items() if style == SUMMED]
    for module in dict.fromkeys(module for layer in layers for module in layer.modules()):
        for name in dict(module.named_parameters(recurse=False)):
            # The checks that `unsafe` skips would make a call, and there is no group yet.
            parametrize.register_parametrization(module, name, SummedGradient(place), unsafe=True)


def _blocks(model: nn.Module, styles: Mapping[str, str]) -> list[Block]:
    blocks: dict[nn.Module, Block] = {}
    for name, style in styles.items():
        parent, _, child = name.rpartition(".")
        module = model.get_submodule(parent)
        blocks.setdefault(module, Block(parent, module, {})).styles[child] = style
    return list(blocks.values())


@contextlib.contextmanager
def _naming(layer: str) -> Iterator[None]:
    try:
        yield
    except DistError as error:
        raise cannot_split(layer, str(error).partition("] ")[2]) from None


def _check_unplanned_parameters(block: Block) -> None:
    """One that fits split features as well as whole ones might silently get part of a gradient."""
    for name, parameter in block.module.named_parameters():
        child = name.partition(".")[0]
        if child not in block.styles and (block.head_size() or parameter.numel() == 1):
            raise cannot_split(
                block.path_of(child),
                f'it is inside a split block, but not in the plan. Make it "{WHOLE}" if it acts '
                f'on whole features, or "{SUMMED}" if it acts on split ones',
            )


def _split_attention(block: Block, place: Place) -> None:
    """Gives each rank whole key-value heads, which are those of the narrowest layer."""
    widths, head_size = block.widths(), block.head_size()
    key_heads = max(min(widths.values()) // head_size, 1)
    for child, width in widths.items():
        if width % (key_heads * head_size):
            reason = f"its {width} features do not split into whole heads of {head_size}"
            raise cannot_split(block.path_of(child), reason)
    heads = {child: width // head_size for child, width in widths.items()}

    if key_heads >= place.size:
        shares = split_evenly(key_heads, place.size)
        for child, count in heads.items():
            block.split(child, place, [share * count // key_heads * head_size for share in shares])
    else:
        _share_key_heads(block, heads, place)

    ours = {heads[child]: _width_of(getattr(block.module, child)) // head_size for child in heads}
    for word in HEAD_COUNTS:
        if (count := getattr(block.module, word, 0)) in ours:
            setattr(block.module, word, ours[count])


def _share_key_heads(block: Block, heads: Mapping[str, int], place: Place) -> None:
    """With more ranks than key-value heads, several ranks hold each, and split its queries."""
    key_heads, head_size = min(heads.values()), block.head_size()
    outputs = [heads[child] for child in heads if block.styles[child] == "rowwise"]
    query_heads = min(outputs, default=key_heads)
    if place.size > query_heads or {*heads.values()} != {key_heads, query_heads}:
        most = query_heads if place.size > query_heads else key_heads
        raise cannot_split(block.name, f"its heads allow at most {most} ranks, not {place.size}")
    holders = split_evenly(place.size, key_heads)
    head = [head for head, count in enumerate(holders) for _ in range(count)][place.rank]
    shares = [share for count in holders for share in split_evenly(query_heads // key_heads, count)]
    for child, count in heads.items():
        if count == key_heads:
            layer = SharedHead(getattr(block.module, child), place, head, holders)
            setattr(block.module, child, layer)
        else:
            block.split(child, place, [share * head_size for share in shares])
    if hasattr(block.module, QUERIES_PER_KEY):
        setattr(block.module, QUERIES_PER_KEY, shares[place.rank])


def _width_of(layer: Any) -> int:
    return layer.stop - layer.start
