"""Whatever becomes of a store's file, or of a process that uses it, the others are not stuck."""

import contextlib
import fcntl
import random
import struct
from datetime import timedelta

import pytest
import torch
from remote_ranks import group_of, join, me, processes_of, total, within

import dist_c10d as dist


def record(key, value):
    return b"".join(struct.pack("=I", len(field)) + field for field in (key, value))


OPENING = record(b"refcount/", b"1")


@contextlib.contextmanager
def locked(path):
    """As by a process that was stopped in the middle of a request."""
    with open(path, "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
        fcntl.flock(file, fcntl.LOCK_UN)


def open_store(path):
    me.store = dist.FileStore(str(path))


def test_a_file_cut_anywhere_keeps_its_whole_records_and_takes_more(tmp_path):
    entries = {"a": "first", "empty": "", "long": "x" * 70}
    log, ends = OPENING, {}
    for key, value in entries.items():
        log += record(f"/{key}".encode(), value.encode())
        ends[key] = len(log)

    def use(path):
        dist.FileStore(str(path)).set("new", "value")
        store = dist.FileStore(str(path))
        return {key: store.get(key) for key in [*entries, "new"] if store.check([key])}

    with processes_of(1) as (rank,):
        for cut in range(len(log) + 1):
            (tmp_path / "store").write_bytes(log[:cut])
            whole = {key: value for key, value in entries.items() if ends[key] <= cut}
            assert rank.run(use, tmp_path / "store") == {**whole, "new": "value"}, cut


def test_a_damaged_file_works_or_gives_an_error(tmp_path):
    rng = random.Random(5)
    log = OPENING + record(b"/a", b"1") + record(b"-/a", b"") + record(b"/b", b"text")

    def use(path):
        store = dist.FileStore(str(path))
        store.set("new", "value")
        return store.get("new")

    seen = set()
    with processes_of(1) as (rank,):
        for _ in range(300):
            damaged = bytearray(log)
            for _ in range(rng.randint(1, 4)):
                damaged[rng.randrange(len(log))] = rng.choice([0, 255, rng.randrange(256)])
            (tmp_path / "store").write_bytes(damaged)
            outcome = rank.start(use, tmp_path / "store").outcome()
            seen.add(outcome.kind or outcome.value)
    assert seen == {"value", "StoreError"}


def test_a_job_outlives_a_writer_that_was_killed_in_mid_record(tmp_path):
    path = tmp_path / "store"
    with group_of(2, "shm", init_method=f"file://{path}") as ranks:
        with locked(path), open(path, "ab") as file:
            file.write(record(b"/key", b"value" * 1000)[:-3])
        ranks.run(dist.new_group, name="tp")
        assert ranks.run(total, "tp") == [11, 11]


def test_a_lock_that_is_never_released_costs_only_the_timeout(tmp_path):
    path = tmp_path / "store"
    with processes_of(1) as (rank,):
        rank.run(open_store, path)

        def attempt():
            timeout = timedelta(milliseconds=300)
            call = rank.start(join, None, init_method=f"file://{path}", timeout=timeout)
            return call.fail_with("StoreError", str(path)).seconds

        with locked(path):
            within(1, attempt)
            rank.run(lambda: delattr(me, "store"))
        rank.run(join, None, init_method=f"file://{path}")
        assert rank.run(total) == 1


@pytest.mark.parametrize("fate", ["removed", "replaced"])
def test_the_loss_of_the_file_is_an_error_that_spares_its_successor(fate, tmp_path):
    path = tmp_path / "store"
    successor = OPENING + record(b"/theirs", b"x" * 100)
    with processes_of(1) as (rank,):
        rank.run(open_store, path)
        rank.run(lambda: me.store.set("key", "value"))
        path.unlink()
        if fate == "replaced":
            path.write_bytes(successor)
        rank.start(lambda: me.store.get("key")).fail_with("StoreError", str(path), fate)
        rank.start(lambda: me.store.set("key", "")).fail_with("StoreError", str(path), fate)
        rank.run(lambda: delattr(me, "store"))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [successor] * (fate == "replaced")


@pytest.mark.parametrize("contents", [b"\n", b"some notes that matter\n", bytes(64)])
def test_a_file_of_another_kind_is_refused_and_left_as_it_was(contents, tmp_path):
    path = tmp_path / "notes"
    path.write_bytes(contents)
    with processes_of(1) as (rank,):
        rank.start(open_store, path).fail_with("StoreError", str(path), "other than a store")
    assert path.read_bytes() == contents


@pytest.mark.parametrize("first", ["ours", "torch's"])
def test_a_file_is_shared_with_the_store_of_torch(first, tmp_path):
    path = str(tmp_path / "store")
    makers = [dist.FileStore, torch.distributed.FileStore]
    one, other = (make(path, 2) for make in makers[:: 1 if first == "ours" else -1])
    one.set("key", "41")
    assert other.add("key", 1) == 42
    assert one.add("key", 1) == 43
    other.delete_key("key")
    assert not one.check(["key"])
    del one
    assert (tmp_path / "store").exists()
    del other
    assert not (tmp_path / "store").exists()


def test_a_registered_backend_meets_on_a_file_that_a_smaller_job_used(tmp_path):
    def meet():
        dist.register_backend("greeter", greet)
        join("greeter", init_method=f"file://{tmp_path}/store")
        return me.heard

    for size in 2, 3:
        with processes_of(size) as ranks:
            assert ranks.run(meet) == [[f"{rank} of {size}" for rank in range(size)]] * size


def greet(store, rank, size, _timeout):
    store.set(str(rank), f"{rank} of {size}")
    me.heard = [store.get(str(peer)).decode() for peer in range(size)]
    return torch.distributed.ProcessGroup(rank, size)
