"""The rest of torch.distributed's everyday names, so that a program ports by its import."""

import os
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Optional

from torch.distributed import (
    Backend,
    DistBackendError,
    DistError,
    DistNetworkError,
    DistStoreError,
    is_torchelastic_launched,
)

from . import _baked
from ._classes import Group, ProcessGroup
from ._errors import invalid
from ._native import extension
from .groups import available_backends, new_group, world_info
from .ranks import get_process_group_ranks, get_rank

__all__ = [
    "Backend",
    "DistBackendError",
    "DistError",
    "DistNetworkError",
    "DistStoreError",
    "GroupMember",
    "get_node_local_rank",
    "group",
    "is_available",
    "is_backend_available",
    "is_gloo_available",
    "is_mpi_available",
    "is_nccl_available",
    "is_torchelastic_launched",
    "is_ucc_available",
    "is_xccl_available",
    "new_subgroups",
    "new_subgroups_by_enumeration",
]


class GroupMember:
    """It has no `NON_GROUP_MEMBER`: a process is no member where `get_rank(group)` is -1."""

    WORLD: ProcessGroup = extension.new_handle("world")


group = GroupMember


def is_available() -> bool:
    """True: where the library cannot run, importing it raises."""
    return True


def is_backend_available(backend: str) -> bool:
    """Whether a backend, or all those of a list such as "cpu:gloo,cuda:nccl", can run here."""
    names = {part.rpartition(":")[2].strip() for part in backend.lower().split(",")}
    return names <= set(available_backends())


is_gloo_available = partial(is_backend_available, "gloo")
is_mpi_available = partial(is_backend_available, "mpi")
is_nccl_available = partial(is_backend_available, "nccl")
is_ucc_available = partial(is_backend_available, "ucc")
is_xccl_available = partial(is_backend_available, "xccl")


def get_node_local_rank(fallback_rank: int | None = None) -> int:
    """LOCAL_RANK, else `fallback_rank`, else what `world_info` knows."""
    if _baked.is_being_saved():
        _baked.refuse_to_save("get_node_local_rank")
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    if fallback_rank is not None:
        return fallback_rank
    if (local_rank := world_info().local_rank) < 0:
        raise invalid("LOCAL_RANK is not set; pass fallback_rank")
    return local_rank


def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: Sequence[Sequence[int]],
    timeout: timedelta | None = None,
    backend: str | None = None,
) -> tuple[Optional[ProcessGroup], list[ProcessGroup]]:
    """Creates disjoint groups. Returns the one that this process is in, if any, and all of them."""
    listed = [rank for ranks in ranks_per_subgroup_list for rank in ranks]
    if len(set(listed)) != len(listed):
        raise invalid(f"the groups {ranks_per_subgroup_list} overlap")
    groups = [new_group(ranks, timeout, backend) for ranks in ranks_per_subgroup_list]
    return next((group for group in groups if get_rank(group) >= 0), None), groups


def new_subgroups(
    group_size: int | None = None,
    group: Group = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
) -> tuple[Optional[ProcessGroup], list[ProcessGroup]]:
    """Divides a group into runs of `group_size` members, by default as many as this host has."""
    ranks = get_process_group_ranks(group)
    size = world_info().local_size if group_size is None else group_size
    if size < 1 or len(ranks) % size:
        raise invalid(f"{len(ranks)} ranks do not divide into groups of {size}")
    runs = [ranks[first : first + size] for first in range(0, len(ranks), size)]
    return new_subgroups_by_enumeration(runs, timeout, backend)
