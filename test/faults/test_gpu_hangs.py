"""Waits inside CUDA and NCCL, which know no deadline."""

import signal
import subprocess
import sys
import time

import pytest
import torch
from gpu_ranks import digits, gpus_of, mine, on_every_size, total
from remote_ranks import hear_of_a_failure, me, processes_of, state

import dist_c10d as dist
from support import gpus
from support.board import wait_until

pytestmark = pytest.mark.gpu


def rebuild_and_sum(ranks):
    ranks.run(hear_of_a_failure)
    ranks.run(lambda: dist.ProcessGroup("world").rebuild())
    assert ranks.run(total) == digits(ranks)


# Rank 0 has a receive pending when it first uses a kernel, and rank 1 replies only to its send.
RECEIVE_COMPUTE_SEND = """
import datetime, os, sys, torch
rank = int(os.environ["RANK"])
if sys.argv[1] == "late":
    torch.cuda.init()
import dist_c10d as dist
torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group("nccl")
out, back = dist.new_group(), dist.new_group()
x, y = torch.ones(2, 4, device="cuda")
for group in (out, back):
    dist.send_recv(x, 1 - rank, y, 1 - rank, group)
dist.barrier()
if rank == 0:
    reply = dist.irecv(y, 1, back, timeout_ms=int(sys.argv[2]))
    dist.send(x.cumsum(0), 1, out)
    reply.wait(-1)
    print(y.tolist())
else:
    dist.recv(y, 0, out)
    dist.send(y, 0, back)
dist.destroy_process_group()
"""


def receive_compute_send(import_order, timeout_ms):
    def run_program():
        command = ["env", "-u", "CUDA_MODULE_LOADING", sys.executable, "-c", RECEIVE_COMPUTE_SEND]
        command += [import_order, str(timeout_ms)]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    with processes_of(2, lambda rank: gpus.environment(rank, 2)) as ranks:
        return ranks.start(run_program).values(210)[0]


@pytest.mark.deadline(240)
def test_a_kernels_first_use_does_not_wait_for_a_pending_receive():
    result = receive_compute_send("first", 20_000)
    assert (result.returncode, result.stdout) == (0, "[1.0, 2.0, 3.0, 4.0]\n"), result.stderr


@pytest.mark.deadline(240)
def test_if_cuda_came_first_there_is_a_warning_and_then_a_timeout():
    result = receive_compute_send("late", 500)
    assert "CUDA_MODULE_LOADING=EAGER" in result.stderr
    assert "[dist_c10d:Timeout]" in result.stderr


def first_all_to_all(**options):
    """NCCL connects each pair for it, and keeps the thread meanwhile."""
    size = dist.get_world_size()
    dist.all_to_all_single(mine(size), mine(size), **options)
    dist.barrier()


@on_every_size
def test_a_call_that_is_blocked_inside_nccl_is_aborted(size):
    env = {"TORCH_NCCL_USE_COMM_NONBLOCKING": int(size == 4)}  # It must make no difference.
    with gpus_of(size, "nccl", env=env) as ranks:
        ranks[1].stop()
        calls = ranks.without(1).start(first_all_to_all, timeout_ms=500)
        calls.fail_with("Timeout", ranks[1].label)
        ranks[1].signal(signal.SIGCONT)
        rebuild_and_sum(ranks)
        if gpus.is_double():
            ranks.run(wait_until, lambda: gpus.counts().live_communicators == 1, 10, "the abort")


def test_a_group_fails_and_is_rebuilt_while_another_holds_the_gpu():
    def leave_a_receive_pending():
        me.other, me.x = dist.new_group(), mine()
        dist.send_recv(mine(), 1 - me.rank, me.x, 1 - me.rank, me.other)
        me.work = dist.irecv(me.x, 1, me.other) if me.rank == 0 else None

    with gpus_of(2, "nccl") as ranks:
        ranks.run(leave_a_receive_pending)
        ranks[0].start(total, 200).fail_with("Timeout", ranks[1].label)
        ranks[1].run(hear_of_a_failure)
        ranks.run(lambda: dist.ProcessGroup("world").rebuild())
        ranks[1].run(lambda: dist.send(mine() * 3, 0, me.other))
        assert ranks[0].run(lambda: (me.work.wait(-1), me.x[0].item())[1]) == 30
        assert ranks.run(total) == [11, 11]


def capture(call="all_reduce", timeout_ms=0):
    me.graph, me.x = torch.cuda.CUDAGraph(), mine()
    with torch.cuda.graph(me.graph):
        if call == "all_reduce":
            dist.all_reduce(me.x, timeout_ms=timeout_ms)
        else:
            dist.send_recv(mine(), 1 - me.rank, me.x, 1 - me.rank, timeout_ms=timeout_ms)


def replay():
    me.graph.replay()
    torch.cuda.synchronize()
    dist.barrier()


def test_a_death_ends_the_replay_of_a_graph():
    with gpus_of(2, "nccl") as ranks:
        ranks.run(capture)
        calls = ranks[:1].start(replay).blocked()
        ranks[1].kill()
        calls.fail_with("PeerLost", ranks[1].label)
        ranks[0].run(lambda: dist.ProcessGroup("world").shrink([1]))
        assert ranks[0].run(total) == 1


@pytest.mark.parametrize(("call", "size"), [("all_reduce", 3), ("send_recv", 2)])
def test_a_replay_that_hangs_times_out_and_names_the_rank(call, size):
    with gpus_of(size, "nccl") as ranks:
        ranks.run(capture, call, 400)
        others = ranks.without(1)
        others.start(replay).fail_with("Timeout", "CUDA graph", ranks[1].label)
        assert others.run(state) == [("Timeout", [1])] * (size - 1)
        rebuild_and_sum(ranks)


def test_replays_that_keep_moving_outlast_the_timeout():
    def replay_for_a_while():
        for _ in range(24):
            # Rank 0 is then always inside the call, and far behind its host.
            gpus.occupy_the_stream(0.05 * me.rank)
            me.graph.replay()
        dist.barrier()
        time.sleep(0.6)
        dist.barrier()

    with gpus_of(2, "nccl") as ranks:
        ranks.run(capture, "all_reduce", 500)
        ranks.run(replay_for_a_while)


def test_graphs_that_disagree_are_a_mismatch_before_any_replay():
    def capture_and_meet():
        graph, x = torch.cuda.CUDAGraph(), mine()
        with torch.cuda.graph(graph):
            dist.all_reduce(x, ("sum", "max")[me.rank])
        hear_of_a_failure()
        dist.barrier()

    with gpus_of(2, "nccl") as ranks:
        ranks.start(capture_and_meet).fail_with("Mismatch", "sum", "max")
