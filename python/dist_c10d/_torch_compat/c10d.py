"""torch.distributed's own tables of groups, its functional collectives, and how it makes a group.

Needed by torch 2.10 to 2.16.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

import torch.distributed

from .._native import extension

_c10d: Any = torch.distributed.distributed_c10d

_FUNCTIONAL = "torch.distributed._functional_collectives"
_NN = "torch.distributed.nn.functional"
PUBLIC_MODULES = ("torch.distributed", "torch.distributed.nn", _NN, _FUNCTIONAL)
"""Those from which models take their calls."""
OP_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
IDENTITY_OPS = ("wait_tensor", "_wrap_tensor_autograd")


def functional_collectives() -> ModuleType:
    return importlib.import_module(_FUNCTIONAL)


def nn_functions() -> ModuleType:
    return importlib.import_module(_NN)


def resolve(group: Any) -> Any:
    """The group that a functional collective would find."""
    if group is None or isinstance(group, torch.distributed.ProcessGroup):
        return torch.distributed.group.WORLD if group is None else group
    return _c10d._resolve_process_group(functional_collectives()._resolve_group_name(group))


def own_rank() -> int:
    return _c10d.get_rank()


def is_our_view(group: torch.distributed.ProcessGroup) -> bool:
    """Whether it is one that `to_torch` gives. torch has made all others, each with a store."""
    return _c10d._world.pg_map.get(group, (None, None))[1] is None


def ranks_if_known(group: torch.distributed.ProcessGroup) -> list[int]:
    return list(_c10d._world.pg_group_ranks.get(group, ()))


def enter_in_tables(view: torch.distributed.ProcessGroup, ranks: list[int]) -> None:
    """torch.distributed translates ranks, and finds names and devices, through these."""
    tables = _c10d._world
    tables.pg_group_ranks[view] = {rank: position for position, rank in enumerate(ranks)}
    tables.pg_map.setdefault(view, ("dist_c10d", None))
    tables.pg_names.setdefault(view, view.group_name)
    tables.pg_backend_config.setdefault(view, "cpu:dist_c10d,cuda:dist_c10d")


def under_our_name(backend: Any) -> Any:
    """A group to replace the one that torch is making, whose name would be "custom".

    Only the variables of torch's function, which called our caller, tell whether that group would
    have held anything but `backend`. If it might, this returns the backend for torch to put in it.
    """
    caller = sys._getframe(2).f_locals
    group, config = caller.get("pg"), caller.get("backend_config")
    is_wrapped = _c10d.get_debug_level() == _c10d.DebugLevel.DETAIL
    if group is None or config is None or is_wrapped:
        return backend
    by_device = config.get_device_backend_map()
    if set(by_device.values()) != {"dist_c10d"}:
        return backend
    devices = [torch.device(device) for device in by_device]
    return extension.new_torch_group(
        backend, devices, group.get_group_store(), group.bound_device_id
    )
