"""A transformers model in a form that can be saved: tensors in, and a dict of tensors out."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from .. import jit
from .._errors import invalid
from .._torch_compat.export import assert_in_graph
from ..sharding.examples import guesses
from ..sharding.sketch import sketched

Inputs = dict[str, Tensor]
ATTENTION = "dist_c10d_cache"
_ANY: Any = torch.export.Dim.AUTO


def is_language_model(model: Any) -> bool:
    return (
        model.can_generate()
        and model.main_input_name == "input_ids"
        and not model.config.is_encoder_decoder
    )


def keep_to_torchs_ops(model: Any) -> None:
    """By default experts use an op that is written in Python, which no follower has."""
    if getattr(model.config, "_experts_implementation", "eager") != "eager":
        model.set_experts_implementation("batched_mm")


def inputs_of(model: Any) -> Inputs:
    """Those that its tokenizer or its processor gives."""
    given = next(guesses("", model)).kwargs
    inputs = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    # Sizes of 1 would be taken for fixed ones, and sizes that are equal for the same.
    return {
        name: torch.cat([x, x])[: 3 if len(x) > 1 else 2].to(
            model.dtype if x.is_floating_point() else x.dtype
        )
        for name, x in inputs.items()
    }


def dynamic_shapes(inputs: Inputs) -> list[dict[int, Any]]:
    """Any batch, and any number of tokens."""
    return [{0: _ANY} if x.is_floating_point() else {0: _ANY, 1: _ANY} for x in inputs.values()]


class Plain(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.options = {"use_cache": False} if hasattr(model.config, "use_cache") else {}


def plain(model: Any, names: list[str]) -> nn.Module:
    """Its `forward` has parameters of these names, by which the saved file is called."""

    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Inputs:
        outputs = self.model(**dict(zip(names, args, strict=False)), **kwargs, **self.options)
        return {name: x for name, x in outputs.items() if isinstance(x, Tensor)}

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ["self", *names]]
    vars(forward)["__signature__"] = inspect.Signature(parameters)
    return type(type(model).__name__, (Plain,), {"forward": forward})(model).eval()


def _attend(
    attention: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, **given: Any
) -> tuple[Tensor, None]:
    """transformers calls this in each layer, with the keywords that the model was given."""
    keys, values = given["remember"](attention.layer_idx, key, value)
    heads = F.scaled_dot_product_attention(
        query, keys, values, given["visible"], scale=given.get("scaling"), enable_gqa=True
    )
    return heads.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(ATTENTION, _attend)


def _asserting(condition: Tensor, message: str) -> Tensor:
    assert bool(condition), message
    return condition


def _require(condition: Tensor, message: str) -> None:
    # The tracer would drop torch's op, which has no result.
    (jit.script(_asserting) if torch.jit.is_tracing() else assert_in_graph)(condition, message)


class Cached(nn.Module):
    """A language model that keeps the keys and values of one sequence."""

    def __init__(self, model: Any, context: int, shapes: Mapping[int, list[torch.Size]]) -> None:
        """`shapes` has those of one token's key and value, by layer."""
        super().__init__()
        self.model, self.context = model, context
        self.length = nn.Buffer(torch.zeros((), dtype=torch.int64))
        for layer, pair in shapes.items():
            for kind, shape in zip(("keys", "values"), pair, strict=True):
                self.register_buffer(
                    f"{kind}{layer}", torch.zeros(context, *shape, dtype=model.dtype)
                )
        self.eval()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Inputs:
        """As in transformers, the mask also covers the tokens that came before."""
        end = attention_mask.shape[1]
        positions = torch.arange(end - input_ids.shape[1], end)
        _require(
            ((positions[0] == 0) | (positions[0] == self.length)) & (positions[-1] < self.context),
            "attention_mask must cover input_ids alone or the cached tokens too, and fit the cache",
        )
        visible = (torch.arange(end) <= positions[:, None]) & attention_mask.bool()

        def remember(layer: int, *pair: Tensor) -> list[Tensor]:
            kept = [self.get_buffer(f"{kind}{layer}") for kind in ("keys", "values")]
            for cache, new in zip(kept, pair, strict=True):
                cache.index_copy_(0, positions, new[0].transpose(0, 1))
            return [cache[:end].transpose(0, 1)[None] for cache in kept]

        logits = _run(self.model, input_ids, positions, visible, remember)
        self.length.copy_(positions[-1] + 1)
        return {"logits": logits}


def _run(model: Any, tokens: Tensor, positions: Tensor, visible: Tensor, remember: Any) -> Tensor:
    given = {"remember": remember, "visible": visible, "use_cache": False}
    return model(tokens, position_ids=positions[None], **given).logits


def longest_context(model: Any) -> int | None:
    """Within this, a window or a chunk hides no token."""
    names = ("max_position_embeddings", "sliding_window", "attention_chunk_size")
    return min(filter(None, (getattr(model.config, name, None) for name in names)), default=None)


def cached(model: Any, context: int) -> Cached:
    """It runs the model once, for the shapes. A shard must be in a dry run."""
    model.set_attn_implementation(ATTENTION)
    shapes = {}

    def remember(layer: int, *pair: Tensor) -> tuple[Tensor, ...]:
        shapes[layer] = [x[0, :, 0].shape for x in pair]
        return pair

    zero = torch.zeros(1, dtype=torch.int64)
    _run(model, zero[None], zero, zero[None] == 0, remember)
    return Cached(model, context, shapes)


def prove_cache(model: Any) -> None:
    """With stand-ins for its weights, steps from the cache must give what one whole pass does."""
    twin, _ = sketched(model, {})
    tokens = inputs_of(model)["input_ids"][:1]
    expected, count = twin(tokens, use_cache=False).logits, tokens.shape[1]
    try:
        steps = cached(twin, count)
        logits = [
            steps(tokens[:, start:end], torch.ones(1, end))["logits"]
            for start, end in [(0, 2), (2, 3), (3, count)]
        ]
        torch.testing.assert_close(torch.cat(logits, 1), expected, atol=1e-4, rtol=1e-3)
    except Exception as error:
        raise invalid(
            f"a {type(model).__name__} needs more than a cache of keys and values; pass --no-cache"
        ) from error
