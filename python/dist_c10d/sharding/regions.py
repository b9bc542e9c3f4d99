"""Finds the features that can stay split between layers: heads, or an MLP's hidden features.

Each rank is dealt some input features of a region's last layer. It gets what those depend on.
"""

import math
from bisect import bisect_left
from collections.abc import Set
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..nn.cuts import Cut, split_evenly
from .inspection import names_used_by
from .sketch import noise
from .splits import Edit, Split
from .styles import ADDED_ONCE, BY_HEAD, COLUMNS, EXPERTS, ROWS, SUMMED
from .tensors import is_within, join, parent_of, pattern_of
from .trace import Source, Trace

# Attributes that are known to count heads. Any other changes only if the proof needs it to.
HEAD_COUNTS = ("num_heads", "num_attention_heads", "num_key_value_heads", "num_key_value_groups")

Sources = dict[Source, list[Tensor]]
Needs = dict[tuple[int, int], Tensor]
"""By a source's position and a dimension of it: which places are needed."""


class Deal(NamedTuple):
    share: Cut
    head: int
    """The features in one head, or 0 if there are no heads."""
    group: int
    """The features in the heads that share their keys and values."""
    needs: Needs
    """With a row for each rank."""


class Inseparable(Exception):
    """Says why a layer's input cannot stay split."""


class Regions:
    def __init__(self, trace: Trace, size: int) -> None:
        self.trace, self.size = trace, size
        self._known: dict[object, Deal | Inseparable] = {}

    def ending_in(self, name: str, taken: Set[str]) -> Split:
        """`name` is the last layer's weight. The weights in `taken` end other regions."""
        trace, found = self.trace, self.trace.sources_of(self.trace.inputs[name])
        # Repeated blocks list theirs in the same order, with the products first.
        order = sorted(found, key=lambda s: (s.kind != "product", pattern_of(s.name), str(s)))
        sources = {source: found[source] for source in order}
        products = [source.name for source in sources if source.kind == "product"]
        if not products or not taken.isdisjoint(products) or name in products:
            raise Inseparable("its input does not come from colwise layers alone")
        if len(trace.names[name]) > 1 or name in trace.stray:
            raise Inseparable("other modules use its weight")
        ((layer, (axis, _)),) = trace.axes[name].items()
        if layer in trace.clamping:
            raise Inseparable("the sum over its input features is not simply its output")
        settings = vars(trace.modules[parent_of(layer)])
        kind = (
            *((pattern_of(each), trace.tensors[each].shape) for each in [name, *products]),
            *(source._replace(name=pattern_of(source.name)) for source in sources),
            *map(settings.get, HEAD_COUNTS),
        )
        if kind not in self._known:
            try:
                self._known[kind] = self._deal(name, sources)
            except Inseparable as reason:
                self._known[kind] = reason
        if isinstance(deal := self._known[kind], Inseparable):
            raise deal
        cuts = {name: deal.share._replace(dim=axis)}
        split = Split(layer, layer, {layer: ROWS}, cuts, deal.share, has_heads=deal.head > 0)
        for position, source in enumerate(sources):
            needs = {dim: masks for (i, dim), masks in deal.needs.items() if i == position}
            if source.kind == "dropout":
                split.dropouts[source.name] = len(sources[source])
            else:
                self._add(split, source, needs)
        blocks = (_ancestor(parent_of(each), layer) for each in products if each in cuts)
        split.block = max(blocks, key=len)
        self._add_edits(split, deal)
        # Any other layer keeps its own code, and what that gives is summed.
        if type(last := trace.modules[layer]) is not nn.Linear:
            for key, _ in last.named_parameters(prefix=layer):
                if key not in cuts:
                    split.styles.setdefault(key, ADDED_ONCE if key.endswith("bias") else SUMMED)
        return split

    def _deal(self, name: str, sources: Sources) -> Deal:
        inputs = self.trace.inputs[name]
        width = inputs[0].size(-1)
        products = {source: each for source, each in sources.items() if source.kind == "product"}
        first = _needed(inputs, 0, 1, products)

        def in_common(start: int) -> int:
            """How much the first feature and those from `start` on both need."""
            rest = _needed(inputs, start, width, products)
            return sum(int((first[key] & rest[key]).sum()) for key in first)

        steps = [step for step in range(1, width) if width % step == 0] or [1]
        most, least = in_common(1), in_common(steps[-1])
        group = head = 1
        if most > least:
            group = steps[bisect_left(steps, True, key=lambda step: in_common(step) == least)]
            head = steps[bisect_left(steps, True, key=lambda step: in_common(step) < most)]
        elif self.trace.tensors[name].dim() > 2:
            # A grouped product needs rows that are a multiple of 16 bytes long.
            group = head = math.gcd(width, 8 if width >= 8 * self.size else 4)
        if self.size > width // head:
            what = "heads" if most > least else "features"
            raise Inseparable(f"its {what} allow at most {width // head} ranks, not {self.size}")
        if width // group >= self.size:
            sizes = [group * count for count in split_evenly(width // group, self.size)]
        else:  # Several ranks hold each key-value head, and split its queries.
            holders = split_evenly(self.size, width // group)
            sizes = [head * n for count in holders for n in split_evenly(group // head, count)]
        share = Cut.of_sizes(0, sizes)
        by_rank = [_needed(inputs, *runs[0], sources) for runs in share.runs]
        needs = {key: torch.stack([each[key] for each in by_rank]) for key in by_rank[0]}
        if not any(_differ(masks) for (i, _), masks in needs.items() if i < len(products)):
            raise Inseparable("each of its input features depends on all features before it")
        return Deal(share, head if most > least else 0, group, needs)

    def _add(self, split: Split, source: Source, needs: dict[int, Tensor]) -> None:
        trace, name, layer = self.trace, source.name, parent_of(source.name)
        dim = next((dim for dim, masks in needs.items() if _differ(masks)), None)
        if source.kind == "argument":
            if dim is not None and source.key is not None:
                split.options.append((name, source.key, Cut.of_masks(dim, _period(needs[dim]))))
        elif source.kind == "product" and not any(masks.any() for masks in needs.values()):
            pass
        elif source.kind == "product" and dim is None:
            if type(trace.modules[layer]) is not nn.Linear:
                raise Inseparable(f'all its input features depend on "{layer}"')
            split.styles[layer] = SUMMED
            split.shared[layer] = Cut.of_masks(-1, *needs.values())
        elif source.kind == "product":
            assert dim is not None
            if name in trace.stray or len(trace.names[name]) > 1 or not needs[dim].any(0).all():
                raise Inseparable(f'"{layer}" has other uses too')
            split.cuts[name] = cut = Cut.of_masks(dim, needs[dim])
            if isinstance(trace.modules[layer], nn.Embedding):
                split.styles[name] = BY_HEAD
                return
            split.styles[layer] = EXPERTS if layer == split.name else COLUMNS
            # A bias goes with its weight, though its gradient may be zero, as that of keys is.
            for bias in (join(layer, "bias"), f"{name}_bias"):
                if bias in trace.tensors:
                    split.cuts[bias] = cut._replace(dim=trace.tensors[bias].dim() - 1)
        elif name in split.cuts:
            pass
        elif dim is not None:
            if not needs[dim].any(0).all():
                raise Inseparable(f'only some of "{name}" is used')
            split.cuts[name], split.styles[name] = Cut.of_masks(dim, needs[dim]), BY_HEAD
        elif isinstance(trace.tensors[name], nn.Parameter):
            split.styles[name] = SUMMED

    def _add_edits(self, split: Split, deal: Deal) -> None:
        share, head, group, _ = deal
        values = [(cut.whole, cut.sizes) for cut in split.cuts.values()]
        if head:
            heads = [size // head for size in share.sizes]
            groups = [(stop - 1) // group - start // group + 1 for ((start, stop),) in share.runs]
            values[:0] = [
                (share.whole // head, heads),
                (share.whole // group, groups),
                (group // head, [n // m for n, m in zip(heads, groups, strict=True)]),
                (share.whole // group * head, [n * head for n in groups]),
            ]
        for edit in attribute_edits(self.trace, split.block, values):
            if not head or edit[1] not in HEAD_COUNTS:
                split.options.append(edit)
            elif all(edit[:2] != other[:2] for other in split.edits):
                split.edits.append(edit)


def attribute_edits(trace: Trace, block: str, values: list[tuple[int, list[int]]]) -> list[Edit]:
    """For attributes that the block's code reads, and whose value is one that a split changes."""
    modules = dict(trace.modules[block].named_modules(prefix=block))
    read = {*HEAD_COUNTS}.union(*map(names_used_by, {*map(type, modules.values())}))
    edits: dict[Edit, None] = {}
    for name, module in modules.items():
        for word, value in vars(module).items():
            if type(value) is int and word in read and type(module) is not nn.Linear:
                # Where there are as many groups as heads in each, this one counts the latter.
                for whole, parts in values[2::-2] if word == HEAD_COUNTS[-1] else values:
                    if value == whole and (word in HEAD_COUNTS or {*parts} != {whole}):
                        edits[name, word, tuple(parts)] = None
    return list(edits)


def _needed(inputs: list[Tensor], start: int, stop: int, sources: Sources) -> Needs:
    """What the features from `start` to `stop` of the inputs depend on."""
    weights = [torch.zeros_like(x) for x in inputs]
    for weight in weights:
        weight[..., start:stop] = noise("needs", *weight[..., start:stop].shape)
    uses = [
        (i, s, leaf) for i, s in enumerate(sources) if s.kind != "dropout" for leaf in sources[s]
    ]
    try:
        gradients = torch.autograd.grad(
            inputs, [leaf for *_, leaf in uses], weights, retain_graph=True, materialize_grads=True
        )
    except RuntimeError as error:
        raise Inseparable(f"its input has no gradient: {error}") from None
    needs: Needs = {}
    for (position, source, _), gradient in zip(uses, gradients, strict=True):
        is_needed = torch.atleast_1d(gradient != 0)
        dims = {dim: dim for dim in range(is_needed.dim())}
        if source.kind != "argument" and source.key is not None:
            dims = {int(source.key): -1 if source.kind == "product" else 0}
        for dim, own in dims.items():
            mask = is_needed.movedim(own, 0).reshape(is_needed.size(own), -1).any(1)
            needs[position, dim] = mask | needs.get((position, dim), False)
    return needs


def _differ(masks: Tensor) -> bool:
    return bool((masks != masks[0]).any())


def _period(masks: Tensor) -> Tensor:
    """The masks for one item of a batch, where items and heads share a dimension."""
    size, length = masks.shape
    splits = (masks.view(size, -1, n) for n in range(1, length + 1) if length % n == 0)
    return next(each[:, 0] for each in splits if (each == each[:, :1]).all())


def _ancestor(first: str, second: str) -> str:
    while not is_within(second, first):
        first = parent_of(first)
    return first
