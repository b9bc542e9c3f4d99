"""The methods that all stores share, from eager Python and from script."""

import concurrent.futures
import time

import pytest
import torch

import dist_c10d as dist
from support import processes
from support.errors import raises

MAKERS = {
    "HashStore": lambda _: dist.HashStore(),
    "FileStore": lambda path: dist.FileStore(path, 1),
    "TCPStore": lambda _: dist.TCPStore("127.0.0.1", 0, 1, True, 30_000),
    "PrefixStore": lambda _: dist.PrefixStore("prefix", dist.HashStore()),
    "Store": lambda _: dist.HashStore().as_store(),
}


@pytest.fixture(params=MAKERS)
def store(request, tmp_path):
    return MAKERS[request.param](str(tmp_path / "store"))


def test_keys_are_set_checked_counted_and_deleted(store):
    before = store.num_keys()
    store.set("a", "first")
    store.set("a", "naïve\0text")
    store.set("b", "")
    assert (store.get("a"), store.get("b")) == ("naïve\0text", "")
    assert store.check(["a", "b"]) and not store.check(["a", "c"])
    assert store.num_keys() == before + 2
    assert store.delete_key("a") and not store.delete_key("a")
    assert not store.check(["a"])
    assert store.num_keys() == before + 1


def test_counters_are_decimal_and_atomic(store):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        tickets = pool.map(lambda _: store.add("n", 1), range(100))
    assert sorted(tickets) == list(range(1, 101))
    assert store.add("n", -(2**40)) == 100 - 2**40
    assert store.get("n") == str(100 - 2**40)


def test_adding_to_text_is_an_error_that_leaves_the_store_usable(store):
    store.set("n", "many")
    with raises("InvalidArgument", "holds no number"):
        store.add("n", 1)
    assert store.get("n") == "many"


def test_compare_set(store):
    assert store.compare_set("leader", "nobody", "a") == "nobody"
    assert not store.check(["leader"])
    assert store.compare_set("leader", "", "a") == "a"
    assert store.compare_set("leader", "", "b") == "a"
    assert store.compare_set("leader", "a", "b") == "b"


def test_bytes_need_not_be_text(store):
    every_byte = torch.arange(256, dtype=torch.uint8)
    for value in (every_byte, every_byte[1::2], every_byte[:0]):
        store.set_bytes("blob", value)
        assert torch.equal(store.get_bytes("blob"), value)
    with raises("InvalidArgument"):
        store.set_bytes("blob", torch.ones(2))


def test_get_points_to_get_bytes_for_a_value_that_is_not_text(store):
    store.set_bytes("blob", torch.tensor([0xFF, 0xFE], dtype=torch.uint8))
    with raises("InvalidArgument", "get_bytes"):
        store.get("blob")


def test_a_waiting_get_lets_another_thread_set_the_key(store):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        value = pool.submit(store.get, "late")
        time.sleep(0.05)
        assert not value.done()
        store.set("late", "here")
        assert value.result() == "here"


def test_an_expired_wait_names_the_key_and_leaves_the_store_usable(store):
    store.set("present", "1")
    with raises("StoreError", "absent"):
        store.wait(["present", "absent"], 30)
    store.wait(["present"], 5_000)


def test_views_share_the_store(store):
    store.as_store().set("key", "plain")
    dist.PrefixStore("p", store).set("key", "prefixed")
    assert store.get("key") == "plain"
    assert dist.PrefixStore("p", store.as_store()).get("key") == "prefixed"


def test_different_prefixes_never_share_a_key():
    base = dist.HashStore()
    places = [
        (dist.PrefixStore("a", base), "b/c"),
        (dist.PrefixStore("a/b", base), "c"),
        (dist.PrefixStore("b", dist.PrefixStore("a", base)), "c"),
        (dist.PrefixStore("", base), "a/b/c"),
        (base, "a/b/c"),
    ]
    for index, (store, key) in enumerate(places):
        store.set(key, str(index))
    assert [store.get(key) for store, key in places] == list("01234")


def test_a_script_makes_and_uses_every_store(tmp_path):
    def use_stores(path: str) -> list[str]:
        server = dist.TCPStore("127.0.0.1", 0, 2, True, 30_000)
        client = dist.TCPStore("127.0.0.1", server.port(), 2, False, 30_000)
        server.set("key", "over TCP")
        seen = [client.get("key")]
        for store in [
            client.as_store(),
            dist.FileStore(path, 1).as_store(),
            dist.PrefixStore("p", dist.HashStore()).as_store(),
        ]:
            store.add("n", 41)
            store.wait(["n"])
            seen.append(store.compare_set("n", "41", "42"))
        return seen + [server.get("key")]  # noqa: RUF005 - a script frees it after its last use

    seen = dist.jit.script(use_stores)(str(tmp_path / "store"))
    assert seen == ["over TCP", "42", "42", "42", "over TCP"]


def take_tickets(rank, path):
    store = dist.FileStore(path, 3)
    tickets = [store.add("ticket", 1) for _ in range(30)]
    store.set(f"done/{rank}", "")
    store.wait([f"done/{r}" for r in range(3)])
    return tickets


def test_processes_share_a_file_store_and_the_last_removes_it(tmp_path):
    with processes.Job(3) as job:
        job.start_all(take_tickets, str(tmp_path / "store"))
        assert sorted(ticket for mine in job.results() for ticket in mine) == list(range(1, 91))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("port", [-1, 65_536, 2**32 + 29_500])
def test_a_port_out_of_range_is_refused(port):
    with raises("InvalidArgument", str(port)):
        dist.TCPStore("127.0.0.1", port, 1, True, 1_000)


def open_shared(kind, where):
    if kind == "file":
        return dist.FileStore(where)
    return dist.TCPStore("127.0.0.1", where, 1, False, 30_000)


def flicker(_rank, kind, where):
    store = open_shared(kind, where)
    while not store.check(["enough"]):
        store.set("k", "value")
        store.delete_key("k")


@pytest.mark.parametrize("kind", ["file", "tcp"])
def test_a_get_of_a_key_that_comes_and_goes_stalls_nothing(kind, tmp_path):
    server = MAKERS["TCPStore"](None)
    where = str(tmp_path / "store") if kind == "file" else server.port()
    store = open_shared(kind, where)
    with processes.Job(1) as job, concurrent.futures.ThreadPoolExecutor(1) as pool:
        job.start(0, flicker, kind, where)
        stop = time.monotonic() + 1
        values = pool.submit(
            lambda: {store.get("k") for _ in iter(lambda: time.monotonic() < stop, False)}
        )
        time.sleep(1)
        store.set("enough", "")
        job.results()
        assert store.add("other", 1) == 1
        store.set("k", "value")
        assert values.result() == {"value"}
