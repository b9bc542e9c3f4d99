"""Layers that work across the members of a group. They script, export and train."""

from .sync_batch_norm import SyncBatchNorm
from .tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    VocabParallelHead,
)

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "SyncBatchNorm",
    "VocabParallelEmbedding",
    "VocabParallelHead",
]
