"""CUDA tensors get the right values on every backend."""

import pytest
import torch

import dist_c10d as dist
from conformance import sampling
from conformance.member import Backend, Member, Promise
from conformance.suite import conform
from support import gpus, processes
from support.errors import raises
from support.models import RowParallel, frozen, reloaded

pytestmark = [pytest.mark.gpu, pytest.mark.deadline(400)]

NOT_PROMISED = Promise.ARITHMETIC | Promise.DUPLEX | Promise.TAGS | Promise.ANY_SOURCE
BACKENDS = {
    **{
        name: Backend(
            name, NOT_PROMISED, device="cuda", ops=("sum", "avg", "product", "min", "max")
        )
        for name in ("nccl", "auto")
    },
    **{name: Backend(name, device="cuda") for name in ("shm", "gloo")},
}


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("backend", BACKENDS)
def test_conformance(backend, size):
    gpus.run(conform, size, backend, BACKENDS[backend], within=380)


def make_every_call(_rank, backend):
    sampling.every_call(Member(backend))


@pytest.mark.parametrize("backend", ["nccl", "shm"])
def test_every_call_on_streams_that_lag(backend):
    env = {"CUDA_DOUBLE_DELAY_US": 600}
    gpus.run(make_every_call, 3, backend, BACKENDS[backend], env=env)


def test_nccl_with_one_rank():
    gpus.run(make_every_call, 1, "nccl", BACKENDS["nccl"])


def test_nccl_with_its_calls_compared_before_each_launch():
    gpus.run(make_every_call, 2, "nccl", BACKENDS["nccl"], env={"DIST_C10D_CHECK_NCCL": 1})


def share_one_gpu(rank, backend):
    dist.init_process_group(backend)
    x = torch.full((3,), rank + 1.0, device="cuda:0")
    if backend == "nccl":
        with raises("Unavailable", "share a GPU"):
            dist.all_reduce(x)
    else:
        dist.all_reduce(x, async_op=True).wait()
        assert dist.functional.all_gather(x).tolist() == [3] * 6
        with raises("Unavailable", "share a GPU"):
            dist.send_recv(x, 1 - rank, x, 1 - rank)
    processes.board().meet("told", rank, range(2))


@pytest.mark.parametrize("backend", ["auto", "nccl"])
def test_members_that_share_a_gpu_fall_back_or_are_told(backend):
    with processes.Job(2) as job:
        job.start_all(share_one_gpu, backend)
        job.results(100)


def sum_on(rank, devices):
    dist.init_process_group("nccl")
    x = torch.tensor([rank + 1.0], device=f"cuda:{devices[rank]}")
    try:
        dist.all_reduce(x, async_op=True).wait(-1)
        return x.item()
    except RuntimeError as error:
        return dist.error_kind(error)
    finally:
        processes.board().meet("done", rank, range(2))


MAY_SHARE = {"NCCL_MULTI_RANK_GPU_ENABLE": 1}
PARTITIONED = {"CUDA_DOUBLE_PARTITIONED": 1}
OLDER = {"CUDA_DOUBLE_NCCL_VERSION": 22809}


@pytest.mark.parametrize(
    ("devices", "env", "expected"),
    [
        ((0, 0), MAY_SHARE, 3),
        pytest.param((0, 0), MAY_SHARE | OLDER, "Unavailable", marks=pytest.mark.double),
        pytest.param((0, 1), PARTITIONED, 3, marks=pytest.mark.double),
        pytest.param((0, 1), PARTITIONED | OLDER, "Unavailable", marks=pytest.mark.double),
    ],
)
def test_members_share_a_gpu_where_nccl_allows_it(devices, env, expected):
    if expected == 3 and torch.cuda.nccl.version() < (2, 30):
        pytest.skip("needs NCCL 2.30")
    with processes.Job(2) as job:
        job.start_all(sum_on, devices, env=gpus.environment(0, 1) | env)
        assert job.results(100) == [expected] * 2


def make_every_call_on_an_adopted_group(rank):
    dist.adopt(torch.distributed.group.WORLD, "theirs")
    make_every_call(rank, Backend("nccl", NOT_PROMISED, group="theirs", device="cuda"))
    dist.destroy_process_group()


def test_an_adopted_nccl_group():
    gpus.run_with_torch(make_every_call_on_an_adopted_group, 2, "cpu:gloo,cuda:nccl")


def mix_devices(rank):
    tensors = [torch.tensor([rank + 1.0], device=device) for device in ("cpu", "cuda", "cpu")]
    dist.wait_all([dist.all_reduce(x, async_op=True) for x in tensors])
    dist.barrier()
    return dist.get_backend(), [x.item() for x in tensors]


def test_auto_chooses_by_device():
    assert gpus.run(mix_devices, 2, "auto") == [("cpu:shm,cuda:nccl", [3, 3, 3])] * 2


def ask_for_what_nccl_lacks(rank):
    x, peer = torch.ones(2, device="cuda"), 1 - rank
    for reason, call in {
        "tags": lambda: dist.send(x, peer, tag=1),
        "any source": lambda: dist.recv(x),
        "bxor": lambda: dist.all_reduce(x.int(), "bxor"),
        "only CUDA": lambda: dist.all_reduce(x.cpu()),
    }.items():
        with raises("Unavailable", reason):
            call()
    dist.all_reduce(x)
    return x.tolist()


def test_what_nccl_lacks_is_unavailable_and_harmless():
    assert gpus.run(ask_for_what_nccl_lacks, 2, "nccl") == [[2, 2]] * 2


def coalesce_mixed_and_overlapping_tensors(rank):
    dtypes = (torch.float32, torch.int16, torch.bfloat16, torch.float32, torch.bool)
    mixed = [torch.full((2,), rank, dtype=dtype, device="cuda") for dtype in dtypes]
    dist.all_reduce_coalesced(mixed)
    # Each input lies in the other's output.
    a, b = (torch.full((4,), value + rank, device="cuda") for value in (10, 20))
    dist.all_gather_into_tensor_coalesced([a, b], [b[:2], a[:2]])
    return [x.tolist() for x in (*mixed, a, b)]


def test_coalesced_calls_take_mixed_dtypes_and_overlapping_tensors():
    expected = [*[[1, 1]] * 5, [20, 20, 21, 21], [10, 10, 11, 11]]
    assert gpus.run(coalesce_mixed_and_overlapping_tensors, 2, "nccl") == [expected] * 2


def split_and_sum(rank):
    half = dist.ProcessGroup("world").split(rank % 2, -rank)
    return half.ranks(), dist.functional.all_reduce(torch.tensor(rank).cuda(), group=half).item()


def test_a_group_that_has_only_nccl_is_split():
    assert gpus.run(split_and_sum, 4, "nccl") == [([2, 0], 2), ([3, 1], 4)] * 2


def run_a_shard(rank):
    dist.new_group(name="tp")
    x = torch.arange(6.0, device="cuda")
    shard = RowParallel(rank).cuda()
    outputs = [model(x) for model in (reloaded(dist.jit.script(shard)), reloaded(frozen(shard)))]
    shard(x).sum().backward()
    return [y.tolist() for y in outputs], shard.weight.grad[:, 0].tolist()


def test_a_saved_shard_runs_and_trains():
    outputs = [(torch.arange(6.0) @ torch.arange(12.0).view(6, 2)).tolist()] * 2
    assert gpus.run(run_a_shard, 2, "nccl") == [(outputs, [0, 1, 2]), (outputs, [3, 4, 5])]
