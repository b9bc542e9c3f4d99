"""What a model runs on while it is traced or exported. No call needs a peer."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, MethodType
from typing import Any, cast
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx
from torch.distributed.device_mesh import DeviceMesh

from ... import messages, reduce_op
from ..._eager import name_of_op
from ..._torch_compat import c10d, torchscript
from ..._torch_compat.export import pytree
from . import stand_ins
from .groups import Groups, is_library, refusal
from .patching import by_identity, namespaces_of, pairs, replaced

Call = Callable[..., Any]

# Whatever has no stand-in comes down to one of these methods of a group.
_COMMUNICATING = (
    "all",
    "barrier",
    "broadcast",
    "gather",
    "monitored",
    "recv",
    "reduce",
    "scatter",
    "send",
)
_RANK_METHODS: list[tuple[type, str]] = [
    (torch.distributed.ProcessGroup, "rank"),
    (DeviceMesh, "get_rank"),
    (DeviceMesh, "get_local_rank"),
    (DeviceMesh, "get_coordinate"),
]
_OPS = {value for name, value in vars(reduce_op).items() if name.isupper()}


class _Meanwhile(contextlib.ExitStack):
    """Other threads, and modules that are imported meanwhile and keep a name, get the originals."""

    def __init__(self) -> None:
        super().__init__()
        self._thread: int | None = threading.get_ident()
        self.callback(setattr, self, "_thread", None)

    def diverting(self, original: Call, replacement: Call) -> Call:
        """`replacement` takes the original first."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return original(*args, **kwargs)
            return replacement(original, *args, **kwargs)

        return functools.update_wrapper(call, original, updated=())

    def divert_method(self, owner: type, name: str, replacement: Call) -> None:
        diverted = self.diverting(getattr(owner, name), replacement)
        self.enter_context(mock.patch.object(owner, name, diverted))


class _Work:
    def __init__(self, finish: Callable[[], None] = lambda: None) -> None:
        self._finish = finish

    def wait(self, timeout: object = None) -> bool:
        self._finish()
        return True

    def __getattr__(self, name: str) -> Any:
        raise refusal(f"a graph can wait for a call, but cannot ask for its `{name}`")


def _groups_of(owner: Any, mesh_dim: int | str | None = None) -> list[Any]:
    if not isinstance(owner, DeviceMesh):
        return [owner]
    if owner.get_coordinate() is None:  # This rank is no part of it.
        return [None]
    return owner.get_all_groups() if mesh_dim is None else [owner.get_group(mesh_dim)]


class _Calls:
    """A graph's calls all block. So a collective is made when it is started, and the messages that
    are pending are made together, when the first of them is waited for."""

    def __init__(self, used: Groups) -> None:
        self._used = used
        self.pending: list[messages.P2POp] = []

    def collective(self, stand_in: Call, original: Call, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if given.get("group") == torch.distributed.GroupMember.NON_GROUP_MEMBER:
            return original(*args, **kwargs)
        given["group"] = self._used.handle(given.get("group"))
        if self.pending:
            raise refusal("a graph cannot make a collective while messages are pending")
        if "op" in given:
            given["op"] = name_of_op(given["op"])
            if given["op"] not in _OPS:
                raise refusal(f"there is no op {given['op']}")
        given.pop("timeout", None)
        is_async = given.pop("async_op", False)
        result = stand_in(*([given.pop("self")] if "self" in given else []), **given)
        if stand_in in stand_ins.IN_PLACE.values():
            return _Work() if is_async else None
        return result

    def message(self, kind: str, original: Call, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        [work] = self.batch(original, [messages.P2POp(kind, *bound.args)])
        if original.__name__ == kind:
            return work
        peer = self.pending[-1].peer
        work.wait()
        return peer if kind == "irecv" else None

    def batch(self, _original: Call, p2p_op_list: list[messages.P2POp]) -> list[_Work]:
        for op, tensor, peer, group, tag, group_peer in p2p_op_list:
            handle = self._used.handle(group)
            if peer is None and group_peer is None:
                raise refusal("a graph cannot receive from any source")
            if self.pending and (handle, tag) != (self.pending[0].group, self.pending[0].tag):
                raise refusal("in a graph, pending messages must have one group and one tag")
            rank = self._used.members[handle.name()][group_peer] if group_peer is not None else peer
            self.pending.append(
                messages.P2POp(getattr(op, "__name__", op), tensor, rank, handle, tag)
            )
        # A wait that comes late must not take later messages along.
        batch = self.pending
        return [_Work(lambda: self._move(batch)) for _ in p2p_op_list]

    def _move(self, batch: list[messages.P2POp]) -> None:
        if batch is not self.pending:
            return
        self.pending = []
        sends, receives = ([op for op in batch if op.op == kind] for kind in ("isend", "irecv"))
        dsts, srcs = ([cast(int, op.peer) for op in ops] for ops in (sends, receives))
        sent, received = ([op.tensor for op in ops] for ops in (sends, receives))
        messages.send_recv_batch(sent, dsts, received, srcs, batch[0].group, batch[0].tag)

    def query(self, note: Call, original: Call, *args: Any, **kwargs: Any) -> Any:
        """Its answer is a constant, which the file's handle checks. torch asks for its logs."""
        group = inspect.signature(original).bind(*args, **kwargs).arguments.get("group")
        is_member = group != torch.distributed.GroupMember.NON_GROUP_MEMBER
        if is_member and not is_library(sys._getframe(2).f_code.co_filename):
            note(group)
        return original(*args, **kwargs)

    def query_method(
        self, note: Call, original: Call, owner: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The same, for a method of a group or a mesh."""
        if not is_library(sys._getframe(2).f_code.co_filename):
            for group in _groups_of(owner, *args, **kwargs):
                note(group)
        return original(owner, *args, **kwargs)

    def refuse(self, original: Call, *_args: Any, **_kwargs: Any) -> None:
        raise refusal(f"a graph has nothing for this use of {original.__name__}")


@contextlib.contextmanager
def calls_taken(model: Any, used: Groups, leaves_ops: bool = False) -> Iterator[None]:
    """With `leaves_ops`, torch's functional collectives are left to become its own ops."""
    calls, partial = _Calls(used), functools.partial
    collectives = pairs(torch.distributed, stand_ins.IN_PLACE)
    collectives += pairs(c10d.nn_functions(), stand_ins.OF_NN)
    others = {
        "send isend": partial(calls.message, "isend"),
        "recv irecv": partial(calls.message, "irecv"),
        "batch_isend_irecv": calls.batch,
        " ".join(name for name in vars(torch.distributed) if "_object" in name): calls.refuse,
        "P2POp": lambda _original, *args, **kwargs: messages.P2POp(*args, **kwargs),
        "get_rank": partial(calls.query, used.note_use_of_rank),
        stand_ins.GROUP_QUERIES: partial(calls.query, used.handle),
    }
    replacements = pairs(torch.distributed, others)
    if not leaves_ops:
        theirs = c10d.functional_collectives()
        collectives += pairs(theirs, stand_ins.FUNCTIONAL)
        lacking = " ".join(
            name for name in vars(theirs) if name.endswith(("_coalesced", "_inplace"))
        )
        replacements += pairs(theirs, {"wait_tensor": lambda _, x: x, lacking: calls.refuse})
    replacements += [(theirs, partial(calls.collective, ours)) for theirs, ours in collectives]
    with _Meanwhile() as meanwhile:
        diverted = [(theirs, meanwhile.diverting(theirs, ours)) for theirs, ours in replacements]
        meanwhile.enter_context(replaced(namespaces_of(model), by_identity(diverted)))
        for name in list(vars(torch.distributed.ProcessGroup)):
            if name.lstrip("_").startswith(_COMMUNICATING):
                meanwhile.divert_method(torch.distributed.ProcessGroup, name, calls.refuse)
        for owner, name in _RANK_METHODS:
            meanwhile.divert_method(owner, name, partial(calls.query_method, used.note_use_of_rank))
        for owner in torch.distributed.ProcessGroup, DeviceMesh:
            meanwhile.divert_method(owner, "size", partial(calls.query_method, used.handle))
        yield
    if calls.pending:
        raise refusal("it does not wait for all of its messages")


def _inline(apply: Call, function: Any, *args: Any, **kwargs: Any) -> Any:
    module = function.__module__
    if module.startswith(("torch.", "dist_c10d.")) and not module.startswith(
        "torch.distributed.nn"
    ):
        return apply(function, *args, **kwargs)
    context: Any = FunctionCtx()
    context.needs_input_grad = (False,) * len(args)
    takes_context = function.setup_context is Function.setup_context
    result = function.forward(*[context][:takes_context], *args, **kwargs)

    def marked(output: Tensor) -> Tensor:
        # The gradient may reach an argument by other ways, which are sound.
        output = output.clone() if any(output is given for given in args) else output
        torch.ops.dist_c10d_graph.refuse_backward(
            output, f"the autograd.Function {function.__name__}"
        )
        return output

    return pytree.tree_map_only(Tensor, marked, result)


@contextlib.contextmanager
def functions_inlined(model: Any) -> Iterator[None]:
    """No file can hold an autograd.Function. It gets the forward, and a backward that raises."""
    original = vars(Function)["apply"]

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        return original.__get__(None, function)(*args, **kwargs)

    def rebound(alias: Any) -> Any:
        is_apply = (
            type(alias) in (MethodType, BuiltinMethodType)
            and getattr(alias, "__name__", "") == "apply"
        )
        owner = alias.__self__ if is_apply else None
        return owner.apply if isinstance(owner, type) and issubclass(owner, Function) else None

    with _Meanwhile() as meanwhile:
        diverted = classmethod(meanwhile.diverting(apply, _inline))
        meanwhile.enter_context(mock.patch.object(Function, "apply", diverted))
        meanwhile.enter_context(replaced(namespaces_of(model), rebound))
        yield


def _read(original: Call, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if torchscript.follows_from_a_call(tensor):
        raise refusal(
            "a trace would keep a number that depends on the other ranks; script this code"
        )
    return original(tensor, *args, **kwargs)


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Closes the ways in which the tracer would lose a call's effect."""
    data: Any = Tensor.data
    with _Meanwhile() as meanwhile:
        for name in ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy"):
            meanwhile.divert_method(Tensor, name, _read)
        # It takes `x.data` for a constant.
        detach = meanwhile.diverting(data.__get__, lambda _original, x: x.detach())
        meanwhile.enter_context(mock.patch.object(Tensor, "data", property(detach, data.__set__)))
        yield
