"""One call on one member: its tensors, and what each must hold afterwards."""

import dataclasses
import functools
import threading
from collections.abc import Callable

import torch

import dist_c10d as dist

from . import oracle
from .layouts import Placed, same_memory
from .member import Promise

_compiling = threading.Lock()


@functools.cache
def scripted(function):
    with _compiling:
        return dist.jit.script(function)


@dataclasses.dataclass(frozen=True)
class Case:
    """Everything about a call that the members agree on."""

    call: Callable
    dtype: torch.dtype
    op: str | None
    shape: tuple
    layouts: tuple  # Each member starts at another one, and takes the next for each tensor.
    seed: int
    root: int
    asynchronous: bool
    scripted: bool
    global_ranks: bool
    uneven: bool
    stacked: bool


class Trial:
    """Issues the case's call when made. `finish` waits for it, and checks every byte."""

    def __init__(self, member, case):
        self.member, self.case = member, case
        self.rank, self.size, self.root = member.rank, member.size, case.root
        self.everyone = range(member.size)
        self._expectations = []
        self._returned = []
        self._works = []
        self._explained(case.call, self)

    def shape(self, *key):
        """The case's shape. In an uneven case the number of rows depends on the key."""
        if not self.case.uneven or not self.case.shape:
            return self.case.shape
        rows, *rest = self.case.shape
        return (max(0, rows - 1 + (self.case.seed + sum(key) + key[0]) % 3), *rest)

    def value(self, *key, shape=None):
        """The logical tensor with this key, which starts with its owner's group rank."""
        return oracle.draw(
            [self.case.seed, *key],
            self.case.shape if shape is None else shape,
            self.case.dtype,
            any_order=bool(self.case.op) and not self.member.backend.keeps(Promise.ARITHMETIC),
        )

    def reduced(self, *key, shape=None):
        """The reduction of every member's `value(member, *key)`."""
        return oracle.reduce(
            self.case.op, [self.value(r, *key, shape=shape) for r in self.everyone]
        )

    def joined(self, parts):
        stacked = self.case.stacked or parts[0].dim() == 0
        return oracle.join(torch.stack if stacked else torch.cat, parts)

    def changing(self, before, after):
        """A tensor that the call reads and writes."""
        layouts = self.case.layouts
        layout = layouts[(self.rank + len(self._expectations)) % len(layouts)]
        placed = Placed(before, layout, self.member.device)
        self._expectations.append((placed, after, layout))
        return placed.tensor

    def input(self, value):
        return self.changing(value, value)

    def output(self, expected):
        stale = torch.zeros(expected.shape, dtype=oracle.carrier(expected.dtype))
        return self.changing(stale.view(expected.dtype), expected)

    def peer(self, keyword, group_rank):
        """The argument that names a member, as a global or a group rank."""
        if self.case.global_ranks:
            return {keyword: self.member.ranks[group_rank]}
        return {f"group_{keyword}": group_rank}

    def invoke(self, function, *args, **kwargs):
        if self.case.op:
            kwargs["op"] = self.case.op
        function = scripted(function) if self.case.scripted else function
        return function(*args, group=self.member.group, **kwargs)

    def issue(self, function, *args, **kwargs):
        """Invokes a call that takes `async_op`."""
        work = self.invoke(function, *args, async_op=self.case.asynchronous, **kwargs)
        assert (work is not None) == self.case.asynchronous
        if work is not None:
            self.await_later(work)

    def await_later(self, work):
        self._works.append(work)

    def returned(self, tensor, expected):
        self._returned.append((tensor, expected))

    def finish(self):
        self._explained(self._verify)

    def _verify(self):
        dist.wait_all(self._works)
        for index, (placed, expected, layout) in enumerate(self._expectations):
            if not same_memory(placed, Placed(expected, layout)):
                in_guards = oracle.to_bytes(placed.tensor) == oracle.to_bytes(expected)
                fault = "has damage around it" if in_guards else _contrast(placed.tensor, expected)
                raise AssertionError(f"tensor {index} ({layout}) {fault}")
        for tensor, expected in self._returned:
            assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
            if oracle.to_bytes(tensor) != oracle.to_bytes(expected):
                raise AssertionError(f"the result {_contrast(tensor, expected)}")

    def _explained(self, step, *args):
        try:
            step(*args)
        except Exception as error:
            where = f"group rank {self.rank} of {self.member.ranks}"
            raise AssertionError(f"{where}, in {self.case}: {error}") from error


def _contrast(seen, expected):
    if expected.dtype in oracle.OPAQUE:
        seen, expected = (t.view(oracle.carrier(t.dtype)) for t in (seen, expected))
    return f"is\n{seen}\nand should be\n{expected}"
