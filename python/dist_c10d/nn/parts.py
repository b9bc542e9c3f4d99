"""Makes known which tensors are parts of larger ones, so that torch's tools are right or refuse.

Parameters stay plain, since they are scripted, exported and used in every call. Their gradients,
and their values in a `state_dict`, are subclasses.
"""

import re
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.weak import WeakIdKeyDictionary

from .. import collectives
from .._errors import invalid, wrong_shard
from .._torch_compat import sharding as compat
from .cuts import Cut, Place

placements = WeakIdKeyDictionary()
"""The cut and the place of each split parameter."""

_COPIES = {"detach", "clone", "to", "cpu", "cuda", "contiguous", "pin_memory", "data"}
_COPIES |= {"float", "double", "half", "bfloat16"}
_RESHAPES = {"view", "reshape", "flatten", "ravel", "cat", "concat"}
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm", "linalg_matrix_norm", compat.NORMS_OF_A_LIST}


class _Marked(Tensor):
    """Computes as a plain tensor does. A subclass says which results stay marked."""

    @classmethod
    def __torch_function__(
        cls, func: Any, _types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with compat.without_subclasses():
            name = (func.__self__ if func.__name__ == "__get__" else func).__name__
            return cls._mark(name, args, func(*args, **(kwargs or {})))

    @classmethod
    def _mark(cls, function: str, args: Any, result: Any) -> Any:
        raise NotImplementedError

    def _as(self, kind: type[Tensor], data: Tensor) -> Any:
        result = data.as_subclass(kind)
        vars(result).update(vars(self))
        return result

    def __deepcopy__(self, _memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file holds a plain tensor, which opens without this package."""
        return self._as(Tensor, self).__reduce_ex__(protocol)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return self.as_subclass(Tensor).__repr__(**options)


class Part(_Marked):
    """Says where it lies in the whole tensor, in the words of torch.distributed.checkpoint."""

    global_shape: tuple[int, ...]
    global_offsets: tuple[tuple[int, ...], ...]
    local_offsets: tuple[tuple[int, ...], ...]
    local_sizes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tensor: Tensor, cut: Cut, rank: int) -> "Part":
        part, corner, chunks = tensor.as_subclass(cls), [0] * tensor.dim(), [*cut.chunks(rank)]
        part.global_shape = cut.resized(tensor.shape, cut.whole)
        part.global_offsets = tuple(cut.resized(corner, chunk.start) for chunk in chunks)
        part.local_offsets = tuple(cut.resized(corner, chunk.local_start) for chunk in chunks)
        part.local_sizes = tuple(cut.resized(tensor.shape, chunk.length) for chunk in chunks)
        return part

    @classmethod
    def _mark(cls, function: str, args: Any, result: Any) -> Any:
        is_copy = function in _COPIES and isinstance(args[0], cls) and type(result) is Tensor
        return args[0]._as(cls, result) if is_copy else result

    def __create_write_items__(self, name: str, _self: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        is_all = self.local_sizes == (self.global_shape,)
        if not is_all and not torch.distributed.is_initialized():
            raise invalid(
                "torch.distributed.checkpoint would save one rank's part alone. Call "
                "torch.distributed.init_process_group first, or use torch.save on each rank"
            )
        properties = metadata.TensorProperties.create_from_tensor(self)
        whole = torch.Size(self.global_shape)
        chunks = zip(map(torch.Size, self.global_offsets), self.local_sizes, strict=True)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    metadata.ChunkStorageMetadata(offsets, torch.Size(sizes)), properties, whole
                ),
            )
            for offsets, sizes in chunks
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        chunk = self.global_offsets.index(tuple(index.offset))
        extents = zip(self.local_offsets[chunk], self.local_sizes[chunk], strict=True)
        return self[tuple(slice(start, start + length) for start, length in extents)]


class SplitGradient(_Marked):
    """Its norm is not the whole gradient's, so it refuses to give one."""

    _place: tuple[Any, ...]
    _is_squared = False

    @classmethod
    def _mark(cls, function: str, args: Any, result: Any) -> Any:
        operands = args[0] if args and isinstance(args[0], (list, tuple)) else args[:1]
        first = next((each for each in operands if isinstance(each, cls)), None)
        if function in _NORMS or (function == "sum" and first is not None and first._is_squared):
            raise invalid(
                "this gradient is one rank's part, so its norm is not the whole model's. Use "
                "dist.nn.clip_grad_norm_, with a max_norm of math.inf if you only want the norm"
            )
        if first is None:
            return result
        if function == compat.UNSCALE_GRADIENTS:
            # A GradScaler must skip the step on every rank or on none.
            collectives.all_reduce(args[1], "max", Place(*first._place).handle())
        squares = function in ("pow", "__pow__", "square")
        if (squares or function in _COPIES or function in _RESHAPES) and type(result) is Tensor:
            result = first._as(cls, result)
            result._is_squared |= squares
        return result


def watch(parameter: Tensor, cut: Cut, place: Place) -> None:
    """From now on, it is known as a part, and so is its gradient."""
    if parameter in placements:
        if place.group is None and placements[parameter][1].group is not None:
            return  # A graph shares it with the shard that it was made from.
    elif parameter.is_floating_point() and parameter.is_leaf and not parameter.is_inference():
        trains = parameter.requires_grad  # A frozen one takes no hook, but may be thawed.
        parameter.requires_grad_().register_post_accumulate_grad_hook(_after_accumulating)
        parameter.requires_grad_(trains)
    placements[parameter] = cut, place


def _after_accumulating(parameter: Tensor) -> None:
    # DistributedDataParallel may yet replace the gradient with a view of its bucket.
    compat.after_backward(lambda: _mark_gradient(parameter))


def _mark_gradient(parameter: Tensor) -> None:
    gradient = parameter.grad
    if gradient is not None and type(gradient) is Tensor and not gradient.is_sparse:
        marked = gradient.as_subclass(SplitGradient)
        marked._place = tuple(placements[parameter][1])
        parameter.grad = marked


def stored_name(module: nn.Module, name: str) -> str:
    is_parametrized = parametrize.is_parametrized(module, name)
    return f"parametrizations.{name}.original" if is_parametrized else name


def bare_name(stored: str) -> str:
    return re.sub(r"parametrizations\.(\w+)\.original$", r"\1", stored)


class Parts:
    """Looks after one module's split tensors, and those that sharding has parametrized.

    In a `state_dict` they have the whole model's names, so that any number of ranks can load it.
    """

    def __init__(self, module: nn.Module, cuts: Mapping[str, Cut | None], place: Place) -> None:
        self.cuts, self.place = cuts, place
        self.watch(module)
        module.register_state_dict_post_hook(self)
        module.register_load_state_dict_pre_hook(self.before_loading)
        module.register_load_state_dict_post_hook(self.watch)

    def watch(self, module: nn.Module, *_hook_arguments: object) -> None:
        held = [(attrgetter(stored_name(module, k))(module), cut) for k, cut in self.cuts.items()]
        self.split = [(each, cut) for each, cut in held if cut and type(each) is nn.Parameter]
        for parameter, cut in self.split:
            watch(parameter, cut, self.place)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of a parameter has no hooks."""
        vars(self).update(state)
        for parameter, cut in self.split:
            watch(parameter, cut, self.place)

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        for name, cut in self.cuts.items():
            key = prefix + stored_name(module, name)
            # Tracing and exporting ask for the parameters themselves.
            if key in state and state[key] is not attrgetter(stored_name(module, name))(module):
                value = state.pop(key) if key != prefix + name else state[key]
                state[prefix + name] = Part.of(value, cut, self.place.rank) if cut else value

    def before_loading(
        self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        for name, cut in self.cuts.items():
            if isinstance(value := state.pop(prefix + name, None), Tensor):
                if cut and hasattr(value, "global_offsets"):
                    starts = [offsets[cut.dim] for offsets in value.global_offsets]
                    if starts != [chunk.start for chunk in cut.chunks(self.place.rank)]:
                        raise wrong_shard(f'"{prefix + name}" is the part of another rank')
                elif cut and value.dim() > cut.dim and value.size(cut.dim) == cut.whole:
                    value = cut.take(value.detach(), self.place.rank).clone()
                state[prefix + stored_name(module, name)] = plain(value)


def plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if isinstance(tensor, _Marked) else tensor
