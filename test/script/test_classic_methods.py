"""The classic interface, from scripted functions on real processes."""

import torch
from torch import Tensor

import dist_c10d as dist
from support import processes
from support.errors import raises


def classic_calls(pg: dist.ProcessGroup, root: int) -> dict[str, Tensor]:
    """Member `r` brings the digit `r + 1`, so that a result shows whose values it holds."""
    rank, size = pg.rank(), pg.size()
    mine = torch.tensor([rank + 1])
    for_each = [10 * mine + r for r in range(size)]
    nothing: list[Tensor] = []
    seen: dict[str, Tensor] = {}

    x = mine.clone()
    assert pg.broadcast(x, root).wait()
    seen["broadcast"] = x

    work = pg.allreduce([mine.clone()])
    work.wait()
    seen["allreduce"] = work.result()[0]
    seen["allreduce max"] = pg.allreduce([mine.clone()], "max").result()[0]
    seen["allreduce two"] = torch.cat(pg.allreduce([mine.clone(), 10 * mine]).result())

    pair = [mine.clone(), 10 * mine.repeat(2)]
    pg.allreduce_coalesced(pair).wait()
    seen["allreduce_coalesced"] = torch.cat(pair)

    x, y = mine.clone(), mine.clone()
    pg.reduce([x]).wait()
    pg.reduce([y], "sum", root).wait()
    seen["reduce"], seen["reduce to root"] = x, y

    outputs = [0 * mine for _ in range(size)]
    pg.allgather([outputs], [mine]).wait()
    seen["allgather"] = torch.cat(outputs)

    pairs = [[0 * mine, 0 * mine] for _ in range(size)]
    pg.allgather_coalesced(pairs, [mine, -mine]).wait()
    seen["allgather_coalesced"] = torch.stack([torch.cat(p) for p in pairs])

    outputs = [0 * mine for _ in range(size)]
    pg.gather(outputs if rank == root else nothing, mine, root).wait()
    seen["gather"] = torch.cat(outputs)

    x = 0 * mine
    pg.scatter(x, for_each if rank == root else nothing, root).wait()
    seen["scatter"] = x

    x = 0 * mine
    pg.reduce_scatter(x, for_each).wait()
    seen["reduce_scatter"] = x

    x, y = 0 * mine.repeat(size), 0 * mine.repeat(size * (rank + 1))
    equal: list[int] = []
    pg.alltoall_base(x, torch.cat(for_each), equal, equal).wait()
    growing = [r + 1 for r in range(size)]
    pg.alltoall_base(y, mine.repeat(sum(growing)), [rank + 1] * size, growing).wait()
    seen["alltoall_base"], seen["alltoall_base uneven"] = x, y

    outputs = [0 * mine for _ in range(size)]
    pg.alltoall(outputs, for_each).wait()
    seen["alltoall"] = torch.cat(outputs)

    x, y = 0 * mine, 0 * mine
    sends = [pg.send([mine], (rank + 1) % size, 5), pg.send([-mine], (rank + 1) % size, 6)]
    work = pg.recv_anysource([y], 6)
    pg.recv([x], (rank - 1) % size, 5).wait()
    for pending in sends + [work]:  # noqa: RUF005 - TorchScript has no starred list items
        pending.wait()
    seen["recv"], seen["recv_anysource"] = x, y
    seen["source_rank"] = torch.tensor([work.source_rank()])

    assert pg.barrier().wait()
    return seen


def classic_results(rank, root, global_ranks):
    """What `classic_calls` gives on one of three members."""
    previous = (rank - 1) % 3
    return {
        "broadcast": [root + 1],
        "allreduce": [6],
        "allreduce max": [3],
        "allreduce two": [66, 66],
        "allreduce_coalesced": [6, 60, 60],
        "reduce": [6 if rank == 0 else rank + 1],
        "reduce to root": [6 if rank == root else rank + 1],
        "allgather": [1, 2, 3],
        "allgather_coalesced": [[1, -1], [2, -2], [3, -3]],
        "gather": [1, 2, 3] if rank == root else [0, 0, 0],
        "scatter": [10 * (root + 1) + rank],
        "reduce_scatter": [60 + 3 * rank],
        "alltoall_base": [10 + rank, 20 + rank, 30 + rank],
        "alltoall_base uneven": [digit for digit in (1, 2, 3) for _ in range(rank + 1)],
        "alltoall": [10 + rank, 20 + rank, 30 + rank],
        "recv": [previous + 1],
        "recv_anysource": [-(previous + 1)],
        "source_rank": [global_ranks[previous]],
    }


def run_classic_calls(pg, root):
    return {name: x.tolist() for name, x in dist.jit.script(classic_calls)(pg, root).items()}


def create(size: int, rank: int, ranks: list[int], backend: str, path: str, name: str):
    frontend = dist.frontend()
    store = dist.PrefixStore(name, dist.FileStore(path, -1))
    pg = frontend.new_process_group_helper(size, rank, ranks, backend, store, name, 60_000)
    assert frontend.get_name_of_process_group(pg) == name
    return frontend.get_process_group_by_name(name)


def use_the_whole_world(rank, backend, path):
    pg = dist.jit.script(create)(3, rank, [], backend, path, "classic")
    result = run_classic_calls(pg, 1)
    dist.destroy_process_group()
    return result


def test_every_method_on_three_processes(backend, tmp_path):
    with processes.Job(3) as job:
        job.start_all(use_the_whole_world, backend, str(tmp_path / "store"))
        assert job.results() == [classic_results(rank, 1, [0, 1, 2]) for rank in range(3)]


SHUFFLED = [3, 1, 2]


def use_a_shuffled_subgroup(rank, backend, path):
    if rank not in SHUFFLED:
        return None
    pg = dist.jit.script(create)(3, SHUFFLED.index(rank), SHUFFLED, backend, path, "shuffled")
    assert pg.ranks() == SHUFFLED
    return run_classic_calls(pg, 2)


def test_every_method_takes_group_ranks_in_a_subgroup(backend, tmp_path):
    results = processes.run(use_a_shuffled_subgroup, 4, backend, backend, str(tmp_path / "store"))
    assert [results[rank] for rank in SHUFFLED] == [
        classic_results(rank, 2, SHUFFLED) for rank in range(3)
    ]


def create_unnamed_groups(rank, path):
    def helper(prefix, ranks):
        store = dist.PrefixStore(prefix, dist.FileStore(path))
        return dist.frontend().new_process_group_helper(2, rank, ranks, "gloo", store, None, 0)

    with raises("GroupNotFound"):
        helper("early", [0, 1])
    first, second = helper("first", []), helper("second", [])
    assert dist.ProcessGroup("world").stats()["id"] == first.stats()["id"] != second.stats()["id"]
    assert second.allreduce([torch.ones(1)]).result()[0].item() == 2
    for name in ("0", "1"):
        # torch.distributed numbers its own groups in the same way.
        torch._C._distributed_c10d._register_process_group(
            name, torch.distributed.ProcessGroup(0, 1)
        )
    result = first.name(), second.name(), second.ranks()
    dist.destroy_process_group()
    return result


def test_unnamed_groups_are_numbered_and_the_first_is_the_world(tmp_path):
    with processes.Job(2) as job:
        job.start_all(create_unnamed_groups, str(tmp_path / "store"))
        assert job.results() == [("0", "1", [0, 1])] * 2


def test_the_helper_refuses_bad_input():
    def refuse(_rank):
        frontend = dist.frontend()
        for size, rank, ranks, backend, name in [
            (1, 1, [], "gloo", "new"),
            (0, 0, [], "gloo", "new"),
            (1, 0, [0, 1], "gloo", "new"),
            (1, 0, [5], "gloo", "new"),
            (1, 0, [], "carrier-pigeon", "new"),
            (1, 0, [], "gloo", "world"),
        ]:
            with raises("InvalidArgument"):
                frontend.new_process_group_helper(
                    size, rank, ranks, backend, dist.HashStore(), name, 0
                )
        with raises("GroupNotFound", "new"):
            frontend.get_process_group_by_name("new")
        with raises("GroupNotFound", "new"):
            frontend.get_name_of_process_group(dist.ProcessGroup("new"))

    dist.run_local(refuse, 1)
