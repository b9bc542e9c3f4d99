"""Random weights of any size that take next to no memory, with which a model can be run.

A sketch is a sum of a few outer products, kept as one thin factor for each dimension. A product
with it costs as much as its inputs and outputs. Its part along a dimension is the same part of that
factor, and so is the gradient of that part.
"""

import contextlib
import functools
import math
import string
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_compat import sharding as compat
from .._torch_compat.export import pytree
from ..nn.cuts import Cut
from .tensors import copy_with, parent_of, python_modules

TERMS = 8
OFFSETS = 4093
MOST_DENSE_ELEMENTS = 1 << 27

_METADATA = {"size", "dim", "numel", "stride", "data_ptr", "is_floating_point", "is_contiguous"}
_METADATA |= {"__get__", "__len__", "element_size", "is_complex"}
_IDENTITIES = {"to", "float", "contiguous", "type_as", "set_"}


def noise(key: object, *shape: int) -> Tensor:
    """Normal values that depend on the key alone, and leave torch's generator as it is."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
    return torch.randn(shape, generator=generator, dtype=torch.float32)


@functools.cache
def _pool(power: int) -> Tensor:
    return noise("pool", (1 << power) + OFFSETS, TERMS)


def _factor(key: object, length: int) -> Tensor:
    """All factors are windows on a few tensors, so that layers and ranks add no memory."""
    start = zlib.crc32(repr(key).encode()) % OFFSETS
    return _pool((length - 1).bit_length())[start : start + length]


Observer = Callable[[str, tuple[int, int] | None, Tensor | None, Tensor], Tensor]
"""Is told of each use of a weight, with `x` and the result `y`, and returns what replaces `y`.

A product has two axes: the one that `x` met, or was an index into, and the one that made `y`.
"""


class Sketch(Tensor):
    key: str
    factors: dict[int, Tensor]
    """By the weight's own axis, in the order of this view's dimensions."""
    scale: Tensor
    observe: Observer

    @classmethod
    def of(cls, **members: Any) -> "Sketch":
        shape = [len(factor) for factor in members["factors"].values()]
        result = torch.zeros((), dtype=torch.float32).expand(shape).as_subclass(cls)
        vars(result).update(members)
        return result

    def _with(self, factors: Any, scale: Tensor | float = 1) -> "Sketch":
        return self.of(**vars(self) | {"factors": dict(factors), "scale": self.scale * scale})

    def _transposed(self, first: int = -2, second: int = -1) -> "Sketch":
        items = list(self.factors.items())
        items[first], items[second] = items[second], items[first]
        return self._with(items)

    def _dense(self) -> Tensor:
        if self.numel() > MOST_DENSE_ELEMENTS:
            raise NotImplementedError(f"{self.key} is large, and not used in a matrix product")
        letters = string.ascii_lowercase[: len(self.factors)]
        formula = f"z,{','.join(f'{letter}z' for letter in letters)}->{letters}"
        dense = torch.einsum(formula, self.scale, *self.factors.values())
        return self.observe(self.key, None, None, dense)

    def _product(self, x: Tensor, bias: Tensor | None = None, ends: Tensor | None = None) -> Tensor:
        """`x @ self`. With `ends`, each matrix of a stack takes the rows of `x` up to its end."""
        *stack, (first, inner), (second, outer) = self.factors.items()
        terms = (x.float() @ inner) * self.scale
        if ends is not None:
            terms = terms * stack[0][1][torch.bucketize(torch.arange(len(x)), ends, right=True)]
        elif stack:
            terms = terms * stack[0][1][:, None]
        y = terms @ outer.T
        return self.observe(self.key, (first, second), x, y if bias is None else y + bias)

    @classmethod
    def __torch_function__(
        cls, func: Any, _types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__" and func.__self__.__name__ in ("T", "mT", "data"):
            name = func.__self__.__name__
        if name in _METADATA:
            with compat.without_subclasses():
                return func(*args, **kwargs)
        match name, *args:
            case _, Sketch() as weight, *_ if name in _IDENTITIES:
                return weight
            case _, Sketch(), Sketch(), *_:
                pass
            case "t" | "T" | "mT" | "transpose", Sketch() as weight, *dims:
                return weight._transposed(*dims)
            case "linear", x, Sketch() as weight, *bias:
                return weight._transposed()._product(x, *bias, **kwargs)
            case "addmm", bias, x, Sketch() as weight if not kwargs:
                return weight._product(x, bias)
            case "matmul" | "__matmul__" | "mm" | "bmm", x, Sketch() as weight:
                return weight._product(x)
            case "bmm", Sketch() as weight, x:
                return weight._transposed()._product(x.mT).mT
            case compat.GROUPED_PRODUCT, x, Sketch() as weight, *_:
                return weight._product(x, kwargs.get("bias"), kwargs["offs"])
            case "embedding", indices, Sketch() as weight, *_:
                (first, inner), (second, outer) = weight.factors.items()
                y = (nn.functional.embedding(indices, inner) * weight.scale) @ outer.T
                return weight.observe(weight.key, (first, second), None, y)
            case "__getitem__", Sketch() as weight, int() | Tensor() as index if weight.dim() > 2:
                (axis, factor), *rest = weight.factors.items()
                if (rows := factor[index]).dim() == 1:
                    return weight._with(rest, rows)
                if rows.dim() == 2:
                    return weight._with([(axis, rows), *rest])
            case "sum_shared", Sketch() as weight, dim, *rest:
                axis = list(weight.factors)[dim]
                return weight._with(weight.factors | {axis: func(weight.factors[axis], 0, *rest)})
        args, kwargs = pytree.tree_map_only(Sketch, Sketch._dense, (args, kwargs))
        return func(*args, **kwargs)


Leaves = dict[tuple[str, int | None], Tensor]
"""What gradients are taken for: by name and axis a factor, and by name and None a plain tensor."""


def sketched(
    model: nn.Module, cuts: dict[str, Cut], rank: int = 0, observe: Observer = lambda *use: use[-1]
) -> tuple[nn.Module, Leaves]:
    """A copy in float32 on the CPU, with this rank's part of weights that all ranks draw alike."""
    leaves: Leaves = {}
    ordinary = python_modules(model)

    def value_of(names: list[str], tensor: Tensor) -> Tensor:
        name, cut = names[0], cuts.get(names[0])
        is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        if is_weight and tensor.dim() > 1 and parent_of(name) in ordinary:
            factors = {dim: _factor((name, dim), n) for dim, n in enumerate(tensor.shape)}
            if cut:
                factors[cut.dim] = cut._replace(dim=0).take(factors[cut.dim], rank)
            leaves.update({(name, dim): each.requires_grad_() for dim, each in factors.items()})
            inputs = tensor.size(-1) if tensor.dim() < 4 else math.prod(tensor.shape[1:])
            scale = torch.full([TERMS], max(TERMS * inputs, 1) ** -0.5, dtype=torch.float32)
            return Sketch.of(key=name, factors=factors, scale=scale, observe=observe)
        if is_weight or (tensor.is_meta and tensor.is_floating_point()):
            value = noise(name, *tensor.shape).sigmoid() + 0.25
        elif tensor.is_meta:  # A mask hides nothing, and an index is in range.
            value = torch.full(tensor.shape, tensor.dtype == torch.bool, dtype=tensor.dtype)
        else:
            value = tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)
        value = (cut.take(value, rank) if cut else value).clone()
        if is_weight:
            value = leaves[name, None] = nn.Parameter(value)
        return value

    result = copy_with(model, value_of).eval()
    for module in result.modules():
        # A scan pads the tokens to whole chunks, and takes the square of that in time and memory.
        if type(chunk := vars(module).get("chunk_size")) is int:
            vars(module)["chunk_size"] = min(chunk, 4)
        kernel = getattr(getattr(module, "config", None), "_attn_implementation", None) or ""
        if "flash" in kernel or "flex" in kernel:  # They need a GPU.
            with contextlib.suppress(AttributeError):
                module.config._attn_implementation = "eager"
    return result, leaves


def set_training(twin: nn.Module, is_training: bool) -> nn.Module:
    """But for `nn.Dropout`, whose masks no two runs would share."""
    for module in twin.modules():
        module.training = is_training and type(module) is not nn.Dropout
    return twin
