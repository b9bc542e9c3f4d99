"""Whether a model's calls may change what it holds. Where that is not clear, they may."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.multiprocessing.reductions import StorageWeakRef

from .. import _eager, _graphs
from .._torch_compat import export, torchscript


def _memory_of(value: Any) -> set[StorageWeakRef]:
    """That of the fake tensors in a node, or in a list of nodes."""
    nodes = [leaf for leaf in export.pytree.tree_leaves(value) if isinstance(leaf, torch.fx.Node)]
    fakes = [node.meta.get("val") for node in nodes]
    return {StorageWeakRef(x.untyped_storage()) for x in fakes if isinstance(x, torch.Tensor)}


def is_kept_by_program(program: ExportedProgram) -> bool:
    signature = program.graph_signature
    harmless = (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION, OutputKind.TOKEN)
    if any(spec.kind not in harmless for spec in signature.output_specs):
        return True
    inputs = zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    held = _memory_of([node for node, spec in inputs if spec.kind != InputKind.USER_INPUT])
    nodes = _graphs.nodes_of(program.graph_module)
    return any(held & _memory_of(export.written_by(node)) for node in nodes)


def _nodes_in(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes_in(inner)


def _changes(node: Any, held: set[int]) -> bool:
    """Adds the node's results to `held`, if they may share memory with what is in it."""
    inputs = list(node.inputs())
    is_held = [value.unique() in held for value in inputs]
    namespace, _, name = node.kind().partition("::")
    if name == "SetAttr" or (name in ("CallMethod", "fork") and any(is_held) and _is_opaque(node)):
        return True
    # A handle's method may write to its arguments, and what enters a container is not followed.
    if name in ("CallMethod", "append", "extend", "insert", "_set_item") and any(is_held[1:]):
        return True
    if namespace == "dist_c10d":
        roles = _eager.definitions["", name].roles if ("", name) in _eager.definitions else []
        return any(is_in and role == "output" for is_in, role in zip(is_held, roles, strict=False))
    if name in ("batch_norm", "instance_norm"):  # Their schemas hide what they do in training.
        return any(is_held[3:5]) and inputs[5].toIValue() is not False
    blocks = list(node.blocks())
    results = [*node.outputs(), *(value for block in blocks for value in block.inputs())]
    is_held += [value.unique() in held for block in blocks for value in block.outputs()]
    schema = torchscript.schema_of(node) if namespace != "prim" else None
    if schema is not None:
        is_written = [bool(a.alias_info and a.alias_info.is_write) for a in schema.arguments]
        is_changed = any(a and b for a, b in zip(is_held, is_written, strict=False))
        if is_changed or not any(result.alias_info for result in schema.returns):
            return is_changed
    if any(is_held):
        held.update(value.unique() for value in results if value.type().kind() not in _PLAIN_TYPES)
    return False


_PLAIN_TYPES = ("IntType", "FloatType", "BoolType", "StringType", "NoneType")


def _is_opaque(node: Any) -> bool:
    """A task that is forked, or a method of any class but a group's handle."""
    return not str(node.inputsAt(0).type()).endswith("dist_c10d.ProcessGroup")


def is_kept_by_script(module: Any) -> bool:
    for method in torchscript.methods_of(module):
        graph = torchscript.graph_as_it_runs(module, method)
        held, before = {next(graph.inputs()).unique()}, 0
        while len(held) != before:  # A loop carries values back.
            before = len(held)
            if any(_changes(node, held) for node in _nodes_in(graph)):
                return True
    return False
