"""What scripts can say: the package's functions, the frontend's methods, and their errors."""

import inspect

import pytest
import torch
from torch import Tensor

import dist_c10d as dist
from support import processes

SCRIPTABLE = [
    function
    for module in (dist.collectives, dist.messages, dist.multi_tensor, dist.ranks)
    for _, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__
]
ALSO_IN_TORCH = [f for f in SCRIPTABLE if hasattr(torch.distributed, f.__name__)]
RENAMED_FROM_TORCH = {"timeout": "timeout_ms"}
NEWER = "config"  # Keyword-only, and added after torch 2.14, whose arguments we take.


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch.jit has no entry points")
def test_our_jit_functions_are_those_of_torch():
    for name in dist.jit.__all__:
        # torch.compile wraps torch.jit.trace, once it has been used in this process.
        assert inspect.unwrap(getattr(dist.jit, name)) is inspect.unwrap(getattr(torch.jit, name))


@pytest.mark.parametrize("function", SCRIPTABLE, ids=lambda function: function.__name__)
def test_a_function_scripts_and_is_a_method_of_the_frontend(function):
    def described(arguments):
        return [(a.name, a.has_default_value(), a.default_value) for a in arguments]

    scripted = dist.jit.script(function).schema
    method = dist.frontend()._get_method(function.__name__).schema
    assert described(method.arguments[1:]) == described(scripted.arguments)


@pytest.mark.parametrize("function", ALSO_IN_TORCH, ids=lambda function: function.__name__)
def test_leading_arguments_are_those_of_torch_distributed(function):
    theirs = inspect.signature(getattr(torch.distributed, function.__name__)).parameters
    expected = [
        RENAMED_FROM_TORCH.get(argument, argument) for argument in theirs if argument != NEWER
    ]
    ours = list(inspect.signature(function).parameters)
    assert ours[: len(expected)] == expected


def whole_job(rank: int, backend: str, path: str) -> list[int]:
    frontend = dist.frontend()
    store = dist.FileStore(path, 4)
    frontend.init_process_group(backend, timeout_ms=60_000, world_size=4, rank=rank, store=store)
    mesh = frontend.new_mesh({"dp": 2, "tp": 2})
    ends = frontend.new_group([0, 3], name="ends")
    merged = mesh["tp"].merge("merged", 4)
    sums: list[int] = []
    for group in [mesh["dp"], mesh["tp"], ends, merged, merged.split(min(rank, 1))]:
        x = torch.tensor(rank)
        frontend.all_reduce(x, dist.ReduceOp.SUM, group)
        sums.append(int(x))
    assert frontend.world_info()[0] == frontend.get_rank() == rank
    frontend.destroy_process_group()
    assert not frontend.is_initialized()
    return sums


def run_whole_job(rank, backend, path):
    return dist.jit.script(whole_job)(rank, backend, path)


def test_a_script_sets_up_and_tears_down_its_own_groups(backend, tmp_path):
    with processes.Job(4) as job:
        job.start_all(run_whole_job, backend, str(tmp_path / "store"))
        assert job.results() == [[2, 1, 3, 6, 0], [4, 1, 1, 6, 6], [2, 5, 2, 6, 6], [4, 5, 3, 6, 6]]


def reduce_on(x: Tensor, op: str, group: dist.ProcessGroup) -> None:
    dist.all_reduce(x, op, group)


@pytest.mark.parametrize(
    ("op", "group", "kind"),
    [
        ("median", ("world",), "InvalidArgument"),
        ("sum", ("nowhere",), "GroupNotFound"),
        ("sum", ("world", 1), "WrongShard"),
    ],
)
def test_an_error_keeps_its_kind_through_script(op, group, kind):
    for function in (reduce_on, dist.jit.script(reduce_on)):
        with pytest.raises(RuntimeError) as caught:
            dist.run_local(lambda _, f=function: f(torch.ones(1), op, dist.ProcessGroup(*group)), 1)
        assert dist.error_kind(caught.value) == kind


def test_a_foreign_error_has_no_kind():
    assert dist.error_kind(RuntimeError("[c10d] the socket timed out")) is None


def test_ops_are_named_in_any_letter_case():
    def reduce(rank):
        ops = ["SUM", "Avg", dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, "max"]
        return [dist.functional.all_reduce(torch.tensor(2.0 + rank), op).item() for op in ops]

    assert dist.run_local(reduce, 2) == [[5, 2.5, 6, 2, 3]] * 2
