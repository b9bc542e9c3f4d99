"""One rank's share of GPT-2, as a module that TorchScript can compile.

Attention is split by heads, the MLP by hidden units and the vocabulary by tokens. Nothing has to
divide evenly. Building and saving a shard needs no live group: `tp` is only a name and a promise.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dist_c10d as dist


def share_of(tensor: Tensor, dim: int, tp: dist.ProcessGroup) -> Tensor:
    """This rank's part, copied, since a view would bring the whole tensor into the saved file."""
    part = tensor.detach().tensor_split(tp.size(), dim)[tp.rank()]
    return part.clone(memory_format=torch.contiguous_format)


class ColumnParallel(nn.Module):
    """Computes some of a layer's outputs. `layout` groups them, and its axis -2 is split."""

    def __init__(self, layer: Any, layout: tuple[int, ...], tp: dist.ProcessGroup) -> None:
        super().__init__()
        self.weight = share_of(layer.weight.unflatten(1, layout), -2, tp).flatten(1)
        self.bias = share_of(layer.bias.view(layout), -2, tp).flatten()

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight)


class RowParallel(nn.Module):
    """Takes what a ColumnParallel left on this rank, and sums the ranks' partial products."""

    def __init__(self, layer: Any, layout: tuple[int, int], tp: dist.ProcessGroup) -> None:
        super().__init__()
        self.weight = share_of(layer.weight.unflatten(0, layout), 0, tp).flatten(0, 1)
        self.bias = layer.bias.detach()
        self.tp = tp

    def forward(self, x: Tensor) -> Tensor:
        return dist.functional.reduce_from_group(x @ self.weight, self.tp).add(self.bias)


class Block(nn.Module):
    def __init__(self, block: Any, tp: dist.ProcessGroup) -> None:
        super().__init__()
        self.head_size, self.scale = block.attn.head_dim, block.attn.scaling
        self.attention_norm, self.mlp_norm = block.ln_1, block.ln_2
        self.attention_in = ColumnParallel(block.attn.c_attn, (3, -1, self.head_size), tp)
        self.attention_out = RowParallel(block.attn.c_proj, (-1, self.head_size), tp)
        self.mlp_in = ColumnParallel(block.mlp.c_fc, (-1, 1), tp)
        self.mlp_out = RowParallel(block.mlp.c_proj, (-1, 1), tp)

    def attend(self, x: Tensor, cache: Tensor, start: int) -> Tensor:
        count, end = len(x), start + len(x)
        qkv = self.attention_in(x).view(count, 3, -1, self.head_size).permute(1, 2, 0, 3)
        cache[:, :, start:end] = qkv[1:]
        keys, values = cache[:1, :, :end], cache[1:, :, :end]
        visible = torch.ones(count, end, dtype=torch.bool).tril(start)
        heads = F.scaled_dot_product_attention(qkv[:1], keys, values, visible, scale=self.scale)
        return heads.transpose(1, 2).reshape(count, -1)

    def forward(self, x: Tensor, cache: Tensor, start: int) -> Tensor:
        x = x + self.attention_out(self.attend(self.attention_norm(x), cache, start))
        hidden = F.gelu(self.mlp_in(self.mlp_norm(x)), approximate="tanh")
        return torch.add(x, self.mlp_out(hidden))


class ShardedGPT2(nn.Module):
    def __init__(self, gpt2: Any, tp: dist.ProcessGroup) -> None:
        super().__init__()
        config, body = gpt2.config, gpt2.transformer
        self.tp = tp
        self.vocabulary, self.context = config.vocab_size, config.n_positions
        self.end_token = config.eos_token_id
        self.token_counts = [len(part) for part in body.wte.weight.tensor_split(tp.size())]
        self.first_token = sum(self.token_counts[: tp.rank()])
        self.embeddings = share_of(body.wte.weight, 0, tp)
        self.positions = body.wpe.weight.detach()
        self.blocks = nn.ModuleList(Block(block, tp) for block in body.h)
        self.norm = body.ln_f
        heads = len(share_of(torch.arange(config.n_head), 0, tp))
        self.cache_shape = [config.n_layer, 2, heads, self.context, config.n_embd // config.n_head]

    @torch.jit.export
    def new_cache(self) -> Tensor:
        """Room for the keys and values of this rank's heads."""
        return torch.empty(self.cache_shape)

    def embed(self, tokens: Tensor) -> Tensor:
        rows = tokens - self.first_token
        ours = (rows >= 0) & (rows < len(self.embeddings))
        return dist.functional.reduce_from_group(
            self.embeddings[rows * ours] * ours[:, None], self.tp
        )

    def forward(self, tokens: Tensor, cache: Tensor, start: int) -> Tensor:
        """The logits of the token after `tokens`, which follow `start` others that are cached."""
        x = self.embed(tokens) + self.positions[start : start + len(tokens)]
        for layer, block in enumerate(self.blocks):
            x = block(x, cache[layer], start)
        logits = self.embeddings @ self.norm(x[-1])
        return dist.functional.gather_from_group(logits, 0, self.tp, self.token_counts)


def save_shards(gpt2: Any, ranks: int, folder: Path) -> None:
    """Writes shard0.pt, shard1.pt and so on, from a transformers GPT2LMHeadModel in float32."""
    config = gpt2.config
    if not 1 <= ranks <= config.n_head:
        raise ValueError(f"this model's heads allow 1 to {config.n_head} ranks, not {ranks}")
    if config.activation_function != "gelu_new" or not config.tie_word_embeddings:
        raise ValueError("only GPT-2's own activation and tied embeddings are supported")
    folder.mkdir(parents=True, exist_ok=True)
    for rank in range(ranks):
        shard = ShardedGPT2(gpt2, dist.ProcessGroup("tp", rank=rank, size=ranks))
        dist.jit.script(shard.eval()).save(str(folder / f"shard{rank}.pt"))
