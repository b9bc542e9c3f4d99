"""Times the forms of a call beside each other, on two ranks: from script, and from eager Python.

Each loop makes `calls` calls with the input `x`, and returns the last one's result.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed
from timing import Loop, time_in_turns
from torch import Tensor

import dist_c10d as dist
from dist_c10d import ProcessGroup

Form = Callable[[Tensor, Tensor, ProcessGroup, int], Tensor]

# Above this, what Python adds is lost in the variation of the call itself.
LARGEST_EAGER_BYTES = 4096


def blocking(x: Tensor, inbox: Tensor, world: ProcessGroup, calls: int) -> Tensor:
    for _ in range(calls):
        dist.all_reduce(x)
    return x


def async_and_wait(x: Tensor, inbox: Tensor, world: ProcessGroup, calls: int) -> Tensor:
    for _ in range(calls):
        work = dist.all_reduce(x, async_op=True)
        assert work is not None
        work.wait()
    return x


def functional(x: Tensor, inbox: Tensor, world: ProcessGroup, calls: int) -> Tensor:
    for _ in range(calls - 1):
        dist.functional.all_reduce(x)
    return dist.functional.all_reduce(x)


def classic(x: Tensor, inbox: Tensor, world: ProcessGroup, calls: int) -> Tensor:
    for _ in range(calls):
        world.allreduce([x]).wait()
    return x


def send_recv(x: Tensor, inbox: Tensor, world: ProcessGroup, calls: int) -> Tensor:
    peer = 1 - world.rank()
    for _ in range(calls):
        dist.send_recv(x, peer, inbox, peer)
    return inbox


def isend_irecv(x: Tensor, inbox: Tensor, world: ProcessGroup, calls: int) -> Tensor:
    peer = 1 - world.rank()
    for _ in range(calls):
        sending, receiving = dist.isend(x, peer), dist.irecv(inbox, peer)
        sending.wait()
        receiving.wait()
    return inbox


def torch_blocking(x: Tensor, inbox: Tensor, world: ProcessGroup, calls: int) -> Tensor:
    for _ in range(calls):
        torch.distributed.all_reduce(x)
    return x


def torch_async_and_wait(x: Tensor, inbox: Tensor, world: ProcessGroup, calls: int) -> Tensor:
    for _ in range(calls):
        work: Any = torch.distributed.all_reduce(x, async_op=True)
        work.wait()
    return x


def torch_isend_irecv(x: Tensor, inbox: Tensor, world: ProcessGroup, calls: int) -> Tensor:
    peer = 1 - world.rank()
    for _ in range(calls):
        sending: Any = torch.distributed.isend(x, peer)
        receiving: Any = torch.distributed.irecv(inbox, peer)
        sending.wait()
        receiving.wait()
    return inbox


def c10d_functional(x: Tensor, inbox: Tensor, world: ProcessGroup, calls: int) -> Tensor:
    ops = torch.ops._c10d_functional
    name = torch.distributed.distributed_c10d._get_default_group().group_name
    for _ in range(calls - 1):
        ops.wait_tensor(ops.all_reduce(x, "sum", name))
    return ops.wait_tensor(ops.all_reduce(x, "sum", name))


def add(x: Tensor, y: Tensor, calls: int) -> None:
    for _ in range(calls):
        x.add_(y)


def fill(x: Tensor, calls: int) -> None:
    for _ in range(calls):
        x.fill_(1)


def allocate_and_fill(x: Tensor, calls: int) -> None:
    for _ in range(calls):
        torch.empty_like(x).fill_(1)


FORMS: dict[str, Form] = {
    "blocking": blocking,
    "async": async_and_wait,
    "functional": functional,
    "classic": classic,
    "send_recv": send_recv,
    "isend_irecv": isend_irecv,
}
TORCH_FORMS: dict[str, Form] = {
    "torch:blocking": torch_blocking,
    "torch:async": torch_async_and_wait,
    "torch:isend_irecv": torch_isend_irecv,
    "c10d:functional": c10d_functional,
}


def verified_loops(forms: dict[str, Form], x: Tensor) -> dict[str, Loop]:
    inbox, world = torch.empty_like(x), ProcessGroup("world")
    ours, theirs = 1 + world.rank(), 2 - world.rank()
    for name, form in forms.items():
        result = form(x.fill_(ours), inbox.zero_(), world, 1)
        if not result.eq(theirs if name.endswith("recv") else ours + theirs).all():
            raise RuntimeError(f"the result of {name} on {x.nbytes} bytes was wrong")
    return {name: partial(form, x, inbox, world) for name, form in forms.items()}


def scripted(forms: dict[str, Form]) -> dict[str, Form]:
    return {name: dist.jit.script(form) for name, form in forms.items()}


def time_scripted_forms(sizes: list[int], seconds: float) -> dict[str, float]:
    """Also gives "allocation": how much longer it takes to fill a new tensor than an old one."""
    forms = scripted(FORMS)
    figures: dict[str, float] = {}
    for size in sizes:
        x = torch.empty(size // 4)
        filling: dict[str, Loop] = {"old": partial(fill, x), "new": partial(allocate_and_fill, x)}
        times = time_in_turns(verified_loops(forms, x) | filling, seconds)
        times["allocation"] = max(times.pop("new") - times.pop("old"), 0)
        figures |= {f"{name} {size}": time for name, time in times.items()}
    return figures


def time_eager_forms(sizes: list[int], seconds: float) -> dict[str, float]:
    """Beside the scripted forms, and "add_", which is the unit of what Python adds to them."""
    eager = {f"eager:{name}": form for name, form in FORMS.items()}
    forms = scripted(FORMS) | eager | TORCH_FORMS
    unit: dict[str, Loop] = {"add_": partial(add, torch.zeros(2), torch.zeros(2))}
    figures: dict[str, float] = {}
    for size in sizes:
        if size <= LARGEST_EAGER_BYTES:
            times = time_in_turns(verified_loops(forms, torch.empty(size // 4)) | unit, seconds)
            figures |= {f"{name} {size}": time for name, time in times.items()}
    return figures
