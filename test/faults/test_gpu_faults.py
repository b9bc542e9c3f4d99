"""Faults while calls are on GPU streams."""

import signal
import time
from datetime import timedelta

import pytest
import torch
from gpu_ranks import digits, gpus_of, mine, on_every_size, on_nccl, total
from remote_ranks import hear_of_a_failure, join, me, processes_of, state, within

import dist_c10d as dist
from support import gpus, processes
from support.errors import raises

pytestmark = pytest.mark.gpu

on_every_backend = pytest.mark.parametrize("backend", ["nccl", "auto", "shm", "gloo"])


@on_every_backend
@on_every_size
@pytest.mark.parametrize("apart", [False, True], ids=["one host", "several hosts"])
def test_a_death_is_named_within_a_second_and_the_rest_carry_on(backend, size, apart):
    def attempt():
        with gpus_of(size, backend, apart=apart) as ranks:
            survivors = ranks.without(1)
            calls = survivors.start(total).blocked()
            killed_at = ranks[1].kill()
            errors = calls.fail_with("PeerLost", ranks[1].label, "all_reduce #2")
            assert survivors.run(state) == [("PeerLost", [1])] * (size - 1)
            survivors.run(lambda: dist.ProcessGroup("world").shrink([1]))
            assert survivors.run(total) == digits(survivors)
            return max(error.ended for error in errors) - killed_at

    within(1.0, attempt)


@on_nccl
def test_a_hook_is_told_of_the_failure(backend):
    def fail_with_a_hook():
        me.errors = []
        dist.on_completion(None, lambda call: me.errors.append(call.error))
        total()

    with gpus_of(2, backend) as ranks:
        calls = ranks[:1].start(fail_with_a_hook).blocked()
        ranks[1].kill()
        calls.fail_with("PeerLost")
        (error,) = ranks[0].run(lambda: me.errors)
        assert ranks[1].label in error


@on_every_backend
@on_every_size
@pytest.mark.parametrize("how", ["stopped", "late"])
def test_a_timeout_names_the_rank_and_the_group_is_rebuilt(backend, size, how):
    with gpus_of(size, backend) as ranks:
        if how == "stopped":
            ranks[1].stop()
        others = ranks.without(1)
        finding = "does not answer" if how == "stopped" else "has not arrived at call #2"
        calls = others.start(
            lambda: dist.all_reduce(mine(), timeout_ms=700, async_op=True).wait(-1)
        )
        calls.fail_with("Timeout", ranks[1].label, finding)
        assert others.run(state) == [("Timeout", [1])] * (size - 1)
        ranks[1].signal(signal.SIGCONT)
        ranks[1].run(hear_of_a_failure)
        ranks.run(lambda: dist.ProcessGroup("world").rebuild())
        assert ranks.run(total) == digits(ranks)


@on_nccl
def test_a_wait_that_expires_names_the_rank_and_frees_the_gpu(backend):
    with gpus_of(2, backend) as ranks:
        ranks[0].start(total, 200).fail_with("Timeout", ranks[1].label)
        assert ranks[0].run(lambda: mine().sum().item()) == 4


def test_a_call_with_no_limit_outlasts_the_groups_timeout():
    def slowly():
        group = dist.new_group(timeout=timedelta(seconds=1))
        dist.all_reduce(mine(), group=group, timeout_ms=-1)
        time.sleep(1.5 * me.rank)
        x = mine()
        dist.all_reduce(x, group=group, async_op=True, timeout_ms=-1).wait(-1)
        return x[0].item()

    with gpus_of(2, "nccl") as ranks:
        assert ranks.run(slowly) == [11, 11]


def test_a_member_that_gives_up_passes_on_no_garbage():
    def launch_behind_a_busy_stream():
        gpus.occupy_the_stream(0.5)
        me.work = dist.all_reduce(mine(), async_op=True)

    with gpus_of(2, "nccl") as ranks:
        ranks[1].run(launch_behind_a_busy_stream)
        ranks[1].stop()
        ranks[0].start(total, 200).fail_with("Timeout")
        time.sleep(0.2)
        # Its kernel, its monitor and its poller all wake at once, with the garbage waiting.
        ranks[1].signal(signal.SIGCONT)
        ranks[1].start(lambda: me.work.wait(-1)).fail_with("Timeout")


@on_every_backend
@on_every_size
def test_a_departure_is_named_and_the_rest_carry_on(backend, size):
    with gpus_of(size, backend) as ranks:
        others = ranks.without(1)
        calls = others.start(total).blocked()
        ranks[1].run(dist.destroy_process_group)
        calls.fail_with("PeerLost", ranks[1].label, "shut the group down")
        others.run(lambda: dist.ProcessGroup("world").shrink([1]))
        assert others.run(total) == digits(others)


@on_nccl
def test_a_member_may_leave_while_the_others_finish(backend):
    def last_calls():
        x, y = mine(), mine()
        if me.rank != 1:
            gpus.occupy_the_stream(0.3)
        dist.broadcast(x, 1)
        if me.rank < 2:
            dist.send(y, 0) if me.rank == 1 else dist.recv(y, 1)
        if me.rank == 1:
            return dist.destroy_process_group()
        dist.wait_all(
            dist.batch_isend_irecv([dist.P2POp(("isend", "irecv")[me.rank // 2], y, 2 - me.rank)]),
            -1,
        )
        return x[0].item(), y[0].item(), state()

    with gpus_of(3, backend) as ranks:
        assert ranks.run(last_calls) == [(10, 10, (None, [])), None, (10, 10, (None, []))]


def test_members_that_each_have_a_receive_left_over_leave():
    def leave():
        inbox = mine()
        work = dist.irecv(inbox, 1 - me.rank)
        dist.destroy_process_group()
        torch.cuda.synchronize()
        with pytest.raises(dist.DistError) as caught:
            work.wait(-1)
        return dist.is_initialized(), dist.error_kind(caught.value)

    with gpus_of(2, "nccl") as ranks:
        for is_initialized, kind in ranks.run(leave):
            assert not is_initialized
            assert kind in ("Aborted", "PeerLost")


@on_nccl
@pytest.mark.parametrize(
    ("op", "kind"),
    [("median", "InvalidArgument"), ("bxor", "Unavailable")],
    ids=["bad op", "op that NCCL lacks"],
)
def test_a_call_that_one_member_refuses_is_paired_with_no_later_one(backend, op, kind):
    def refuse_and_go_on():
        with raises(kind, op):
            dist.all_reduce(mine(), op)
        total()

    with gpus_of(2, backend) as ranks:
        calls = [ranks[0].start(total), ranks[1].start(refuse_and_go_on)]
        for call in calls:
            call.fail_with("Mismatch", ranks[1].label, "refused all_reduce")


@on_every_backend
def test_calls_that_are_compared_write_nothing_on_a_mismatch(backend):
    def disagree():
        me.x = mine(4 + 4 * me.rank)
        dist.all_reduce(me.x)

    with gpus_of(2, backend, env={"DIST_C10D_CHECK_NCCL": 1}) as ranks:
        ranks.start(disagree).fail_with("Mismatch", "of 4 Long", "of 8 Long")
        assert ranks.run(lambda: me.x.unique().tolist()) == [[1], [10]]
        ranks.run(lambda: dist.ProcessGroup("world").rebuild())
        assert ranks.run(total) == [11, 11]


def test_a_process_exits_with_calls_on_the_gpu():
    program = (
        "import torch, dist_c10d as dist; dist.init_process_group('nccl');"
        "x = torch.full((4,), 1).cuda(); dist.all_reduce(x); print(x[0].item());"
        "dist.all_reduce(x); dist.all_reduce(x, async_op=True)"
    )

    with processes_of(2, lambda rank: gpus.environment(rank, 2)) as ranks:
        leaving = ranks[0].start(processes.run_python, program)
        ranks[1].run(lambda: gpus.claim(1))
        ranks[1].run(join, "nccl")
        ranks[1].run(total)
        result = leaving.value(70)
        assert (result.returncode, result.stdout) == (0, b"11\n"), result.stderr
        ranks[1].start(total).fail_with("PeerLost", "rank 0")
