"""Rendezvous is safe to repeat, and neither it nor a store outstays its timeout."""

import os
import signal
import socket
import time
from datetime import timedelta

import proc_files
import pytest
import torch
from remote_ranks import group_of, join, me, on_both_backends, processes_of, total, within

import dist_c10d as dist
from support import processes

BRIEF = timedelta(milliseconds=300)


def serve_store():
    me.store = dist.TCPStore("127.0.0.1", 0, -1, True)
    return me.store.port()


def open_store(port, timeout_ms=0):
    me.store = dist.TCPStore("127.0.0.1", port, -1, False, timeout_ms)


@pytest.mark.parametrize("late", [0, 1])
def test_a_job_starts_on_the_store_file_of_a_crashed_one(late, tmp_path):
    url = f"file://{tmp_path}/store"
    with group_of(2, None, init_method=url) as crashed:
        crashed.run(dist.new_group, name="tp")
    assert (tmp_path / "store").exists()

    with processes_of(2) as ranks:
        early = ranks.without(late).start(join, None, init_method=url).blocked(0.5)
        ranks[late].run(join, None, init_method=url)
        early.values()
        ranks.run(dist.new_group, name="tp")
        assert ranks.run(total) == ranks.run(total, "tp") == [11, 11]


@pytest.mark.parametrize("crashed", [0, 1])
def test_a_job_starts_on_the_keys_of_one_that_crashed_in_rendezvous(crashed, tmp_path):
    url = f"file://{tmp_path}/store"
    with processes_of(3) as ranks:
        ranks[crashed : crashed + 1].start(join, None, init_method=url).blocked(0.1)
    with group_of(2, None, init_method=url) as ranks:
        assert ranks.run(total) == [11, 11]


@on_both_backends
@pytest.mark.parametrize("through", ["a store object", "env://", "file://"])
def test_initialise_destroy_and_initialise_again(backend, through, tmp_path):
    def cycle():
        options = {"init_method": f"file://{tmp_path}/store" if through == "file://" else through}
        if through == "a store object":
            options = {"store": me.store, "rank": me.rank, "world_size": 3}
        sums = []
        for turn in range(6):
            time.sleep(0.02 * (turn % 3 == me.rank))
            join(backend, **options)
            sums.append(total())
            dist.destroy_process_group()
        return sums

    with processes_of(3) as ranks:
        ranks[1:].run(open_store, ranks[0].run(serve_store))
        assert ranks.run(cycle) == [[111] * 6] * 3


def greet_one_client_and_close(port):
    """Acts as a store whose job ends just as a client has connected."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.settimeout(20)
        while True:
            with listener.accept()[0] as client:
                # A validation and a ping, of five bytes each. A probe sends nothing.
                if greeting := client.recv(10, socket.MSG_WAITALL):
                    client.sendall(greeting[-4:])
                    return


def test_a_rank_that_reaches_a_closing_server_waits_for_the_next():
    with processes_of(2) as ranks:
        early = ranks[1:].start(join, None)
        greet_one_client_and_close(ranks[1].job.port)
        early.blocked(0.3)
        ranks[0].run(join, None)
        early.values()
        assert ranks.run(total) == [11, 11]


def test_initialising_again_outwaits_a_server_that_has_dropped_its_clients_but_still_listens():
    with group_of(2, None) as ranks:
        ranks.run(dist.destroy_process_group)
        with socket.create_server(("127.0.0.1", ranks[0].job.port)) as closing:
            closing.settimeout(20)
            early = ranks[1:].start(join, None)
            for _ in range(3):
                with closing.accept()[0] as client:
                    # After the greeting comes a check. libtorch's client would send a ping.
                    assert client.recv(6, socket.MSG_WAITALL)[5:] == b"\x05"
        ranks[0].run(join, None)
        early.values()
        assert ranks.run(total) == [11, 11]


def test_no_thread_holds_the_store_after_destroying():
    def start_again():
        # This starts the group's helper thread, which lingers for some milliseconds.
        time.sleep(0.005 * dist.get_rank())
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        dist.destroy_process_group()
        assert not proc_files.listeners(os.getpid())
        join("shm")
        return total()

    with group_of(2, "shm") as ranks:
        assert ranks.run(lambda: [start_again() for _ in range(5)]) == [[11] * 5] * 2


def test_a_member_that_never_comes_is_named_and_a_second_try_works():
    with processes_of(3) as ranks:
        calls = ranks[:2].start(join, None, timeout=timedelta(seconds=1))
        calls.fail_with("StoreError")
        calls[0].fail_with("StoreError", "rank 2")
        assert ranks.run(dist.is_initialized) == [False] * 3
        ranks.run(join, None)
        assert ranks.run(total) == [111] * 3


def test_many_members_that_never_come_are_named_in_ranges():
    with processes_of(2, lambda rank: {"WORLD_SIZE": 65536, "RANK": 7 * rank}) as ranks:
        ranks.run(lambda: setattr(me, "store", dist.FileStore(f"{processes.board().folder}/store")))
        calls = ranks.start(lambda: join(None, store=me.store, timeout=timedelta(seconds=1)))
        for error in calls.fail_with("StoreError", "for ranks 1-6, 8-65535 to join"):
            assert len(error.message) < 200


def test_a_failed_new_group_leaves_the_name_free_and_the_world_working():
    with group_of(2, None) as ranks:
        ranks[0].start(dist.new_group, timeout=BRIEF, name="tp").fail_with("StoreError", "rank 1")
        assert ranks.run(total) == [11, 11]
        ranks.run(dist.new_group, name="tp")
        assert ranks.run(total, "tp") == [11, 11]


def test_a_server_that_never_comes_is_named_on_time():
    with processes_of(2) as ranks:

        def attempt():
            call = ranks[1].start(join, None, timeout=BRIEF)
            return call.fail_with("StoreError", f"127.0.0.1:{ranks[1].job.port}").seconds

        within(0.8, attempt)


def test_a_file_store_in_a_missing_directory_names_it(tmp_path):
    missing = tmp_path / "missing"
    with processes_of(1) as ranks:
        ranks.start(lambda: dist.FileStore(f"{missing}/store")).fail_with(
            "StoreError", f"{missing}"
        )
        calls = ranks.start(join, None, init_method=f"file://{missing}/store")
        calls.fail_with("StoreError", f"{missing}")


def test_a_frozen_server_gives_an_error_after_the_timeout():
    with processes_of(2) as (server, client):
        port = server.run(serve_store)
        client.run(open_store, port, 1000)
        client.run(lambda: me.store.set("key", "value"))
        server.stop()

        def attempt(call):
            seconds = client.start(call).fail_with("StoreError").seconds
            assert seconds >= 1
            return seconds

        within(1.5, lambda: attempt(lambda: me.store.get("key")))
        within(
            1.5,
            lambda: attempt(lambda: dist.TCPStore("127.0.0.1", port, -1, False, 1000).add("n", 1)),
        )
        server.signal(signal.SIGCONT)
        assert client.run(lambda: me.store.get("key")) == "value"


@pytest.mark.parametrize("wait", ["for a key", "for a rank"])
def test_a_server_that_freezes_late_in_a_wait_does_not_prolong_it(wait):
    timeout = timedelta(seconds=2)
    call = {
        "for a key": lambda: me.store.get("absent"),
        "for a rank": lambda: join(None, store=me.store, timeout=timeout),
    }[wait]
    with processes_of(2) as (server, client):
        client.run(open_store, server.run(serve_store), 2000)

        def attempt():
            server.signal(signal.SIGCONT)
            waiting = client.start(call)
            time.sleep(1.4)
            server.stop()
            return waiting.fail_with("StoreError").seconds

        within(2.8, attempt)


def test_a_dead_server_ends_a_wait():
    with processes_of(2) as ranks:
        ranks[1].run(open_store, ranks[0].run(serve_store))
        waiting = ranks[1:].start(lambda: me.store.get("key")).blocked()
        ranks[0].kill()
        waiting.fail_with("StoreError")


def test_a_master_listens_only_on_the_address_it_was_given():
    with processes_of(1) as (rank,):
        port = rank.run(serve_store)
        assert [address for *_, address in proc_files.listeners(rank.pid)] == [("127.0.0.1", port)]
