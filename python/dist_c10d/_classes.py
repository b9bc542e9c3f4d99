"""The package's classes. _classes.pyi describes them to type checkers.

They are TorchScript's where torch has it, and otherwise plain classes with the same methods.
"""

from types import SimpleNamespace
from typing import Any, Union

import torch

from . import _baked, _eager, _handles
from ._native import extension
from ._torch_compat import torchscript

_STORES = ("FileStore", "HashStore", "PrefixStore", "TCPStore")
_OTHERS = ("ProcessGroup", "ProcessGroupNCCL", "ProcessGroupNCCLOptions", "Store", "Work")
__all__ = [*_OTHERS, *_STORES, "frontend"]  # noqa: F822 - made below


def _script_function(name: str) -> _eager.Function:
    return lambda *args, **kwargs: getattr(torch.classes.dist_c10d.frontend(), name)(
        *args, **kwargs
    )


def _script_method(name: str) -> _eager.Function:
    return lambda self, /, *args, **kwargs: self.__getattr__(name)(*args, **kwargs)


def _frontend_functions() -> dict[str, _eager.Function]:
    names = [name for name in _eager.names() if not _eager.definitions["", name].is_functional]
    return {name: _eager.bind(name, _script_function(name)) for name in names}


def _frontend_methods() -> dict[str, Any]:
    """Those of `eager_frontend`, but that no graph keeps a rank or a size that they give."""

    def refusing_graphs(name: str, function: _eager.Function) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if _baked.is_being_saved():
                _baked.refuse_to_save(f"frontend().{name}")
            return function(*args, **kwargs)

        return staticmethod(call)

    return {
        name: refusing_graphs(name, function) if _eager.gives_numbers(name) else function
        for name, function in vars(eager_frontend).items()
    }


def _complete_script_object(subclass: Any) -> None:
    """Gives eager methods to the `torch.ScriptObject`s that eager calls return."""
    for name in _eager.names(subclass.__name__):
        if name not in ("__init__", "__getstate__", "__setstate__"):
            setattr(subclass, name, _eager.bind(name, _script_method(name), subclass.__name__))


def _script_classes() -> dict[str, Any]:
    """TorchScript's, but that the handles and frontends which they make have the eager methods."""
    subclasses = torchscript.subclasses
    _complete_script_object(subclasses.Work)
    _complete_script_object(subclasses.ProcessGroup)
    for name, function in _frontend_methods().items():
        setattr(subclasses.frontend, name, function)
    return {name: getattr(torch.classes.dist_c10d, name) for name in __all__} | {
        "ProcessGroup": subclasses.ProcessGroupClass("ProcessGroup"),
        "frontend": subclasses.FrontendClass("frontend"),
    }


def _plain_classes() -> dict[str, Any]:
    classes: dict[str, Any] = {}

    def new_class(name: str, *bases: type) -> None:
        def new(cls: type, *_args: object, **_kwargs: object) -> Any:
            return holding(cls, extension.Contents(name))

        methods = {method: _eager.bind(method, owner=name) for method in _eager.names(name)}
        classes[name] = type(name, bases, {"__module__": "dist_c10d", "__new__": new, **methods})

    def holding(cls: type, contents: object) -> Any:
        self: Any = object.__new__(cls)
        self.contents = contents
        return self

    for name in _OTHERS:
        new_class(name)
    for name in _STORES:
        new_class(name, classes["Store"])
    extension.use_plain_objects(lambda name, contents: holding(classes[name], contents))
    return classes | {"frontend": type("frontend", (), _frontend_methods())}


eager_frontend = SimpleNamespace(**_frontend_functions())

_classes = _script_classes() if torchscript.IS_AVAILABLE else _plain_classes()
globals().update(_classes)

# The class of the handles that eager code makes, and is given.
EagerHandle = type(extension.new_handle("world"))
_handles.complete(EagerHandle)

_Handle = _classes["ProcessGroup"]
Group = Union[str, _Handle, None]
AnyStore = Union[tuple(_classes[name] for name in ("Store", *_STORES))]
