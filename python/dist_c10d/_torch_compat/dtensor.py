"""Lets torch.export record the making of a DTensor, whose spec it otherwise refuses as an argument.

Registering `DTensorSpec` as a pytree constant would do, but hides the specs from DTensor's own
rules for ops on lists, and needs a slow import. So a spec is a constant only while it is recorded.

No file can hold that record, so saving such a program turns its DTensors into plain tensors first.

Needed by torch 2.10 to 2.16.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._export import wrappers
from torch._higher_order_ops.flat_apply import to_graphable
from torch.export import ExportedProgram
from torch.utils import _pytree

from .. import _graphs
from .._errors import unavailable
from ..ranks import get_rank, get_world_size, is_initialized


@dataclass
class _Constant:
    """Flattens to nothing, and unflattens to the bare value."""

    value: object


def _check_placements(x: Any, recorded: str) -> None:
    if str(x.placements) != recorded:
        raise unavailable(
            f"a DTensor that was exported as {recorded} becomes "
            f"{x.placements} when the program is decomposed, so it cannot be saved"
        )


@contextlib.contextmanager
def _checking_placements(program: ExportedProgram) -> Iterator[None]:
    """DTensor chooses an op's placements each time, and the ops after it assume those of export."""
    graph, checks = program.graph, []
    unwrap = torch.ops.export.access_subclass_inner_tensor.default
    for node in graph.find_nodes(op="call_function", target=unwrap):
        source: Any = node.args[0]
        if placements := getattr(source.meta.get("val"), "placements", None):
            with graph.inserting_before(node):
                checks.append(graph.call_function(_check_placements, (source, str(placements))))
    try:
        yield
    finally:
        for check in checks:
            graph.erase_node(check)
        program.graph_module.recompile()


def has_dtensors(modules: list[torch.nn.Module]) -> bool:
    tensors = sys.modules.get("torch.distributed.tensor")
    weights = (weight for module in modules for weight in module.parameters(recurse=False))
    return tensors is not None and any(isinstance(weight, tensors.DTensor) for weight in weights)


def without_dtensors(program: ExportedProgram) -> ExportedProgram:
    if not program.graph.find_nodes(op="call_function", target=torch.ops.higher_order.flat_apply):
        return program
    with contextlib.ExitStack() as meanwhile:
        meanwhile.enter_context(_checking_placements(program))
        if is_initialized():  # Its weights are this rank's.
            expected = ("world", get_rank(), get_world_size(), None, None)
            expect = torch.ops.dist_c10d_graph.expect.default
            meanwhile.enter_context(_graphs.beginning_with(program, expect, *expected))
        return program.run_decompositions()


@functools.cache
def _decompose_before_saving() -> None:
    from torch.export.pt2_archive import _package

    write = _package.package_pt2

    def write_decomposed(*args: Any, exported_programs: Any = None, **kwargs: Any) -> Any:
        plain = _pytree.tree_map_only(ExportedProgram, without_dtensors, exported_programs)
        return write(*args, exported_programs=plain, **kwargs)

    _package.package_pt2 = write_decomposed


@functools.cache
def _place_composite_ops_by_their_parts() -> None:
    """As it does at export. In inference mode, or while decomposing, it would place them anew."""
    if rules := sys.modules.get("torch.distributed.tensor._decompositions"):
        has_rule = rules.DecompShardingStrategy.has_decomp
        rules.DecompShardingStrategy.has_decomp = staticmethod(
            lambda op: has_rule(op) and not op._can_decompose()
        )


def _to_graphable(arguments: Any) -> Any:
    if specs := sys.modules.get("torch.distributed.tensor._dtensor_spec"):
        arguments = _pytree.tree_map_only(specs.DTensorSpec, _Constant, arguments)
        _decompose_before_saving()
        _place_composite_ops_by_their_parts()
    return to_graphable(arguments)


torch.fx.node.has_side_effect(_check_placements)
_pytree.register_pytree_node(_Constant, lambda it: ([], it.value), lambda _, value: value)
wrappers.to_graphable = _to_graphable  # type: ignore[assignment]
