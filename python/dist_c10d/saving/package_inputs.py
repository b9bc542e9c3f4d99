"""What a package's code assumes of its inputs and its processor, written down to be checked."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from .. import _graphs
from .._errors import invalid
from .._torch_compat.export import pytree

INPUTS = "dist_c10d.inputs"
CONSTANTS = "dist_c10d.constants"
OUTPUTS = "dist_c10d.outputs"
HAS_STATE = "dist_c10d.has_state"
CPU_FEATURES = "dist_c10d.cpu_features"

# Otherwise a kernel might read an input before it has been checked.
KEEPING_THE_CHECK_FIRST = {"reorder_for_locality": False, "reorder_for_peak_memory": False}

# The instructions that a compiler uses unasked, under the -march=native that Inductor gives it.
_COMPILED_IN = re.compile(
    r"avx2?|avx512(f|bw|cd|dq|vl|vbmi|_vbmi2|_vnni|_bf16|_fp16)|avx_vnni|bmi[12]|fma|f16c|sve2?"
)


def cpu_features() -> str:
    return " ".join(
        sorted(set(filter(_COMPILED_IN.fullmatch, Path("/proc/cpuinfo").read_text().split())))
    )


def _user_inputs(program: ExportedProgram) -> list[tuple[torch.fx.Node, Any]]:
    """Each with the value that it had at export."""
    nodes = program.graph.find_nodes(op="placeholder")
    return [
        (node, getattr(spec.arg, "value", node.meta.get("val")))
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True)
        if spec.kind == InputKind.USER_INPUT
    ]


def _tensor_inputs(program: ExportedProgram) -> list[torch.fx.Node]:
    return [node for node, value in _user_inputs(program) if isinstance(value, torch.Tensor)]


def describe_constants(program: ExportedProgram) -> str:
    """The inputs that are no tensors, which the code has built in."""
    values = [value for _, value in _user_inputs(program)]
    return json.dumps([None if isinstance(v, torch.Tensor) else repr(v) for v in values])


def _formula(number: int | torch.SymInt, name: str) -> str:
    if isinstance(number, int):
        return str(number)
    # A stride differs from this only in a tensor with no elements.
    expression = number.node.expr.replace(
        lambda part: part.func.__name__ == "Max" and len(part.args) == 2 and part.args[0] == 1,
        lambda part: part.args[1],
    ).expand()
    if not expression.is_polynomial():
        raise invalid(
            f"a package cannot check that a size or stride of {name} "
            f"is {expression}; give a contiguous example, and a Dim for each dynamic size"
        )
    return " + ".join(
        "*".join(
            [str(factor), *(str(s) for s, n in term.as_powers_dict().items() for _ in range(n))]
        )
        for term, factor in expression.as_coefficients_dict().items()
    )


def describe_inputs(program: ExportedProgram, dynamic_shapes: Any) -> str:
    """In the format that docs/saved-files.md gives."""
    # Unless it is told the range, torch records 2 as the least of a size that may also be 0 or 1.
    given = [
        leaf for leaf in pytree.tree_leaves(dynamic_shapes) if not isinstance(leaf, int | None)
    ]
    has_exact_ranges = bool(given) and all(isinstance(leaf, torch.export.Dim) for leaf in given)

    def dimension(name: str, size: int | torch.SymInt, stride: int | torch.SymInt) -> Any:
        described: dict[str, Any] = {"size": _formula(size, name), "stride": _formula(stride, name)}
        bounds = None if isinstance(size, int) else program.range_constraints.get(size.node.expr)
        if bounds is not None and (has_exact_ranges or bounds.lower > 2):
            described["least"] = int(bounds.lower)
        if bounds is not None and bounds.upper.is_Integer:
            described["most"] = int(bounds.upper)
        return described

    def tensor(name: str, x: torch.Tensor) -> Any:
        return {
            "name": name,
            "dtype": str(x.dtype).removeprefix("torch."),
            "device": x.device.type,
            "dimensions": [
                dimension(name, *pair) for pair in zip(x.shape, x.stride(), strict=True)
            ],
        }

    return json.dumps([tensor(node.name, node.meta["val"]) for node in _tensor_inputs(program)])


def checking(program: ExportedProgram, description: str) -> contextlib.AbstractContextManager[None]:
    """Meanwhile the program checks its inputs, and so does a package that is made of it."""
    if inputs := _tensor_inputs(program):
        return _graphs.beginning_with(
            program, _graphs.ops.check_inputs.default, inputs, description
        )
    return contextlib.nullcontext()
