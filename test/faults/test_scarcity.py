"""A rank runs out of threads, descriptors, memory or file size."""

import os
import signal
import threading
from datetime import timedelta

import pytest
import scarcity
import torch
from remote_ranks import group_of, join, me, on_both_backends, processes_of, total

import dist_c10d as dist


def without_threads(fn, *args, **kwargs):
    scarcity.let_idle_threads_end()
    with scarcity.threads():
        with pytest.raises(RuntimeError, match="can't start new thread"):
            threading.Thread(target=int).start()
        return fn(*args, **kwargs)


@on_both_backends
def test_an_asynchronous_call_with_no_thread_to_drive_it_fails_the_group(backend):
    with group_of(2, backend) as ranks:
        call = ranks[0].start(
            without_threads, lambda: dist.all_reduce(torch.ones(4), async_op=True).wait()
        )
        call.fail_with("Aborted", ranks[0].label, "cannot start a thread")
        ranks[1].start(total).fail_with("Aborted", ranks[0].label)
        ranks.run(lambda: dist.ProcessGroup("world").rebuild())
        assert ranks.run(total) == [11, 11]


def test_a_death_is_noticed_with_no_thread_to_spare():
    with group_of(3, "shm") as ranks:
        calls = ranks[:2].start(without_threads, total).blocked(1)
        ranks[2].kill()
        calls.fail_with("PeerLost", ranks[2].label)
        ranks[:2].run(without_threads, dist.destroy_process_group)


def test_a_store_says_that_it_has_no_thread():
    with processes_of(1) as (rank,):
        call = rank.start(without_threads, lambda: dist.HashStore().set("key", "value"))
        call.fail_with("StoreError", "cannot start a thread")


@on_both_backends
def test_creating_a_group_with_any_number_of_descriptors_left(backend):
    def create(spare):
        with scarcity.descriptors(spare if me.rank == 1 else 1000):
            dist.new_group(timeout=timedelta(seconds=1 if spare == 0 else 60), name="tp")
        assert total("tp") == 111

    with group_of(3, backend) as ranks:
        failures = []
        for spare in [*range(16), 64]:
            outcomes = [call.outcome() for call in ranks.start(create, spare)]
            assert {o.kind for o in outcomes} <= {None, "StoreError", "Unavailable"}, outcomes
            failures.append(outcomes[1].message)
            ranks.run(dist.destroy_process_group, "tp")
        assert "Too many open files" in failures[0]
        assert failures[-1] == ""


def with_small_files(fn, *args):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # As in a C++ program.
    with scarcity.file_size(256 << 10):
        return fn(*args)


def test_a_limit_on_file_size_makes_auto_fall_back_to_gloo_and_say_so(tmp_path):
    def join_and_log():
        with open(tmp_path / f"errors{me.rank}", "w") as errors:
            os.dup2(errors.fileno(), 2)
        join(None)

    with processes_of(2) as ranks:
        ranks.run(with_small_files, join_and_log)
        assert ranks.run(dist.get_backend) == ["cpu:gloo,cuda:nccl"] * 2
        assert ranks.run(total) == [11, 11]
        assert "ulimit -f" in (tmp_path / "errors0").read_text()
        calls = ranks.start(with_small_files, lambda: dist.new_group(backend="shm"))
        calls.fail_with("Unavailable", "ulimit -f")


def test_a_limit_on_file_size_makes_a_store_and_a_trace_raise(tmp_path):
    def fill_store():
        dist.FileStore(f"{tmp_path}/store").set("key", "x" * (1 << 20))

    def dump():
        with scarcity.file_size(10):
            dist.dump_trace(tmp_path / "trace.json")

    with group_of(1, "shm") as (rank,):
        rank.start(with_small_files, fill_store).fail_with("StoreError", "File too large")
        rank.start(with_small_files, dump).fail_with("InvalidArgument", "trace.json")


BIG_CALLS = {
    "all_reduce": lambda big: dist.functional.all_reduce(big),
    "all_gather": lambda big: dist.functional.all_gather(big),
    "share": lambda big: dist.share(big, 1),
}


@on_both_backends
@pytest.mark.parametrize("name", BIG_CALLS)
def test_a_call_whose_result_cannot_be_allocated_keeps_its_place(backend, name):
    def call():
        return BIG_CALLS[name](torch.ones(1).expand(scarcity.TOO_MANY_BYTES // 4))

    def fail_and_carry_on():
        with pytest.raises(RuntimeError, match="allocate"), scarcity.memory():
            call()
        call()

    with group_of(2, backend) as ranks:
        calls = [ranks[0].start(fail_and_carry_on), ranks[1].start(call)]
        for each in calls:
            each.fail_with("Mismatch", ranks[0].label, f"refused {name}", "allocate")
