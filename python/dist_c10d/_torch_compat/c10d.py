"""torch.distributed's own tables of groups, and the variables with which it makes one.

Needed by torch 2.10 to 2.16.
"""

import sys
from typing import Any

import torch.distributed

from .._native import extension

_c10d: Any = torch.distributed.distributed_c10d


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
