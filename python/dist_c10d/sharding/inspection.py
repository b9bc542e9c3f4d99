"""What a module's code shows that running it does not."""

import contextlib
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType


def _methods(kind: type) -> Iterator[FunctionType]:
    """Those that a call may run."""
    for base in kind.__mro__[:-2]:
        for name, method in vars(base).items():
            if inspect.isfunction(method) and not re.search("init|repr|reset", name):
                yield inspect.unwrap(method)


def _names_in(code: object) -> set[str]:
    if not isinstance(code, CodeType):
        return set()
    return {*code.co_names}.union(*map(_names_in, code.co_consts))


def names_used_by(kind: type) -> set[str]:
    return set[str]().union(*(_names_in(method.__code__) for method in _methods(kind)))


@functools.cache
def weights_handed_on(kind: type) -> set[str]:
    """The children whose weights it can pass to a fused kernel, as some do on a GPU only."""
    children: set[str] = set()
    for method in _methods(kind):
        # A shard turns off torch's own fused paths. Other methods need not be for calls.
        if "forward" in method.__name__ and not method.__module__.startswith("torch.nn."):
            with contextlib.suppress(OSError):
                code = inspect.getsource(method)
                children.update(re.findall(r"(?<!isinstance\()self\.(\w+)\.weight\s*[,)]", code))
    return children
