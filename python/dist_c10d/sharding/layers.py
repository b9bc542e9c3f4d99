"""The layers that only `shard` makes, and how a plan's styles are put into a model."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from inspect import Parameter, signature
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
from . import styles as s
from .splits import Split, cuts_of, styles_of
from .tensors import join, own_tensors, python_modules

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


def _share_outputs(self, _input: tuple[Tensor], output: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
    return self.shared(output)


class SummedGradient(nn.Module):
    """Parametrizes a whole parameter that sees only this rank's part of the features."""

    def __init__(self, group: ProcessGroup, is_left_out: bool = False) -> None:
        super().__init__()
        self.group, self.is_left_out = group, is_left_out

    def forward(self, parameter: Tensor) -> Tensor:
        parameter = functional.copy_to_group(parameter, self.group)
        return parameter * 0 if self.is_left_out else parameter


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


def _takes_one_tensor(layer: nn.Module) -> bool:
    """A subclass that gives positions may take a length, or more arguments."""
    kinds = [each.annotation for each in signature(layer.forward).parameters.values()]
    return len(kinds) == 1 and (kinds[0] is Parameter.empty or "Tensor" in str(kinds[0]))


def _compare_tokens(self, input: tuple[Tensor]) -> tuple[Tensor]:  # type: ignore[no-untyped-def]
    """Ranks that sample or shuffle by themselves would have their tokens mixed in every sum."""
    if len(input) == 0 or not isinstance(input[0], Tensor):
        return input
    if input[0].dtype not in [torch.int64, torch.int32]:
        return input
    everyone = functional.all_gather(input[0].reshape(1, -1), 0, self.token_group)
    differs = (everyone != everyone[0]).any(1)
    if not _is_readable(differs):  # An index that is out of range raises there too.
        return (input[0].masked_fill(differs.any(), 1 << 30),)
    if differs.any():
        raise torch.distributed.DistError(
            f"[dist_c10d:Mismatch] group rank {int(differs.int().argmax())} gave its shard other "
            "tokens than group rank 0 did. Load or sample them on one rank, and broadcast them"
        )
    return input


def _is_readable(x: Tensor) -> bool:
    """Reading would wait for a GPU, and a graph or `vmap` cannot branch on a value."""
    is_plain = True
    if not torch.jit.is_scripting():
        is_recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()
        is_plain = not is_recorded and type(x) is Tensor and torch.func.debug_unwrap(x) is x
    return is_plain and x.is_cpu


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


def apply(
    model: nn.Module, splits: Sequence[Split], place: Place, group: ProcessGroup
) -> dict[nn.Module, Parts]:
    """Turns a model whose tensors are already this rank's parts into a shard."""
    modules, rank = python_modules(model), place.rank
    cuts, styles = cuts_of(splits), styles_of(splits)
    shared = {name: cut for split in splits for name, cut in split.shared.items()}
    for name, layer in modules.items() if splits else ():
        vars(layer).update({key: off for key, off in FUSED_PATHS.items() if key in vars(layer)})
        if isinstance(layer, nn.Embedding) and _takes_one_tensor(layer):
            layer.token_group = group  # type: ignore[assignment]
            layer.register_forward_pre_hook(_compare_tokens)
        if name in shared:
            layer.shared = SharedRows(shared[name], rank, group, is_whole=True)
            layer.register_forward_hook(_share_outputs)
        elif name in styles:
            cut = next(filter(None, (cuts.get(join(name, key)) for key in own_tensors(layer))))
            _split_layer(layer, styles[name], cut, rank, group)

    for name, key, values in dict.fromkeys(e for each in splits for e in each.trials[each.trial]):
        if isinstance(values, Cut):
            modules[name].shard_group = group
            hook = partial(_cut_argument, key, values, rank)
            modules[name].register_forward_pre_hook(hook, with_kwargs=True)
        else:
            setattr(modules[name], str(key), values[rank])

    held: dict[nn.Module, dict[str, Cut | None]] = defaultdict(dict)
    for name in dict.fromkeys([*cuts, *(name for name in styles if name not in modules)]):
        owner, _, key = name.rpartition(".")
        layer = modules[owner]
        part = held[layer][key] = cuts.get(name)
        is_parameter = key in dict(layer.named_parameters(recurse=False))
        # The checks that `unsafe` skips would make a call, and there is no group yet.
        register = partial(parametrize.register_parametrization, layer, key, unsafe=True)
        if part is None:
            register(SummedGradient(group, styles[name] == s.ADDED_ONCE and rank > 0))
        elif part.is_shared and is_parameter and type(layer) is not SharedHeadLinear:
            register(SharedRows(part, rank, group))
    return {layer: Parts(layer, tensors, place) for layer, tensors in held.items()}


def _split_layer(layer: Any, style: str, cut: Cut, rank: int, group: ProcessGroup) -> None:
    kind: Any = type(layer)
    if kind in (nn.Linear, nn.Embedding):
        layer.__class__ = {
            s.COLUMNS: SharedHeadLinear if cut.is_shared else tp.ColumnParallelLinear,
            s.GATHER: tp.VocabParallelHead,
            s.VOCABULARY: tp.VocabParallelEmbedding,
        }.get(style, tp.RowParallelLinear)
        layer.hold(layer, cut, rank, group)
        if style in (s.ROWS, s.SPLIT_INPUT):
            layer.split_input = style == s.SPLIT_INPUT
        elif cut.is_shared:
            layer.shared = SharedRows(cut, rank, group)
    elif style == s.VOCABULARY:
        layer.__class__, layer.shard_group = _split_embedding(kind), group
        layer.lookup = cut.runs[rank][0][0], cut.whole, tp.padding_row(layer, cut, rank)
    else:
        layer.forward, layer.shard_group = partial(_own_forward, layer, style, cut.sizes), group
