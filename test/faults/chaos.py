"""Runs jobs of 2 to 5 ranks, and hits each with one fault at a random rank and moment.

Every survivor must raise the right error, having seen no wrong value; must then recover, where the
store still lives; and must hold no socket or segment once it has destroyed its groups. A round's
seed fixes its plan, though not the scheduler's timing.

    tools/dev run python test/faults/chaos.py --rounds 1000

With --cuda the tensors are on GPUs. Over NCCL a blocking call returns before it is finished, so a
wrong value is allowed if the barrier after it raises.
"""

import argparse
import collections
import dataclasses
import itertools
import os
import random
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import proc_files
import torch
from remote_ranks import LONG_TIMEOUT, join, me, processes_of, state

import dist_c10d as dist
from support import gpus
from support.board import wait_until

ERRORS = {"kill": "PeerLost", "stop": "Timeout", "abort": "Aborted", "mismatch": "Mismatch"}
SHORT_TIMEOUT_MS = 300


@dataclasses.dataclass(frozen=True)
class Plan:
    seed: int
    size: int
    backend: str
    store: str
    fault: str
    victim: int
    in_rendezvous: bool
    delay: float  # seconds until a kill, stop or abort
    odd_step: int  # the call that a mismatch spoils
    cuda: bool = False
    is_apart: bool = False  # NCCL takes each rank to be on a host of its own
    is_warm: bool = False  # NCCL has connected before the fault

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        size = rng.randint(2, 5)
        (fault,) = rng.choices(list(ERRORS), weights=[4, 1, 2, 2])
        return cls(
            seed=seed,
            size=size,
            backend=rng.choice(["shm", "gloo"]),
            store=rng.choice(["tcp", "file"]),
            fault=fault,
            victim=rng.randrange(size),
            in_rendezvous=fault in ("kill", "stop") and rng.random() < 0.3,
            delay=rng.uniform(0, 0.03),
            odd_step=rng.randrange(12),
        )

    @classmethod
    def draw_for_gpus(cls, seed):
        rng = random.Random(f"gpus {seed}")
        plan, size = cls.draw(seed), rng.choice([2, 4])
        return dataclasses.replace(
            plan,
            size=size,
            victim=plan.victim % size,
            backend=rng.choices(["nccl", "auto", plan.backend], weights=[3, 2, 1])[0],
            in_rendezvous=False,
            cuda=True,
            is_apart=rng.random() < 0.5,
            is_warm=plan.fault == "stop" or rng.random() < 0.7,
        )

    @property
    def ends_victim(self):
        return self.fault in ("kill", "stop")

    @property
    def ends_store(self):
        return self.ends_victim and self.store == "tcp" and self.victim == 0


# What the ranks run.


def serve_store():
    me.server = dist.TCPStore("127.0.0.1", 0, -1, True)
    return me.server.port()


def join_job(plan, place):
    timeout = timedelta(milliseconds=SHORT_TIMEOUT_MS) if plan.in_rendezvous else LONG_TIMEOUT
    url = None if plan.store == "tcp" else f"file://{place}"
    if plan.store == "tcp":
        os.environ["MASTER_PORT"] = str(place)
    if plan.cuda:
        gpus.claim(me.rank, apart=plan.is_apart)
        os.environ["DIST_C10D_CHECK_NCCL"] = str(int(plan.fault == "mismatch"))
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
        checked_step(rng, SHORT_TIMEOUT_MS if plan.fault == "stop" else 0)


def join_and_work(plan, place):
    join_job(plan, place)
    work_until_the_fault(plan)


def recover_and_work(plan):
    world = dist.ProcessGroup("world")
    if plan.ends_victim:
        world.shrink([plan.victim])
    else:
        world.rebuild()
    rng = random.Random(-plan.seed)
    for _ in range(3):
        checked_step(rng, 0)


def leave():
    dist.destroy_process_group()
    me.server = None


def assert_gpu_is_free():
    torch.cuda.synchronize()
    if gpus.is_double():
        wait_until(lambda: gpus.counts().live_communicators == 0, 10, "the communicators to end")


# What the conductor does.


def sockets_and_segments(pid):
    held = [name for name in proc_files.descriptors(pid) if name.startswith(("socket", "/memfd"))]
    return {*held, *proc_files.shared_mappings(pid)}


def strike(plan, victim):
    if plan.ends_victim:
        time.sleep(plan.delay)
        victim.kill() if plan.fault == "kill" else victim.stop()


def fail_in_rendezvous(plan, ranks, place):
    calls = ranks.start(join_and_work, plan, place)
    strike(plan, ranks[plan.victim])
    del calls[plan.victim]
    for call in calls:
        # Some members may have got through, and then miss those that did not.
        assert call.outcome().kind in ("StoreError", "PeerLost", "Timeout"), (
            call.outcome().traceback
        )


def fail_at_work(plan, ranks, survivors, place):
    victim = ranks[plan.victim]
    ranks.run(join_job, plan, place)
    calls = ranks.start(work_until_the_fault, plan)
    strike(plan, victim)
    if plan.ends_victim:
        del calls[plan.victim]
    calls.fail_with(ERRORS[plan.fault], f"rank {plan.victim}")
    if plan.ends_victim:
        assert all(plan.victim in failed for _, failed in survivors.run(state))
    if not plan.ends_store:
        survivors.run(recover_and_work, plan)


def play(plan):
    # As under torchrun, the store is there first, so that no port has to be guessed.
    env = {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    with tempfile.TemporaryDirectory() as folder, processes_of(plan.size, env) as ranks:
        survivors = ranks.without(plan.victim) if plan.ends_victim else ranks
        ranks.run(int)
        held_before = [sockets_and_segments(rank.pid) for rank in survivors]
        place = ranks[0].run(serve_store) if plan.store == "tcp" else f"{folder}/store"
        if plan.in_rendezvous:
            fail_in_rendezvous(plan, ranks, place)
        else:
            fail_at_work(plan, ranks, survivors, place)
        if plan.ends_victim:
            ranks[plan.victim].kill()
        survivors.run(leave)
        # CUDA keeps sockets and mappings of its own.
        for rank, before in zip(survivors, held_before, strict=True) if not plan.cuda else ():
            assert_let_go(rank, before)
        if plan.cuda:
            survivors.run(assert_gpu_is_free)
    assert not any(rank.process.is_alive() for rank in ranks)


def assert_let_go(rank, before):
    def leftovers():
        return sockets_and_segments(rank.pid) - before

    wait_until(lambda: not leftovers(), 10, f"rank {rank.rank} to let go of {leftovers()}")


def failure_of(plan):
    try:
        play(plan)
    except Exception:
        report = f"{plan}\n{traceback.format_exc()}"
        print(report, file=sys.stderr, flush=True)
        return report
    return None


def run(rounds, seed, jobs, cuda=False):
    """Returns the plans, and a report for each that failed."""
    draw = Plan.draw_for_gpus if cuda else Plan.draw
    plans = [draw(seed + turn) for turn in range(rounds)]
    with ThreadPoolExecutor(jobs) as pool:
        return plans, [report for report in pool.map(failure_of, plans) if report]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first round's; the rest count up")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="rounds at a time")
    parser.add_argument("--cuda", action="store_true", help="put the tensors on GPUs")
    options = parser.parse_args()

    started = time.monotonic()
    plans, failures = run(options.rounds, options.seed, options.jobs, options.cuda)
    faults = collections.Counter(p.fault + " in rendezvous" * p.in_rendezvous for p in plans)
    print(", ".join(f"{count} {fault}" for fault, count in faults.most_common()))
    print(f"{len(failures)} of {len(plans)} rounds failed, in {time.monotonic() - started:.0f} s")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
