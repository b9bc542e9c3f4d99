"""Inputs on which a model can be run: the user's, its own, or guesses."""

import inspect
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch_compat.export import pytree
from .sketch import Leaves, noise
from .tensors import own_tensors, python_modules

BATCH, TOKENS = 2, 5
MOST_PATCHES = 1500


class Example(NamedTuple):
    """A call of the module at `path`."""

    path: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = {}

    @classmethod
    def of(cls, given: Any) -> "Example":
        if isinstance(given, Mapping):
            return cls("", (), dict(given))
        return cls("", given if isinstance(given, tuple) else (given,))

    def run(self, model: nn.Module, leaves: Leaves | None = None, **changes: Any) -> Any:
        numbers = itertools.count()

        def fresh(tensor: Tensor) -> Tensor:
            if tensor.is_meta:
                tensor = noise("input", *tensor.shape).abs().clamp(max=1).to(tensor.dtype)
            tensor = tensor.detach().cpu().clone()
            if not tensor.is_floating_point():
                return tensor
            tensor = tensor.float()
            if leaves is not None:
                name = f"input {next(numbers)} {self.path}".strip()
                tensor = leaves.setdefault((name, None), tensor.requires_grad_())
            return tensor.clone()

        args, kwargs = pytree.tree_map_only(Tensor, fresh, (self.args, dict(self.kwargs)))
        return model.get_submodule(self.path)(*args, **{**kwargs, **changes})

    def decode(self, model: nn.Module) -> Any:
        """A step from the cache, where a language model takes other paths than for a prompt."""
        tokens = "decoder_input_ids" if "decoder_input_ids" in self.kwargs else "input_ids"
        last, output = self.kwargs[tokens][:, -1:], self.run(model, use_cache=True)
        # A model may keep its cache to itself, or call it its state.
        step = {key: output[key] for key in output if re.search("past|cache|^state$|mems", key)}
        return self.run(model, use_cache=True, attention_mask=None, **step, **{tokens: last})


def guesses(path: str, module: nn.Module) -> Iterator[Example]:
    """Inside a model, a guess counts only if the module has no argument that it leaves out."""
    parameters = inspect.signature(module.forward).parameters
    if hasattr(module, "main_input_name"):
        yield from _by_name(path, module)
    if not path:
        for own in ("example_input_array", "dummy_inputs"):
            if (given := getattr(module, own, None)) is not None:
                yield Example.of(given)
    named = [each for each in parameters.values() if "VAR" not in each.kind.name]
    required = sum(each.default is each.empty for each in named)
    if path and required < len(parameters):
        return
    for x in _first_arguments(module):
        yield Example(path, (x,) * max(required, 1))
        if required > 1 and not path:
            yield Example(path, (x, *[None] * (required - 1)))


def _tokens(vocabulary: int) -> Tensor:
    """From most of the vocabulary, but not its ends, where the special tokens are."""
    spread = noise("tokens", BATCH * TOKENS).argsort().view(BATCH, TOKENS) + 1
    return spread * vocabulary // (BATCH * TOKENS + 3)


def _by_name(path: str, model: Any) -> Iterator[Example]:
    """By the names that transformers gives to inputs, and to their sizes in a config."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    accepted, config = inspect.signature(base.forward).parameters, model.config
    tokens = _tokens(getattr(config.get_text_config(), "vocab_size", None) or 2)
    inputs: dict[str, Tensor] = {"input_ids": tokens, "input_values": noise("sound", BATCH, 4000)}
    vision = getattr(config, "vision_config", config)
    side, patch = getattr(vision, "image_size", None), getattr(vision, "patch_size", None)
    if isinstance(side, int) and (
        not isinstance(patch, int) or (side // patch) ** 2 < MOST_PATCHES
    ):
        inputs["pixel_values"] = noise("image", 1, getattr(vision, "num_channels", 3), side, side)
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        frames = 2 * config.max_source_positions
        inputs["input_features"] = noise("spectrum", 1, config.num_mel_bins, frames)
    inputs = {name: value for name, value in inputs.items() if name in accepted}
    main = {name: value for name, value in inputs.items() if name == model.main_input_name}
    for kwargs in filter(None, [main, inputs]):
        batch = len(next(iter(kwargs.values())))
        # A cache would keep the graphs of all layers alive.
        more: dict[str, Any] = {"decoder_input_ids": tokens[:batch], "use_cache": False}
        if "input_ids" in kwargs:
            more["attention_mask"] = torch.ones_like(tokens)
            more["attention_mask"][0, -1] = 0
        yield Example(path, (), kwargs | {key: more[key] for key in more if key in accepted})


def _first_arguments(module: nn.Module) -> Iterator[Tensor]:
    widths: dict[int, None] = {}
    for layer in python_modules(module).values():
        weight = own_tensors(layer).get("weight")
        if isinstance(layer, nn.Embedding) and not widths:
            yield _tokens(layer.num_embeddings)
        elif isinstance(layer, nn.Conv2d) and not widths:
            yield noise("image", BATCH, layer.in_channels, 32, 32)
        if weight is not None and weight.dim() in (1, 2):
            widths[weight.size(-1)] = None
    for width in list(widths)[:2]:
        yield noise("features", BATCH, TOKENS, width)
        yield noise("features", TOKENS, width)
