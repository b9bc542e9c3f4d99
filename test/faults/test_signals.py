"""Python's signals come at any instant, and their handlers may use the library."""

import math
import random
import signal
import sys
import time

import pytest
import torch
import torch.distributed
from remote_ranks import group_of, me, on_both_backends, total

import dist_c10d as dist


def scripted_call(x: torch.Tensor, group: dist.ProcessGroup):
    dist.all_reduce(x, group=group)


class Model(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group

    def forward(self, x):
        return dist.functional.all_reduce(x, "sum", self.group)


def calls_by_door():
    x, handle = torch.ones(4), dist.ProcessGroup("world")
    leaf, view = torch.ones(4, requires_grad=True), dist.to_torch()
    special = x.as_subclass(type("Special", (torch.Tensor,), {}))
    function, model = dist.jit.script(scripted_call), dist.jit.script(Model(handle))
    return {
        "name": lambda: dist.all_reduce(x, group="world"),
        "handle": lambda: dist.all_reduce(x, group=handle),
        "a model's handle": lambda: dist.all_reduce(x, group=model.group),
        "asynchronous": lambda: dist.all_reduce(x, group=handle, async_op=True).wait(),
        "classic": lambda: handle.allreduce([x]).wait(),
        "functional": lambda: dist.functional.all_reduce(x, group=handle),
        "backward": lambda: dist.functional.all_reduce(leaf, group=handle).backward(x),
        "a tensor subclass": lambda: dist.all_reduce(special, group=handle),
        "frontend": lambda: dist.frontend().all_reduce(x, "sum", handle),
        "scripted function": lambda: function(x, handle),
        "scripted model": lambda: model(x),
        "torch.distributed": lambda: torch.distributed.all_reduce(x, group=view),
    }


def count_lost_interrupts(count, has_hook):
    """By door. Every other one is a SystemExit."""
    rng, raised, hooked = random.Random(has_hook), [], []

    def interrupt(_signal, _frame):
        raised.append(rng.choice([KeyboardInterrupt, SystemExit])())
        raise raised[-1]

    def arrives(call):
        raised.clear()
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(5e-6, 200e-6))
            while not raised:
                call()
            time.sleep(0.1)
        except (KeyboardInterrupt, SystemExit) as error:
            return error is raised[0]
        return False

    doors = calls_by_door()
    for call in [*doors.values()] * 3:
        call()
    if has_hook:
        dist.on_completion(None, lambda call: hooked or hooked.append(call))
    signal.signal(signal.SIGALRM, interrupt)
    each = math.ceil(count / len(doors))
    lost = {door: sum(not arrives(call) for _ in range(each)) for door, call in doors.items()}
    assert bool(hooked) == has_hook
    return {door: number for door, number in lost.items() if number}


@pytest.mark.parametrize("has_hook", [False, True])
def test_every_interrupt_arrives_through_every_door(has_hook):
    with group_of(1, "shm") as (rank,):
        assert rank.start(count_lost_interrupts, 5000, has_hook).value(within=100) == {}


@on_both_backends
def test_a_handler_makes_a_call_while_another_waits(backend):
    def wait_with_a_handler():
        later = []
        signal.signal(signal.SIGUSR1, lambda *_: later.append(total(count=7)))
        return total(), later

    with group_of(2, backend) as ranks:
        waiting = ranks[:1].start(wait_with_a_handler).blocked(0.2)
        ranks[0].signal(signal.SIGUSR1)
        waiting.blocked(0.2)
        assert ranks[1].run(lambda: (total(), [total(count=7)])) == (11, [11])
        assert waiting.values() == [(11, [11])]


def destroy_and_exit(*_):
    dist.destroy_process_group()
    sys.exit(3)


@on_both_backends
def test_a_handler_that_destroys_the_groups_exits_once_the_pending_call_ends(backend):
    with group_of(2, backend) as ranks:
        ranks[0].run(lambda: signal.signal(signal.SIGTERM, destroy_and_exit) and None)
        waiting = ranks[:1].start(total).blocked()
        ranks[0].signal(signal.SIGTERM)
        waiting.blocked(0.3)
        assert ranks[1].run(total) == 11
        waiting.fail_with("SystemExit", "3")


@on_both_backends
def test_a_handler_may_run_inside_a_completion_hook(backend):
    def work():
        def terminate(_call):
            remove()
            signal.raise_signal(signal.SIGTERM)

        def save_and_exit(*_):
            me.saved = total(count=7)
            destroy_and_exit()

        signal.signal(signal.SIGTERM, save_and_exit)
        remove = dist.on_completion(None, terminate)
        total()
        time.sleep(1)

    with group_of(2, backend) as ranks:
        ranks.start(work).fail_with("SystemExit", "3")
        assert ranks.run(lambda: me.saved) == [11, 11]
