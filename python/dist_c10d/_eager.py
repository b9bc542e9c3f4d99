"""Functions and methods that go straight to the core, made from the schemas in bindings/.

Where torch has TorchScript, each has a fallback: the op or method of the same schema. That gets
the calls which torch traces or intercepts, and those whose arguments it must coerce or refuse.
"""

import ast
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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


def names(owner: str = "") -> list[str]:
    """Those of a class's methods, or of the functions."""
    return [name for its_owner, name in _definitions if its_owner == owner]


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


def bind(name: str, fallback: Function | None, owner: str = "") -> Function:
    """The function of this name, or the method of the class `owner`."""
    return _definitions[owner, name].make_function(
        [extension.Parameter(p.name, p.takes_none, *p.defaults) for p in parameters(name, owner)],
        fallback if _torchscript.IS_AVAILABLE else None,
    )
