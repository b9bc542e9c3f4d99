"""Each limit can be reached, and one step beyond it is refused with nothing changed."""

import pytest
import torch
from remote_ranks import group_of, join, on_both_backends, processes_of, total

import dist_c10d as dist
from support.errors import raises

VALUE_BYTES = 7 * 2**20
KEY_BYTES = 4096
NAME_BYTES = 255
WORLD_SIZE = 65536


@pytest.fixture(params=["hash", "file", "tcp"])
def store(request, tmp_path):
    if request.param == "tcp":
        return dist.TCPStore("127.0.0.1", 0, 1, True)
    return dist.HashStore() if request.param == "hash" else dist.FileStore(f"{tmp_path}/store")


def test_store_value(store):
    largest = torch.arange(VALUE_BYTES).to(torch.uint8)
    store.set_bytes("key", largest)
    with raises("InvalidArgument", str(VALUE_BYTES + 1)):
        store.set_bytes("key", torch.zeros(VALUE_BYTES + 1, dtype=torch.uint8))
    with raises("InvalidArgument"):
        store.compare_set("other", "", "x" * (VALUE_BYTES + 1))
    assert torch.equal(store.get_bytes("key"), largest)
    assert not store.check(["other"])


def test_store_key(store):
    longest = "k" * KEY_BYTES
    store.set(longest, "value")
    with raises("InvalidArgument"):
        store.set(longest + "k", "value")
    with raises("InvalidArgument"):
        store.get(longest + "k")
    assert store.get(longest) == "value"


@on_both_backends
def test_group_name(backend):
    longest = "é" * (NAME_BYTES // 2) + "n"
    with group_of(2, backend) as ranks:
        ranks.start(dist.new_group, name=longest + "n").fail_with("InvalidArgument", "255")
        ranks.start(dist.new_group, name="").fail_with("InvalidArgument")
        ranks.run(dist.new_group, name=longest)
        assert ranks.run(total, longest) == [11, 11]


def test_world_size():
    with processes_of(1) as (rank,):
        for size in WORLD_SIZE + 1, 2**32 + 1:
            call = rank.start(join, "null", world_size=size)
            call.fail_with("InvalidArgument", str(WORLD_SIZE))
        rank.run(join, "null", world_size=WORLD_SIZE)
        assert rank.run(dist.get_world_size) == WORLD_SIZE


@on_both_backends
def test_timeouts_of_any_size(backend):
    with group_of(2, backend) as ranks:
        waiting = ranks[:1].start(total, timeout_ms=2**63 - 1).blocked(0.1)
        assert [ranks[1].run(total), *waiting.values()] == [11, 11]
        ranks.start(total, timeout_ms=-2).fail_with("InvalidArgument", "-2")
        assert ranks.run(total) == [11, 11]


def test_a_key_that_is_long_once_it_is_escaped_or_prefixed(store):
    prefixed = dist.PrefixStore("p" * KEY_BYTES, store)
    for view, key in [(store, "/" * 2800), (prefixed, "k" * KEY_BYTES)]:
        if hasattr(store, "port"):
            with raises("InvalidArgument", "7680"):
                view.set(key, "value")
        else:
            view.set(key, "value")
            assert view.get(key) == "value"
    assert store.add("still usable", 1) == 1


def test_any_number_of_keys_can_be_checked(store):
    store.set("there", "")
    assert store.check(["there"] * 140_000)
    assert not store.check(["there"] * 140_000 + ["absent"])
    with raises("StoreError", '"0"', "and more") as caught:
        store.wait([str(i) for i in range(140_000)], 10)
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize("limit", [2**63 - 1, -(2**63)])
def test_a_counter_does_not_wrap(store, limit):
    assert store.add("n", limit) == limit
    with raises("InvalidArgument", "64 bits"):
        store.add("n", 1 if limit > 0 else -1)
    assert store.add("n", 0) == limit
