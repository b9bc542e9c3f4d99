"""Calls on Python objects, with torch.distributed's arguments. They block, and are not scriptable.

Objects travel pickled, and unpickling can run any code, unless every member passes `weights_only`.
`device` and `use_batch` are accepted for ported programs, and ignored.
"""

import contextlib
import io
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from ._classes import Group
from ._errors import invalid
from ._native import extension
from .collectives import all_gather, all_gather_into_tensor, gather, scatter, share
from .messages import recv, send
from .ranks import get_backend, get_group_rank, get_rank, get_world_size

__all__ = [
    "all_gather_object",
    "broadcast_object_list",
    "gather_object",
    "recv_object_list",
    "scatter_object_list",
    "send_object_list",
]


class _Codec:
    """Turns objects into tensors that the group can carry, and back."""

    def __init__(self, group: Group, weights_only: bool) -> None:
        self._device = "cuda" if get_backend(group) == "nccl" else "cpu"
        self._weights_only = weights_only

    def encode(self, value: object) -> Tensor:
        file = io.BytesIO()
        if self._weights_only:
            torch.save(value, file)
        else:
            pickle.dump(value, file)
        return torch.frombuffer(file.getbuffer(), dtype=torch.uint8).to(self._device)

    def decode(self, payload: Tensor) -> Any:
        data = bytearray(len(payload))
        torch.frombuffer(data, dtype=torch.uint8).copy_(payload)
        if self._weights_only:
            return torch.load(io.BytesIO(data), weights_only=True)
        return pickle.loads(data)

    def sizes(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)

    def room(self, sizes: Tensor) -> list[Tensor]:
        return [torch.empty(n, dtype=torch.uint8, device=self._device) for n in sizes.tolist()]


def _raise_again() -> NoReturn:
    raise


@contextlib.contextmanager
def _keeping_place(call: str, group: Group) -> Iterator[None]:
    """If the block fails, a refusal takes the place of the collective that was to follow it."""
    try:
        yield
    except BaseException:
        extension.keep_place(call, group, _raise_again)


def _is_root(group: Group, root: int | None, group_root: int | None) -> bool:
    if group_root is None:
        group_root = get_group_rank(group, root or 0)
    return get_rank(group) == group_root


def _expect_length(what: str, items: Sequence[object] | None, length: int) -> None:
    if items is None or len(items) != length:
        given = "is None" if items is None else f"has {len(items)} items"
        raise invalid(f"{what} {given}, but needs {length}")


def _encode_and_make_room(
    call: str, obj: object, codec: _Codec, is_receiver: bool, group: Group, timeout_ms: int
) -> tuple[Tensor, list[Tensor]]:
    """The members exchange their payloads' sizes."""
    with _keeping_place(call, group):
        payload, sizes = codec.encode(obj), codec.sizes([0] * get_world_size(group))
    all_gather_into_tensor(sizes, codec.sizes([len(payload)]), group, timeout_ms=timeout_ms)
    with _keeping_place(call, group):
        return payload, codec.room(sizes) if is_receiver else []


def all_gather_object(
    object_list: list[Any],
    obj: object,
    group: Group = None,
    weights_only: bool = False,
    timeout_ms: int = 0,
) -> None:
    """Fills `object_list[r]` with the object of group rank `r`."""
    with _keeping_place("all_gather_object", group):
        if get_rank(group) < 0:
            return
        _expect_length("object_list", object_list, get_world_size(group))
        codec = _Codec(group, weights_only)
    payload, room = _encode_and_make_room("all_gather_object", obj, codec, True, group, timeout_ms)
    all_gather(room, payload, group, timeout_ms=timeout_ms)
    object_list[:] = map(codec.decode, room)


def gather_object(
    obj: object,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
    weights_only: bool = False,
    timeout_ms: int = 0,
) -> None:
    """Fills the list of the destination, global rank 0 by default, with the members' objects."""
    with _keeping_place("gather_object", group):
        if get_rank(group) < 0:
            return
        if is_root := _is_root(group, dst, group_dst):
            _expect_length("object_gather_list", object_gather_list, get_world_size(group))
        codec = _Codec(group, weights_only)
    payload, room = _encode_and_make_room("gather_object", obj, codec, is_root, group, timeout_ms)
    gather(payload, room or None, dst, group, group_dst=group_dst, timeout_ms=timeout_ms)
    if room and object_gather_list:
        object_gather_list[:] = map(codec.decode, room)


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: torch.device | None = None,
    group_src: int | None = None,
    weights_only: bool = False,
    timeout_ms: int = 0,
) -> None:
    """Copies the list of the source, global rank 0 by default, into lists of the same length."""
    if src is None and group_src is None:
        src = 0
    with _keeping_place("broadcast_object_list", group):
        if get_rank(group) < 0:
            return
        is_root, codec = _is_root(group, src, group_src), _Codec(group, weights_only)
        payload = codec.encode(list(object_list)) if is_root else None
    payload = share(payload, src, group, group_src, timeout_ms)
    if not is_root:
        _fill(object_list, codec.decode(payload))


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Sequence[object] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
    weights_only: bool = False,
    timeout_ms: int = 0,
) -> None:
    """Makes the source's item `r` the first of group rank `r`'s output. By default it is rank 0."""
    with _keeping_place("scatter_object_list", group):
        if get_rank(group) < 0:
            return
        _expect_length("scatter_object_output_list", scatter_object_output_list[:1], 1)
        codec, payloads, sizes = _Codec(group, weights_only), None, None
        if _is_root(group, src, group_src):
            inputs = scatter_object_input_list
            _expect_length("scatter_object_input_list", inputs, get_world_size(group))
            payloads = [codec.encode(item) for item in inputs or ()]
            sizes = [codec.sizes([len(payload)]) for payload in payloads]
        size = codec.sizes([0])
    scatter(size, sizes, src, group, group_src=group_src, timeout_ms=timeout_ms)
    with _keeping_place("scatter_object_list", group):
        (payload,) = codec.room(size)
    scatter(payload, payloads, src, group, group_src=group_src, timeout_ms=timeout_ms)
    scatter_object_output_list[0] = codec.decode(payload)


def send_object_list(
    object_list: Sequence[object],
    dst: int | None = None,
    group: Group = None,
    device: torch.device | None = None,
    group_dst: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    timeout_ms: int = 0,
) -> None:
    """Sends the objects to `recv_object_list`, as two messages with the tag 0."""
    if get_rank(group) < 0:
        return
    codec = _Codec(group, weights_only)

    def deliver(payload: Tensor) -> None:
        for message in codec.sizes([len(payload)]), payload:
            send(message, dst, group, group_dst=group_dst, timeout_ms=timeout_ms)

    try:
        payload = codec.encode(list(object_list))
    except Exception as error:
        # The reason takes the list's place, so that the receiver does not wait for the next one.
        deliver(codec.encode(f"{type(error).__name__}: {error}"))
        raise
    deliver(payload)


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: torch.device | None = None,
    group_src: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    timeout_ms: int = 0,
) -> int:
    """Fills a list of the sender's length, from anyone by default. Returns its global rank."""
    if get_rank(group) < 0:
        return -1
    codec = _Codec(group, weights_only)
    size = codec.sizes([0])
    sender = recv(size, src, group, group_src=group_src, timeout_ms=timeout_ms)
    (payload,) = codec.room(size)
    recv(payload, sender, group, timeout_ms=timeout_ms)
    received = codec.decode(payload)
    if isinstance(received, str):
        raise DistBackendError(
            f"[dist_c10d:Mismatch] recv_object_list: rank {sender} could not send its objects "
            f"({received})"
        )
    _fill(object_list, received)
    return sender


def _fill(object_list: list[Any], received: list[Any]) -> None:
    _expect_length("object_list", object_list, len(received))
    object_list[:] = received
