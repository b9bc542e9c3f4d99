"""Settings as people and launchers write them: untidy ones work, and wrong ones name the cause."""

import os
import socket
from datetime import timedelta

import pytest
from remote_ranks import (
    Rank,
    Ranks,
    group_of,
    join,
    me,
    on_both_backends,
    processes_of,
    total,
)

import dist_c10d as dist
from support import processes

NO_RANKS = dict.fromkeys(["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"])
NO_ADDRESS = dict.fromkeys(["MASTER_ADDR", "MASTER_PORT"])


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.fixture
def port():
    with processes.reserved_port() as reserved:
        yield reserved


@on_both_backends
def test_letter_case_and_white_space_do_not_matter(backend, port):
    def env(rank):
        return {
            "RANK": f" {rank}\r",
            "WORLD_SIZE": "2 ",
            "MASTER_PORT": f"\t{port}\r\n",
            "MASTER_ADDR": " localhost\r",
        }

    with processes_of(2, env) as ranks:
        ranks.run(lambda: join([backend.upper(), backend.title()][me.rank]))
        assert ranks.run(total) == [11, 11]
        assert ranks.run(dist.get_backend) == [backend] * 2
        assert ranks[1].run(dist.world_info) == (1, 2, 1, 2, "localhost", port)


@on_both_backends
@pytest.mark.parametrize(
    "url",
    [
        "tcp://localhost:{port}",
        "tcp://[::1]:{port}",
        "file://{folder}/my store é",
        "file://{folder}/my%20store%20%C3%A9",
    ],
)
@pytest.mark.parametrize("ranks_in", ["arguments", "the query"])
def test_urls(backend, url, ranks_in, port, tmp_path):
    if "::1" in url and not has_ipv6_loopback():
        pytest.skip("this machine has no IPv6 loopback address")
    url = url.format(port=port, folder=tmp_path)

    def join_by_url():
        if ranks_in == "arguments":
            join(backend, init_method=url, rank=me.rank, world_size=2)
        else:
            join(backend, init_method=f"{url}?rank={me.rank}&world_size=2")

    with processes_of(2, NO_RANKS | NO_ADDRESS) as ranks:
        ranks.run(join_by_url)
        assert ranks.run(total) == [11, 11]
        if url.startswith("file"):
            assert [path.name for path in tmp_path.iterdir()] == ["my store é"]


@pytest.mark.parametrize(
    "address", ['"localhost"', "'127.0.0.1'\r", "localhost:{port}", '"[::1]:{port}"']
)
@pytest.mark.parametrize("has_port", [False, True])
def test_master_addr_as_people_write_it(address, has_port, port):
    if "::1" in address and not has_ipv6_loopback():
        pytest.skip("this machine has no IPv6 loopback address")
    env = {"MASTER_PORT": port if has_port or "port" not in address else None}
    with group_of(2, "shm", env | {"MASTER_ADDR": address.format(port=port)}) as ranks:
        assert ranks.run(total) == [11, 11]


def test_an_address_that_cannot_be_one_is_refused():
    addresses = {
        "127.0.0.1 127.0.0.2": "several",
        "a,b": "several",
        "a\nb": '"a\\u000ab"',
        "node[1-2]": "letters",
        "$HEAD": "letters",
        "“localhost”": "letters",
        "a\x1b[2J": '"a\\u001b[2J"',
        "tcp://localhost": "URL",
        "localhost:http": "colons",
        "localhost:1": "MASTER_PORT",
        "127.0.0.256": "IPv4",
        "a..b": "empty",
        '""': "empty",
        "a" * 300: "too long",
    }
    with processes_of(2) as ranks:
        for address, reason in addresses.items():
            ranks.run(os.putenv, "MASTER_ADDR", address)
            ranks.start(join, None).fail_with("InvalidArgument", "MASTER_ADDR", reason)
        ranks.start(join, None, init_method="tcp://a b:1").fail_with("InvalidArgument", "several")


def test_backends_by_device_as_torch_distributed_takes_them():
    names = {
        "cpu:gloo": "gloo",
        "CPU:shm": "shm",
        "cpu:gloo,cuda:gloo": "gloo",
        "cuda:nccl, cpu:gloo": "cpu:gloo,cuda:nccl",
    }
    with group_of(2, "shm") as ranks:
        for name, meaning in names.items():
            ranks.run(dist.new_group, backend=name, name=name)
            assert ranks.run(dist.get_backend, name) == [meaning] * 2
            assert ranks.run(total, name) == [11, 11]
        for name in "cpu:nccl", "cpu:glue", "xpu:gloo", "cpu:gloo,cpu:shm", "cpu:":
            ranks.start(dist.new_group, backend=name).fail_with("InvalidArgument", name)


def test_a_store_file_in_the_home_folder(tmp_path):
    with group_of(2, "shm", {"HOME": tmp_path}, init_method="file://~/store"):
        assert (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"RANK": None}, ["RANK"]),
        ({"RANK": "two"}, ["RANK", "two"]),
        ({"RANK": "1x"}, ["RANK", "1x"]),
        ({"RANK": "7"}, ["7", "2"]),
        ({"RANK": "-3"}, ["-3"]),
        ({"RANK": "9" * 30}, ["RANK"]),
        ({"WORLD_SIZE": None}, ["WORLD_SIZE"]),
        ({"WORLD_SIZE": "0"}, ["0"]),
        ({"MASTER_ADDR": None}, ["MASTER_ADDR"]),
        ({"MASTER_PORT": None}, ["MASTER_PORT"]),
        ({"MASTER_PORT": "http"}, ["MASTER_PORT", "http"]),
        ({"MASTER_PORT": "70000"}, ["70000"]),
    ],
    ids=str,
)
def test_a_bad_variable_is_named(env, words):
    with processes.Job(2) as job:
        rank = Rank(job, 0, env)
        rank.start(join, None).fail_with("InvalidArgument", *words)
        assert not rank.run(dist.is_initialized)


def test_a_bad_argument_is_named_and_changes_nothing():
    cases = [
        ({"backend": "glue"}, ["glue", "gloo"]),
        ({"init_method": "udp://127.0.0.1:1"}, ["udp"]),
        ({"init_method": "tcp://127.0.0.1"}, ["port"]),
        ({"init_method": "tcp://[::1:80"}, ["[::1:80"]),
        ({"init_method": "file://"}, ["file"]),
        ({"init_method": "env://?rank=one"}, ["one"]),
        ({"rank": 4}, ["4"]),
        ({"timeout": timedelta(seconds=-1)}, ["timeout"]),
        ({"timeout": 5}, ["timedelta"]),
    ]
    with processes_of(1) as (rank,):
        for arguments, words in cases:
            rank.start(dist.init_process_group, **arguments).fail_with("InvalidArgument", *words)
        rank.run(join, None)
        rank.start(join, None).fail_with("InvalidArgument", "world")
        assert rank.run(total) == 1


@on_both_backends
@pytest.mark.parametrize("twice", [0, 1])
def test_two_processes_with_one_rank_are_named(backend, twice, tmp_path):
    options = {"init_method": f"file://{tmp_path}/store", "timeout": timedelta(seconds=2)}
    with processes.Job(3) as job:
        ranks = Ranks(Rank(job, rank) for rank in (0, 1, twice))
        errors = ranks.start(join, backend, **options).fail_with("StoreError")
        twins = [f"pid {member.pid}" for member in ranks if member.rank == twice]
        assert any(all(twin in error.message for twin in twins) for error in errors), errors


@on_both_backends
def test_ranks_that_disagree_on_the_world_size_are_told(backend):
    with processes_of(2, lambda rank: {"WORLD_SIZE": [2, 333][rank]}) as ranks:
        ranks.start(join, backend).fail_with("StoreError", "size", "333")


def test_ranks_that_disagree_on_the_backend_are_told():
    with processes_of(2) as ranks:
        calls = ranks.start(lambda: join(["shm", "gloo"][me.rank]))
        calls.fail_with("StoreError", "shm", "gloo")

        ranks.run(join, None)
        calls = ranks.start(lambda: dist.new_group(backend=["shm", "gloo"][me.rank], name="tp"))
        calls.fail_with("StoreError", "shm", "gloo")


@on_both_backends
def test_a_port_in_use_is_named(backend):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        with processes_of(1, {"MASTER_PORT": port}) as ranks:
            ranks.start(join, backend).fail_with("StoreError", str(port), "in use")
