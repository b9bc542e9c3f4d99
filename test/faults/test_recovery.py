"""A loaded model meets a fault, says what it was, and carries on under the same group name."""

import os
import signal
from datetime import timedelta

import pytest
import torch
from remote_ranks import (
    Rank,
    Ranks,
    group_of,
    join,
    me,
    on_both_backends,
    processes_of,
    state,
    total,
)

import dist_c10d as dist

pytestmark = on_both_backends


class Sum(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group

    def forward(self, x: torch.Tensor, timeout_ms: int):
        dist.all_reduce(x, group=self.group, timeout_ms=timeout_ms)
        return x


def saved(group, folder):
    path = folder / "model.pt"
    dist.jit.script(Sum(group)).save(path)
    return path


def load(path):
    me.model = dist.load(path)


def serve(count=4, timeout_ms=0):
    (value,) = me.model(torch.full((count,), 10**me.rank), timeout_ms).unique().tolist()
    return value


def rebuild(name="world"):
    dist.ProcessGroup(name).rebuild()


def shrink(exclude, name="world"):
    dist.ProcessGroup(name).shrink(exclude)


@pytest.fixture
def model(tmp_path):
    return saved(dist.ProcessGroup("world"), tmp_path)


def test_rebuild_after_a_mismatch_an_abort_and_a_timeout(backend, model):
    def recover():
        ranks.run(rebuild)
        assert ranks.run(state) == [(None, [])] * 3
        assert ranks.run(serve) == [111] * 3

    with group_of(3, backend) as ranks:
        ranks.run(load, model)
        ranks.start(lambda: serve(4 + me.rank)).fail_with("Mismatch")
        recover()

        ranks[1].run(lambda: dist.ProcessGroup("world").abort())
        ranks.start(serve).fail_with("Aborted", ranks[1].label)
        recover()

        ranks[2].stop()
        ranks[:2].start(serve, timeout_ms=200).fail_with("Timeout", ranks[2].label)
        ranks[2].signal(signal.SIGCONT)
        recover()
        assert ranks.run(dist.get_backend) == [backend] * 3


def test_shrink_renumbers_group_ranks_and_keeps_global_ones(backend, model):
    def broadcast_from_3():
        x = torch.tensor(me.rank)
        dist.broadcast(x, 3)
        return x.item()

    with group_of(4, backend) as ranks:
        ranks.run(load, model)
        calls = ranks.without(1).start(serve).blocked()
        ranks[1].kill()
        calls.fail_with("PeerLost", ranks[1].label)

        left = ranks.without(1)
        left.run(lambda: shrink(dist.ProcessGroup("world").failed_ranks()))
        assert left.run(serve) == [1101] * 3
        assert left.run(dist.get_rank) == [0, 1, 2]
        assert left.run(dist.get_process_group_ranks) == [[0, 2, 3]] * 3
        assert left.run(broadcast_from_3) == [3] * 3
        left.start(lambda: dist.broadcast(torch.ones(1), 1)).fail_with("InvalidArgument")
        left[1:].run(dist.new_group, [2, 3], name="pair")
        assert left[1:].run(total, "pair") == [1100] * 2

        ranks[3].kill()
        left = left.without(3)
        left.start(serve).fail_with("PeerLost", ranks[3].label)
        left.run(shrink, [3])
        assert left.run(serve) == [101] * 2


def test_a_file_store_lets_the_job_outlive_rank_0(backend, model, tmp_path):
    with group_of(3, backend, init_method=f"file://{tmp_path}/store") as ranks:
        ranks.run(load, model)
        ranks[0].kill()
        ranks[1:].start(serve).fail_with("PeerLost", ranks[0].label)
        ranks[1:].run(shrink, [0])
        assert ranks[1:].run(serve) == [110] * 2


def test_a_shard_made_for_the_old_size_is_refused_after_shrink(backend, tmp_path):
    shard = saved(dist.ProcessGroup("tp", size=3), tmp_path)
    with group_of(3, backend) as ranks:
        ranks.run(dist.new_group, name="tp")
        ranks.run(load, shard)
        ranks[:2].run(shrink, [2], "tp")
        ranks[:2].start(serve).fail_with("WrongShard", '"tp"')
        assert ranks[:2].run(total, "tp") == [11, 11]
        assert ranks.run(total) == [111] * 3


def test_messages_from_before_a_rebuild_are_not_delivered_after_it(backend):
    def receive():
        x = torch.empty(1)
        dist.recv(x, 0)
        return x.item()

    with group_of(2, backend) as ranks:
        ranks[0].run(lambda: dist.isend(torch.tensor([1.0]), 1))
        ranks[0].run(lambda: dist.ProcessGroup("world").abort())
        ranks.run(rebuild)
        ranks[0].run(lambda: dist.isend(torch.tensor([2.0]), 1))
        assert ranks[1].run(receive) == 2


def test_a_rebuild_that_lacks_a_member_fails_and_shrink_still_works(backend):
    with group_of(3, backend) as ranks:
        ranks.run(dist.new_group, name="tp")
        ranks[2].kill()
        ranks[:2].start(total, "tp").fail_with("PeerLost")
        ranks[:2].start(rebuild, "tp").fail_with("PeerLost", ranks[2].label)
        ranks[:2].run(shrink, [2], "tp")
        assert ranks[:2].run(total, "tp") == [11, 11]


def test_recovery_needs_a_live_store(backend):
    with group_of(3, backend) as ranks:
        ranks.run(dist.new_group, timeout=timedelta(seconds=1), name="tp")
        ranks[0].kill()
        ranks[1:].start(shrink, [0], "tp").fail_with("StoreError")


def test_shrink_refuses_a_stranger_and_the_caller_itself(backend):
    with group_of(2, backend) as ranks:
        ranks[0].start(shrink, [7]).fail_with("InvalidArgument", "7")
        ranks[0].start(shrink, [0]).fail_with("InvalidArgument")
        assert ranks.run(total) == [11, 11]


def shrink_until_whole():
    world = dist.ProcessGroup("world")
    world.shrink()
    return world.ranks(), total()


def test_a_death_inside_shrink_is_named_and_the_next_shrink_works(backend):
    with group_of(5, backend) as ranks:
        ranks[4].kill()
        ranks[:4].start(total).fail_with("PeerLost", ranks[4].label)
        calls = ranks.without(0, 4).start(shrink, [4]).blocked()
        ranks[2].kill()
        del calls[1]
        calls.fail_with("PeerLost", ranks[2].label)
        left = ranks.without(2, 4)
        left[0].start(shrink, [4]).fail_with("PeerLost", ranks[2].label)
        assert left.run(state) == [("PeerLost", [2, 4])] * 3
        left.run(lambda: shrink(dist.ProcessGroup("world").failed_ranks()))
        assert left.run(total) == [1011] * 3


@pytest.mark.parametrize("how", ["is killed", "leaves"])
def test_shrink_goes_on_without_a_rank_that_is_lost_meanwhile(backend, how):
    with group_of(4, backend) as ranks:
        ranks[3].kill()
        ranks[:3].start(total).fail_with("PeerLost")
        calls = ranks[:2].start(shrink_until_whole).blocked()
        ranks[2].kill() if how == "is killed" else ranks[2].run(dist.destroy_process_group)
        assert calls.values() == [([0, 1], 11)] * 2


def test_shrink_goes_on_without_a_rank_that_is_stopped_meanwhile(backend):
    with group_of(4, backend) as ranks:
        ranks.run(dist.new_group, timeout=timedelta(seconds=2), name="tp")
        ranks[3].kill()
        ranks[2].stop()
        ranks[:2].run(lambda: dist.ProcessGroup("tp").shrink())
        assert ranks[:2].run(total, "tp") == [11, 11]
        ranks[2].signal(signal.SIGCONT)
        ranks[2].start(lambda: dist.ProcessGroup("tp").shrink()).fail_with("Aborted", "rank 2")


def test_survivors_of_two_deaths_at_once_come_to_one_group(backend):
    with group_of(5, backend) as ranks:
        left = ranks.without(1, 3)
        calls = left.start(total).blocked()
        for victim in 1, 3:
            ranks[victim].signal(signal.SIGKILL)
        calls.fail_with("PeerLost")
        assert left.run(shrink_until_whole) == [([0, 2, 4], 10101)] * 3


def shrink_both_ways(group: dist.ProcessGroup):
    group.shrink([])
    group.shrink()


def test_shrink_takes_an_empty_list_or_none_from_script(backend):
    with group_of(2, backend) as ranks:
        ranks.run(lambda: dist.jit.script(shrink_both_ways)(dist.ProcessGroup("world")))
        assert ranks.run(total) == [11, 11]


@pytest.mark.parametrize("victim", [1, 2])
def test_a_death_inside_init_is_named_at_once(backend, victim):
    with processes_of(4) as ranks:
        calls = ranks[:3].start(join, backend).blocked(1)
        ranks[victim].kill()
        del calls[victim]
        calls.append(ranks[3].start(join, backend))
        calls.fail_with("PeerLost", ranks[victim].label)


def test_initialising_again_on_one_port_is_quiet(backend, tmp_path):
    def log_errors():
        os.dup2(os.open(tmp_path / "errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)

    def start_again():
        dist.destroy_process_group()
        join(backend)
        return total()

    with group_of(3, backend) as ranks:
        ranks.run(log_errors)
        early = ranks[1:].start(start_again).blocked(0.3)
        assert [ranks[0].run(start_again), *early.values()] == [111] * 3
        assert ranks.run(lambda: [start_again() for _ in range(5)]) == [[111] * 5] * 3
        assert (tmp_path / "errors").read_text() == ""


def test_a_new_process_is_admitted_by_initialising_again(backend, model):
    with group_of(2, backend) as ranks:
        ranks.run(load, model)
        ranks[1].kill()
        ranks[0].start(serve).fail_with("PeerLost")
        ranks[0].run(dist.destroy_process_group)
        ranks[0].start(serve).fail_with("GroupNotFound", "world")

        ranks = Ranks([ranks[0], Rank(ranks[0].job, 1)])
        ranks.run(join, backend)
        ranks[1].run(load, model)
        assert ranks.run(serve) == [11, 11]
