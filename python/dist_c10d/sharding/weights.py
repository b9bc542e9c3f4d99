"""Gives a shard its parts of the model's values, and identifies those values on the way."""

import ctypes
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.cuts import Cut
from .checkpoints import Checkpoint, chunks_of
from .plans import digest
from .tensors import Model, cannot_split, copy_with, like, on_meta


def with_parts(
    model: Model, cuts: Mapping[str, Cut], rank: int, checkpoint: Checkpoint | None
) -> tuple[Model, int]:
    """A copy of the model with this rank's parts, and an identity of all of the model's values."""
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    checksums: list[tuple[str, int]] = []
    skeleton = on_meta(model) if checkpoint else model

    def part_of(names: list[str], whole: Tensor) -> Tensor:
        name, cut = names[0], cuts.get(names[0])
        device = torch.device("cpu") if checkpoint and whole.is_meta else whole.device
        shape = cut.resized(whole.shape, cut.sizes[rank]) if cut else whole.shape
        part = torch.empty(shape, dtype=whole.dtype, device=device)
        if checkpoint and (stored := next(filter(checkpoint.holds, names), None)):
            chunks: Iterable[Tensor] = checkpoint.rows(stored)
        elif checkpoint and id(whole) in saved and not checkpoint.may_lack(name):
            raise cannot_split(name, f"{checkpoint.files.path} does not hold it")
        else:
            values = _initial_value(skeleton, name) if checkpoint and whole.is_meta else whole
            chunks = (torch.atleast_1d(values.detach())[rows] for rows in chunks_of(whole.shape))
        if not part.is_meta:
            checksum = _fill(torch.atleast_1d(part), chunks, cut, rank)
            if id(whole) in saved:
                checksums.append((name, checksum))
        return like(whole, part)

    result = copy_with(model, part_of)
    return result, digest(checksums) if checksums else 0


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


def _initial_value(skeleton: nn.Module, name: str) -> Tensor:
    """Of a buffer that no checkpoint holds, like rotary frequencies, which transformers makes."""
    *words, attribute = name.split(".")
    chain = [skeleton.get_submodule(".".join(words[:n])) for n in range(len(words), -1, -1)]
    layer = chain[0]
    for depth, module in enumerate(chain):  # It may be made along with any module around it.
        model: Any = next((each for each in chain[depth:] if hasattr(each, "_init_weights")), None)
        values = []
        for before in (0, 1) if model is not None else ():  # Both must be overwritten.
            blank = torch.full_like(getattr(layer, attribute), before, device="cpu")
            setattr(layer, attribute, blank)
            model._init_weights(module)
            values.append(getattr(layer, attribute))
        if values and torch.equal(*values):
            return values[0]
    raise cannot_split(name, "it is a buffer that checkpoints leave out, so it cannot be meta")
