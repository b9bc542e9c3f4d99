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
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..nn.cuts import Cut
from .tensors import Model, copy_with, parent_of, python_modules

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


class Observer(Protocol):
    def product(self, name: str, axes: tuple[int, int], x: Tensor | None, y: Tensor) -> Tensor:
        """`x` met the weight's first axis, or was an index into it. Returns what replaces `y`."""

    def other_use(self, name: str) -> None: ...


@dataclass
class Factors:
    name: str
    factors: dict[int, Tensor]
    """By the weight's own axis, in the order of this view's dimensions."""
    scale: Tensor
    observer: Observer | None

    def sketch(self) -> "Sketch":
        shape = [len(factor) for factor in self.factors.values()]
        result = torch.zeros((), dtype=torch.float32).expand(shape).as_subclass(Sketch)
        result.terms = self
        return result

    def changed(self, dim: int, change: Callable[[Tensor], Tensor]) -> "Sketch":
        axis = list(self.factors)[dim]
        return replace(self, factors={**self.factors, axis: change(self.factors[axis])}).sketch()

    def transposed(self, first: int = -2, second: int = -1) -> "Factors":
        items = list(self.factors.items())
        items[first], items[second] = items[second], items[first]
        return replace(self, factors=dict(items))

    def selected(self, index: Any) -> "Factors":
        (_, first), *rest = self.factors.items()
        return replace(self, factors=dict(rest), scale=self.scale * first[index])

    def dense(self) -> Tensor:
        if math.prod(map(len, self.factors.values())) > MOST_DENSE_ELEMENTS:
            raise NotImplementedError(f"{self.name} is large, and not used in a matrix product")
        if self.observer:
            self.observer.other_use(self.name)
        letters = string.ascii_lowercase[: len(self.factors)]
        formula = f"z,{','.join(f'{letter}z' for letter in letters)}->{letters}"
        return torch.einsum(formula, self.scale, *self.factors.values())

    def product(self, x: Tensor, bias: Tensor | None = None, ends: Tensor | None = None) -> Tensor:
        """`x @ self`. With `ends`, each matrix of a stack takes the rows of `x` up to its end."""
        *stack, inner, outer = self.factors.values()
        terms = (x.float() @ inner) * self.scale
        if ends is not None:
            terms = terms * stack[0][torch.bucketize(torch.arange(len(x)), ends, right=True)]
        elif stack:
            terms = terms * stack[0][:, None]
        y = terms @ outer.T
        return self._observed(x, y if bias is None else y + bias)

    def rows(self, indices: Tensor) -> Tensor:
        first, second = self.factors.values()
        return self._observed(
            None, (nn.functional.embedding(indices, first) * self.scale) @ second.T
        )

    def _observed(self, x: Tensor | None, y: Tensor) -> Tensor:
        *_, first, second = self.factors
        return self.observer.product(self.name, (first, second), x, y) if self.observer else y


class Sketch(Tensor):
    terms: Factors

    @classmethod
    def __torch_function__(
        cls, func: Any, _types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__" and func.__self__.__name__ in ("T", "mT", "data"):
            name = func.__self__.__name__
        if name in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        operands: list[Any] = [each.terms if isinstance(each, Sketch) else each for each in args]
        match name, *operands:
            case _, Factors(), *_ if name in _IDENTITIES:
                return args[0]
            case "t" | "T" | "mT" | "transpose", Factors() as weight, *dims:
                return weight.transposed(*dims).sketch()
            case "linear", Tensor() as x, Factors() as weight, *bias:
                return weight.transposed().product(x, *bias, **kwargs)
            case "addmm", Tensor() as bias, Tensor() as x, Factors() as weight if not kwargs:
                return weight.product(x, bias)
            case "matmul" | "__matmul__" | "mm" | "bmm", Tensor() as x, Factors() as weight:
                return weight.product(x)
            case "bmm", Factors() as weight, Tensor() as x:
                return weight.transposed().product(x.mT).mT
            case "_grouped_mm", Tensor() as x, Factors() as weight, *_:
                return weight.product(x, kwargs.get("bias"), kwargs["offs"])
            case "embedding", Tensor() as indices, Factors() as weight, *_:
                return weight.rows(indices)
            case "__getitem__", Factors() as weight, int() | Tensor() as i if args[0].dim() > 2:
                if isinstance(i, int) or i.dim() == 0:
                    return weight.selected(i).sketch()
                if i.dim() == 1:
                    return weight.changed(0, lambda factor: factor[i])
            case "sum_shared", Factors() as weight, int() as dim, *rest:
                return weight.changed(dim, lambda factor: func(factor, 0, *rest))
        args, kwargs = torch.utils._pytree.tree_map_only(
            Sketch, lambda each: each.terms.dense(), (args, kwargs)
        )
        return func(*args, **kwargs)


Leaves = dict[tuple[str, int | None], Tensor]
"""What gradients are taken for: by name and axis a factor, and by name and None a plain tensor."""


def sketched(
    model: Model, cuts: dict[str, Cut], rank: int = 0, observer: Observer | None = None
) -> tuple[Model, Leaves]:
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
            return Factors(name, factors, scale, observer).sketch()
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
                module.config._attn_implementation = "eager"  # type: ignore[union-attr]
    return result, leaves
