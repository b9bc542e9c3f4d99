"""Puts our ops in the place of torch's functional collectives, in an exported program."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ... import _graphs, _handles
from ..._torch_compat import c10d, dtensor, export
from .groups import Groups, refusal

EXPECT = _graphs.ops.expect.default

# By the name of torch's op: our call, and the roles of its arguments. The last is the group.
_CALLS = {
    "all_reduce": ("all_reduce", "input op"),
    "all_gather_into_tensor": ("all_gather", "input size"),
    "reduce_scatter_tensor": ("reduce_scatter", "input op size"),
    "all_to_all_single": ("all_to_all_single", "input join_sizes split_sizes"),
    "broadcast": ("broadcast", "input group_src"),
    "shard_dim_alltoall": ("shard_dim_all_to_all", "input join_dim split_dim"),
}


def _torchs_nodes(program: ExportedProgram) -> list[Node]:
    nodes = _graphs.nodes_of(program.graph_module)
    return [node for node in nodes if getattr(node.target, "namespace", "") in c10d.OP_NAMESPACES]


def _replace(node: Node, used: Groups) -> None:
    op: Any = node.target
    name = op.name().partition("::")[2]
    if name in c10d.IDENTITY_OPS:
        node.target = torch.ops.aten.alias.default  # The signature may hold its name.
        return
    if name not in _CALLS:
        where = (node.stack_trace or "").strip() or str(op)
        raise refusal(f"dist_c10d has no op for {op.name()}", where)
    call, roles = _CALLS[name]
    keywords = export.parameters_of(op)[len(node.args) :]
    *values, group = list(node.args) + [node.kwargs[key] for key in keywords]
    given = dict(zip(roles.split(), values, strict=True))
    node.target, node.kwargs = _graphs.ops.functional.default, {}
    node.args = _graphs.functional_arguments(call, _handles.read(used.handle(group)), given)


def with_our_ops(program: ExportedProgram, used: Groups) -> ExportedProgram:
    """The result begins by checking each group, and records its members."""
    plain = dtensor.without_dtensors(program)
    if has_dtensors := plain is not program:
        used.note_use_of_rank(None)
    elif _torchs_nodes(program):
        plain = program.run_decompositions({})  # A copy, whose ops write to no argument.
    for node in _torchs_nodes(plain):
        _replace(node, used)
    graph = plain.graph
    for handle in reversed(used.handles()):
        name, rank, size, *_ = _handles.read(handle)
        _graphs.call_first(graph, EXPECT, name, rank, size, None, None, used.members[name])
    # A DTensor places its gradients by rules that the graph does not have.
    output = graph.output_node()
    for result in output.all_input_nodes if has_dtensors else []:
        is_users = result.name in plain.graph_signature.user_outputs
        if is_users and isinstance(result.meta.get("val"), torch.Tensor):
            with graph.inserting_before(output):
                mark = graph.call_function(
                    _graphs.ops.refuse_backward.default, (result, "a DTensor")
                )
            mark.meta["val"] = None
    _graphs.recompile(plain.graph_module)
    return plain
