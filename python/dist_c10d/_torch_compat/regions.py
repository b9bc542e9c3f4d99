"""Our ops in the regions of a graph that torch compiles apart, or computes again in backward.

Needed by torch 2.10 to 2.16.
"""

import functools
import inspect
import operator
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from .._errors import unavailable

# By the module that implements each. None of them passes on the order of the ops inside.
_CONSTRUCTS = {
    "torch._higher_order_ops.cond": "torch.cond",
    "torch._higher_order_ops.while_loop": "torch.while_loop",
    "torch._higher_order_ops.invoke_subgraph": "nested_compile_region",
    "torch._higher_order_ops.map": "map",
    "torch._higher_order_ops.scan": "scan",
}

_guarded: set[Any] = set()


def guard(op: Any) -> None:
    """Every compiler functionalises a graph first, and nothing else does."""

    def functionalise(mode: Any, *call: Any) -> Any:
        _refuse_in_constructs()
        _never_recompute()
        return mode.__torch_dispatch__(*call)

    _guarded.add(op)
    torch.library.register_torch_dispatch(op, FunctionalTensorMode, functionalise)


def _refuse_in_constructs() -> None:
    frame = inspect.currentframe()
    while frame is not None:
        if construct := _CONSTRUCTS.get(frame.f_globals.get("__name__", "")):
            raise unavailable(
                f"torch cannot keep calls in order inside {construct}, so "
                "a model that makes one there cannot be compiled or packaged; move the call out"
            )
        frame = frame.f_back


def _calls(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    ordered = graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects)
    return [node for node in ordered if node.args[1] in _guarded]


@functools.cache
def _never_recompute() -> None:
    """Members may have different memory budgets, so each keeps a call's result for backward."""
    from torch._functorch import partitioners
    from torch.utils.checkpoint import CheckpointPolicy

    clean_up_tags, choose = (
        partitioners.cleanup_recompute_tags,
        partitioners.choose_saved_values_set,
    )

    def keep_results(node: torch.fx.Node) -> None:
        node.meta.pop("recompute", None)
        if isinstance(node.meta.get("val"), torch.Tensor):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            return
        for user in node.users:
            if user.target is operator.getitem:
                keep_results(user)

    def untag_calls(module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        for call in _calls(module.graph):
            if "recompute" in call.meta:
                keep_results(call)
        return clean_up_tags(module, *args, **kwargs)

    def choose_with_results(graph: torch.fx.Graph, nodes: Any, memory_budget: float = 1) -> Any:
        calls = [call for call in _calls(graph) if nodes.is_required_fw(call)]
        for call in calls:
            call.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        # With no budget at all, torch keeps only the inputs, whatever the tags say.
        return choose(graph, nodes, memory_budget or (1e-9 if calls else 0))

    partitioners.cleanup_recompute_tags = untag_calls  # type: ignore[assignment]
    partitioners.choose_saved_values_set = choose_with_results  # type: ignore[assignment]
