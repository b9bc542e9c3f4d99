"""Loads the library's TorchScript classes and ops, where torch has TorchScript.

Needed by torch 2.10 to 2.16. The last has these functions only in private modules.
"""

import contextlib
import ctypes
import importlib
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import torch

from .._errors import unavailable
from .._native import extension

subclasses: Any = None
"""Of `torch.ScriptObject`, for the objects that eager calls return."""
_why_not: Exception | None = None

try:
    from torch.jit._async import fork, wait  # noqa: F401
    from torch.jit._freeze import freeze, optimize_for_inference  # noqa: F401
    from torch.jit._script import script  # noqa: F401
    from torch.jit._serialization import load, save  # noqa: F401
    from torch.jit._trace import _check_trace, trace  # noqa: F401

    _classes = torch.classes.dist_c10d
    # By its path, since under a sanitizer dlopen ignores the extension's RUNPATH.
    ctypes.CDLL(str(Path(extension.__file__).parent / "lib/libdist_c10d.so"))
    subclasses = extension.use_torchscript()
    _ = _classes.Work, torch.ops.dist_c10d.barrier
except (AttributeError, ImportError, OSError, RuntimeError) as error:
    _why_not = error
else:
    # `trace` runs its result once more, to check it. That must need no peers either.
    _tracing: Any = importlib.import_module("torch.jit._trace")
    _tracing._check_trace = lambda *args, **kwargs: extension.dry_run(
        lambda: _check_trace(*args, **kwargs)
    )

IS_AVAILABLE = _why_not is None


def rename_bare_groups(model: Any, renames: Mapping[str, str]) -> None:
    torch.ops._dist_c10d.rename_bare_groups(model._c, renames)


@contextlib.contextmanager
def uncached() -> Iterator[None]:
    """What is scripted meanwhile is compiled anew, and no later script shares its graphs."""
    from torch.jit import _recursive, _state

    with (
        mock.patch.object(_recursive, "concrete_type_store", _recursive.ConcreteTypeStore()),
        mock.patch.object(_state, "_jit_caching_layer", weakref.WeakKeyDictionary()),
    ):
        yield


def methods_of(module: Any) -> list[Any]:
    return [module._c._get_method(name) for name in module._c._method_names()]


def _inserting_first(graph: Any) -> Any:
    return graph.insert_point_guard(next(graph.nodes(), graph.return_node()))


def graph_as_it_runs(module: Any, method: Any) -> Any:
    """A copy, inlined. In eval mode it lacks the branches for training."""
    graph = method.inlined_graph
    if not any(getattr(part, "training", False) for part in module.modules()):
        with _inserting_first(graph):
            no = graph.insertConstant(False)
        for node in graph.findAllNodes("prim::GetAttr"):
            if node.s("name") == "training":
                node.output().replaceAllUsesWith(no)
        torch._C._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]
    return graph


def schema_of(node: Any) -> Any:
    return None if node.schema() == "(no schema)" else torch._C.parse_schema(node.schema())


def begin_by_checking(scripted: Any, handles: list[Any]) -> None:
    """Each of its methods then holds the handles, and asks their live groups a question first."""
    is_module = isinstance(scripted, torch.nn.Module)
    for function in methods_of(scripted) if is_module else [scripted]:
        graph = function.graph
        with _inserting_first(graph):
            for handle in handles:
                graph.insert("dist_c10d::get_backend", [graph.insertConstant(handle)])


def follows_from_a_call(tensor: torch.Tensor) -> bool:
    """Whether the trace that is being made has it from what one of our ops took or gave."""

    def is_ours(node: Any) -> bool:
        if node.kind() == "prim::ListConstruct" or node.kind() == "aten::detach":
            return any(is_ours(use.user) for use in node.output().uses())
        return node.kind().startswith("dist_c10d::")

    values, seen = [torch._C._get_value_trace(tensor)] if torch.jit.is_tracing() else [], set()  # type: ignore[attr-defined]
    while values:
        value = values.pop()
        if value.unique() in seen or value.node().kind() == "aten::size":
            continue
        seen.add(value.unique())
        if is_ours(value.node()) or any(is_ours(use.user) for use in value.uses()):
            return True
        values += value.node().inputs()
    return False


def refuse(name: str) -> NoReturn:
    """Says why the function of this name cannot run."""
    raise unavailable(
        f"{name} needs TorchScript, which does not work in torch "
        f"{torch.__version__} ({_why_not}). Eager calls, torch.compile and torch.export do not "
        "need it."
    ) from _why_not
