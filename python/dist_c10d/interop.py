"""Our groups under torch.distributed, its groups under us, and backends from others."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed

from ._classes import Group, ProcessGroup
from ._native import extension
from ._torch_compat import c10d
from .groups import name_of
from .ranks import get_process_group_ranks

__all__ = ["adopt", "register_backend", "to_torch"]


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
    if isinstance(pg, int) and pg == torch.distributed.GroupMember.NON_GROUP_MEMBER:
        return extension.new_handle(name, is_inert=True)
    extension.adopt(pg, name, c10d.ranks_if_known(pg))
    return extension.new_handle(name)


def to_torch(group: Group = None) -> torch.distributed.ProcessGroup:
    """A view of the group that torch.distributed's functions, DDP and FSDP take as theirs."""
    view = extension.to_torch(name_of(group))
    c10d.enter_in_tables(view, get_process_group_ranks(group))
    return view


def _create_torch_backend(options: Any, _backend_options: object) -> Any:
    # ShardedTensor sends its data to any device that is listed here. Looking for a GPU at import
    # would be too soon for programs that set CUDA_VISIBLE_DEVICES.
    devices = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
    torch.distributed.Backend.backend_capability["dist_c10d"] = devices
    ranks = list(options.global_ranks_in_group)
    backend = extension.new_torch_backend(
        options.store,
        options.group_rank,
        ranks or list(range(options.group_size)),
        # torch numbers its default group 0 only if no earlier attempt has failed.
        f"torch:{options.group_id if ranks else 0}",
        options.timeout,
    )
    return c10d.under_our_name(backend)


# torch 2.11's split_group deep-copies this. Given None, it asks the backend for its options.
if not hasattr(extension.TorchBackend, "options"):
    extension.TorchBackend.options = None

torch.distributed.Backend.register_backend(
    "dist_c10d", _create_torch_backend, extended_api=True, devices=["cpu", "cuda"]
)
