"""`dist-c10d shard`, with each collective replaced by its input.

The shards do the same arithmetic and give nonsense, so their time is what sharding would cost if
communication were free.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import Tensor

import dist_c10d as dist
from dist_c10d import sharding
from dist_c10d.serving import command


def keep(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return x


def keep_part(x: Tensor, dim: int, group: dist.ProcessGroup, sizes: list[int]) -> Tensor:
    return x


def keep_own(x: Tensor, dim: int, group: dist.ProcessGroup) -> Tensor:
    return x


STAND_INS: dict[str, Any] = {
    "copy_to_group": keep,
    "reduce_from_group": keep,
    "gather_from_group": keep_part,
    "all_gather": keep_own,
}


def with_collectives(function: Callable[..., Any]) -> Callable[..., Any]:
    """A plan is proved with real calls."""
    real = {name: getattr(dist.functional, name) for name in STAND_INS}
    return mock.patch.multiple(dist.functional, **real)(function)


if __name__ == "__main__":
    with (
        mock.patch.object(sharding, "plan", with_collectives(sharding.plan)),
        mock.patch.multiple(dist.functional, **STAND_INS),
    ):
        command.main()
