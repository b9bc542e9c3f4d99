"""abort() and Ctrl-C end a blocked call at once, and the other members hear of it."""

import signal
import threading
import time

import pytest
import torch
from remote_ranks import (
    group_of,
    hear_of_a_failure,
    join,
    me,
    on_both_backends,
    processes_of,
    state,
    total,
    within,
)

import dist_c10d as dist


def scripted_barrier():
    dist.barrier()


def scripted_wait():
    dist.irecv(torch.empty(4), 1).wait()


def prepare(wait):
    me.wait = dist.jit.script(wait) if wait in (scripted_barrier, scripted_wait) else wait


WAITS = {
    "collective": total,
    "recv": lambda: dist.recv(torch.empty(4), 1),
    "work": lambda: dist.barrier(async_op=True).wait(),
    "script": scripted_barrier,
    "work in script": scripted_wait,
}


@on_both_backends
@pytest.mark.parametrize("wait", ["collective", "recv", "work", "script"])
def test_abort_from_another_thread_ends_a_call_within_100_ms(backend, wait):
    def abort():
        me.aborted_at = time.monotonic()
        dist.ProcessGroup("world").abort()

    def wait_and_be_aborted():
        threading.Timer(0.1, abort).start()
        me.wait()

    def attempt():
        with group_of(2, backend) as ranks:
            ranks[0].run(prepare, WAITS[wait])
            error = ranks[0].start(wait_and_be_aborted).fail_with("Aborted")
            return error.ended - ranks[0].run(lambda: me.aborted_at)

    within(0.1, attempt)


@on_both_backends
def test_abort_reaches_every_member_and_says_who_called_it(backend):
    def attempt():
        with group_of(3, backend) as ranks:
            calls = ranks[:2].start(total).blocked()
            abort = ranks[2].start(lambda: dist.ProcessGroup("world").abort())
            errors = calls.fail_with("Aborted", ranks[2].label)
            delay = max(error.ended for error in errors) - abort.outcome().started
            ranks[0].run(lambda: dist.ProcessGroup("world").abort())
            ranks.start(total).fail_with("Aborted", ranks[2].label)
            assert ranks.run(state) == [("Aborted", [])] * 3
            return delay

    within(0.1, attempt)


@on_both_backends
def test_abort_ends_all_pending_work_and_frees_destroy(backend):
    def abort_with_work_pending():
        me.works = [dist.barrier(async_op=True) for _ in range(3)] + [dist.irecv(torch.empty(1))]
        dist.ProcessGroup("world").abort()
        dist.destroy_process_group()
        return [work.is_completed() for work in me.works]

    with group_of(2, backend) as ranks:
        assert ranks[1].run(abort_with_work_pending) == [True] * 4
        for index in range(4):
            ranks[1].start(lambda i: me.works[i].wait(), index).fail_with("Aborted")


@on_both_backends
def test_shutdown_finishes_pending_work_and_frees_the_name(backend):
    def shut_down_with_work_pending():
        x, group = torch.full((4,), 1), dist.ProcessGroup("tp")
        dist.all_reduce(x, group=group, async_op=True)
        group.shutdown()
        group.shutdown()
        return x.tolist()

    with group_of(2, backend) as ranks:
        ranks.run(dist.new_group, name="tp")
        closing = ranks[:1].start(shut_down_with_work_pending).blocked()
        assert ranks[1].run(total, "tp") == 11
        assert closing.values() == [[11] * 4]
        ranks[0].start(total, "tp").fail_with("GroupNotFound", "tp")


def interrupt(rank, wait):
    """Presses Ctrl-C during the wait, and returns how long the rank took to notice."""
    call = rank.start(wait)
    time.sleep(0.1)
    pressed_at = rank.signal(signal.SIGINT)
    return call.fail_with("KeyboardInterrupt").ended - pressed_at


@on_both_backends
@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_call_within_200_ms_and_aborts_the_group(backend, wait):
    def attempt():
        with group_of(2, backend) as ranks:
            ranks[0].run(prepare, WAITS[wait])
            delay = interrupt(ranks[0], lambda: me.wait())
            ranks[1].run(hear_of_a_failure)
            ranks.start(total).fail_with("Aborted", ranks[0].label)
            return delay

    within(0.2, attempt)


@pytest.mark.parametrize("rank", [0, 1], ids=["waiting for members", "waiting for the store"])
def test_ctrl_c_ends_rendezvous_within_200_ms(rank):
    def attempt():
        with processes_of(2) as ranks:
            delay = interrupt(ranks[rank], lambda: join(None))
            assert not ranks[rank].run(dist.is_initialized)
            ranks.run(join, None)
            assert ranks.run(total) == [11, 11]
            return delay

    within(0.2, attempt)


def test_ctrl_c_ends_new_group_within_200_ms():
    def attempt():
        with group_of(2, None) as ranks:
            return interrupt(ranks[0], lambda: dist.new_group(name="tp"))

    within(0.2, attempt)


@pytest.mark.parametrize("kind", ["hash", "file", "tcp"])
def test_ctrl_c_ends_a_store_wait_within_200_ms(kind, tmp_path):
    def open_store():
        me.store = {
            "hash": dist.HashStore,
            "file": lambda: dist.FileStore(str(tmp_path / "store")),
            "tcp": lambda: dist.TCPStore("127.0.0.1", 0, 1, True),
        }[kind]()

    with processes_of(1) as (rank,):
        rank.run(open_store)
        within(0.2, lambda: interrupt(rank, lambda: me.store.get("key")))
        within(0.2, lambda: interrupt(rank, lambda: me.store.wait(["key"])))
        assert rank.run(lambda: me.store.add("key", 3)) == 3


@on_both_backends
def test_a_signal_whose_handler_returns_does_not_disturb_a_call(backend):
    def count_signals():
        me.signals = []
        signal.signal(signal.SIGUSR1, lambda number, _frame: me.signals.append(number))

    with group_of(2, backend) as ranks:
        ranks[0].run(count_signals)
        waiting = ranks[:1].start(total).blocked()
        ranks[0].signal(signal.SIGUSR1)
        waiting.blocked(0.2)
        assert [ranks[1].run(total), *waiting.values()] == [11, 11]
        assert ranks[0].run(lambda: me.signals) == [signal.SIGUSR1]
