"""Saves a model that calls torch.distributed, with our calls in the place of its own.

A script gets `stand_ins` while it compiles. A trace or an export runs the model, with the same
stand-ins behind `running`. What an export records as torch's own ops is left to `rewriting`.
`groups` names the groups, and `patching` swaps the names that the model uses, for that long only.
"""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from ..._native import extension
from ..._torch_compat import dtensor, torchscript
from .. import package_inputs
from . import rewriting, running, scripting
from .groups import GroupNames, Groups
from .patching import modules_of


class _UsesTorchDistributed(BaseException):
    """No `except Exception` of the model's catches it."""


class _Tripwire(Groups):
    def handle(self, group: Any) -> Any:
        raise _UsesTorchDistributed


def script(
    obj: Any, *args: Any, groups: GroupNames = None, any_rank: bool = False, **options: Any
) -> Any:
    options["_frames_up"] = options.get("_frames_up", 0) + 1  # A class's names are its caller's.
    try:
        return torchscript.script(obj, *args, **options)
    except Exception:
        if not torch.distributed.is_initialized() or isinstance(obj, type):
            raise
    used = Groups(groups, any_rank)
    return _tied(scripting.script(obj, used, *args, **options), used)


def _trace(*args: Any, **options: Any) -> Any:
    # Before it begins, torch reads every attribute, and a parametrized one makes a call.
    return extension.dry_run(lambda: torchscript.trace(*args, **options))


def trace(
    func: Any, *args: Any, groups: GroupNames = None, any_rank: bool = False, **options: Any
) -> Any:
    if not torch.distributed.is_initialized():
        return _trace(func, *args, **options)
    used = Groups(groups, any_rank)
    if dtensor.has_dtensors(modules_of(func)):
        return _tied(_trace_dtensors(func, used, *args, **options), used)
    buffers = [
        (each, each.clone()) for module in modules_of(func) for each in module.buffers(False)
    ]
    # A model that makes no such call is traced exactly as torch would.
    with contextlib.suppress(_UsesTorchDistributed), running.calls_taken(func, _Tripwire()):
        return _trace(func, *args, **options)
    try:
        with running.calls_taken(func, used), running.functions_inlined(func), running.tracing():
            return _tied(_trace(func, *args, **options | {"check_trace": False}), used)
    finally:
        # With no peers, what the run left in them means nothing.
        for buffer, before in buffers:
            buffer.detach().copy_(before.detach())


def _trace_dtensors(
    model: nn.Module,
    used: Groups,
    example_inputs: Any = (),
    example_kwarg_inputs: Any = None,
    **options: Any,
) -> Any:
    """The tracer cannot see inside a DTensor, and torch.export can."""
    inputs = example_inputs if isinstance(example_inputs, tuple) else (example_inputs,)
    program = export(model, inputs, example_kwarg_inputs, None, used)
    with package_inputs.checking(program, package_inputs.describe_inputs(program, None)):
        plain: Any = program.module(check_guards=False)
    # `_tied` does their work, and they would need live groups.
    for node in plain.graph.find_nodes(op="call_function", target=rewriting.EXPECT):
        plain.graph.erase_node(node)
    plain.recompile()
    options |= {"check_trace": False, "example_kwarg_inputs": example_kwarg_inputs}
    return _trace(plain, inputs or None, **options)


def _tied(scripted: Any, used: Groups) -> Any:
    torchscript.begin_by_checking(scripted, used.handles())
    return scripted


def export(
    model: nn.Module, args: tuple[Any, ...], kwargs: Any, dynamic_shapes: Any, used: Groups
) -> ExportedProgram:
    if not torch.distributed.is_initialized():
        return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    with running.calls_taken(model, used, leaves_ops=True), running.functions_inlined(model):
        program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    return rewriting.with_our_ops(program, used)
