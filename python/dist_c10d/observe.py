"""Seeing what a group did. `ProcessGroup.stats()` has the totals."""

import os
import re
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

from ._classes import Group
from ._native import extension
from .groups import name_of

__all__ = ["CompletedCall", "dump_trace", "error_kind", "on_completion"]


class CompletedCall(NamedTuple):
    name: str
    number: int
    """Collectives count from 1, alike on every member. Messages have 0."""
    bytes: int
    duration: timedelta
    error: str | None


def on_completion(group: Group, fn: Callable[[CompletedCall], object]) -> Callable[[], None]:
    """Calls `fn` for each call that ends on the group. Returns a function that removes it.

    It runs on the thread that ended the call, and must not use the group.
    """
    return extension.on_completion(name_of(group), lambda *fields: fn(CompletedCall(*fields)))


def dump_trace(path: str | os.PathLike[str]) -> None:
    """Writes the recent calls of every live group as JSON that Perfetto opens."""
    extension.dump_trace(os.fspath(path))


def error_kind(error: BaseException) -> str | None:
    """The kind of one of our errors, such as "PeerLost", from eager code or script; else None."""
    kinds = re.findall(r"\[dist_c10d:(\w+)\]", str(error))
    return kinds[0] if kinds else None
