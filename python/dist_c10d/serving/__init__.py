"""A set of shards as one model. `command` makes one of a transformers model."""

import functools
import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from .._native import extension
from ..groups import to_milliseconds
from ..saving import Package
from .folders import save_sharded

__all__ = ["ShardedModel", "load_sharded", "save_sharded"]


class ShardedModel:
    """Is called as the whole model would be, and has its methods. This process runs rank 0."""

    def __init__(self, loaded: Any) -> None:
        self._loaded = loaded
        self._package = Package(loaded) if loaded.call_spec() else None
        self.size: int = loaded.size()
        self.has_state: bool = loaded.has_state()
        self.metadata: dict[str, str] = loaded.metadata()
        self.close: Callable[[], object] = weakref.finalize(self, loaded.close)
        """Ends the followers, as happens anyway once nothing refers to the model."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run_method("forward", *args, **kwargs)

    def run_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """For a method of the model's whose name this class has too, such as `reset`."""
        if self._package and name == "forward":
            return self._package(*args, **kwargs)
        return self._loaded.run_method(self._checked(name), *args, **kwargs)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self.run_method, self._checked(name))

    def _checked(self, name: str) -> str:
        if name.startswith("__") or not (name == "forward" or self._loaded.has_method(name)):
            raise AttributeError(f"the shard set has no method {name!r}")
        return name

    def reset(self) -> None:
        """Puts every shard back as it was saved."""
        self._loaded.reset()

    def __enter__(self) -> "ShardedModel":
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()


def load_sharded(
    folder: str | os.PathLike[str],
    *,
    address: str = "",
    local_ranks: int = -1,
    timeout: timedelta | None = None,
) -> ShardedModel:
    """Loads rank 0's shard, and starts a process for each of the others.

    With an `address`, "host:port", only `local_ranks` run on this host. The rest are those that
    `dist-c10d follow` runs on others.
    """
    return ShardedModel(
        extension.ShardedModel(os.fspath(folder), address, local_ranks, to_milliseconds(timeout))
    )
