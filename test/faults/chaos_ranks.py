"""What the ranks of a chaos round run."""

import contextlib
import itertools
import os
import random
import threading
from datetime import timedelta

import scarcity
import torch
from remote_ranks import LONG_TIMEOUT, join, me

import dist_c10d as dist
from support import gpus
from support.board import wait_until

SHORT_TIMEOUT_MS = 300
SHORT_TIMEOUT = timedelta(milliseconds=SHORT_TIMEOUT_MS)
STEPS_IN_SCARCITY = 16


def serve_store():
    me.server = dist.TCPStore(os.environ["MASTER_ADDR"], 0, -1, True)
    return me.server.port()


def join_job(plan, place):
    timeout = SHORT_TIMEOUT if plan.moment == "rendezvous" else LONG_TIMEOUT
    url = None if plan.store == "tcp" else f"file://{place}"
    if plan.store == "tcp":
        os.environ["MASTER_PORT"] = str(place)
    if plan.cuda:
        gpus.claim(me.rank, apart=plan.is_apart)
    me.device = "cuda" if plan.cuda else "cpu"
    join(plan.backend, init_method=url, timeout=timeout)
    if plan.is_warm:
        x = torch.ones(1, device=me.device)
        dist.send_recv(x, (me.rank + 1) % plan.size, x, (me.rank - 1) % plan.size)
        dist.all_reduce(x, async_op=True).wait(-1)


def checked_step(rng, timeout_ms):
    """Makes one random call, the same on every member, and checks its result."""
    members, rank = dist.get_process_group_ranks(), dist.get_rank()
    size = len(members)
    count, salt, root = rng.choice([1, 50, 3000, 60_000]), rng.randrange(1000), rng.randrange(size)

    def data(member):
        return torch.arange(size * count).view(size, count) * (member + 1) + salt

    x = data(rank).to(me.device)
    out = torch.empty_like(x)
    options = {"timeout_ms": timeout_ms, "async_op": rng.random() < 0.3}
    match rng.randrange(6):
        case 0:
            work, out = dist.all_reduce(x, **options), x
            expected = sum(map(data, range(size)))
        case 1:
            work, out = dist.broadcast(x, group_src=root, **options), x
            expected = data(root)
        case 2:
            work = dist.all_gather_into_tensor(out, x[0], **options)
            expected = torch.stack([data(member)[0] for member in range(size)])
        case 3:
            work, out = dist.reduce_scatter_tensor(out[0], x, **options), out[0]
            expected = sum(map(data, range(size)))[rank]
        case 4:
            work = dist.all_to_all_single(out, x, **options)
            expected = torch.stack([data(member)[rank] for member in range(size)])
        case _ if size > 1:
            right, left = members[(rank + 1) % size], members[rank - 1]
            work = dist.send_recv(x, right, out, left, timeout_ms=timeout_ms)
            expected = data((rank - 1) % size)
        case _:
            return
    if work is not None:
        work.wait(-1 if out.is_cuda else 0)
    is_right = torch.equal(out.cpu(), expected)
    if not is_right and work is None and out.is_cuda and dist.get_backend().endswith("nccl"):
        dist.barrier(timeout_ms=timeout_ms)
    assert is_right, "wrong value"


def work_until_the_fault(plan):
    is_victim = me.rank == plan.victim
    if plan.fault == "abort" and is_victim:
        threading.Timer(plan.delay, dist.ProcessGroup("world").abort).start()
    rng = random.Random(plan.seed)
    for step in itertools.count():
        if plan.fault == "mismatch" and step == plan.odd_step:
            dist.all_reduce(torch.ones(4 + is_victim, device=me.device))
        if plan.moment == "new_group":
            dist.destroy_process_group(dist.new_group(name="passing"))
        checked_step(rng, SHORT_TIMEOUT_MS if plan.fault == "stop" else 0)


def join_and_work(plan, place):
    join_job(plan, place)
    work_until_the_fault(plan)


def scarcity_of(plan):
    if me.rank != plan.victim:
        return contextlib.nullcontext()
    if plan.fault == "memory":
        return scarcity.memory()
    return {"threads": scarcity.threads, "descriptors": scarcity.descriptors}[plan.fault](
        plan.spare
    )


def needs_much_memory(rng):
    big = torch.ones(1).expand(scarcity.TOO_MANY_BYTES // 4)
    match rng.randrange(3):
        case 0:
            dist.functional.all_reduce(big)
        case 1:
            dist.functional.all_gather(big[: len(big) // dist.get_world_size()])
        case 2:
            dist.functional.broadcast(big, group_src=0)


def work_in_scarcity(plan):
    """Ends with the error that failed the group, if one did."""
    rng = random.Random(plan.seed)
    if plan.fault == "threads" and me.rank == plan.victim:
        scarcity.let_idle_threads_end()
    with contextlib.ExitStack() as limits:
        for step in range(STEPS_IN_SCARCITY):
            if step == plan.odd_step and plan.fault == "memory":
                # The victim carries on, as if it could do without the call.
                with contextlib.suppress(RuntimeError), scarcity_of(plan):
                    needs_much_memory(rng)
            elif step == plan.odd_step:
                limits.enter_context(scarcity_of(plan))
            checked_step(rng, 0)
        dist.barrier()


def create_in_scarcity(plan, place):
    with scarcity_of(plan):
        if plan.moment == "rendezvous":
            join_job(plan, place)
        else:
            dist.new_group(name="passing", timeout=SHORT_TIMEOUT)


def work_a_little(plan):
    rng = random.Random(-plan.seed)
    for _ in range(3):
        checked_step(rng, 0)


def recover_and_work(plan):
    """The recipe of docs/errors.md, until only the plan's survivors are left."""
    world = dist.ProcessGroup("world")
    if plan.fault == "stop":
        # On a busy machine, so short a timeout may name others too.
        recover = lambda: world.shrink([plan.victim])  # noqa: E731
    elif plan.casualties:
        recover = world.shrink
    elif plan.dies_in_recovery is None:
        recover = world.rebuild
    else:
        # rebuild() would wait for a replacement.
        recover = lambda: world.shrink([])  # noqa: E731
    while True:
        try:
            recover()
            work_a_little(plan)
            while world.ranks() != plan.survivors:
                work_a_little(plan)
            return
        except RuntimeError as error:
            if dist.error_kind(error) != "PeerLost" or plan.dies_in_recovery is None:
                raise
            recover = world.shrink


def leave():
    dist.destroy_process_group()
    me.server = None


def assert_gpu_is_free():
    torch.cuda.synchronize()
    if gpus.is_double():
        wait_until(lambda: gpus.counts().live_communicators == 0, 10, "the communicators to end")
