"""One rank's share of a Llama from transformers, such as SmolLM2, as an AOTInductor package.

`dist.shard` does the splitting. The rest gives the model a key-value cache that is a plain tensor,
which a C++ program can hold.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import dist_c10d as dist


def attend_with_cache(
    attention: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, **given: Any
) -> tuple[Tensor, None]:
    """transformers calls this in each layer, with the keywords that the model was given."""
    cache, positions = given["keys_and_values"], given["position_ids"][0]
    # Writing through a view of one layer would make Inductor copy the whole cache.
    layers = torch.full_like(positions, attention.layer_idx)
    cache[positions, layers] = torch.cat([key, value]).permute(2, 0, 1, 3)
    keys, values = cache[:, attention.layer_idx].permute(1, 2, 0, 3).split(1)
    visible = torch.arange(cache.shape[0]) <= positions[:, None]
    heads = F.scaled_dot_product_attention(
        query, keys, values, visible, scale=attention.scaling, enable_gqa=True
    )
    return heads.transpose(1, 2), None


transformers.AttentionInterface.register("tensor_cache", attend_with_cache)


class CachedLlama(nn.Module):
    def __init__(self, llama: Any) -> None:
        super().__init__()
        self.llama = llama
        llama.set_attn_implementation("tensor_cache")
        config, attention = llama.config, llama.model.layers[0].self_attn
        heads = len(attention.k_proj.weight) // attention.head_dim
        self.cached_per_token = [config.num_hidden_layers, 2, heads, attention.head_dim]

    def forward(self, tokens: Tensor, cache: Tensor) -> Tensor:
        """The logits of the token after `tokens`, whose keys and values go in the last rows."""
        end = cache.shape[0]
        output = self.llama(
            tokens[None],
            position_ids=torch.arange(end - tokens.shape[0], end)[None],
            keys_and_values=cache,
            use_cache=False,
            logits_to_keep=1,
        )
        return output.logits.flatten()


def save_shards(llama: Any, ranks: int, folder: Path) -> None:
    """Writes shard0.pt2, shard1.pt2 and so on, from a transformers LlamaForCausalLM in float32."""
    config = llama.config
    if not 1 <= ranks <= (most := config.num_attention_heads):
        raise ValueError(f"this model's heads allow 1 to {most} ranks, not {ranks}")
    ends = llama.generation_config.eos_token_id
    folder.mkdir(parents=True, exist_ok=True)
    plan = dist.plan(llama, ranks)
    for rank in range(ranks):
        shard = CachedLlama(dist.shard(llama, rank, ranks, plan=plan)).eval().requires_grad_(False)
        facts = {
            "vocabulary": [config.vocab_size],
            "cache_shape": [config.max_position_embeddings, *shard.cached_per_token],
            "end_tokens": [ends] if isinstance(ends, int) else ends or [],
        }
        dist.package(
            shard,
            (torch.zeros(3, dtype=torch.int64), torch.zeros(7, *shard.cached_per_token)),
            folder / f"shard{rank}.pt2",
            dynamic_shapes=[{0: torch.export.Dim(name, min=1)} for name in ("count", "end")],
            metadata={key: " ".join(map(str, numbers)) for key, numbers in facts.items()},
            # Matrix products still use libtorch's threads. The rest is too small to gain by any.
            inductor_configs={"cpp.threads": 1},
        )
