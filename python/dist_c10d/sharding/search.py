"""Chooses the splits that the rules ask for or allow, until they pass the proof."""

import math
from collections.abc import Iterator
from itertools import chain, combinations, islice

from torch.distributed import DistError

from ..nn.cuts import Cut
from .lone_layers import split_alone
from .proof import Disproved, Proof
from .regions import Inseparable, Regions
from .rules import Rules
from .splits import AUTO, COLUMNS, EXPERTS, GATHER, ROWS, SPLIT_INPUT, SUMMED, Split
from .tensors import cannot_split, join, parent_of
from .trace import Trace

MOST_TRIALS = 48
# By the style that a region needs, the rules that allow it. Tensors that go by head need no rule.
ALLOWED: dict[str, list[str | None]] = {
    COLUMNS: [COLUMNS],
    ROWS: [ROWS],
    EXPERTS: [],
    SUMMED: [SUMMED, COLUMNS, None],
}

Choice = tuple[int, ...]


class Search:
    def __init__(self, trace: Trace, rules: Rules, size: int) -> None:
        self.trace, self.rules, self.size = trace, rules, size
        self.regions = Regions(trace, size)
        self.unproved: list[str] = []
        """Layers whose features were meant to stay split, but which no example has reached."""
        self._not_in_regions: set[str] = set()
        self._not_alone: set[str] = set()
        self._choices: dict[object, tuple[Choice, Iterator[Choice]]] = {}

    def run(self) -> Proof:
        """A region that fails gives way to lone layers, and a lone layer that fails stays whole."""
        while True:
            splits = self._find_regions()
            taken = self._not_alone.union(*(split.styles | split.cuts for split in splits))
            splits += split_alone(self.trace, self.rules, self.size, taken)
            for split in splits:
                names = self.trace.names
                split.cuts = {each: cut for name, cut in split.cuts.items() for each in names[name]}
            proof = Proof(self.trace, splits, self.size)
            if (fault := self._try_options(proof)) is None:
                return proof
            self._give_up(fault, splits)

    def _try_options(self, proof: Proof) -> Disproved | None:
        """Finds the fewest edits that pass, so that none is made that the proof cannot see."""
        certain = {split: split.edits for split in proof.splits}
        first_faults: dict[object, Disproved] = {}
        while True:
            for split in proof.splits:
                chosen, _ = self._choices.setdefault(split.kind, ((), _choices_for(split)))
                split.edits = [*certain[split], *(split.options[i] for i in chosen)]
            try:
                proof.check()
                return None
            except Disproved as fault:
                kind = fault.split.kind
                first_faults.setdefault(kind, fault)
                _, rest = self._choices[kind]
                if (following := next(rest, None)) is None:
                    return first_faults[kind]
                self._choices[kind] = following, rest

    def _give_up(self, fault: Disproved, splits: list[Split]) -> None:
        failed = fault.split
        if self.rules.insists_on(failed.name):
            firsts = [name for name, style in failed.styles.items() if style == COLUMNS]
            raise self._refusal(failed.name, str(fault), firsts)
        banned = self._not_in_regions if failed.share else self._not_alone
        banned.update(*(split.cuts for split in splits if split.kind == failed.kind))
        # Regions that share a tensor stand or fall together.
        banned.update(*[split.cuts for split in splits if not banned.isdisjoint(split.cuts)])

    def _refusal(self, layer: str, reason: str, firsts: list[str]) -> DistError:
        rule = self.rules.of(layer)
        names = ", ".join(f'"{name}"' for name in firsts) or f'any "{COLUMNS}" layer before it'
        advice = {COLUMNS: f'"{GATHER}"', ROWS: f'"{GATHER}" for {names}, and "{SPLIT_INPUT}"'}
        style = advice.get(rule or "", f'"{AUTO}"')
        return cannot_split(layer, f'as "{rule}", {reason}. Pass {style} for it')

    def _find_regions(self) -> list[Split]:
        trace, found = self.trace, list[Split]()
        cuts: dict[str, Cut] = {}
        ends: set[str] = set()
        widths = {name: w.inputs[0].size(-1) for name, w in trace.weights.items() if w.inputs}
        # A layer is in one region at most, and the widest features gain most by staying split.
        for name in sorted(widths, key=lambda name: -widths[name]):
            layer, rule = parent_of(name), self.rules.of(parent_of(name))
            if rule not in (ROWS, AUTO) or name in self._not_in_regions:
                continue
            try:
                split = self.regions.ending_in(name, ends)
                self._check(split, cuts)
            except Inseparable as reason:
                if self.rules.insists_on(layer):
                    raise self._refusal(layer, str(reason), []) from None
                continue
            # As between the two halves of an adapter.
            is_narrow = 8 * widths[name] ** 2 <= math.prod(trace.tensors[name].shape[-2:])
            if not is_narrow or rule == ROWS or cuts.keys() & split.cuts:
                found.append(split)
                cuts |= split.cuts
                ends.add(name)

        placed = {name for split in found for name in split.styles}
        left = [k for k, v in self.rules.styles.items() if v in (COLUMNS, ROWS) and k not in placed]
        self.unproved = [layer for layer in left if join(layer, "weight") not in widths]
        for layer in left:
            if self.rules.is_strict and layer not in self.unproved:
                raise self._refusal(layer, f'its output features reach no "{ROWS}" layer', [])
        return found

    def _check(self, split: Split, cuts: dict[str, Cut]) -> None:
        """That a region fits the rules, and the `cuts` of the regions before it."""
        for name, style in split.styles.items():
            if self.rules.of(name) not in (AUTO, *ALLOWED.get(style, [SUMMED, None])):
                wanted = style if style in (COLUMNS, SUMMED) else AUTO
                raise Inseparable(f'it needs "{name}" to be "{wanted}"')
        for name, cut in split.cuts.items():
            if cuts.get(name, cut) != cut or name in self._not_in_regions:
                raise Inseparable(f'other layers need "{name}" to be split differently')
            layer = parent_of(name)
            is_layer = name in self.trace.weights and layer in split.styles
            if is_layer and (obstacle := self.trace.obstacle(layer, name)):
                raise Inseparable(f'"{layer}" cannot be split, as {obstacle}')


def _choices_for(split: Split) -> Iterator[Choice]:
    """Sets of its options, the smallest first."""
    places = range(len(split.options))
    subsets = chain.from_iterable(combinations(places, count + 1) for count in places)
    targets = [option[:2] for option in split.options]
    sound = (each for each in subsets if len({targets[i] for i in each}) == len(each))
    return islice(sound, MOST_TRIALS)
