"""What a backend promises, and the view that a check has of one member of its group."""

import dataclasses
import enum
from collections.abc import Callable

import torch

import dist_c10d as dist
from support import processes

from . import oracle


class Promise(enum.Flag):
    """What a backend may be exempt from. Layouts, autograd and local checks bind every backend."""

    NONE = 0
    ARITHMETIC = enum.auto()  # Every op and dtype, in rank order, rounded once; NaN wins.
    ORDER = enum.auto()  # Asynchronous calls take effect as issued; messages hold up nothing.
    DUPLEX = enum.auto()  # A message waits for none that goes the other way.
    POLLING = enum.auto()  # Work completes though nobody waits for it.
    TAGS = enum.auto()
    ANY_SOURCE = enum.auto()
    SUBGROUPS = enum.auto()  # `new_group` gives more groups on the same backend.


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    exempt: Promise = Promise.NONE
    # `launch(fn, world_size, backend)` runs `fn(rank, backend)` on real processes, once they have
    # the group. By default that is `init_process_group(name)`, and `run_local` is tried as well.
    launch: Callable | None = None
    group: str = "world"
    device: str = "cpu"
    # Without ARITHMETIC: the ops that it has on every dtype, apart from the commonest reductions.
    ops: tuple = ()

    def keeps(self, promise):
        return not self.exempt & promise

    def reduces(self, op, dtype):
        if self.keeps(Promise.ARITHMETIC) or op in self.ops:
            return oracle.is_defined(op, dtype)
        common_dtypes = (torch.float32, torch.float64, torch.int32, torch.int64, torch.uint8)
        return op in ("sum", "product", "min", "max") and dtype in common_dtypes

    def on_processes(self, fn, world_size):
        if self.launch:
            return self.launch(fn, world_size, self)
        return processes.run(fn, world_size, self.name, self)


class Member:
    """This process or thread in a live group. `rank` is its group rank; `ranks` are global."""

    def __init__(self, backend, group=None):
        self.backend = backend
        self.group = backend.group if group is None else group
        self.rank = dist.get_rank(self.group)
        self.size = dist.get_world_size(self.group)
        self.ranks = dist.get_process_group_ranks(self.group)
        self.next = (self.rank + 1) % self.size
        self.previous = (self.rank - 1) % self.size
        self.device = backend.device

    def tensor(self, data, **options):
        return torch.tensor(data, device=self.device, **options)

    def full(self, shape, value, **options):
        return torch.full(
            shape, value, **{"dtype": torch.float32, "device": self.device, **options}
        )

    def assert_in_step(self):
        """Shows that the group is usable, and that the members are at the same call."""
        x = self.tensor([self.rank + 1.0])
        dist.all_reduce(x, group=self.group)
        assert x.item() == self.size * (self.size + 1) / 2
