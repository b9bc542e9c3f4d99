"""The list of checks, which the `check` decorator fills."""

from collections.abc import Callable
from typing import NamedTuple

from .member import Promise


class Check(NamedTuple):
    run: Callable
    needs: Promise
    world_sizes: tuple


CHECKS = []


def check(needs=Promise.NONE, world_sizes=(2,)):
    """Adds `fn(member)`, which must hold for any group of two or more, and leave it usable.

    `world_sizes` are those at which it is tried on threads.
    """

    def add(fn):
        CHECKS.append(Check(fn, needs, world_sizes))
        return fn

    return add
