"""Runs jobs of 2 to 5 ranks, and hits each with a fault at a random rank and moment.

A rank is killed, stopped or interrupted, aborts, makes another call, or runs out of threads, memory
or descriptors: at work, or while a group is being created. Two may die at once, and one more while
the rest recover. Every survivor must raise the right error, having seen no wrong value; must then
recover, where the store still lives; and must hold no socket or segment once it has destroyed its
groups. A round's seed fixes its plan, though not the scheduler's timing.

    tools/dev run python test/faults/chaos.py --rounds 3000

With --backend shm+gloo or shm+ucx there are 2 hosts, made of namespaces, with 2 ranks each.

With --cuda the tensors are on GPUs. Over NCCL a blocking call returns before it is finished, so a
wrong value is allowed if the barrier after it raises.
"""

import argparse
import collections
import dataclasses
import os
import random
import secrets
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import chaos_ranks
import proc_files
from remote_ranks import Calls, processes_of, state

import dist_c10d as dist
from support import hosts
from support.board import wait_until

ERRORS = {
    "kill": "PeerLost",
    "stop": "Timeout",
    "abort": "Aborted",
    "mismatch": "Mismatch",
    "interrupt": "Aborted",
    "memory": "Mismatch",
    "threads": "Aborted",
    "descriptors": None,
}
# With the weight of each.
FAULTS_AND_MOMENTS = {
    ("kill", "work"): 8,
    ("kill", "rendezvous"): 2,
    ("kill", "new_group"): 2,
    ("stop", "work"): 1,
    ("stop", "rendezvous"): 1,
    ("abort", "work"): 2,
    ("mismatch", "work"): 2,
    ("interrupt", "work"): 3,
    ("memory", "work"): 1,
    ("threads", "work"): 1,
    ("threads", "rendezvous"): 1,
    ("descriptors", "rendezvous"): 1,
    ("descriptors", "new_group"): 1,
}
CREATION_ERRORS = ("StoreError", "PeerLost", "Timeout", "Unavailable", "Aborted")


@dataclasses.dataclass(frozen=True)
class Plan:
    seed: int
    size: int
    backend: str
    store: str
    fault: str
    moment: str
    victim: int
    delay: float  # seconds until a signal or an abort
    odd_step: int  # the call at which a mismatch or a scarcity comes
    spare: int = 0  # how many more threads or descriptors the victim may have
    dies_too: int | None = None
    dies_in_recovery: int | None = None
    cuda: bool = False
    is_apart: bool = False  # NCCL takes each rank to be on a host of its own
    is_warm: bool = False  # NCCL has connected before the fault

    @classmethod
    def draw(cls, seed, backend=None):
        rng = random.Random(seed)
        size = 4 if "+" in str(backend) else rng.randint(2, 5)
        ((fault, moment),) = rng.choices(list(FAULTS_AND_MOMENTS), FAULTS_AND_MOMENTS.values())
        victim = rng.randrange(size)
        # Rank 0 may serve the store, and so is left alone.
        others = [rank for rank in rng.sample(range(1, size), size - 1) if rank != victim]

        def one_more(chance):
            is_due = moment == "work" and fault != "stop" and len(others) > (victim == 0)
            return others.pop() if is_due and rng.random() < chance else None

        return cls(
            seed=seed,
            size=size,
            backend=backend or rng.choice(["shm", "gloo"]),
            store=rng.choice(["tcp", "file"]),
            fault=fault,
            moment=moment,
            victim=victim,
            delay=rng.uniform(0, 0.03),
            odd_step=rng.randrange(12),
            spare=rng.randrange(30 if fault == "descriptors" else 2 if moment == "work" else 6),
            dies_too=one_more(0.4) if fault == "kill" else None,
            dies_in_recovery=one_more(0.5),
        )

    @classmethod
    def draw_for_gpus(cls, seed, size=None):
        rng = random.Random(f"gpus {seed}")
        plan, size = cls.draw(seed), size or rng.choice([2, 4])
        (fault,) = rng.choices(["kill", "stop", "abort", "mismatch"], weights=[4, 1, 2, 2])
        return dataclasses.replace(
            plan,
            size=size,
            fault=fault,
            moment="work",
            victim=plan.victim % size if size < 5 else rng.randrange(size),
            backend=rng.choices(["nccl", "auto", plan.backend], weights=[3, 2, 1])[0],
            dies_too=None,
            dies_in_recovery=None,
            cuda=True,
            is_apart=rng.random() < 0.5,
            is_warm=fault == "stop" or rng.random() < 0.7,
        )

    @property
    def casualties(self):
        """Those that the fault itself ends."""
        return {self.victim, self.dies_too} - {None} if self.fault in ("kill", "stop") else set()

    @property
    def survivors(self):
        return sorted(set(range(self.size)) - self.casualties - {self.dies_in_recovery})

    @property
    def is_scarcity(self):
        return self.fault in ("threads", "memory", "descriptors")

    def may_leave_sockets(self, rank):
        """CUDA keeps some. Gloo waits until its timeout for a member that died while it connected,
        and loses its listener if it cannot start its thread."""
        if "gloo" not in self.backend or self.cuda:
            return self.cuda
        dies_in_new_group = (self.fault, self.moment) == ("kill", "new_group")
        has_no_thread = (self.fault, self.victim) == ("threads", rank)
        return dies_in_new_group or self.dies_in_recovery is not None or has_no_thread

    @property
    def ends_store(self):
        return self.store == "tcp" and 0 in self.casualties


def sockets_and_segments(pid):
    held = [name for name in proc_files.descriptors(pid) if name.startswith(("socket", "/memfd"))]
    return {*held, *proc_files.shared_mappings(pid)}


def strike(plan, ranks):
    signals = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "interrupt": signal.SIGINT}
    if plan.fault in signals:
        time.sleep(plan.delay)
        for victim in plan.casualties or [plan.victim]:
            ranks[victim].signal(signals[plan.fault])


def of_the_living(plan, calls):
    return Calls(call for call in calls if call.rank.rank not in plan.casualties)


def assert_each_ends_with(calls, *kinds):
    for call in calls:
        assert call.outcome().kind in kinds, call.outcome().traceback or "it returned"


def fail_in_rendezvous(plan, ranks, place):
    if plan.is_scarcity:
        calls = ranks.start(chaos_ranks.create_in_scarcity, plan, place)
        return assert_each_ends_with(calls, None, *CREATION_ERRORS)
    calls = ranks.start(chaos_ranks.join_and_work, plan, place)
    strike(plan, ranks)
    # Some members may have got through, and then miss those that did not.
    return assert_each_ends_with(of_the_living(plan, calls), "StoreError", "PeerLost", "Timeout")


def fail_in_scarcity(plan, ranks, place):
    if plan.moment == "new_group":
        calls = ranks.start(chaos_ranks.create_in_scarcity, plan, place)
        return assert_each_ends_with(calls, None, *CREATION_ERRORS)
    calls = ranks.start(chaos_ranks.work_in_scarcity, plan)
    # The victim may have had all the threads that it needed.
    if plan.fault == "memory" or any(call.outcome().kind for call in calls):
        failed = [call for call in calls if plan.fault == "memory" or call.outcome().kind]
        Calls(failed).fail_with(ERRORS[plan.fault], f"rank {plan.victim}")
    return None


def fail_at_work(plan, ranks):
    calls = ranks.start(chaos_ranks.work_until_the_fault, plan)
    strike(plan, ranks)
    if plan.fault == "interrupt":
        calls.pop(plan.victim).fail_with("KeyboardInterrupt")
        # One that came between calls is the program's to act on.
        ranks[plan.victim].run(lambda: dist.ProcessGroup("world").abort())
    calls = of_the_living(plan, calls)
    if plan.ends_store and plan.moment == "new_group":
        return assert_each_ends_with(calls, "PeerLost", "StoreError")
    culprits = plan.casualties or {plan.victim}
    for outcome in calls.fail_with(ERRORS[plan.fault]):
        assert any(f"rank {culprit} " in outcome.message for culprit in culprits), outcome.message
    if plan.casualties and plan.moment == "work":
        states = ranks.without(*plan.casualties).run(state)
        assert all(plan.casualties & set(failed) for _, failed in states)
    return None


def recover(plan, ranks):
    calls = ranks.without(*plan.casualties).start(chaos_ranks.recover_and_work, plan)
    if plan.dies_in_recovery is not None:
        time.sleep(plan.delay / 2)
        ranks[plan.dies_in_recovery].kill()
    Calls(call for call in calls if call.rank.rank in plan.survivors).values()


def play(plan):
    # As under torchrun, the store is there first, so that no port has to be guessed.
    env = {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    placement = hosts.placement_for(plan.backend, plan.size)
    if plan.size > 16 and plan.backend != "shm":
        placement = [rank // 5 for rank in range(plan.size)]
    with tempfile.TemporaryDirectory() as folder, processes_of(plan.size, env, placement) as ranks:
        survivors = ranks.without(*plan.casualties, plan.dies_in_recovery)
        ranks.run(int)
        held_before = [sockets_and_segments(rank.pid) for rank in survivors]
        place = ranks[0].run(chaos_ranks.serve_store) if plan.store == "tcp" else f"{folder}/store"
        if plan.moment == "rendezvous":
            fail_in_rendezvous(plan, ranks, place)
        else:
            ranks.run(chaos_ranks.join_job, plan, place)
            fail_in_scarcity(plan, ranks, place) if plan.is_scarcity else fail_at_work(plan, ranks)
            if not plan.ends_store:
                recover(plan, ranks)
        for victim in plan.casualties:
            ranks[victim].kill()
        survivors.run(chaos_ranks.leave)
        for rank, before in zip(survivors, held_before, strict=True):
            if not plan.may_leave_sockets(rank.rank):
                assert_let_go(rank, before)
        if plan.cuda:
            survivors.run(chaos_ranks.assert_gpu_is_free)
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


def run(rounds, seed, jobs, cuda=False, backend=None, size=None):
    """Returns the plans, and a report for each that failed."""
    seeds = range(seed, seed + rounds)
    plans = [Plan.draw_for_gpus(s, size) if cuda else Plan.draw(s, backend) for s in seeds]
    with ThreadPoolExecutor(jobs) as pool:
        return plans, [report for report in pool.map(failure_of, plans) if report]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first round's; the rest count up")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="rounds at a time")
    parser.add_argument("--cuda", action="store_true", help="put the tensors on GPUs")
    parser.add_argument("--backend", help="for every round, in place of shm or gloo")
    options = parser.parse_args()

    os.environ["DIST_C10D_KEY"] = secrets.token_hex(16)  # Not the one in the home folder.
    started = time.monotonic()
    plans, failures = run(options.rounds, options.seed, options.jobs, options.cuda, options.backend)
    faults = collections.Counter(f"{plan.fault} in {plan.moment}" for plan in plans)
    faults["of two at once"] = sum(plan.dies_too is not None for plan in plans)
    faults["with a death in recovery"] = sum(plan.dies_in_recovery is not None for plan in plans)
    print(", ".join(f"{count} {fault}" for fault, count in faults.most_common()))
    print(f"{len(failures)} of {len(plans)} rounds failed, in {time.monotonic() - started:.0f} s")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
