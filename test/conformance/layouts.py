"""Lays logical values out in memory in awkward ways, with guard elements around and between."""

import torch

from .oracle import COMPLEX, carrier

LAYOUTS = ["contiguous", "offset", "strided", "padded", "reversed", "channels_last", "conj", "neg"]

_GUARD_BYTE = 0x01
_NEGATABLE = [torch.float16, torch.float32, torch.float64, torch.complex64, torch.int32]


def _geometry(layout, shape):
    """The strides, the offset, and how many elements the storage holds."""
    fastest_first = list(reversed(range(len(shape))))
    if layout == "reversed":
        fastest_first.reverse()
    elif layout == "channels_last" and len(shape) > 2:
        fastest_first.insert(0, fastest_first.pop(-2))
    strides = [0] * len(shape)
    step = 2 if layout == "strided" else 1
    for dim in fastest_first:
        strides[dim] = step
        step *= max(shape[dim], 1) + (layout == "padded")
    offset = 3 if layout == "offset" else 0
    return strides, offset, offset + step + 2


class Placed:
    """`tensor` holds `value` in the layout, and `storage` is all the bytes beneath and around it.

    A layout that the dtype or shape cannot have gives a contiguous tensor.
    """

    def __init__(self, value, layout, device="cpu"):
        dtype = value.dtype
        strides, offset, length = _geometry(layout, value.shape)
        self.storage = torch.full(
            (length * dtype.itemsize,), _GUARD_BYTE, dtype=torch.uint8, device=device
        )
        self.tensor = self.storage.view(dtype).as_strided(value.shape, strides, offset)
        raw = self.tensor.view(carrier(dtype))
        if layout == "conj" and dtype in COMPLEX:
            value, self.tensor = value.conj().resolve_conj(), self.tensor.conj()
        elif layout == "neg" and dtype in _NEGATABLE:
            value, self.tensor = _negated(value), torch._neg_view(self.tensor)
        raw.copy_(value.view(carrier(dtype)))


def _negated(value):
    return torch._neg_view(value).resolve_neg()


def same_memory(first, second):
    """Whether two `Placed` agree in every byte, but for the signs of zeros."""
    mine, theirs = first.storage.cpu(), second.storage.cpu()
    if torch.equal(mine, theirs):
        return True
    # Negating a zero gives +0 in some of torch's kernels, and -0 in others.
    dtype = first.tensor.dtype
    flipped = first.tensor.is_neg() or first.tensor.is_conj()
    if not flipped or not (dtype.is_complex or dtype.is_floating_point):
        return False
    return torch.equal(mine.view(dtype.to_real()), theirs.view(dtype.to_real()))
