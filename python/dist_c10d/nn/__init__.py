"""Layers that work across the members of a group. They script, export and train."""

from .sync_batch_norm import SyncBatchNorm
from .tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    VocabParallelHead,
)
from .training import clip_grad_norm_

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "SyncBatchNorm",
    "VocabParallelEmbedding",
    "VocabParallelHead",
    "clip_grad_norm_",
]
