"""Gives a shard its parts of the model's values, and identifies those values on the way."""

import ctypes
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.cuts import Cut
from .checkpoints import Checkpoint
from .tensors import copy_with, digest, like


def with_parts(
    model: nn.Module, cuts: Mapping[str, Cut], rank: int, checkpoint: Checkpoint | None
) -> tuple[Any, int]:
    """A copy of the model with this rank's parts, and an identity of all of the model's values."""
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    checksums: list[tuple[str, int]] = []

    def part_of(names: list[str], whole: Tensor) -> Tensor:
        name, cut = names[0], cuts.get(names[0])
        device = torch.device("cpu") if checkpoint and whole.is_meta else whole.device
        shape = cut.resized(whole.shape, cut.sizes[rank]) if cut else whole.shape
        part = torch.empty(shape, dtype=whole.dtype, device=device)
        if not part.is_meta:
            chunks = checkpoint.values(names, whole) if checkpoint else [whole.detach()]
            checksum = _fill(torch.atleast_1d(part), chunks, cut, rank)
            if id(whole) in saved:
                checksums.append((name, checksum))
        return like(whole, part)

    return copy_with(model, part_of), digest(checksums) if checksums else 0


def _fill(part: Tensor, chunks: Iterable[Tensor], cut: Cut | None, rank: int) -> int:
    """Returns a checksum of the whole tensor, so that ranks with different models find out."""
    checksum = start = done = 0
    for chunk in map(torch.atleast_1d, chunks):
        data = chunk.cpu().contiguous()
        checksum = zlib.crc32((ctypes.c_char * data.nbytes).from_address(data.data_ptr()), checksum)
        if cut and cut.dim == 0:
            pieces = [chunk[max(a - start, 0) : max(b - start, 0)] for a, b in cut.runs[rank]]
        else:
            pieces = [cut.take(chunk, rank) if cut else chunk]
        for piece in pieces:
            part[done : done + len(piece)] = piece
            done += len(piece)
        start += len(chunk)
    return checksum
