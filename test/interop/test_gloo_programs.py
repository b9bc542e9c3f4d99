"""Programs that work on stock Gloo work on our torch.distributed backend."""

import gc
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as c10d

import dist_c10d as dist
from support import processes
from support.board import wait_until
from support.errors import raises

PATIENCE = timedelta(seconds=60)
SHORT = timedelta(seconds=1)


def _initialised(rank, fn, backend, args):
    c10d.init_process_group(backend, f"file://{processes.board().folder}/store", PATIENCE, 2, rank)
    result = fn(rank, *args)
    c10d.destroy_process_group()
    return result


def run(fn, *args, backend="dist_c10d", env=None):
    with processes.Job(2) as job:
        job.start_all(
            _initialised, fn, backend, args, env={"GLOO_SOCKET_IFNAME": "lo", **(env or {})}
        )
        return job.results()


# Stock Gloo runs these too, which shows that the program is one that works there.
also_on_gloo = pytest.mark.parametrize("torch_backend", ["dist_c10d", "gloo"])


def total(rank, group=None):
    x = torch.tensor(10**rank)
    c10d.all_reduce(x, group=group)
    return x.item()


def impatient_group():
    group = c10d.new_group()
    group.set_timeout(SHORT)
    return group


class BoardStore(c10d.Store):
    """The least that a store can be."""

    def __init__(self):
        super().__init__()
        self.board = processes.board()

    def set(self, key, value):
        self.board.post(key.replace("/", "|"), value)

    def get(self, key):
        return self.board.read(key.replace("/", "|"))

    def check(self, keys):
        return all(self.board.has(key.replace("/", "|")) for key in keys)

    def wait(self, keys, _timeout=None):
        wait_until(lambda: self.check(keys), 60)

    def add(self, key, amount):
        with open(self.board.folder / "lock", "w") as lock:
            os.lockf(lock.fileno(), os.F_LOCK, 0)
            value = amount + (int(self.get(key)) if self.check([key]) else 0)
            self.set(key, str(value).encode())
        return value


def meet_on_a_python_store(rank, backend):
    store, sums = BoardStore(), []
    for attempt in range(2):
        # Only we are safe from the keys of an earlier job.
        keys = store if backend == "dist_c10d" else c10d.PrefixStore(str(attempt), store)
        c10d.init_process_group(backend, store=keys, rank=rank, world_size=2, timeout=PATIENCE)
        sums += [total(rank), total(rank, c10d.new_group())]
        c10d.barrier()
        c10d.destroy_process_group()
    return sums


@also_on_gloo
def test_a_python_store_needs_no_compare_set_or_delete_key(torch_backend):
    with processes.Job(2) as job:
        job.start_all(meet_on_a_python_store, torch_backend, env={"GLOO_SOCKET_IFNAME": "lo"})
        assert job.results() == [[11] * 4] * 2


def merge_on_a_python_store(rank, backend):
    dist.init_process_group(backend, store=BoardStore(), timeout=PATIENCE)
    gc.collect()  # Nothing in Python holds the store.
    alone, seen = dist.new_group([rank]), []
    # Merging races to change one key, and deletes others that the next round uses again.
    for _ in range(3):
        merged = alone.merge("merged", 4)
        x = torch.tensor(10**rank)
        dist.all_reduce(x, group=merged)
        seen.append(x.item())
        dist.destroy_process_group(merged)
    dist.destroy_process_group()
    return seen


def test_our_own_groups_take_such_a_store_too(backend):
    with processes.Job(4) as job:
        job.start_all(merge_on_a_python_store, backend)
        assert job.results() == [[1111] * 3] * 4


def average_integers(rank):
    average, world = c10d.ReduceOp.AVG, c10d.group.WORLD
    for dtype in torch.int8, torch.int16, torch.int32, torch.int64:
        for repeats in 1, 50_000:
            mine = torch.tensor([[1, -1, 6], [4, -4, 2]][rank], dtype=dtype).repeat(repeats)
            expected = torch.tensor([2, -2, 4], dtype=dtype).repeat(repeats)
            everyone, first, packed, part = (mine.clone() for _ in range(4))
            c10d.all_reduce(everyone, average)
            c10d.reduce(first, 0, average, async_op=True).wait()
            c10d.reduce_scatter_tensor(part, mine.repeat(2), average)
            with c10d._coalescing_manager():
                c10d.all_reduce(packed, average)
            several = [mine.clone(), mine.clone()]
            world.allreduce(several, average).wait()
            for result in everyone, packed, part, *several, *[first][rank:]:
                assert result.equal(expected)
    large = [torch.tensor([2**61 + 1], dtype=torch.uint64) for _ in range(2)]
    world.allreduce(large, average).wait()
    assert [x.item() for x in large] == [2**61 + 1] * 2

    wrapping = torch.tensor([[200, 100], [100, 101]][rank], dtype=torch.uint8)
    c10d.all_reduce(wrapping, average)
    assert wrapping.tolist() == [(300 - 256) // 2, 100]
    with raises("InvalidArgument", "avg"):
        c10d.all_reduce(torch.tensor([True]), average)
    with raises("InvalidArgument", "avg"):
        dist.all_reduce(torch.tensor([1]), "avg")


def test_integers_average_as_on_nccl():
    run(average_integers)


def wait_late_for_a_stop_flag(rank, batched):
    group, flag = impatient_group(), torch.zeros(1)
    if rank == 1 and batched:
        (stop,) = c10d.batch_isend_irecv([c10d.P2POp(c10d.irecv, flag, 0, group)])
    elif rank == 1:
        stop = c10d.irecv(flag, 0, group)
    time.sleep(1.5 * SHORT.total_seconds())
    c10d.barrier()
    assert total(rank, group) == 11
    if rank == 0:
        c10d.send(flag + 1, 1, group)
    else:
        stop.wait()
    return flag.item()


@also_on_gloo
@pytest.mark.parametrize("batched", [False, True])
def test_the_deadline_of_a_receive_starts_at_its_wait(batched, torch_backend):
    assert run(wait_late_for_a_stop_flag, batched, backend=torch_backend) == [0, 1]


def receive_a_large_message_late(rank):
    group, x = impatient_group(), torch.full((1 << 22,), float(rank))
    sending = c10d.isend(x, 0, group) if rank == 1 else None
    time.sleep(1.5 * SHORT.total_seconds())
    group.set_timeout(PATIENCE)
    if rank == 0:
        c10d.recv(x, 1, group)
    c10d.barrier()
    assert rank == 0 or sending.wait()
    return x.min().item()


def test_the_deadline_of_a_send_starts_at_its_wait():
    assert run(receive_a_large_message_late) == [1, 1]


def wait_in_vain(rank, method):
    group = impatient_group()
    if rank == 0:
        work = c10d.irecv(torch.zeros(1), 1, group)
        with raises("Timeout", "rank 1") as caught:
            getattr(work, method)()
        assert caught.type is c10d.DistBackendError
    c10d.barrier()


@pytest.mark.parametrize("method", ["wait", "_source_rank", "result"])
def test_a_wait_for_a_message_still_ends_and_names_the_rank(method):
    run(wait_in_vain, method)


def destroy_with_a_message_left_over(rank, backend):
    group, inbox = impatient_group(), torch.zeros(1)
    if rank == 0:
        ours = f"torch:{group.group_name}"
        work = c10d.irecv(inbox, 1, group)
        assert backend == "gloo" or dist.get_rank(ours) == 0
        c10d.destroy_process_group(group)
        if backend == "dist_c10d":
            with raises("GroupNotFound"):
                dist.get_rank(ours)
            assert work.is_completed() and not work.is_success()
    return total(rank), inbox.item()


@also_on_gloo
def test_a_message_that_never_comes_does_not_keep_a_group_alive(torch_backend):
    assert (
        run(destroy_with_a_message_left_over, torch_backend, backend=torch_backend) == [(11, 0)] * 2
    )


def wait_twice(rank, call):
    x = torch.tensor(10**rank)
    if rank == 1:
        processes.board().read("expired")
        c10d.all_reduce(x) if call == "all_reduce" else c10d.send(x + 1, 0)
    else:
        work = c10d.all_reduce(x, async_op=True) if call == "all_reduce" else c10d.irecv(x, 1)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"timed out|\[dist_c10d:Timeout\]"):
                work.wait(timedelta(milliseconds=50))
        processes.board().post("expired")
        assert work.wait(PATIENCE)
        assert x.item() == 11
    return total(rank)


@pytest.mark.parametrize(
    ("call", "torch_backend"),
    [("all_reduce", "gloo"), ("all_reduce", "dist_c10d"), ("irecv", "dist_c10d")],
)
def test_a_wait_that_expires_fails_nothing(call, torch_backend):
    assert run(wait_twice, call, backend=torch_backend) == [11, 11]


def future_results(rank):
    group, x = impatient_group(), torch.ones(1)
    c10d.barrier()
    results = [c10d.all_reduce(x, group=group, async_op=True).get_future_result().wait()]
    if rank == 0:
        results.append(c10d.all_reduce(x, group=group, async_op=True).get_future_result().wait())
    c10d.barrier()
    return [torch._C._distributed_c10d.WorkResult(result).name for result in results]


def test_a_future_tells_how_a_call_ended():
    assert run(future_results) == [["SUCCESS", "TIMEOUT"], ["SUCCESS"]]


def monitor_without_patience(rank):
    group = c10d.new_group()
    if rank == 0:
        with raises("Timeout", "after 1 ms", "rank 1"):
            c10d.monitored_barrier(group, timedelta(0))
    c10d.barrier()


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch allows it only on Gloo")
def test_a_monitored_barrier_with_a_timeout_of_zero_does_not_wait():
    run(monitor_without_patience)


def gather_shards(rank):
    from torch.distributed._shard import shard_parameter, sharding_spec

    module = torch.nn.Module()
    module.table = torch.nn.Parameter(torch.arange(12.0).view(4, 3))
    shard_parameter(
        module, "table", sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
    )
    whole = torch.zeros(4, 3)
    module.table.gather(0, whole if rank == 0 else None)
    return whole.flatten().tolist()


def test_a_sharded_tensor_gathers_without_a_gpu():
    assert run(gather_shards, env={"CUDA_VISIBLE_DEVICES": ""}) == [list(range(12)), [0] * 12]


def logged_names(_rank):
    groups = [None, c10d.new_group(), dist.to_torch(dist.new_group())]
    ddp = torch.nn.parallel.DistributedDataParallel
    models = [ddp(torch.nn.Linear(1, 1), process_group=group) for group in groups]
    return [model._get_ddp_logging_data()["backend_name"] for model in models]


def test_ddp_logs_our_name():
    assert run(logged_names) == [["dist_c10d"] * 3] * 2


def profile_calls(rank):
    x = torch.ones(1)
    with torch.autograd.profiler.profile() as profile:
        c10d.all_reduce(x)
        c10d.broadcast(x, 0, async_op=True).wait()
        c10d.send(x, 1) if rank == 0 else c10d.recv(x, 0)
        c10d.barrier()
    prefix = f"{c10d.get_backend()}:"
    return [e.name for e in profile.function_events if e.is_async and e.name.startswith(prefix)]


@also_on_gloo
def test_the_profiler_shows_each_call_as_gloo_does(torch_backend):
    assert run(profile_calls, backend=torch_backend) == [
        [f"{torch_backend}:{call}" for call in ("all_reduce", "broadcast", message, "barrier")]
        for message in ("send", "recv")
    ]


def backends_by_device(rank):
    world = c10d.group.WORLD
    world.get_group_store().set("key", "value")
    assert total(rank) == 11
    return {device.type: world._get_backend(device).name() for device in world._device_types}


@pytest.mark.parametrize(
    "expected",
    [
        {"cpu": "dist_c10d"},
        {"cpu": "dist_c10d", "cuda": "gloo"},
        {"cuda": "dist_c10d", "cpu": "gloo"},
    ],
    ids=str,
)
def test_we_serve_only_the_devices_that_are_asked_of_us(expected):
    backend = ",".join(f"{device}:{name}" for device, name in expected.items())
    assert run(backends_by_device, backend=backend) == [expected] * 2


def gather_a_list(rank):
    group, x = c10d.new_group(), torch.ones(1)
    with raises("InvalidArgument" if rank == 1 else "Mismatch", "list of one item"):
        group.gather([[x.clone(), x.clone()]] if rank == 0 else [], [x] * (1 + rank)).wait()
    c10d.barrier()


def test_a_call_that_the_backend_refuses_keeps_its_place():
    run(gather_a_list)
