"""Functions and methods that go straight to the core, made from the schemas in bindings/.

Where torch has TorchScript, each has a fallback: the op or method of the same schema. That gets
the calls which torch traces or intercepts, and those whose arguments it must coerce or refuse.
"""

import ast
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from . import _torchscript
from ._native import extension

Function = Callable[..., Any]

_definitions = {(d.owner, d.schema.partition("(")[0]): d for d in extension.definitions()}

_CONTAINED_TYPES = re.compile(r"\(.*\)")
_PARAMETER = re.compile(r"(?P<type>[^ ,]+) (?P<name>\w+)(?:=(?P<default>[^,]+))?")


class Parameter(NamedTuple):
    name: str
    takes_none: bool
    defaults: list[object]
    """One, or none."""


def owners() -> set[str]:
    """The classes that have methods."""
    return {owner for owner, _ in _definitions if owner}


def names(owner: str = "") -> list[str]:
    """Those of a class's methods, or of the functions."""
    return [name for its_owner, name in _definitions if its_owner == owner]


def gives_numbers(name: str) -> bool:
    """Whether the function of this name returns any integer."""
    return "int" in _definitions["", name].schema.rpartition(") ->")[2]


def parameters(name: str, owner: str = "") -> Iterator[Parameter]:
    """Those of the function of this name, or of the method of the class `owner`."""
    if owner:
        yield Parameter("self", False, [])
    listed = _definitions[owner, name].schema.partition("(")[2].rpartition(") ->")[0]
    for type_, word, default in _PARAMETER.findall(_CONTAINED_TYPES.sub("", listed)):
        takes_none = type_ == "Group" or type_.endswith("?")
        yield Parameter(
            sys.intern(word), takes_none, [ast.literal_eval(default)] if default else []
        )


def bind(
    name: str, fallback: Function | None, owner: str = "", record: Function | None = None
) -> Function:
    """The function of this name, or the method of the class `owner`.

    Under `make_fx`, a call goes first to `record`, which may decline it with NotImplemented.
    """
    definition, listed = _definitions[owner, name], list(parameters(name, owner))

    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise TypeError(f"the arguments do not fit {definition.schema}")

    positions = {parameter.name: position for position, parameter in enumerate(listed)}
    has_op = fallback is not None and _torchscript.IS_AVAILABLE
    if fallback is None or not has_op:
        fallback = refuse
    elif "group" in positions:
        fallback = _naming_the_group(positions["group"], fallback)
    if definition.is_collective:
        position = positions["self" if owner else "group"]
        fallback = _keeping_place(name.removeprefix("functional_"), position, fallback)
    if record is not None:
        fallback = _recording(record, fallback)
    signature = [extension.Parameter(p.name, p.takes_none, *p.defaults) for p in listed]
    function = definition.make_function(signature, fallback, has_op)
    if "op" not in positions:
        return function
    fallback = _taking_torchs_ops(positions["op"], function, fallback)
    return definition.make_function(signature, fallback, has_op)


def is_under_make_fx() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def name_of_op(op: Any) -> Any:
    """Ours for one of torch.distributed's reduce ops. Anything else is left as it is."""
    if type(op) is torch.distributed.ReduceOp:
        op = op.op  # type: ignore[attr-defined]
    return op.name.lower() if type(op) is torch.distributed.ReduceOp.RedOpType else op


def _taking_torchs_ops(position: int, function: Function, otherwise: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        op = args[position] if position < len(args) else kwargs.get("op")
        if name_of_op(op) is op:
            return otherwise(*args, **kwargs)
        if position < len(args):
            return function(*args[:position], name_of_op(op), *args[position + 1 :], **kwargs)
        return function(*args, **{**kwargs, "op": name_of_op(op)})

    return call


def _recording(record: Function, otherwise: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = record(*args, **kwargs) if is_under_make_fx() else NotImplemented
        return otherwise(*args, **kwargs) if result is NotImplemented else result

    return call


def _naming_the_group(position: int, op: Function) -> Function:
    """torch converts a handle with Python code, in which it loses interrupts or crashes on them."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch._C._is_tracing():  # A trace must hold the handle itself.
            return op(*args, **kwargs)
        if position < len(args):
            args = (
                *args[:position],
                extension.name_if_equivalent(args[position]),
                *args[position + 1 :],
            )
        elif "group" in kwargs:
            kwargs["group"] = extension.name_if_equivalent(kwargs["group"])
        return op(*args, **kwargs)

    return call


def _keeping_place(name: str, position: int, collective: Function) -> Function:
    """Leaves a refusal if the arguments are turned down. The group is the one at `position`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        group = args[position] if position < len(args) else kwargs.get("group")
        return extension.keep_place(name, group, lambda: collective(*args, **kwargs))

    return call
