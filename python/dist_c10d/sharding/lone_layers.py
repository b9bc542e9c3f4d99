"""Splits layers that take and give whole features, and so need nothing of the code around them."""

from collections import Counter

from torch import nn

from ..nn.cuts import Cut, split_evenly
from .regions import Inseparable, attribute_edits
from .rules import Rules
from .splits import GATHER, ROWS, SPLIT_INPUT, SUMMED, VOCABULARY, WHOLE, Split, pattern_of
from .tensors import cannot_split
from .trace import Trace

# Each such layer costs a call. Those of one kind must be this much of the model to be worth that.
LEAST_FRACTION = 0.01


def split_alone(trace: Trace, rules: Rules, size: int, taken: set[str]) -> list[Split]:
    """For every matrix that is not `taken`, if the rules name its layer or it is large."""
    elements = Counter[str]()
    for name, tensor in trace.tensors.items():
        elements[pattern_of(name)] += tensor.numel() * isinstance(tensor, nn.Parameter)
    used, least = {*map(pattern_of, trace.weights)}, LEAST_FRACTION * elements.total()
    splits: list[Split] = []
    for name, tensor in trace.tensors.items():
        layers = trace.holders(name)
        if tensor.dim() != 2 or not isinstance(tensor, nn.Parameter) or taken & {name, *layers}:
            continue
        is_named = any(layer in rules.styles for layer in layers)
        wanted = [layer for layer in layers if rules.of(layer) not in (None, WHOLE, SUMMED)]
        is_large = pattern_of(name) in used and elements[pattern_of(name)] >= least
        if not wanted or not (is_named or is_large):
            continue
        try:
            tied = [_split(trace, rules.of(layer), size, layer, name) for layer in wanted]
            if wanted != layers or len({split.cuts[name] for split in tied}) > 1:
                other = next(layer for layer in layers if layer != wanted[0])
                raise Inseparable(f'its weight is tied to "{other}", which is split differently')
            splits += tied
        except Inseparable as reason:
            if any(map(rules.insists_on, wanted)):
                raise cannot_split(wanted[0], str(reason)) from None
    return splits


def _split(trace: Trace, rule: str | None, size: int, layer: str, weight: str) -> Split:
    module = trace.modules[layer]
    if obstacle := trace.obstacle(layer, weight):
        raise Inseparable(obstacle)
    if isinstance(module, nn.Embedding):
        if module.max_norm is not None or module.scale_grad_by_freq:
            raise Inseparable("an embedding with max_norm or scale_grad_by_freq cannot be split")
        style, dim = VOCABULARY, 0
    elif type(module) is nn.Linear:
        style, dim = (SPLIT_INPUT, 1) if rule in (ROWS, SPLIT_INPUT) else (GATHER, 0)
    else:
        style, (_, dim) = GATHER, next(iter(trace.weights[weight].axes.values()))
    whole = trace.tensors[weight].size(dim)
    if whole < size:
        raise Inseparable(f"{whole} features cannot be split among {size} ranks")
    cut = Cut.of_sizes(dim, split_evenly(whole, size))
    split = Split(layer, layer, {layer: style}, {weight: cut})
    if style == GATHER:
        split.options = attribute_edits(trace, layer, [(whole, cut.sizes)])
        if (bias := module._parameters.get("bias")) is not None:
            split.cuts[trace.first_names[bias]] = cut._replace(dim=0)
    return split
