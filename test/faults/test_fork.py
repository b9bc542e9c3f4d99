"""A forked child has none of its parent's groups, and cannot harm them."""

import os
import signal
import time

import pytest
import torch
from remote_ranks import group_of, in_child, join, me, on_both_backends, total

import dist_c10d as dist

pytestmark = on_both_backends


def test_a_child_that_uses_the_group_gets_a_clear_error(backend):
    with group_of(2, backend) as ranks:
        for message in ranks.run(in_child, total):
            assert "[dist_c10d:GroupNotFound]" in message
            assert "fork" in message
        assert ranks.run(in_child, dist.is_initialized) == [False, False]
        assert ranks.run(total) == [11, 11]


@pytest.mark.parametrize("fn", [int, dist.destroy_process_group], ids=["exits", "destroys"])
def test_a_child_leaves_the_parents_group_and_store_alone(backend, fn):
    with group_of(2, backend) as ranks:
        ranks.run(in_child, fn)
        ranks.run(dist.new_group, name="later")
        assert ranks.run(total) == ranks.run(total, "later") == [11, 11]


def test_a_child_cannot_wait_for_its_parents_work(backend):
    def start():
        me.x = torch.full((4,), 1)
        me.work = dist.all_reduce(me.x, async_op=True)

    with group_of(2, backend) as ranks:
        ranks[0].run(start)
        assert "fork" in ranks[0].run(in_child, lambda: me.work.wait())
        assert ranks[1].run(total) == 11
        assert ranks[0].run(lambda: me.work.result()[0].tolist()) == [11] * 4


def test_children_can_form_a_job_of_their_own(backend, tmp_path):
    def own_job():
        join("auto" if "ucx" in backend else backend, init_method=f"file://{tmp_path}/store")
        return total()

    with group_of(2, backend) as ranks:
        assert ranks.run(in_child, own_job) == [11, 11]
        assert ranks.run(total) == [11, 11]


def test_a_living_child_does_not_hide_its_parents_death(backend):
    def leave_a_child():
        if (pid := os.fork()) == 0:
            time.sleep(60)
            os._exit(0)
        return pid

    with group_of(2, backend) as ranks:
        child = ranks[1].run(leave_a_child)
        try:
            waiting = ranks[:1].start(total).blocked()
            ranks[1].signal(signal.SIGKILL)
            waiting.fail_with("PeerLost", ranks[1].label)
        finally:
            os.kill(child, signal.SIGKILL)
