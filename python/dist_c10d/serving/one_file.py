"""A set's model.pt: a small script with the model's methods, each of which calls the set."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import jit
from .._torch_compat import torchscript
from .._torch_compat.export import pytree
from ..saving import package_inputs

NAME = "model.pt"


class Method(NamedTuple):
    name: str
    source: str


def _annotation(type_: Any) -> str | None:
    """None for a class, which only the shards' files define. A named tuple becomes a plain one."""
    inner = [_annotation(each) for each in type_.containedTypes()]
    kind = type_.kind().removesuffix("Type")
    if None in inner or kind in ("Class", "Enum", "Interface"):
        return None
    if kind == "Optional":
        inner = inner[:1]
    return f"{kind}[{', '.join(map(str, inner))}]" if inner else type_.annotation_str


def _source(name: str, parameters: list[str], names: list[str], type_: str, result: str) -> Method:
    call = f"self.shard_set.run({name!r}, ({''.join(f'{each}, ' for each in names)}))"
    return Method(
        name,
        f"def {name}({', '.join(['self', *parameters])}):\n"
        f"    _result = {call}\n"
        f"    assert isinstance(_result, {type_})\n"
        f"    return {result}\n",
    )


def of_script(schema: Any) -> Method | None:
    arguments = schema.arguments[1:]
    *types, result = [_annotation(each.type) for each in [*arguments, schema.returns[0]]]
    if result is None or None in types or schema.name.startswith("__"):
        return None
    parameters = [
        f"{each.name}: {type_}" + (f" = {each.default_value!r}" if each.has_default_value() else "")
        for each, type_ in zip(arguments, types, strict=True)
    ]
    return _source(schema.name, parameters, [each.name for each in arguments], result, "_result")


def _nested(spec: Any, leaves: Any) -> str:
    """The outputs as the model nests them, from the JSON of their pytree."""
    children = [_nested(child, leaves) for child in spec["children_spec"]]
    if spec["type"] is None:
        return next(leaves)
    if spec["type"] == "builtins.list":
        return f"[{', '.join(children)}]"
    keys = json.loads(spec["context"]) if str(spec["context"]).startswith("[") else None
    if keys is None or len(keys) != len(children):
        return f"({''.join(f'{child}, ' for child in children)})"
    return "{" + ", ".join(f"{k!r}: {child}" for k, child in zip(keys, children, strict=True)) + "}"


def of_package(metadata: Mapping[str, str]) -> Method:
    names = [each["name"] for each in json.loads(metadata[package_inputs.INPUTS])]
    _, spec = json.loads(metadata[package_inputs.OUTPUTS])
    count = pytree.treespec_loads(metadata[package_inputs.OUTPUTS]).num_leaves
    leaves = ["_result"] if count == 1 else [f"_result[{i}]" for i in range(count)]
    type_ = "Tensor" if count == 1 else f"Tuple[{', '.join(['Tensor'] * count)}]"
    return _source(
        "forward", [f"{name}: Tensor" for name in names], names, type_, _nested(spec, iter(leaves))
    )


class ShardedModel(torch.nn.Module):
    def __init__(self, id_: int, folder: Path) -> None:
        super().__init__()
        self.shard_set = torch.classes.dist_c10d.ShardSet(id_, str(folder))

    @torch.jit.export
    def reset(self) -> None:
        self.shard_set.reset()


def save(methods: list[Method], id_: Any, folder: Path, path: Path) -> None:
    with torchscript.uncached():  # Each set's has other methods.
        scripted = jit.script(ShardedModel(id_, folder))
    for name, source in methods:
        if name != "reset":
            scripted.define(source)
    jit.save(scripted, path)
