"""Runs the demo, with its arguments, on shards that have each collective replaced by its input.

They do the same arithmetic and give nonsense, so their time is what sharding would cost if
communication were free.
"""

import runpy
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

from torch import Tensor

import dist_c10d as dist

EXAMPLES = Path(__file__).parents[2] / "examples"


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


def collectives_left_out() -> AbstractContextManager[object]:
    """For whatever is exported meanwhile, or scripted for the first time."""
    return mock.patch.multiple(dist.functional, **STAND_INS)


def with_collectives(function: Callable[..., Any]) -> Callable[..., Any]:
    """A plan is proved with real calls."""
    real = {name: getattr(dist.functional, name) for name in STAND_INS}
    return mock.patch.multiple(dist.functional, **real)(function)


if __name__ == "__main__":
    sys.path.append(str(EXAMPLES))
    with mock.patch.object(dist, "plan", with_collectives(dist.plan)), collectives_left_out():
        runpy.run_path(str(EXAMPLES / "demo.py"), run_name="__main__")
