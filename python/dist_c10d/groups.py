"""Creating and destroying groups. Scripts do this through the methods of `frontend`."""

import math
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple, cast

import torch

from . import _baked
from ._classes import AnyStore, Group, ProcessGroup, eager_frontend
from ._errors import invalid
from ._native import extension

__all__ = [
    "WorldInfo",
    "available_backends",
    "destroy_process_group",
    "init_from_mpi",
    "init_process_group",
    "new_group",
    "new_mesh",
    "world_info",
]


class WorldInfo(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    master_addr: str
    master_port: int


def to_milliseconds(timeout: timedelta | None) -> int:
    if timeout is None:
        return 0
    if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
        raise invalid(f"timeout must be a positive timedelta, not {timeout!r}")
    return math.ceil(timeout / timedelta(milliseconds=1))


def name_of(group: Group) -> str:
    """The name by which the extension finds a live group. Checks what a handle expects."""
    if group is None or isinstance(group, str):
        return "world" if group is None else group
    eager_frontend.get_name_of_process_group(group)
    return group.name()


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: "AnyStore | torch.distributed.Store | None" = None,
    group_name: str = "world",
    *,
    device_id: torch.device | int | None = None,
) -> ProcessGroup:
    """Creates the default group. Blocks until every process has called it.

    The processes meet through `init_method` ("env://", the default, "tcp://host:port" or
    "file:///path") or through `store`. The timeout is ten minutes by default. `device_id` is
    accepted for ported programs, and ignored: a call uses the device of its tensors.
    """
    if isinstance(store, torch.distributed.Store):
        store = extension.adopt_store(store)
    return eager_frontend.init_process_group(
        backend, init_method, to_milliseconds(timeout), world_size, rank, store, group_name
    )


def init_from_mpi(
    comm: Any,
    backend: str | None = None,
    timeout: timedelta | None = None,
    group_name: str = "world",
) -> ProcessGroup:
    """Creates the default group from the processes of an mpi4py communicator, with their ranks.

    They all call it. It needs no address or variable, and uses `comm` only until it returns.
    """
    extension.init_from_all_gather(
        comm.rank,
        comm.size,
        lambda own: b"".join(comm.allgather(own)),
        backend or "",
        to_milliseconds(timeout),
        group_name,
    )
    return extension.new_handle(group_name or "world")


def new_group(
    ranks: Iterable[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    *,
    name: str | None = None,
    high_priority_stream: bool = False,
    check_calls: bool = False,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: torch.device | int | None = None,
) -> ProcessGroup:
    """Creates a group of these global ranks, sorted; by default of all.

    Only members need to call it, and others get an inert handle. `high_priority_stream` and
    `check_calls` are for NCCL: with the second, a collective is launched only once the members
    agree on it. The last three arguments are accepted for ported programs, and ignored.
    """
    return eager_frontend.new_group(
        None if ranks is None else list(ranks),
        to_milliseconds(timeout),
        backend,
        name,
        high_priority_stream,
        check_calls,
    )


def new_mesh(axes: Mapping[str, int]) -> dict[str, ProcessGroup]:
    """Lays the world out row-major, and creates this process's group along each named axis."""
    return eager_frontend.new_mesh(dict(axes))


def destroy_process_group(group: Group = None) -> None:
    """Finishes the group's pending work and frees its name. None means every group."""
    eager_frontend.destroy_process_group(group)


def available_backends() -> list[str]:
    """The backends that can run in this process."""
    return eager_frontend.available_backends()


def world_info() -> WorldInfo:
    """Describes the default group or, before there is one, what the launcher's variables say."""
    if _baked.is_being_saved():
        return cast(WorldInfo, _baked.WorldInGraph())
    return WorldInfo(*eager_frontend.world_info())
