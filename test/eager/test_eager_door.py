"""Eager calls go straight to the core, and nothing but their speed shows it."""

import copy
import inspect
import pickle
import sys

import numpy
import pytest
import torch
from torch.overrides import TorchFunctionMode

import dist_c10d as dist
from dist_c10d import _eager, functional
from support.errors import raises
from support.models import reloaded

CALLS = {
    prefix + function.__name__: function
    for prefix, modules in [
        ("", (dist.collectives, dist.messages, dist.multi_tensor, dist.ranks)),
        ("functional_", (functional,)),
    ]
    for module in modules
    for _, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__
}


@pytest.fixture
def world():
    yield dist.init_process_group("shm", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()


def python_functions_run_by(fn):
    """The names of the Python functions that `fn` calls, directly or not."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        fn()
    finally:
        sys.setprofile(None)
    return set(names[1:])


def test_plain_calls_never_fall_back_to_torchscript(world):
    x, made = torch.ones(2), dist.ProcessGroup("world")

    def calls():
        dist.all_reduce(x, group=made, timeout_ms=numpy.int64(0))
        dist.all_gather((x.clone(),), x, "world", async_op=True).wait(timeout_ms=0)
        dist.wait_all([world.allreduce([x], **{"".join("op"): "max"})])
        dist.batch_isend_irecv([])
        functional.all_gather(x, sizes=[2])
        world.split(0).barrier().result()

    assert python_functions_run_by(calls) <= {"call", "is_compiling", "is_scripting"}
    assert "all_reduce" in python_functions_run_by(lambda: dist.all_reduce(x.as_subclass(Logged)))


@pytest.mark.parametrize("name", CALLS)
def test_a_call_has_the_parameters_that_its_signature_shows(name):
    shown = inspect.signature(CALLS[name]).parameters.values()
    taken = _eager.parameters(name)
    assert [(p.name, [] if p.default is p.empty else [p.default]) for p in shown] == [
        (p.name, p.defaults) for p in taken
    ]


@pytest.mark.parametrize(
    "arguments",
    [(3,), (torch.ones(1), None), (torch.ones(1), "sum", 7), (torch.ones(1), "sum", dist.Work())],
)
def test_a_wrong_type_is_refused_as_the_op_refuses_it(world, arguments):
    with pytest.raises(RuntimeError) as from_op:
        torch.ops.dist_c10d.all_reduce(*arguments)
    with pytest.raises(RuntimeError) as from_function:
        dist.all_reduce(*arguments)
    assert str(from_function.value) == str(from_op.value)


def test_wrong_parameters_are_refused_as_python_refuses_them(world):
    x = torch.ones(1)
    for call, complaint in [
        (lambda: dist.all_reduce(), "missing 1 required"),
        (lambda: dist.all_reduce(x, tensor=x), "multiple values"),
        (lambda: dist.all_reduce(x, root=0), "unexpected keyword"),
        (lambda: dist.all_reduce(x, "sum", None, False, 0, 0), "positional arguments but 6"),
    ]:
        with pytest.raises(TypeError, match=complaint):
            call()
    with pytest.raises(RuntimeError, match="Expected a value of type 'List"):
        world.allreduce(None)


def test_a_list_that_holds_itself_is_refused(world):
    endless = []
    endless.append(endless)
    with pytest.raises(RuntimeError, match="Expected a value of type 'List"):
        dist.all_gather(endless, torch.ones(1))


def test_our_errors_are_dist_errors(world):
    with raises("InvalidArgument", "median") as caught:
        world.allreduce([torch.ones(1)], "median")
    assert caught.type is torch.distributed.DistError


class Logged(torch.Tensor):
    seen: list = []  # noqa: RUF012

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.seen.append(func)
        return super().__torch_function__(func, types, args, kwargs)


class Logging(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.last = func
        return func(*args, **(kwargs or {}))


def test_torch_function_sees_the_op(world):
    x = torch.ones(1)
    functional.all_reduce(x.as_subclass(Logged))
    assert torch.ops.dist_c10d.functional_all_reduce in Logged.seen
    with Logging() as mode:
        dist.all_reduce(x)
    assert mode.last is torch.ops.dist_c10d.all_reduce


def finish(work: dist.Work, group: dist.ProcessGroup) -> int:
    return len(work.result()) + group.size()


class Holding(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group

    def forward(self) -> str:
        return self.group.name()


def test_what_eager_calls_return_can_be_scripted_and_saved(world):
    assert dist.jit.script(finish)(world.allreduce([torch.ones(1)]), world) == 2
    assert reloaded(dist.jit.script(Holding(world)))() == "world"


def test_a_returned_handle_is_pickled_as_any_other(world):
    assert pickle.dumps(world) == pickle.dumps(dist.ProcessGroup("world"))
    assert copy.deepcopy(world).size() == copy.copy(world).size() == 1


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compile_breaks_its_graph_at_a_returned_handles_method(world, fullgraph):
    def program(x):
        y = x * 2
        before = y + 1
        world.gather([y], x).wait()
        return (y + 1) - before

    torch.compiler.reset()
    compiled = torch.compile(program, fullgraph=fullgraph, backend="aot_eager")
    if fullgraph:
        with pytest.raises(torch._dynamo.exc.Unsupported):
            compiled(torch.ones(1))
    else:
        assert [compiled(torch.tensor([x])).item() for x in (1.0, 5.0)] == [-1, -5]
