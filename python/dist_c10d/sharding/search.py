"""Chooses the splits that the rules ask for or allow, until they pass the proof."""

import math
from collections import Counter

from torch import nn
from torch.distributed import DistError

from ..nn.cuts import Cut, split_evenly
from . import styles as s
from .proof import Disproved, Proof
from .regions import Inseparable, Regions, attribute_edits
from .splits import Split, cuts_of, styles_of
from .tensors import cannot_split, join, parent_of, pattern_of
from .trace import Trace

# A layer that is split alone costs a call. Its kind must be this much of the model to be worth it.
LEAST_FRACTION = 0.01
# By the style that a region needs, the rules that allow it. Tensors that go by head need no rule.
ALLOWED: dict[str, list[str | None]] = {
    s.COLUMNS: [s.COLUMNS],
    s.ROWS: [s.ROWS],
    s.EXPERTS: [],
    s.SUMMED: [s.SUMMED, s.COLUMNS, None],
}


class Search:
    def __init__(self, trace: Trace, rules: s.Rules, size: int) -> None:
        self.trace, self.rules, self.size = trace, rules, size
        self.regions = Regions(trace, size)
        self.unproved: list[str] = []
        """Layers whose features were meant to stay split, but which no example has reached."""
        self._not_in_regions, self._not_alone = set[str](), set[str]()
        self._faults: dict[object, list[Disproved]] = {}
        """By kind of split, one for each of its trials so far."""

    def run(self) -> Proof:
        """A region that fails gives way to lone layers, and a lone layer that fails stays whole."""
        while True:
            splits = self._find_regions()
            splits += self._find_lone_layers(
                {*self._not_alone, *styles_of(splits), *cuts_of(splits)}
            )
            for split in splits:
                names = self.trace.names
                split.cuts = {each: cut for name, cut in split.cuts.items() for each in names[name]}
            proof = Proof(self.trace, splits, self.size)
            if (fault := self._try_options(proof)) is None:
                return proof
            self._give_up(fault, splits)

    def _try_options(self, proof: Proof) -> Disproved | None:
        while True:
            for split in proof.splits:
                faults = self._faults.setdefault(split.kind, [])
                if len(faults) >= len(split.trials):
                    return faults[0]
                split.trial = len(faults)
            if (fault := proof.fault()) is None:
                return None
            self._faults[fault.split.kind].append(fault)

    def _give_up(self, fault: Disproved, splits: list[Split]) -> None:
        failed = fault.split
        if self.rules.insists_on(failed.name):
            firsts = [name for name, style in failed.styles.items() if style == s.COLUMNS]
            raise self._refusal(failed.name, str(fault), firsts)
        banned = self._not_in_regions if failed.share else self._not_alone
        banned.update(cuts_of(split for split in splits if split.kind == failed.kind))
        # Regions that share a tensor stand or fall together.
        banned.update(cuts_of(split for split in splits if not banned.isdisjoint(split.cuts)))

    def _refusal(self, layer: str, reason: str, firsts: list[str]) -> DistError:
        rule = self.rules.of(layer)
        names = ", ".join(f'"{name}"' for name in firsts) or f'any "{s.COLUMNS}" layer before it'
        advice = {s.COLUMNS: s.GATHER, s.ROWS: f'{s.GATHER}" for {names}, and "{s.SPLIT_INPUT}'}
        style = advice.get(rule or "", s.AUTO)
        return cannot_split(layer, f'as "{rule}", {reason}. Pass "{style}" for it')

    def _find_regions(self) -> list[Split]:
        found: dict[str, Split] = {}
        cuts: dict[str, Cut] = {}
        widths = {name: inputs[0].size(-1) for name, inputs in self.trace.inputs.items()}
        # A layer is in one region at most, and the widest features gain most by staying split.
        for name in sorted(widths, key=lambda name: -widths[name]):
            layer, rule = parent_of(name), self.rules.of(parent_of(name))
            if rule not in (s.ROWS, s.AUTO) or name in self._not_in_regions:
                continue
            try:
                split = self.regions.ending_in(name, found.keys())
                self._check(split, cuts)
            except Inseparable as reason:
                if self.rules.insists_on(layer):
                    raise self._refusal(layer, str(reason), []) from None
                continue
            # As between the two halves of an adapter.
            is_narrow = 8 * widths[name] ** 2 <= math.prod(self.trace.tensors[name].shape[-2:])
            if not is_narrow or rule == s.ROWS or cuts.keys() & split.cuts:
                found[name] = split
                cuts |= split.cuts

        placed, asked = styles_of(found.values()), self.rules.styles.items()
        left = [name for name, rule in asked if rule in (s.COLUMNS, s.ROWS) and name not in placed]
        self.unproved = [layer for layer in left if join(layer, "weight") not in widths]
        for layer in left:
            if self.rules.is_strict and layer not in self.unproved:
                raise self._refusal(layer, f'its output features reach no "{s.ROWS}" layer', [])
        return list(found.values())

    def _check(self, split: Split, cuts: dict[str, Cut]) -> None:
        """That a region fits the rules, and the `cuts` of the regions before it."""
        for name, style in split.styles.items():
            if self.rules.of(name) not in (s.AUTO, *ALLOWED.get(style, [s.SUMMED, None])):
                wanted = style if style in (s.COLUMNS, s.SUMMED) else s.AUTO
                raise Inseparable(f'it needs "{name}" to be "{wanted}"')
        for name, cut in split.cuts.items():
            if cuts.get(name, cut) != cut or name in self._not_in_regions:
                raise Inseparable(f'other layers need "{name}" to be split differently')
            layer = parent_of(name)
            is_layer = name in self.trace.axes and layer in split.styles
            if is_layer and (obstacle := self.trace.obstacle(layer, name)):
                raise Inseparable(f'"{layer}" cannot be split, as {obstacle}')

    def _find_lone_layers(self, taken: set[str]) -> list[Split]:
        """Those that the rules name, or are large. They take and give whole features."""
        trace, rules, splits = self.trace, self.rules, list[Split]()
        parameters = {k: v for k, v in trace.tensors.items() if isinstance(v, nn.Parameter)}
        elements = Counter[str]()
        for name, tensor in parameters.items():
            elements[pattern_of(name)] += tensor.numel()
        least = LEAST_FRACTION * elements.total()
        large = {each for each in map(pattern_of, trace.axes) if elements[each] >= least}
        for name, tensor in parameters.items():
            layers = trace.holders(name)
            wanted = [layer for layer in layers if rules.of(layer) not in (None, s.WHOLE, s.SUMMED)]
            is_worth_it = pattern_of(name) in large or not rules.styles.keys().isdisjoint(layers)
            if tensor.dim() != 2 or taken & {name, *layers} or not wanted or not is_worth_it:
                continue
            try:
                tied = [self._split_alone(layer, name) for layer in wanted]
                if wanted != layers or len({split.cuts[name] for split in tied}) > 1:
                    other = next(layer for layer in layers if layer != wanted[0])
                    raise Inseparable(f'its weight is tied to "{other}", which is split otherwise')
                splits += tied
            except Inseparable as reason:
                if any(map(rules.insists_on, wanted)):
                    raise cannot_split(wanted[0], str(reason)) from None
        return splits

    def _split_alone(self, layer: str, weight: str) -> Split:
        trace, module = self.trace, self.trace.modules[layer]
        if obstacle := trace.obstacle(layer, weight):
            raise Inseparable(obstacle)
        if isinstance(module, nn.Embedding):
            style, dim = s.VOCABULARY, 0
        elif type(module) is not nn.Linear:
            style, (_, dim) = s.GATHER, next(iter(trace.axes[weight].values()))
        elif self.rules.of(layer) in (s.ROWS, s.SPLIT_INPUT):
            style, dim = s.SPLIT_INPUT, 1
        else:
            style, dim = s.GATHER, 0
        whole = trace.tensors[weight].size(dim)
        if whole < self.size:
            raise Inseparable(f"{whole} features cannot be split among {self.size} ranks")
        cut = Cut.of_sizes(dim, split_evenly(whole, self.size))
        split = Split(layer, layer, {layer: style}, {weight: cut})
        if style == s.GATHER:
            split.options = attribute_edits(trace, layer, [(whole, cut.sizes)])
            if (bias := join(layer, "bias")) in trace.names:
                split.cuts[bias] = cut._replace(dim=0)
        return split
