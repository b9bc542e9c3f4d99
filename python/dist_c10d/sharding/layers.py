"""The layers that only `shard` makes, and how a plan's styles are put into a model."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import handle_torch_function, has_torch_function_unary

from .. import functional
from .._classes import ProcessGroup
from ..nn import tensor_parallel as tp
from ..nn.cuts import Cut, Place
from ..nn.parts import Parts
from . import splits as s
from .tensors import join, python_modules

# With no gradient to compute, torch's Transformer layers would give the weights to one kernel.
FUSED_PATHS = {"activation_relu_or_gelu": 0, "use_nested_tensor": False}


def sum_shared(
    x: Tensor, dim: int, runs: list[tuple[int, int, int]], count: int, group: ProcessGroup
) -> Tensor:
    """The identity. Backward sums some rows in a pool of `count`, with those of other ranks.

    Each run is a start in `x`, a start in the pool, and a length.
    """
    if not torch.jit.is_scripting() and has_torch_function_unary(x):
        return handle_torch_function(sum_shared, (x,), x, dim, runs, count, group)
    if not (torch.jit.is_tracing() or (x.requires_grad and torch.is_grad_enabled())):
        return x
    ours = torch.cat([torch.arange(row, row + n, device=x.device) for row, _, n in runs])
    slots = torch.cat([torch.arange(slot, slot + n, device=x.device) for _, slot, n in runs])
    shape = list(x.shape)
    shape[dim] = count
    pool = x.new_zeros(shape).index_copy(dim, slots, x.index_select(dim, ours))
    return x.index_copy(dim, ours, functional.copy_to_group(pool, group).index_select(dim, slots))


class SharedRows(nn.Module):
    """Gives the whole gradient to what several ranks hold, such as one head of keys."""

    def __init__(self, cut: Cut, rank: int, group: ProcessGroup, is_whole: bool = False) -> None:
        super().__init__()
        chunks = [[c for c in cut.chunks(r) if len(c.holders) > 1] for r in range(len(cut.runs))]
        lengths = {chunk.start: chunk.length for each in chunks for chunk in each}
        slots = dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False))
        runs = [
            (c.start if is_whole else c.local_start, slots[c.start], c.length) for c in chunks[rank]
        ]
        self.runs = runs or [(0, 0, 0)]  # A rank that shares nothing still takes part in the sum.
        self.dim, self.count, self.group = cut.dim, sum(lengths.values()), group

    def forward(self, x: Tensor) -> Tensor:
        return sum_shared(x, self.dim, self.runs, self.count, self.group)


class SharedHeadLinear(tp.ColumnParallelLinear):
    """Some of its rows are on other ranks too."""

    if TYPE_CHECKING:  # TorchScript would refuse the annotation.
        shared: SharedRows

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.shared(self.weight), self.bias
        bias = bias if bias is None else self.shared(bias)
        return F.linear(functional.copy_to_group(x, self.group), weight, bias)


class SharedOutputLinear(nn.Linear):
    """A whole layer, some of whose outputs every rank uses for its own heads."""

    if TYPE_CHECKING:
        shared: SharedRows

    def forward(self, input: Tensor) -> Tensor:
        return self.shared(F.linear(input, self.weight, self.bias))


class SummedGradient(nn.Module):
    """Parametrizes a whole parameter that sees only this rank's part of the features."""

    def __init__(self, group: ProcessGroup, is_left_out: bool = False) -> None:
        super().__init__()
        self.group, self.is_left_out = group, is_left_out

    def forward(self, parameter: Tensor) -> Tensor:
        parameter = functional.copy_to_group(parameter, self.group)
        return parameter * 0 if self.is_left_out else parameter


class ShardDropout(nn.Dropout):
    """On whole features, all ranks use rank 0's mask. On split ones, each uses its part of one."""

    def __init__(self, dropout: nn.Dropout, share: Cut | None, rank: int, group: ProcessGroup):
        super().__init__(dropout.p, dropout.inplace)
        self.group, self.training = group, dropout.training
        self.start, self.stop = share.runs[rank][0] if share else (0, 0)
        self.whole = share.whole if share else 0

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        if self.whole == 0:
            kept = torch.rand(input.shape, device=input.device) >= self.p
            kept = functional.broadcast(kept, group=self.group, group_src=0)
        else:
            # Every rank draws as many numbers, so generators that were in step stay so.
            rows = (input.numel() + self.stop - self.start - 1) // (self.stop - self.start)
            draws = torch.rand([rows, self.whole], device=input.device)[:, self.start : self.stop]
            kept = (draws >= self.p).flatten()[: input.numel()].view(input.shape)
        scaled = kept.to(input.dtype) * (1 / (1 - self.p) if self.p < 1 else 0.0)
        return input.mul_(scaled) if self.inplace else input * scaled


class SplitLookup(nn.Embedding):
    """Goes between a subclass of Embedding and Embedding, so the subclass's code still runs."""

    lookup: tuple[int, int, int | None]
    shard_group: ProcessGroup

    def forward(self, input: Tensor) -> Tensor:
        return tp.look_up(input, self.weight, *self.lookup, self.sparse, self.shard_group)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return _new_split_embedding, (type(self).__bases__[0],), self.__getstate__()


@functools.cache
def _split_embedding(kind: type) -> type:
    return type(f"Split{kind.__name__}", (kind, SplitLookup), {})


def _new_split_embedding(kind: type) -> object:
    return object.__new__(_split_embedding(kind))


def _own_forward(layer: Any, style: str, sizes: list[int], *args: Any, **kwargs: Any) -> Tensor:
    """For a layer that keeps its own code, such as a stack of experts, and has smaller weights."""
    group = layer.shard_group

    def entered(x: Any) -> Any:
        is_features = isinstance(x, Tensor) and x.is_floating_point() and style != s.ROWS
        return functional.copy_to_group(x, group) if is_features else x

    kwargs = {key: entered(value) for key, value in kwargs.items()}
    y = type(layer).forward(layer, *map(entered, args), **kwargs)
    if style == s.GATHER:
        return functional.gather_from_group(y, -1, group, sizes)
    return y if style == s.COLUMNS else functional.reduce_from_group(y, group)


def _cut_argument(key: Any, cut: Cut, rank: int, module: Any, args: Any, kwargs: Any) -> Any:
    """Heads may share the dimension with the batch."""
    args, kwargs = list(args), dict(kwargs)
    holder: Any = args if isinstance(key, int) else kwargs
    if (x := {**dict(enumerate(args)), **kwargs}.get(key)) is not None:
        x = functional.copy_to_group(x, module.shard_group) if x.requires_grad else x
        x = cut._replace(dim=cut.dim + 1).take(x.unflatten(cut.dim, (-1, cut.whole)), rank)
        holder[key] = x.flatten(cut.dim, cut.dim + 1)
    return tuple(args), kwargs


def apply(model: nn.Module, splits: Sequence[s.Split], place: Place, group: ProcessGroup) -> None:
    """Turns a model whose tensors are already this rank's parts into a shard."""
    modules = python_modules(model)
    rank, cuts = place.rank, s.cuts_of(splits)
    shared = {name: cut for split in splits for name, cut in split.shared.items()}
    styles = {name: style for split in splits for name, style in split.styles.items()}
    new: dict[nn.Module, nn.Module] = {}
    for name, layer in modules.items():
        style = styles.get(name)
        if name in shared:
            layer.__class__ = SharedOutputLinear
            layer.shared = SharedRows(shared[name], rank, group, is_whole=True)
        elif style is not None:
            cut = next(
                cuts[key] for key in (join(name, k) for k in layer._parameters) if key in cuts
            )
            new[layer] = _split_layer(layer, style, cut, rank, group)
    _replace(model, new)
    modules = python_modules(model)
    for module in modules.values() if splits else ():
        vars(module).update({key: off for key, off in FUSED_PATHS.items() if key in vars(module)})

    for name, key, values in dict.fromkeys(edit for split in splits for edit in split.edits):
        if isinstance(values, Cut):
            modules[name].shard_group = group
            hook = partial(_cut_argument, key, values, rank)
            modules[name].register_forward_pre_hook(hook, with_kwargs=True)
        else:
            setattr(modules[name], str(key), values[rank])

    held: dict[str, dict[str, Cut | None]] = defaultdict(dict)
    for name in dict.fromkeys([*cuts, *(name for name in styles if name not in modules)]):
        owner, _, key = name.rpartition(".")
        layer, part = modules[owner], cuts.get(name)
        held[owner][key] = part
        # The checks that `unsafe` skips would make a call, and there is no group yet.
        register = partial(parametrize.register_parametrization, layer, key, unsafe=True)
        if part is None:
            register(SummedGradient(group, styles[name] == s.ADDED_ONCE and rank > 0))
        elif part.is_shared and key in layer._parameters and not isinstance(layer, tp.SplitLayer):
            register(SharedRows(part, rank, group))
    for owner, tensors in held.items():
        Parts(tensors, place).attach(modules[owner])


def replace_dropouts(
    model: nn.Module, shares: Mapping[str, Cut | None], rank: int, group: ProcessGroup
) -> None:
    old = {each: shares[name] for name, each in python_modules(model).items() if name in shares}
    _replace(model, {each: ShardDropout(each, share, rank, group) for each, share in old.items()})


def _replace(model: nn.Module, new: Mapping[nn.Module, nn.Module]) -> None:
    for parent in python_modules(model).values():
        parent._modules.update({k: new[v] for k, v in parent._modules.items() if v in new})


def _split_layer(layer: Any, style: str, cut: Cut, rank: int, group: ProcessGroup) -> nn.Module:
    if type(layer) not in (nn.Linear, nn.Embedding):
        layer.shard_group = group
        if style == s.VOCABULARY:
            layer.lookup = cut.runs[rank][0][0], cut.whole, tp.padding_row(layer, cut, rank)
            layer.__class__ = _split_embedding(layer.__class__)
        else:
            layer.forward = partial(_own_forward, layer, style, cut.sizes)
        return layer
    kinds: dict[str, Any] = {
        s.COLUMNS: SharedHeadLinear if cut.is_shared else tp.ColumnParallelLinear,
        s.GATHER: tp.VocabParallelHead,
        s.VOCABULARY: tp.VocabParallelEmbedding,
    }
    result = object.__new__(kinds.get(style, tp.RowParallelLinear))
    result.take_over(layer, cut, rank, group)
    if isinstance(result, tp.RowParallelLinear):
        result.split_input = style == s.SPLIT_INPUT
    elif cut.is_shared:
        result.shared = SharedRows(cut, rank, group)
    return result
