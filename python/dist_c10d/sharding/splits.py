"""What a plan consists of."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..nn.cuts import Cut

COLUMNS, ROWS = "colwise", "rowwise"
GATHER, SPLIT_INPUT = "colwise_gather_output", "rowwise_split_input"
VOCABULARY, EXPERTS = "embedding_rowwise", "moe_tp_experts"
WHOLE, SUMMED, AUTO = "replicate", "replicated_with_grad_allreduce", "auto"
BY_HEAD, ADDED_ONCE = "by_head", "added_once"

Edit = tuple[str, str | int, tuple[int, ...] | Cut]
"""In a module: an attribute and its value on each rank, or an argument and its cut."""


def pattern_of(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


@dataclass(eq=False)
class Split:
    """Layers that are split together, so that what comes out of them is whole again."""

    name: str
    """Of the layer that makes it whole."""
    block: str
    """The smallest module that has that layer and the one before it."""
    styles: dict[str, str] = field(default_factory=dict)
    """Of modules, and of tensors that no module's style covers."""
    cuts: dict[str, Cut] = field(default_factory=dict)
    shared: dict[str, Cut] = field(default_factory=dict)
    """For whole layers, the output features that every rank uses for its own heads."""
    dropouts: dict[str, int] = field(default_factory=dict)
    """How often each acts on its split features."""
    edits: list[Edit] = field(default_factory=list)
    options: list[Edit] = field(default_factory=list)
    """Further edits that it may need. The proof tells which."""
    share: Cut | None = None
    """Of the features that stay split between layers. A layer that is split alone has none."""
    has_heads: bool = False

    @property
    def kind(self) -> object:
        """The same for the splits of a repeated block."""
        styles = frozenset((pattern_of(name), style) for name, style in self.styles.items())
        cuts = frozenset((pattern_of(name), cut) for name, cut in self.cuts.items())
        return styles, cuts, *((pattern_of(name), *edit) for name, *edit in self.options)


def cuts_of(splits: Iterable[Split]) -> dict[str, Cut]:
    return {name: cut for split in splits for name, cut in split.cuts.items()}
