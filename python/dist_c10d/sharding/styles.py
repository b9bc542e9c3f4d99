"""Plans as people write them: styles by layer name, in the words of transformers' `tp_plan`."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.distributed import DistError

from .._errors import invalid
from .tensors import cannot_split, own_tensors, parent_of

COLUMNS, ROWS = "colwise", "rowwise"
GATHER, SPLIT_INPUT = "colwise_gather_output", "rowwise_split_input"
VOCABULARY, EXPERTS = "embedding_rowwise", "moe_tp_experts"
WHOLE, SUMMED, AUTO = "replicate", "replicated_with_grad_allreduce", "auto"
BY_HEAD, ADDED_ONCE = "by_head", "added_once"

STYLES = [COLUMNS, ROWS, GATHER, SPLIT_INPUT, VOCABULARY, WHOLE, SUMMED, AUTO]
ALIASES = {
    "colwise_rep": GATHER,
    "rowwise_rep": SPLIT_INPUT,
    "unit_colwise": COLUMNS,
    "unit_rowwise": ROWS,
    "packed_colwise": COLUMNS,
    "packed_rowwise": ROWS,
    "mla_kv_a_proj": SUMMED,
    EXPERTS: AUTO,
    "grouped_gemm": AUTO,
    BY_HEAD: AUTO,
    ADDED_ONCE: AUTO,
}


class Rules:
    """A plan that is given is kept to, or refused. One that a model declares is advice."""

    def __init__(self, model: nn.Module, plan: Mapping[str, Any] | str | None) -> None:
        if isinstance(plan, str) and plan.strip().lower() == AUTO:
            plan = None
        if not isinstance(plan, Mapping | None):
            raise invalid(f'a plan is "auto" or a mapping from layer names to styles, not {plan!r}')
        self.is_strict = plan is not None
        self.styles: dict[str, str] = {}
        declared = getattr(model, "tp_plan", None) or {}
        named: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        named |= model.named_parameters(remove_duplicate=False)
        named |= model.named_buffers(remove_duplicate=False)
        first_names = {id(each): name for name, each in model.named_modules()}
        # Where several rules match a layer, the last one holds.
        for pattern, given in (declared if plan is None else plan).items():
            matches = [name for name in named if _matches(name, pattern)]
            # A declared plan also covers layers that only some configurations have.
            if not matches and pattern not in declared:
                raise invalid(f'the plan\'s "{pattern}" matches no layer of {type(model).__name__}')
            for name in matches:
                try:
                    style = _style_of(given, name, named)
                except DistError:
                    if declared.get(pattern) != given:
                        raise
                    style = AUTO
                if isinstance(named[name], Tensor) and style not in (WHOLE, SUMMED):
                    name, style = parent_of(name), self.styles.get(parent_of(name), AUTO)
                self.styles[first_names.get(id(named[name]), name)] = style

    def of(self, name: str) -> str | None:
        """The style of a module or a tensor. Some hold for all that is within a module."""
        owner = name
        while owner and owner not in self.styles:
            owner = parent_of(owner)
        style = self.styles.get(owner, None if self.is_strict else AUTO)
        return style if owner == name or style in (None, WHOLE, SUMMED) else AUTO

    def insists_on(self, name: str) -> bool:
        return self.is_strict and self.of(name) != AUTO


def _matches(name: str, pattern: str) -> bool:
    words, patterns = name.split("."), pattern.strip().split(".")
    return bool(name) and len(words) == len(patterns) and all(map(fnmatchcase, words, patterns))


def _style_of(given: Any, name: str, named: Mapping[str, Any]) -> str:
    layer = named[name]
    style = given.strip().lower() if isinstance(given, str) else _in_words(given, name, layer)
    style = ALIASES.get(style, style)
    if style not in STYLES:
        raise cannot_split(name, f'its style "{style}" is none of {", ".join(STYLES)}')
    if style in (WHOLE, SUMMED, AUTO):
        return style
    if isinstance(layer, Tensor):
        if isinstance(named[parent_of(name)], (nn.Linear, nn.Embedding)):
            raise cannot_split(name, f'"{style}" is for layers, and this is a parameter')
        return AUTO
    if hasattr(layer, "base_layer"):  # An adapter's layers are split as the one that it wraps.
        return AUTO
    weight, is_embedding = own_tensors(layer).get("weight"), isinstance(layer, nn.Embedding)
    if weight is None or weight.dim() != 2 or is_embedding != (style == VOCABULARY):
        kind = "an Embedding" if style == VOCABULARY else "a Linear"
        raise cannot_split(name, f'"{style}" is for {kind}, not a {type(layer).__name__}')
    return style


def _in_words(style: Any, name: str, layer: object) -> str:
    """Of one of torch's `ParallelStyle`s."""
    from torch.distributed.tensor import Replicate, Shard, parallel

    if not isinstance(style, parallel.ParallelStyle):
        return repr(style)
    whole, split = (Replicate(),), (Shard(-1),)
    words = {
        (parallel.ColwiseParallel, whole, split): COLUMNS,
        (parallel.ColwiseParallel, whole, whole): GATHER,
        (parallel.RowwiseParallel, split, whole): ROWS,
        (parallel.RowwiseParallel, whole, whole): SPLIT_INPUT,
    }
    layouts = (getattr(style, f"{side}_layouts", None) for side in ("input", "output"))
    word = words.get((type(style), *layouts))  # type: ignore[arg-type]
    if word is None:
        raise cannot_split(
            name,
            f"{style} is not supported. Use ColwiseParallel or RowwiseParallel, with layouts "
            "that are Replicate() or Shard(-1)",
        )
    return VOCABULARY if isinstance(layer, nn.Embedding) and word != COLUMNS else word
