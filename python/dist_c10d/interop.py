"""Our groups under torch.distributed, its groups under us, and backends from others."""

import sys
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch.distributed

from ._classes import Group, ProcessGroup
from ._native import extension
from .groups import name_of
from .ranks import get_process_group_ranks

_c10d: Any = torch.distributed.distributed_c10d


def register_backend(
    name: str, factory: Callable[[torch.distributed.Store, int, int, timedelta], object]
) -> None:
    """Lets groups be created with this backend name.

    `factory(store, rank, size, timeout)` returns a c10d backend or process group, such as an
    instance of a Python subclass of `torch.distributed.ProcessGroup`.
    """
    extension.register_backend(name, factory)


def adopt(pg: torch.distributed.ProcessGroup, name: str) -> ProcessGroup:
    """Gives a torch.distributed group a name here. Destroying the name leaves `pg` running."""
    if pg is _c10d.GroupMember.NON_GROUP_MEMBER:
        return extension.new_handle(name, is_inert=True)
    known = pg in _c10d._world.pg_group_ranks
    ranks = torch.distributed.get_process_group_ranks(pg) if known else []
    extension.adopt(pg, name, ranks)
    return extension.new_handle(name)


def to_torch(group: Group = None) -> torch.distributed.ProcessGroup:
    """A view of the group that torch.distributed's functions, DDP and FSDP take as theirs."""
    view = extension.to_torch(name_of(group))
    # torch.distributed translates ranks, and finds names and devices, through tables of its own.
    tables = _c10d._world
    ranks = get_process_group_ranks(group)
    tables.pg_group_ranks[view] = {rank: position for position, rank in enumerate(ranks)}
    tables.pg_map.setdefault(view, ("dist_c10d", None))
    tables.pg_names.setdefault(view, view.group_name)
    tables.pg_backend_config.setdefault(view, "cpu:dist_c10d,cuda:dist_c10d")
    return view


def _create_torch_backend(options: Any, _backend_options: object) -> Any:
    # ShardedTensor sends its data to any device that is listed here. Looking for a GPU at import
    # would be too soon for programs that set CUDA_VISIBLE_DEVICES.
    devices = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
    _c10d.Backend.backend_capability["dist_c10d"] = devices
    ranks = list(options.global_ranks_in_group)
    backend = extension.new_torch_backend(
        options.store,
        options.group_rank,
        ranks or list(range(options.group_size)),
        # torch numbers its default group 0 only if no earlier attempt has failed.
        f"torch:{options.group_id if ranks else 0}",
        options.timeout,
    )
    return _under_our_name(backend, sys._getframe(1).f_locals)


def _under_our_name(backend: Any, caller: Mapping[str, Any]) -> Any:
    """A group to replace the one that torch is making, whose name would be "custom".

    Only the caller's variables tell whether that group would have held anything but `backend`. If
    it might, this returns the backend for torch to put in it.
    """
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


# torch 2.11's split_group deep-copies this. Given None, it asks the backend for its options.
if not hasattr(extension.TorchBackend, "options"):
    extension.TorchBackend.options = None

torch.distributed.Backend.register_backend(
    "dist_c10d", _create_torch_backend, extended_api=True, devices=["cpu", "cuda"]
)
