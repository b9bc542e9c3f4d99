"""What a saved file keeps of a model that calls torch.distributed, and what is refused.

One process saves, on torch's backend that has no peers. Real ranks then run the files.
"""

import io

import pytest
import torch
import torch.distributed as td
from as_they_are import CASES
from torch import nn

import dist_c10d as dist
from support import processes
from support.errors import raises


def as_rank(_process, rank, size, fn, args):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    td.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    return fn(*args)


def saving(fn, *args, rank=0, size=2):
    with processes.Job(1) as job:
        return job.start(0, as_rank, rank, size, fn, args).result(within=100)


def to_bytes(way, model, *inputs, **options):
    file = io.BytesIO()
    if way == "export":
        torch.export.save(dist.export(model, inputs, **options), file)
    else:
        dist.jit.save(getattr(dist.jit, way)(model, *[inputs][: way == "trace"], **options), file)
    return file.getvalue()


def load_on_each_rank(files, **options):
    return dist.load(io.BytesIO(files[dist.get_rank()]), create_groups=True, **options)


every_way = pytest.mark.parametrize("way", ["script", "trace", "export"])
ways_that_run = pytest.mark.parametrize("way", ["trace", "export"])


class Sum(nn.Module):
    def __init__(self, group=None):
        super().__init__()
        self.group = group

    def forward(self, x):
        y = x.clone()
        td.all_reduce(y, group=self.group)
        return y


def save_sum(way, options):
    return to_bytes(way, Sum(), torch.ones(2), **options)


def sum_of_ranks(rank, files, options):
    try:
        return load_on_each_rank(files, **options)(torch.full((2,), rank + 1.0)).tolist()
    except RuntimeError as error:
        return dist.error_kind(error)


@every_way
def test_any_rank_runs_a_file_that_is_for_any_rank_but_only_of_that_size(way):
    file = saving(save_sum, way, {"any_rank": True})
    assert processes.run(sum_of_ranks, 2, None, [file] * 2, {}) == [[3, 3]] * 2
    assert processes.run(sum_of_ranks, 3, None, [file] * 3, {}) == ["WrongShard"] * 3


def save_on_axes(way):
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    rows, columns = mesh.get_group("tp"), mesh.get_group("dp")
    model = nn.Sequential(Sum(rows), nn.Tanh(), Sum(columns), Sum(td.new_group([0, 1, 2, 3])))
    return to_bytes(way, model, torch.ones(2), groups={columns: "columns"})


def run_on_axes(rank, files):
    model = load_on_each_rank(files)
    members = [dist.get_process_group_ranks(name) for name in ("tp", "columns", "ranks_0_1_2_3")]
    return members, model(torch.full((2,), rank / 10))[0].item()


@every_way
def test_groups_are_named_and_are_made_again_with_their_ranks(way):
    files = [saving(save_on_axes, way, rank=rank, size=4) for rank in range(4)]
    total = 4 * torch.tensor([0.1, 0.5]).tanh().sum().item()
    for rank, (members, value) in enumerate(processes.run(run_on_axes, 4, None, files)):
        assert members == [[rank & 2, rank | 1], [rank & 1, rank | 2], [0, 1, 2, 3]]
        assert value == pytest.approx(total)


def save_on_a_pair(way):
    return to_bytes(way, Sum(td.new_group([0, 1], group_desc="pair")), torch.ones(2), groups={})


def load_with_other_members(rank, file):
    for name in ("pair", "replica"):
        dist.new_group([0, 2], name=name)
    x = torch.ones(2)
    if rank == 2:
        dist.all_reduce(x, group="replica")
    if rank == 0:
        with raises("WrongShard", "among ranks 0, 1", "among ranks 0, 2"):
            dist.load(io.BytesIO(file))
        assert dist.load(io.BytesIO(file), {"pair": "replica"})(x).tolist() == [2, 2]


@every_way
def test_a_group_of_other_ranks_is_refused_unless_the_user_names_it(way):
    processes.run(load_with_other_members, 3, None, saving(save_on_a_pair, way, size=3))


def save_case(way, name, rank):
    model, inputs, _ = CASES[name](rank, 0)
    with torch.no_grad():
        return to_bytes(way, model, *inputs)


def backward_through(rank, files_by_name):
    for name, files in files_by_name.items():
        x = torch.ones(4, 6, requires_grad=True)
        result = load_on_each_rank(files)(x)
        if name == "functional":
            result[:4].sum().backward()
            assert x.grad.unique().tolist() == [2]
            continue
        cause = {"reductions": "all_reduce", "dtensor": "DTensor"}.get(name, "autograd.Function")
        with raises("InvalidArgument", "backward has reached", cause):
            result.sum().backward()


def save_for_backward(way, names, rank):
    files = {name: save_case(way, name, rank) for name in names if name != "functional"}
    return files | {"functional": to_bytes(way, WithGradient(), torch.ones(4, 6))}


class WithGradient(nn.Module):
    def forward(self, x):
        return td.nn.functional.all_reduce(x)


@every_way
def test_backward_is_right_or_raises(way):
    names = ["functional", "reductions", *["fairscale", "ulysses", "dtensor"] * (way != "script")]
    by_rank = [saving(save_for_backward, way, names, rank, rank=rank) for rank in range(2)]
    processes.run(backward_through, 2, None, {n: [each[n] for each in by_rank] for n in names})


def objects(x):
    td.all_gather_object([None, None], 1)


def directly(x):
    td.group.WORLD.allreduce([x])


def from_anyone(x):
    td.recv(x)


def forgotten(x):
    td.isend(x, 1)


def beside_a_message(x):
    td.irecv(x, 1)
    td.barrier()


def two_tags(x):
    td.isend(x, 1, tag=1)
    td.isend(x, 1, tag=2)


def polled(x):
    td.all_reduce(x, async_op=True).is_completed()


def by_rank(x):
    x.add_(td.get_rank())


def branching(x):
    td.all_reduce(x)
    if x.sum() > 0:
        x.neg_()


def coalesced(x):
    td._functional_collectives.all_reduce_coalesced([x], "sum", td.group.WORLD)[0].add(1)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        y = x.clone()
        self.function(y)
        return y


REFUSED = {
    objects: ["has nothing for", "td.all_gather_object([None, None], 1)"],
    directly: ["has nothing for", "td.group.WORLD.allreduce([x])"],
    from_anyone: ["any source", "td.recv(x)"],
    forgotten: ["does not wait"],
    beside_a_message: ["while messages are pending", "td.barrier()"],
    two_tags: ["one tag", "tag=2"],
    polled: ["is_completed", "test_limits_of_saving.py"],
    by_rank: ["any_rank", "td.get_rank()"],
    coalesced: ["all_reduce_coalesced", "test_limits_of_saving.py"],
}


def refuse_all(way):
    traced_only = (
        {branching: ["depends on the other ranks", "x.sum() > 0"]} if way == "trace" else {}
    )
    for function, fragments in (REFUSED | traced_only).items():
        with raises("InvalidArgument", *fragments):
            to_bytes(way, Calling(function), torch.ones(2), any_rank=True)
    assert td.all_reduce is td.distributed_c10d.all_reduce


@ways_that_run
def test_what_cannot_be_saved_is_refused_with_its_line(way):
    saving(refuse_all, way)


RANK_QUERIES = {
    "group.rank": lambda mesh: td.group.WORLD.rank(),
    "get_rank": lambda mesh: mesh.get_rank(),
    "get_local_rank": lambda mesh: mesh.get_local_rank("tp"),
    "get_coordinate": lambda mesh: mesh.get_coordinate()[0],
}
SIZE_QUERIES = [lambda mesh: td.group.WORLD.size(), lambda mesh: mesh.size(mesh_dim=0)]


def save_queries(way):
    mesh = td.device_mesh.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))

    def save(query, **options):
        return to_bytes(way, Calling(lambda x: x.add_(query(mesh))), torch.ones(2), **options)

    for name, query in RANK_QUERIES.items():
        with raises("InvalidArgument", "any_rank", name):
            save(query, any_rank=True)
    return [save(query) for query in RANK_QUERIES.values()], [
        save(query, any_rank=True) for query in SIZE_QUERIES
    ]


def outcomes(_rank, files):
    return [sum_of_ranks(0, [file] * 3, {}) for file in files]


@ways_that_run
def test_the_numbers_that_a_group_or_a_mesh_gives_are_checked(way):
    by_rank, by_size = saving(save_queries, way, rank=1)
    assert processes.run(outcomes, 2, None, by_size) == [[[3, 3]] * 2] * 2
    assert processes.run(outcomes, 3, None, by_size[:1]) == [["WrongShard"]] * 3
    assert processes.run(outcomes, 2, None, by_rank) == [["WrongShard"] * 4, [[2, 2]] * 4]


def script_objects():
    with pytest.raises(Exception, match=r"td\.all_gather_object"):
        dist.jit.script(objects)


def test_a_script_refuses_with_the_line_too():
    saving(script_objects)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        y = x.clone()
        td.all_reduce(y.data)
        self.total += y
        return self.total.clone()


def save_running():
    return to_bytes("trace", Running(), torch.ones(2), any_rank=True)


def test_a_trace_keeps_a_call_on_data_and_leaves_the_buffers_alone():
    assert processes.run(sum_of_ranks, 2, None, [saving(save_running)] * 2, {}) == [[3, 3]] * 2


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def trace_without_calls():
    x = torch.ones(1, requires_grad=True)
    dist.jit.trace(lambda x: Doubling.apply(x * 1), x)(x).backward()
    return x.grad.item()


def test_a_model_that_makes_no_call_is_traced_as_torch_does():
    assert saving(trace_without_calls) == 2


def save_on_our_backend(rank):
    td.init_process_group("dist_c10d")
    if rank == 0:
        return [save_sum(way, {"any_rank": True}) for way in ("script", "trace", "export")]


def test_one_rank_can_save_alone_on_our_backend():
    with processes.Job(2) as job:
        job.start_all(save_on_our_backend)
        files, _ = job.results()
    for file in files:
        assert processes.run(sum_of_ranks, 2, None, [file] * 2, {}) == [[3, 3]] * 2
