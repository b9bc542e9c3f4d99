"""A set of shards is called as one model, from an ordinary process."""

import json
import os
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from shard_sets import Accumulating, Pair, Scaled, followers_of, is_running

import dist_c10d as dist
from support import hosts, processes
from support.board import wait_until
from support.errors import raises
from support.processes import preloading

ONES = torch.ones(2)


@pytest.fixture(autouse=True)
def threads_as_they_were():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    assert followers_of() == {}


def saved(factory, kind, size=2, **options):
    folder = factory.mktemp("set")
    dist.save_sharded((kind(rank, size) for rank in range(size)), folder, **options)
    return folder


@pytest.fixture(scope="module")
def stateless(tmp_path_factory):
    return saved(tmp_path_factory, Scaled, metadata={"about": "three times"})


@pytest.fixture(scope="module")
def stateful(tmp_path_factory):
    return saved(tmp_path_factory, Accumulating)


def test_a_timeout_may_be_longer_than_a_day(stateless):
    with dist.load_sharded(stateless, timeout=timedelta(days=30)) as model:
        assert model(ONES).tolist() == [3, 3]


def test_any_method_and_arguments_are_passed_on(stateless):
    with dist.load_sharded(stateless) as model:
        assert (model.size, model.has_state, model.metadata) == (2, False, {"about": "three times"})
        for x in [
            torch.tensor(2.0),
            torch.ones(0, 3),
            torch.arange(200.0),
            torch.arange(6.0).view(2, 3).T,
            torch.arange(300_000, dtype=torch.float64)[::2],
            torch.tensor([1 + 2j]).conj(),
        ]:
            torch.testing.assert_close(model(x), 3 * x)
        large, pair = torch.ones(5000), Pair(0.5, torch.tensor(1.0))
        assert model.mix({"é": 4 * ONES}, pair, [])[0]["y"].tolist() == [9, 9]
        result, count = model.mix({"b": large}, pair, [1, 2], [large, large], flip=True, word="b")
        assert (result["y"].unique().tolist(), count) == ([-19.5], 2)
    with raises("InvalidArgument", "closed"):
        model(ONES)


def test_bad_calls_are_refused_and_leave_the_set_usable(stateful):
    with dist.load_sharded(stateful) as model:
        with pytest.raises(AttributeError, match="absent"):
            model.absent()
        with pytest.raises(RuntimeError, match="Expected a value of type 'Tensor"):
            model("text")
        with raises("InvalidArgument", "detach"):
            model(torch.ones(2, requires_grad=True))
        with raises("InvalidArgument", "dense"):
            model(ONES.to_sparse())
        with pytest.raises(RuntimeError, match="size"):
            model(torch.ones(3))
        assert model(ONES).tolist() == [3, 3]


def test_eight_callers_at_once_get_their_own_results(stateless):
    def call(caller):
        inputs = [torch.full((1 + caller * 300,), 100.0 * caller + turn) for turn in range(100)]
        return all(model(x).equal(3 * x) for x in inputs)

    with dist.load_sharded(stateless) as model, ThreadPoolExecutor(8) as callers:
        assert list(callers.map(call, range(8))) == [True] * 8


@pytest.mark.parametrize("is_early", [True, False], ids=["before a call", "after the last"])
def test_an_exception_on_any_rank_is_raised_in_the_caller(stateless, is_early):
    with dist.load_sharded(stateless) as model:
        followers = followers_of()
        with raises("Aborted", f"rank 1 (pid {followers[1]}", "the model's own words"):
            model.fail(ONES, [1], is_early)
        assert model(ONES).tolist() == [3, 3]
        for ranks in ([0], [0, 1]):
            with pytest.raises(torch.jit.Error, match="the model's own words"):
                model.fail(ONES, ranks, is_early)
            assert model(ONES).tolist() == [3, 3]
        assert followers_of() == followers


def kill_during(call, pid):
    killer = threading.Timer(0.2, os.kill, [pid, signal.SIGKILL])
    killer.start()
    with raises("PeerLost", f"(pid {pid}"):
        call()
    killer.join()


def test_a_stateless_set_carries_on_after_a_death(tmp_path_factory):
    with dist.load_sharded(saved(tmp_path_factory, Scaled, size=3)) as model:
        before = followers_of()
        os.kill(before[1], signal.SIGKILL)
        with raises("PeerLost", f"rank 1 (pid {before[1]}"):
            model(ONES)
        assert model(ONES).tolist() == [6, 6]
        assert followers_of()[2] == before[2]
        kill_during(lambda: model.repeat(ONES, 10**12), before[2])
        assert model(ONES).tolist() == [6, 6]


def test_a_set_with_state_raises_until_it_is_reset(stateful):
    with dist.load_sharded(stateful) as model:
        assert model.has_state
        assert [model(ONES)[0] for _ in range(3)] == [3, 6, 9]
        pid = followers_of()[1]
        kill_during(lambda: model.repeat(ONES, 10**12), pid)
        for _ in range(2):
            with raises("PeerLost", "reset()", f"rank 1 (pid {pid}"):
                model(ONES)
        model.reset()
        assert [model(ONES)[0] for _ in range(2)] == [3, 6]

        with raises("Aborted", "the model's own words"):
            model.fail(ONES, [1], True)
        with raises("Aborted", "reset()"):
            model(ONES)
        model.reset()
        assert model(ONES)[0] == 3


def test_a_follower_that_is_stuck_is_replaced(stateless):
    with dist.load_sharded(stateless, timeout=timedelta(seconds=8)) as model:
        pid = followers_of()[1]
        os.kill(pid, signal.SIGSTOP)
        with raises("Timeout", f"rank 1 (pid {pid}"):
            model(ONES)
        assert not is_running(pid)
        assert model(ONES).tolist() == [3, 3]


def lead(_rank, folder, is_busy):
    # The thread that started a follower need not outlive it.
    with ThreadPoolExecutor(1) as thread:
        model = thread.submit(dist.load_sharded, folder).result()
    assert model(ONES).tolist() == [3, 3]
    processes.board().post("followers", followers_of())
    model.repeat(ONES, 10**12) if is_busy else time.sleep(100)


@pytest.mark.parametrize("is_busy", [False, True])
def test_no_follower_outlives_a_killed_leader(stateless, is_busy):
    with processes.Job(1) as job:
        leader = job.start(0, lead, stateless, is_busy)
        [pid] = job.board.read("followers").values()
        leader.signal(signal.SIGKILL)
        wait_until(lambda: not is_running(pid), 20, "the follower to end")


def interrupt(_rank, folder):
    model = dist.load_sharded(folder)
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        os.kill(followers_of()[1], signal.SIGSTOP)
        model(ONES)
    os.kill(followers_of()[1], signal.SIGCONT)
    return model(ONES).tolist()


def test_ctrl_c_ends_one_call(stateless):
    with processes.Job(1) as job:
        assert job.start(0, interrupt, stateless).result() == [3, 3]


def test_a_program_that_just_ends_is_quiet(stateless):
    result = processes.run_python(
        f"import torch, dist_c10d; model = dist_c10d.load_sharded('{stateless}'); "
        "print(model(torch.ones(1)).item())"
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, b"3.0\n", b"")


def beside_a_job(rank, folder):
    dist.new_group(name="tp")
    with dist.load_sharded(folder) as first, dist.load_sharded(folder) as second:
        y = second(first(ONES * (rank + 1)))
        dist.all_reduce(y, group="tp")
    return y.tolist()


def test_sets_keep_apart_from_each_other_and_from_the_programs_own_groups(stateless):
    assert processes.run(beside_a_job, 2, None, stateless) == [[27, 27]] * 2


def lead_from_afar(_rank, folder, address):
    board = processes.board()
    with dist.load_sharded(folder, address=address, local_ranks=2) as model:
        assert list(followers_of()) == [1]
        board.post("first", model(torch.ones(100_000)).unique().tolist())
        board.read("killed")
        with raises("PeerLost", "rank 2", "host1"):
            model(ONES)
        return model(ONES).tolist()


def test_a_follower_on_another_host_is_met_and_replaced(tmp_path_factory):
    folder = saved(tmp_path_factory, Scaled, size=3)
    with processes.Job(1, placement=[0, 1]) as job:
        address = f"{hosts.address_of(0)}:{job.port}"
        command = [*job.hosts[1].prefix(), "dist-c10d", "follow", folder, "--leader", address]
        leader = job.start(0, lead_from_afar, folder, address)
        followers = [subprocess.Popen(command)]
        try:
            assert job.board.read("first") == [6]
            followers[0].kill()
            followers[0].wait()
            job.board.post("killed", True)
            followers.append(subprocess.Popen(command))
            assert leader.result() == [6, 6]
            assert followers[1].wait(30) == 0
        finally:
            for follower in followers:
                follower.kill()
                follower.wait()


def test_a_follower_with_another_set_is_refused(stateless, stateful):
    with processes.reserved_port() as port:
        address = f"127.0.0.1:{port}"
        command = ["dist-c10d", "follow", "--leader", address, "--timeout", "30", stateful]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as follower:
            with raises("WrongShard"):
                dist.load_sharded(stateless, address=address)
            assert "WrongShard" in follower.communicate(timeout=40)[1]


def test_a_damaged_shard_is_named(stateless, tmp_path):
    folder = shutil.copytree(stateless, tmp_path / "set")
    (folder / "shard1.pt").write_bytes((folder / "shard1.pt").read_bytes()[:-100])
    with raises("InvalidArgument", "rank 1", "shard1.pt", "truncated"):
        dist.load_sharded(folder)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 2}, "newer"),
        ({"shards": []}, "no shard"),
        ({"id": "x"}, "damaged"),
        (None, "is no shard set"),
    ],
)
def test_a_bad_manifest_is_refused(stateless, tmp_path, change, words):
    if change:
        manifest = json.loads((stateless / "manifest.json").read_text())
        (tmp_path / "manifest.json").write_text(json.dumps(manifest | change))
    with raises("InvalidArgument", words):
        dist.load_sharded(tmp_path)


def test_shards_in_the_wrong_order_are_refused(tmp_path):
    dist.save_sharded([Scaled(1), Scaled(0)], tmp_path)
    with raises("WrongShard"):
        dist.load_sharded(tmp_path)


def test_a_failed_save_leaves_the_set_that_was_there(stateless, tmp_path):
    folder = shutil.copytree(stateless, tmp_path / "set")
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    with raises("InvalidArgument", ".pt2"):
        dist.save_sharded([Accumulating(0), "weights.bin"], folder)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before

    dist.save_sharded([folder / "shard0.pt", folder / "shard1.pt"], folder)
    with dist.load_sharded(folder) as model:
        assert model(ONES).tolist() == [3, 3]


def host(model, folder, **variables):
    torch.save((ONES,), folder / "inputs")
    library = f"{dist.cmake_prefix_path}/lib/libdist_c10d.so"
    env = os.environ | preloading(library) | variables
    command = ["plain_host", model, folder / "inputs", folder / "output"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    return result.stderr or torch.load(folder / "output", weights_only=False).tolist()


def test_a_plain_host_runs_the_set_from_its_one_file(tmp_path):
    dist.save_sharded([Scaled(0), Scaled(1)], tmp_path / "set")
    model = shutil.copy(tmp_path / "set/model.pt", tmp_path)
    assert host(model, tmp_path) == [3, 3]

    (tmp_path / "set").rename(tmp_path / "moved")
    dist.save_sharded([Accumulating(0), Accumulating(1)], tmp_path / "set")
    assert "DIST_C10D_SHARDS" in host(model, tmp_path)
    assert host(model, tmp_path, DIST_C10D_SHARDS=f"{tmp_path}/set:{tmp_path}/moved") == [3, 3]


def test_the_one_file_has_the_methods_and_starts_nothing_until_it_is_called(stateful):
    model = dist.load(stateful / "model.pt")
    assert followers_of() == {}
    assert [model(ONES)[0] for _ in range(2)] == [3, 6]
    model.reset()
    assert model.repeat(ONES, times=1).tolist() == [1, 1]
    del model


def test_c_has_the_same(stateful):
    lines = subprocess.check_output(["c_leader", stateful], text=True, timeout=60).splitlines()
    assert lines[:3] == ["6", "12", "6"]
    assert 'no method "absent"' in lines[3]
    assert "there is room for 0" in lines[4]
