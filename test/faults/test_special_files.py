"""A path may lead to a FIFO, a device or a symlink. None blocks a call, and none is replaced."""

import json
import os
import pty
import subprocess
from pathlib import Path

import pytest
import torch
from remote_ranks import group_of, join, processes_of

import dist_c10d as dist


@pytest.fixture
def terminal():
    """A device that only this test uses: its path, and the descriptor that shows what it gets."""
    screen, device = pty.openpty()
    yield Path(os.ttyname(device)), screen
    os.close(screen)
    os.close(device)


@pytest.fixture
def fifo(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    return tmp_path / "fifo"


@pytest.fixture(params=["fifo", "link to a fifo", "terminal", "endless device"])
def special_file(request, fifo, terminal):
    link = fifo.with_name("link")
    link.symlink_to(fifo)
    return {
        "fifo": fifo,
        "link to a fifo": link,
        "terminal": terminal[0],
        "endless device": Path("/dev/zero"),
    }[request.param]


def groups_in(trace):
    return [group["name"] for group in json.loads(trace)["groups"]]


def test_a_model_or_a_store_must_be_a_regular_file(special_file):
    path = str(special_file)
    complaint = (path, "not a regular file")
    with processes_of(1) as (rank,):
        rank.start(dist.load, path).fail_with("InvalidArgument", *complaint)
        rank.start(lambda: dist.FileStore(path)).fail_with("StoreError", *complaint)
        rank.start(join, None, init_method=f"file://{path}").fail_with("StoreError", *complaint)


def test_a_model_loads_through_a_symlink_and_from_an_open_pipe(tmp_path):
    layer = torch.nn.Linear(2, 2)
    dist.jit.script(layer).save(str(tmp_path / "model.pt"))
    (tmp_path / "link").symlink_to("model.pt")
    assert torch.equal(dist.load(tmp_path / "link").weight, layer.weight)
    with subprocess.Popen(["cat", tmp_path / "model.pt"], stdout=subprocess.PIPE) as writer:
        assert torch.equal(dist.load(writer.stdout).weight, layer.weight)


@pytest.mark.parametrize("target_exists", [True, False])
def test_a_trace_goes_through_a_symlink(target_exists, tmp_path):
    link, target = tmp_path / "link", tmp_path / "target"
    link.symlink_to(target.name)
    if target_exists:
        target.write_text("longer than the trace " * 1000)
    with group_of(1, "shm") as (rank,):
        rank.run(dist.dump_trace, link)
    assert link.is_symlink()
    assert groups_in(target.read_text()) == ["world"]


def test_a_trace_goes_through_a_device(terminal):
    path, screen = terminal
    with group_of(1, "shm") as (rank,):
        rank.run(dist.dump_trace, path)
    shown = b""
    while not shown.endswith(b"]}\r\n"):
        shown += os.read(screen, 4096)
    assert groups_in(shown) == ["world"]


def test_a_trace_goes_through_a_fifo_that_it_overfills(fifo):
    def dump_a_long_trace():
        for name in ("a", "b"):
            group = dist.new_group(name=name)
            for _ in range(256):
                dist.barrier(group)
        dist.dump_trace(fifo)

    with group_of(1, "shm") as (rank,):
        dump = rank.start(dump_a_long_trace)
        trace = fifo.read_text()
        dump.value()
    assert len(trace) > 65536
    assert sorted(groups_in(trace)) == ["a", "b", "world"]


def test_a_trace_that_nothing_can_take_is_an_error(fifo, tmp_path):
    with group_of(1, "shm") as (rank,):
        rank.start(dist.dump_trace, fifo).fail_with("InvalidArgument", "nothing has read from it")
        rank.start(dist.dump_trace, tmp_path).fail_with("InvalidArgument", "Is a directory")
    assert fifo.is_fifo()


def test_a_reader_of_the_last_trace_sees_none_of_the_next(tmp_path):
    path = tmp_path / "trace.json"
    path.write_text("the last trace")
    with group_of(1, "shm") as (rank,), path.open() as reader:
        rank.run(dist.dump_trace, path)
        assert reader.read() == "the last trace"
    assert groups_in(path.read_text()) == ["world"]
    assert list(tmp_path.iterdir()) == [path]
