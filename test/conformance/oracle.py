"""Seeded values, and what reducing them must give. The arithmetic is NumPy's."""

import functools

import numpy as np
import torch

FLOATS = [
    torch.float32,
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
# These can be moved, but have no arithmetic.
OPAQUE = [torch.float4_e2m1fn_x2, torch.bits8, torch.bits16]
DTYPES = [*FLOATS, *COMPLEX, *SIGNED, *UNSIGNED, torch.bool, *OPAQUE]

_COMBINE = {
    "sum": np.add,
    "avg": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
OPS = list(_COMBINE)


def is_defined(op, dtype):
    if dtype in OPAQUE:
        return False
    if dtype in COMPLEX:
        return op in ("sum", "avg")
    if dtype in FLOATS:
        return op not in ("band", "bor", "bxor")
    return op != "avg"


def carrier(dtype):
    """A dtype of the same width that torch can copy bit for bit, whatever the layout."""
    return {t.itemsize: t for t in (*SIGNED, torch.complex128)}[dtype.itemsize]


def to_bytes(tensor):
    """The logical values' bits, in row-major order."""
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    return plain.view(carrier(plain.dtype)).numpy().tobytes()


def join(combine, parts, dim=0):
    """`torch.cat` or `torch.stack`, for every dtype."""
    dtype = parts[0].dtype
    return combine([part.view(carrier(dtype)) for part in parts], dim).view(dtype)


def _as_complex(pairs):
    # An empty tensor from NumPy has strides that a complex view refuses.
    return torch.view_as_complex(pairs.clone(memory_format=torch.contiguous_format))


def draw(seed, shape, dtype, *, any_order=False):
    """Random values. With `any_order` they are 1 or 2, so that no reduction rounds or wraps."""
    random = np.random.default_rng(seed)
    if dtype in COMPLEX:
        pairs = draw(seed, (*shape, 2), dtype.to_real(), any_order=any_order)
        return _as_complex(pairs)
    if dtype == torch.bool:
        return torch.tensor(random.integers(0, 2, shape)).bool()
    if any_order:
        return torch.tensor(random.integers(1, 3, shape)).to(dtype)
    if dtype in FLOATS:
        # Never zero, since neither sign of zero is the greater.
        values = np.asarray(random.uniform(-1.5, 1.5, shape))
        return torch.tensor(values + np.copysign(0.25, values)).to(dtype)
    bits = random.integers(-(2**63), 2**63 - 1, shape, endpoint=True)
    return torch.tensor(bits).to(carrier(dtype)).view(dtype)


def reduce(op, values, per_member=1):
    """Folds each member's own values from the left, and then the members' results.

    Floats narrower than 32 bits accumulate in float32, and round once.
    """
    dtype = values[0].dtype
    if dtype in COMPLEX:
        return _as_complex(reduce(op, [torch.view_as_real(v) for v in values], per_member))
    is_narrow = dtype in FLOATS and dtype.itemsize < 4
    arrays = [(value.float() if is_narrow else value).numpy() for value in values]
    with np.errstate(all="ignore"):
        fold = functools.partial(functools.reduce, _COMBINE[op])
        total = fold(fold(arrays[i : i + per_member]) for i in range(0, len(arrays), per_member))
        if op == "avg":
            total = total / total.dtype.type(len(values))
    return torch.from_numpy(np.array(total)).to(dtype)
