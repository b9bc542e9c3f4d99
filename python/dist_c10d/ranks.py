"""Questions about a group. All are scriptable."""

import torch

from ._calls import core_call
from ._classes import EagerHandle, Group


@core_call
def is_initialized() -> bool:
    """Whether there is a default group."""
    return torch.ops.dist_c10d.is_initialized()


@core_call
def get_rank(group: Group = None) -> int:
    """This process's group rank, or -1 if it is no member."""
    return torch.ops.dist_c10d.get_rank(group)


@core_call
def get_world_size(group: Group = None) -> int:
    """The number of members, or -1 if this process is not one."""
    return torch.ops.dist_c10d.get_world_size(group)


@core_call
def get_backend(group: Group = None) -> str:
    """The backend's name; for "auto" what was chosen, such as "cpu:shm,cuda:nccl"."""
    return torch.ops.dist_c10d.get_backend(group)


@core_call
def get_group_rank(group: Group, global_rank: int) -> int:
    """Translates a member's global rank to its group rank."""
    return torch.ops.dist_c10d.get_group_rank(group, global_rank)


@core_call
def get_global_rank(group: Group, group_rank: int) -> int:
    """Translates a group rank to its global rank."""
    return torch.ops.dist_c10d.get_global_rank(group, group_rank)


@core_call
def get_process_group_ranks(group: Group = None) -> list[int]:
    """The members' global ranks, by group rank."""
    return torch.ops.dist_c10d.get_process_group_ranks(group)


# So that these methods can be traced, compiled and exported too.
EagerHandle.rank = get_rank
EagerHandle.size = get_world_size
EagerHandle.ranks = get_process_group_ranks
