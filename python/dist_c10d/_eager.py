"""Functions and methods that go straight to the core, made from its table of definitions.

Where torch has TorchScript, each has a fallback: the op or method of the same schema. That gets
the calls which torch traces or intercepts, and those whose arguments it must coerce or refuse.
"""

import ast
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ._native import extension
from ._torch_compat import dynamo, torchscript

Function = Callable[..., Any]

definitions = {(d.owner, d.schema.partition("(")[0]): d for d in extension.definitions()}
"""By class, which is "" for a function, and name."""

_CONTAINED_TYPES = re.compile(r"\(.*\)")
_PARAMETER = re.compile(r"(?P<type>[^ ,]+) (?P<name>\w+)(?:=(?P<default>[^,]+))?")


class Parameter(NamedTuple):
    name: str
    takes_none: bool
    defaults: list[object]
    """One, or none."""


def names(owner: str = "") -> list[str]:
    """Those of a class's methods, or of the functions."""
    return [name for its_owner, name in definitions if its_owner == owner]


def gives_numbers(name: str) -> bool:
    """Whether the function of this name returns any integer."""
    return "int" in definitions["", name].schema.rpartition(") ->")[2]


def parameters(name: str, owner: str = "") -> Iterator[Parameter]:
    """Those of the function of this name, or of the method of the class `owner`."""
    if owner:
        yield Parameter("self", False, [])
    listed = definitions[owner, name].schema.partition("(")[2].rpartition(") ->")[0]
    for type_, word, default in _PARAMETER.findall(_CONTAINED_TYPES.sub("", listed)):
        takes_none = type_ == "Group" or type_.endswith("?")
        yield Parameter(
            sys.intern(word), takes_none, [ast.literal_eval(default)] if default else []
        )


def bind(
    name: str, op: Function | None = None, owner: str = "", record: Function | None = None
) -> Function:
    """The function of this name, or the method of the class `owner`, with `op` as its fallback.

    Under `make_fx`, a call goes first to `record`, which may decline it with NotImplemented.
    """
    definition, listed = definitions[owner, name], list(parameters(name, owner))
    names = [parameter.name for parameter in listed]
    op = op if torchscript.IS_AVAILABLE else None

    def fall_back(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)

        def again(callee: Function, **changes: Any) -> Any:
            leading = [changes.pop(*pair) for pair in zip(names, args, strict=False)]
            return callee(*leading, *args[len(names) :], **(kwargs | changes))

        def attempt() -> Any:
            if op is None:
                raise TypeError(f"the arguments do not fit {definition.schema}")
            if "group" not in given or torch.jit.is_tracing():  # A trace must hold the handle.
                return op(*args, **kwargs)
            # torch converts a handle with Python code, in which it loses interrupts or crashes.
            return again(op, group=extension.name_if_equivalent(given["group"]))

        if name_of_op(given.get("op")) is not given.get("op"):
            return again(function, op=name_of_op(given["op"]))
        result = record(*args, **kwargs) if record and dynamo.is_under_make_fx() else NotImplemented
        if result is not NotImplemented:
            return result
        if not definition.is_collective:
            return attempt()
        # If the arguments are turned down, a refusal takes the call's place.
        group = given.get("self" if owner else "group")
        return extension.keep_place(definition.call or name, group, attempt)

    signature = [extension.Parameter(p.name, p.takes_none, *p.defaults) for p in listed]
    function: Function = definition.make_function(signature, fall_back, op is not None)
    return function


def name_of_op(op: Any) -> Any:
    """Ours for one of torch.distributed's reduce ops. Anything else is left as it is."""
    if type(op) is torch.distributed.ReduceOp:
        op = op.op  # type: ignore[attr-defined]
    return op.name.lower() if type(op) is torch.distributed.ReduceOp.RedOpType else op
