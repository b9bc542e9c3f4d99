"""One rank of a Llama under transformers' own tensor parallelism, on stock Gloo.

It takes a model, a URL at which to meet, and a prompt's token ids. Rank 0 reports six answers'
times as the demo's server does.
"""

import itertools
import os
import statistics
import sys
import time
from typing import Any

import torch
import transformers
from transformers.distributed import DistributedConfig

TOKENS = 32


def load(name: str, ranks: int) -> Any:
    plan: Any = "auto"
    if transformers.AutoConfig.from_pretrained(name).num_key_value_heads % ranks:
        # Its plan would cut through a head, and fail. It can still split the MLPs and vocabulary.
        plan = {f"model.layers.*.self_attn.{letter}_proj": "replicate" for letter in "qkvo"}
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype="float32", distributed_config=DistributedConfig(tp_plan=plan)
    )


def ms_per_token(model: Any, prompt: torch.Tensor) -> float:
    times = []

    def note_time(_tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return logits

    model.generate(prompt, max_new_tokens=TOKENS, do_sample=False, logits_processor=[note_time])
    return 1e3 * statistics.median(end - start for start, end in itertools.pairwise(times))


def main() -> None:
    name, url, *prompt = sys.argv[1:]
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.distributed.init_process_group("gloo", url, rank=rank, world_size=ranks)
    model = load(name, ranks)
    for _ in range(6):
        figure = ms_per_token(model, torch.tensor([list(map(int, prompt))]))
        if rank == 0:
            print(f"{figure:.2f} ms per token")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
