"""An interpreter that exits without destroying its groups does so quietly, and says goodbye.

The ranks of other tests end with _exit, so the one that leaves here is a real Python program. As
that takes seconds to start, it holds a group on each backend.
"""

import contextlib
import os
import subprocess
import sys

import pytest
from remote_ranks import Rank, Ranks, exchange, join, state, total

import dist_c10d as dist
from support import processes

BACKENDS = ["shm", "gloo"]

PROLOGUE = f"""
import os, sys, threading, time, torch, dist_c10d as dist
dist.init_process_group()
groups = [dist.new_group(backend=name, name=name) for name in {BACKENDS}]
"""

FORK_AND_LEAVE = """
if (child := os.fork()) == 0:
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
for group in groups:
    dist.all_reduce(torch.full((4,), 100), group=group, async_op=True)
"""

LEAVE_WORK_THAT_CANNOT_END = """
for group in groups:
    dist.on_completion(group, lambda call: None)
    dist.barrier(group, async_op=True).get_future().then(lambda future: None)
    dist.irecv(torch.empty(4), group=group)
    dist.isend(torch.ones(4_000_000), 1, group)
    def wait(group=group):
        try:
            dist.recv(torch.empty(4), 1, group, tag=1)
        except RuntimeError:
            pass
    threading.Thread(target=wait, daemon=True).start()
time.sleep(0.1)
sys.exit(7)
"""


def join_all():
    join(None)
    for name in BACKENDS:
        dist.new_group(backend=name, name=name)


@contextlib.contextmanager
def job_with_program(rank, epilogue):
    """Three ranks, of which `rank` is a program. Yields that and the others."""
    with processes.Job(3) as job:
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": f"{job.port}", "WORLD_SIZE": "3"}
        command = [sys.executable, "-W", "ignore", "-c", PROLOGUE + epilogue]
        env = {**os.environ, **variables, "RANK": str(rank)}
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as program:
            try:
                others = Ranks(Rank(job, other) for other in range(3) if other != rank)
                others.start(join_all).values(within=90)
                yield program, others
            finally:
                program.kill()


def test_exit_finishes_pending_work_and_a_childs_exit_does_nothing():
    with job_with_program(2, FORK_AND_LEAVE) as (program, others):
        assert others.run(lambda: [total(name) for name in BACKENDS]) == [[111, 111]] * 2
        assert program.communicate(timeout=30) == (None, "")
        assert program.returncode == 0
        for name in BACKENDS:
            assert others.run(exchange, name) == [6, 5]
            assert others.run(state, name) == [(None, [])] * 2
            others.start(total, name).fail_with("PeerLost", f"rank 2 (pid {program.pid} on ")


@pytest.mark.parametrize("rank", [2, 0], ids=["a follower", "the store's server"])
def test_exit_gives_up_on_work_that_cannot_end(rank):
    with job_with_program(rank, LEAVE_WORK_THAT_CANNOT_END) as (program, others):
        assert program.communicate(timeout=30) == (None, "")
        assert program.returncode == 7
        for name in BACKENDS:
            for call in others.start(total, name):
                # Its last call, a barrier, may have got through before it left.
                assert call.outcome().kind in ("PeerLost", "Mismatch")
                assert f"rank {rank} (pid {program.pid} on " in call.outcome().message
