"""Shows TorchScript's compiler our names where a model has torch.distributed's."""

import contextlib
from types import ModuleType
from typing import Any

import torch

from ... import messages, ranks, reduce_op
from ..._torch_compat import c10d, torchscript
from . import stand_ins
from .groups import Groups
from .patching import by_identity, modules_of, namespaces_of, pairs, replaced

_MESSAGES = "send recv isend irecv batch_isend_irecv P2POp"


def _always() -> bool:
    """A shard that skipped its calls for want of a group would give a wrong value."""
    return True


def _replacements() -> list[tuple[Any, Any]]:
    default_group: Any = ModuleType("group")
    default_group.WORLD = None
    names = {
        **stand_ins.IN_PLACE,
        **{name: getattr(ranks, name) for name in f"get_rank {stand_ins.GROUP_QUERIES}".split()},
        **{name: getattr(messages, name) for name in _MESSAGES.split()},
        "is_available is_initialized": _always,
        "ReduceOp": reduce_op,
        "group GroupMember": default_group,
    }
    return [
        *pairs(torch.distributed, names),
        *pairs(c10d.nn_functions(), stand_ins.OF_NN),
        *pairs(c10d.functional_collectives(), stand_ins.FUNCTIONAL),
        *pairs(c10d.functional_collectives(), {"wait_tensor": stand_ins.wait_tensor}),
    ]


def script(model: Any, used: Groups, *args: Any, **options: Any) -> Any:
    used.handle(None)

    def as_handle(value: Any) -> Any:
        return used.handle(value) if isinstance(value, torch.distributed.ProcessGroup) else None

    def attempt(*more: tuple[Any, Any]) -> Any:
        substitute = by_identity([*_replacements(), *more])
        with (
            replaced(namespaces_of(model), substitute),
            replaced(modules_of(model), as_handle),
            torchscript.uncached(),
        ):
            return torchscript.script(model, *args, **options)

    try:
        return attempt()
    except RuntimeError:
        # In a script a function is no value, and `P2POp` takes one as a value.
        with contextlib.suppress(RuntimeError):
            return attempt(*pairs(torch.distributed, {"isend": "isend", "irecv": "irecv"}))
        raise
