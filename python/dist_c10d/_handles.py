"""What lets a handle be copied and compared, and be read by torch.compile and torch.export.

To both it is a plain Python object, whose name, rank and size become constants of the graph. Seen
as a TorchScript object, it would be an input instead, and no graph could break near it.
"""

from typing import Any, NamedTuple

from . import _eager
from ._native import extension
from ._torch_compat import dynamo, export


class Expected(NamedTuple):
    """A group as a graph names it. A rank or a size of -1 is any."""

    name: str
    rank: int = -1
    size: int = -1
    is_inert: bool = False
    shard_set: int = 0


def with_place(group: Expected, rank: int, size: int) -> Expected:
    return Expected(group.name, rank, size, group.is_inert, group.shard_set)


def is_name(group: object) -> bool:
    return group is None or isinstance(group, str)


def is_readable(group: object) -> bool:
    """Not so for a handle that TorchScript has made, such as an attribute of a loaded model."""
    return is_name(group) or hasattr(group, "_fields")


def read(group: Any) -> Expected:
    if is_name(group):
        return Expected("world" if group is None else group)
    name, rank, size, is_inert, shard_set = group._fields
    return Expected(name, int(rank), int(size), is_inert, int(shard_set))


def from_state(state: list[str]) -> Any:
    """Pickles name this function."""
    return extension.handle_from_state(state)


def complete(handle_class: Any) -> None:
    state_of = _eager.bind("__getstate__", owner="ProcessGroup")

    def equals(self: Any, other: Any) -> Any:
        return (
            state_of(self) == state_of(other) if isinstance(other, handle_class) else NotImplemented
        )

    def hash_of(self: Any) -> int:
        # torch.export would refuse two handles to one group.
        return id(self) if export.is_asked_to_lift_constants() else hash(self.name())

    # Programs write `if group:` and `group == WORLD`, for which TorchScript's objects raise.
    handle_class.__bool__ = lambda self: True
    handle_class.__eq__ = equals
    handle_class.__ne__ = object.__ne__
    handle_class.__hash__ = hash_of
    handle_class._fields = property(extension.fields_of)
    handle_class.tracing_mode = dynamo.tracing_mode
    handle_class.__reduce_ex__ = lambda self, _protocol: (from_state, (state_of(self),))
    handle_class.__copy__ = handle_class.__deepcopy__ = lambda self, _memo=None: from_state(
        state_of(self)
    )
    handle_class.name = lambda self: self._fields[0]
