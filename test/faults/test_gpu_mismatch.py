"""NCCL finishes calls that disagree, with garbage. Whatever tells the host of their end raises."""

import time

import pytest
import torch
import torch.distributed as c10d
from gpu_ranks import TWENTY, connect, digits, gpus_of, mine, on_nccl, total
from remote_ranks import join, me, processes_of

import dist_c10d as dist
from support import gpus, processes

pytestmark = pytest.mark.gpu

# With what each error says of the two sides.
KINDS = {
    "op": ("all_reduce sum", "all_reduce max"),
    "dtype": ("4 Float", "4 Int"),
    "size": ("4 Float", "8 Float"),
    "root": ("broadcast from rank 0", "broadcast from rank 1"),
    "collective": ("all_reduce", "broadcast"),
    "message's size": ("send of 4 Float", "receive of 8 Float"),
    "message's dtype": ("send of 4 Float", "receive of 4 Int"),
}


def disagree(api, kind, group=None):
    """Rank 1 makes another call than the others. Returns the work, if this rank has one."""
    is_odd = me.rank == 1
    count = 8 if is_odd and kind.endswith("size") else 4
    dtype = torch.int32 if is_odd and kind.endswith("dtype") else torch.float32
    me.x = x = torch.full((count,), me.rank + 1, dtype=dtype, device="cuda")
    if kind.startswith("message"):
        calls = {0: lambda: api.isend(x, 1, group), 1: lambda: api.irecv(x, 0, group)}
        return calls[me.rank]() if me.rank in calls else None
    if kind == "root" or (kind == "collective" and is_odd):
        return api.broadcast(x, int(is_odd), group, async_op=True)
    op = api.ReduceOp.MAX if kind == "op" and is_odd else api.ReduceOp.SUM
    return api.all_reduce(x, op, group, async_op=True)


def disagree_and_meet(kind):
    disagree(dist, kind)
    dist.barrier(timeout_ms=20_000)


def rebuild():
    dist.ProcessGroup("world").rebuild()


@on_nccl
@pytest.mark.parametrize("size", [2, 4, TWENTY])
@pytest.mark.parametrize("apart", [False, True], ids=["one host", "several hosts"])
def test_each_disagreement_is_a_mismatch_on_every_rank(backend, size, apart):
    with gpus_of(size, backend, apart=apart) as ranks:
        for kind, sides in KINDS.items():
            ranks.start(disagree_and_meet, kind).fail_with("Mismatch", ranks[1].label, *sides)
            ranks.run(rebuild)
            ranks.run(connect)
        assert ranks.run(total) == digits(ranks)


def test_each_disagreement_is_a_mismatch_through_torch_distributed():
    def join_through_torch(folder):
        gpus.claim(me.rank)
        c10d.init_process_group("dist_c10d", f"file://{folder}/store", rank=me.rank, world_size=3)

    def disagree_in_a_new_group(kind):
        group = c10d.new_group()
        c10d.all_reduce(mine(), group=group)
        c10d.barrier(group)
        disagree(c10d, kind, group)
        c10d.barrier(group)

    with processes_of(3) as ranks:
        ranks.run(join_through_torch, ranks[0].job.board.folder)
        for kind, sides in KINDS.items():
            ranks.start(disagree_in_a_new_group, kind).fail_with("Mismatch", *sides)


def poll(work):
    while not work.is_completed():
        time.sleep(0.001)


def call_on(_work):
    for _ in range(10_000):
        dist.all_reduce(mine())
        time.sleep(0.001)


LOOKS = {
    "wait": lambda work: work.wait(20_000),
    "wait with no limit": lambda work: work.wait(-1),
    "is_completed": poll,
    "a later call": call_on,
    "destroy": lambda _work: dist.destroy_process_group(),
}


@on_nccl
@pytest.mark.parametrize("kind", ["op", "message's size"])
def test_no_way_of_asking_reports_success(backend, kind):
    def disagree_and_look(look):
        work = disagree(dist, kind)
        torch.cuda.synchronize()
        LOOKS[look](work)

    with gpus_of(2, backend) as ranks:
        for look in LOOKS:
            ranks.start(disagree_and_look, look).fail_with("Mismatch", *KINDS[kind])
            ranks.run(dist.destroy_process_group)
            ranks.run(join, backend)
            ranks.run(connect)
        assert ranks.run(total) == [11, 11]


def test_destroy_does_not_repeat_an_error_that_was_raised():
    with gpus_of(2, "nccl") as ranks:
        ranks.start(disagree_and_meet, "op").fail_with("Mismatch")
        ranks.run(dist.destroy_process_group)


def test_destroy_tells_of_a_call_that_ran_beside_a_death():
    with gpus_of(2, "nccl") as ranks:
        ranks[0].run(lambda: dist.all_reduce(mine()))
        ranks[1].kill()
        ranks[0].start(dist.destroy_process_group).fail_with("PeerLost", ranks[1].label)
        assert not ranks[0].run(dist.is_initialized)


def test_a_process_that_exits_prints_an_error_that_no_call_has_raised():
    program = (
        "import torch, dist_c10d as dist; dist.init_process_group('nccl');"
        "x = torch.full((4,), 1).cuda(); dist.all_reduce(x); dist.barrier();"
        "dist.all_reduce(x, 'max')"
    )

    with processes_of(2, lambda rank: gpus.environment(rank, 2)) as ranks:
        exiting = ranks[0].start(processes.run_python, program)
        ranks[1].run(lambda: gpus.claim(1))
        ranks[1].run(join, "nccl")
        ranks[1].start(lambda: (total(), dist.barrier(), total())).fail_with("Mismatch")
        assert b"[dist_c10d:Mismatch]" in exiting.value(70).stderr


def test_a_plain_wait_does_not_wait_for_the_others():
    def launch():
        me.work = dist.all_reduce(mine(), async_op=True)
        me.work.wait()

    with gpus_of(2, "nccl") as ranks:
        ranks[0].run(launch)
        ranks[1].run(total)
        ranks[0].run(lambda: me.work.wait(-1))


def test_a_call_is_not_sound_until_every_gpu_has_finished_it():
    def broadcast_slowly():
        gpus.occupy_the_stream(1.0 * me.rank)
        me.work = dist.broadcast(mine(), 0, async_op=True)

    with gpus_of(2, "nccl") as ranks:
        ranks.run(broadcast_slowly)
        waiting = ranks[:1].start(lambda: me.work.wait(-1)).blocked()
        ranks[1].run(lambda: dist.ProcessGroup("world").abort())
        waiting.fail_with("Aborted", ranks[1].label)


def test_a_job_of_several_steps_acts_on_no_garbage():
    def share_or_reduce():
        return dist.share(None, 1) if me.rank == 0 else dist.broadcast(mine(64), 1)

    with gpus_of(2, "nccl") as ranks:
        first, _ = ranks.start(share_or_reduce)
        first.fail_with("Mismatch", "share", "broadcast")


@pytest.mark.parametrize("size", [TWENTY])
def test_messages_are_compared_through_a_relay_and_outlast_it(size):
    def exchange(count=4):
        x = mine(count if me.rank == 12 else 4)
        (dist.isend(x, 12) if me.rank == 6 else dist.irecv(x, 6)).wait(-1)
        return x[0].item()

    with gpus_of(size, "nccl") as ranks:
        pair, others = ranks.without(*set(range(size)) - {6, 12}), ranks.without(6, 12)
        pair.start(exchange, 8).fail_with("Mismatch", ranks[6].label, ranks[12].label)
        ranks.run(rebuild)
        assert pair.run(exchange) == [10**6] * 2
        others.run(dist.destroy_process_group)
        assert pair.run(exchange) == [10**6] * 2


@pytest.mark.double
def test_without_the_checks_the_values_are_wrong_and_nothing_raises():
    def values_after(kind):
        disagree(dist, kind).wait(20_000)
        return me.x.tolist()

    with gpus_of(2, "nccl", env={"DIST_C10D_CHECK_NCCL": 0}) as ranks:
        assert ranks.run(values_after, "op") == [[3, 3, 2, 2]] * 2
        assert ranks.run(values_after, "message's size")[1][:4] == [1] * 4
        for kind in ("dtype", "size"):
            assert set(ranks.run(values_after, kind)[1]) != {3}
        assert ranks.run(values_after, "root") == [[1] * 4, [2] * 4]


@pytest.mark.double
def test_an_error_of_nccl_keeps_its_text_and_blames_nobody():
    def send_too_much():
        (dist.isend(mine(8), 1) if me.rank == 0 else dist.irecv(mine(4), 0)).wait(-1)
        dist.barrier()

    with gpus_of(2, "nccl", apart=True, env={"DIST_C10D_CHECK_NCCL": 0}) as ranks:
        ranks.start(send_too_much).fail_with("Aborted", ranks[1].label, "message truncated")
        assert ranks.run(lambda: dist.ProcessGroup("world").failed_ranks()) == [[], []]


@pytest.mark.parametrize(
    ("values", "kind"), [(["0", None], "StoreError"), (["off"], "InvalidArgument")]
)
def test_members_must_agree_on_a_valid_setting(values, kind):
    with processes_of(len(values), lambda rank: {"DIST_C10D_CHECK_NCCL": values[rank]}) as ranks:
        ranks.start(join, "nccl").fail_with(kind, "DIST_C10D_CHECK_NCCL")
