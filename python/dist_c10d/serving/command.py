"""Shards a transformers model, proves the split, and saves a set for load_sharded."""

import argparse
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import jit, sharding
from .._errors import invalid
from .._native import extension
from ..sharding.checkpoints import empty_model
from ..sharding.files import locate
from .folders import save_sharded

CONTEXT = 2048


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="dist-c10d shard", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    add("-n", "--ranks", type=int, required=True, metavar="N", help="how many shards to make")
    add("-o", "--output", type=Path, required=True, metavar="FOLDER", help="where to put them")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: the checkpoint's")
    add("--context", type=int, metavar="TOKENS", help=f"the cache's room (default: {CONTEXT})")
    add("--no-cache", action="store_true", help="give a language model no key-value cache")
    add(
        "--trace",
        action="store_true",
        help="save TorchScript, which takes seconds, and not packages",
    )
    # A script with CRLF line ends leaves a carriage return on its last word.
    arguments = parser.parse_args(
        [w.rstrip("\r") for w in (sys.argv[1:] if words is None else words)]
    )
    if arguments.ranks < 1 or (arguments.context is not None and arguments.context < 8):
        parser.error("--ranks must be at least 1, and --context at least 8")
    return arguments


def save_set(arguments: argparse.Namespace) -> None:
    # These take seconds, which --help should not.
    from tqdm import tqdm  # type: ignore[import-untyped]

    from . import transformers_models as forms

    size, folder = arguments.ranks, arguments.output.expanduser()
    source = locate(arguments.model)
    model: Any = empty_model(source)
    if arguments.dtype:
        model.to(getattr(torch, arguments.dtype))
    forms.keep_to_torchs_ops(model)
    has_cache = forms.is_language_model(model) and not arguments.no_cache
    longest = forms.longest_context(model) or arguments.context or CONTEXT
    context = arguments.context or min(longest, CONTEXT)
    if has_cache and context > longest:
        raise invalid(f"this model's cache can hold at most {longest} tokens, not {context}")

    inputs = forms.inputs_of(model)
    shapes: Any = forms.dynamic_shapes(inputs)
    facts = {"model": arguments.model}
    if has_cache:
        inputs = {
            "input_ids": inputs["input_ids"][:1, :3],
            "attention_mask": torch.ones(1, 3, dtype=torch.int64),
        }
        shapes = [{1: torch.export.Dim(name, min=1, max=context)} for name in ("count", "end")]
        ends = model.generation_config.eos_token_id
        facts |= {
            "context": context,
            "vocabulary": model.config.get_text_config().vocab_size,
            "end_tokens": " ".join(map(str, [ends] if isinstance(ends, int) else ends or [])),
        }

    with tqdm(
        desc="Proving the plan", total=1 + size, bar_format="{l_bar}{bar}| {elapsed}"
    ) as progress:
        plan = sharding.plan(model, size)
        if has_cache:
            forms.prove_cache(model)

        def shards() -> Iterator[Any]:
            for rank in range(size):
                progress.update()
                progress.set_description(f"Saving shard {rank + 1} of {size}")
                shard = sharding.shard(model, rank, size, plan=plan, weights=source)
                shard.requires_grad_(False)
                if has_cache:
                    form = extension.dry_run(lambda shard=shard: forms.cached(shard, context))
                else:
                    form = forms.plain(shard, list(inputs))
                yield (
                    jit.trace(form, tuple(inputs.values()), strict=False, check_trace=False)
                    if arguments.trace
                    else form
                )

        save_sharded(
            shards(), folder, tuple(inputs.values()), metadata=facts, dynamic_shapes=shapes
        )
        progress.set_description(f"Saved {folder}")
        progress.update()


def main(words: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(words)
    # The proof has run the paths that the tracer warns of. It also reads deprecated attributes.
    warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)
    warnings.filterwarnings("ignore", r"`[\w.]+` is deprecated")
    try:
        with torch.no_grad():
            save_set(arguments)
    except (ImportError, OSError, torch.distributed.DistError) as error:
        sys.exit(f"dist-c10d shard: {error}")


if __name__ == "__main__":
    main()
