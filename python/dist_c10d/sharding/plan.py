"""Plans, in the words of transformers' `tp_plan`, and which layer gets which style."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from torch import nn
from torch.distributed import DistError

from ..nn.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    SplitLayer,
    VocabParallelEmbedding,
    VocabParallelHead,
    invalid,
)


class Split(NamedTuple):
    takes: type[nn.Module]
    makes: Callable[..., SplitLayer]


SPLITS = {
    "colwise": Split(nn.Linear, ColumnParallelLinear),
    "rowwise": Split(nn.Linear, RowParallelLinear),
    "colwise_gather_output": Split(nn.Linear, VocabParallelHead),
    "rowwise_split_input": Split(nn.Linear, partial(RowParallelLinear, split_input=True)),
    "embedding_rowwise": Split(nn.Embedding, VocabParallelEmbedding),
}
WHOLE, SUMMED = "replicate", "replicated_with_grad_allreduce"
STYLES = [*SPLITS, WHOLE, SUMMED]
ALIASES = {
    "colwise_rep": "colwise_gather_output",
    "rowwise_rep": "rowwise_split_input",
    "unit_colwise": "colwise",
    "unit_rowwise": "rowwise",
}


def cannot_split(name: str, reason: str) -> DistError:
    return invalid(f'cannot shard "{name}": {reason}')


def styles_by_layer(model: nn.Module, plan: Mapping[str, str] | None) -> dict[str, str]:
    """Where several rules match a layer, the last one holds."""
    declared = getattr(model, "tp_plan", None) or {}
    if plan is None and not declared:
        raise invalid(f"{type(model).__name__} declares no tensor-parallel plan, so pass `plan`")
    layers = dict(model.named_modules(remove_duplicate=False))
    names = [*layers, *dict(model.named_parameters(remove_duplicate=False))]
    styles: dict[str, str] = {}
    for pattern, style in (declared if plan is None else plan).items():
        matches = [name for name in names if _matches(name, pattern)]
        # A declared plan also covers layers that only some configurations have.
        if not matches and pattern not in declared:
            raise invalid(f'the plan\'s "{pattern}" matches no layer of {type(model).__name__}')
        styles |= dict.fromkeys(matches, ALIASES.get(style, style))
    if plan is None:
        styles |= dict.fromkeys(_holders_of_custom_embeddings(layers), WHOLE)
    for name, style in styles.items():
        _check(name, layers.get(name), style)
    return styles


def _matches(name: str, pattern: str) -> bool:
    words, patterns = name.split("."), pattern.split(".")
    return bool(name) and len(words) == len(patterns) and all(map(fnmatchcase, words, patterns))


def _holders_of_custom_embeddings(layers: Mapping[str, nn.Module]) -> list[str]:
    """Such as Gemma's, which scales its vectors, and the head that is tied to it."""
    custom = {
        layer.weight
        for layer in layers.values()
        if isinstance(layer, nn.Embedding) and type(layer) is not nn.Embedding
    }
    return [name for name, layer in layers.items() if custom & set(layer.parameters(recurse=False))]


def _check(name: str, layer: nn.Module | None, style: str) -> None:
    if style not in STYLES:
        raise cannot_split(name, f'its style "{style}" is none of {", ".join(STYLES)}')
    if layer is None and style != WHOLE:
        raise cannot_split(name, f'"{style}" is for layers, and this is a parameter')
    if layer is None or style not in SPLITS:
        return
    # The layer is replaced, so whatever a subclass or a hook adds would be lost.
    if type(layer) is not (plain := SPLITS[style].takes):
        kind = type(layer).__name__
        raise cannot_split(name, f'"{style}" is for a plain {plain.__name__}, not a {kind}')
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        raise cannot_split(name, "it has hooks; add them to the shard instead")
