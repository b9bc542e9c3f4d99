"""What a plan consists of."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, combinations, islice

from ..nn.cuts import Cut
from .tensors import pattern_of

MOST_TRIALS = 48

Edit = tuple[str, str | int, tuple[int, ...] | Cut]
"""In a module: an attribute and its value on each rank, or an argument and its cut."""


@dataclass(eq=False)
class Split:
    """Layers that are split together, so that what comes out of them is whole again."""

    name: str
    """Of the layer that makes it whole."""
    block: str
    """The smallest module that has that layer and the one before it."""
    styles: dict[str, str]
    """Of modules, and of tensors that no module's style covers."""
    cuts: dict[str, Cut]
    share: Cut | None = None
    """Of the features that stay split between layers. A layer that is split alone has none."""
    has_heads: bool = False
    shared: dict[str, Cut] = field(default_factory=dict)
    """For whole layers, the output features that every rank uses for its own heads."""
    dropouts: dict[str, int] = field(default_factory=dict)
    """How often each acts on its split features."""
    edits: list[Edit] = field(default_factory=list)
    options: list[Edit] = field(default_factory=list)
    """Further edits that it may need. The proof tells which."""
    trial: int = 0
    """Which of `trials` holds."""

    @cached_property
    def kind(self) -> object:
        """The same for the splits of a repeated block."""
        styles = frozenset((pattern_of(name), style) for name, style in self.styles.items())
        cuts = frozenset((pattern_of(name), cut) for name, cut in self.cuts.items())
        return styles, cuts, *((pattern_of(name), *edit) for name, *edit in self.options)

    @cached_property
    def trials(self) -> list[list[Edit]]:
        """The fewest options first, so that none is taken that the proof cannot see."""
        counts = range(len(self.options) + 1)
        subsets = chain.from_iterable(combinations(self.options, count) for count in counts)
        sound = (each for each in subsets if len({edit[:2] for edit in each}) == len(each))
        return [[*self.edits, *each] for each in islice(sound, MOST_TRIALS + 1)]


def cuts_of(splits: Iterable[Split]) -> dict[str, Cut]:
    return {name: cut for split in splits for name, cut in split.cuts.items()}


def styles_of(splits: Iterable[Split]) -> dict[str, str]:
    return {name: style for split in splits for name, style in split.styles.items()}
