"""The package's classes. _classes.pyi describes them to type checkers.

They are TorchScript's where torch has it, and otherwise plain classes with the same methods.
"""

from types import SimpleNamespace
from typing import Any, Union

import torch

from . import _baked, _eager, _handles, _torchscript
from ._native import extension


def _script_function(name: str) -> _eager.Function:
    return lambda *args, **kwargs: getattr(torch.classes.dist_c10d.frontend(), name)(
        *args, **kwargs
    )


def _script_method(name: str) -> _eager.Function:
    return lambda self, /, *args, **kwargs: self._get_method(name)(*args, **kwargs)


def _frontend_functions() -> dict[str, _eager.Function]:
    names = [name for name in _eager.names() if not name.startswith("functional_")]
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


def _script_classes() -> Any:
    """TorchScript's, but that the handles and frontends which they make have the eager methods."""
    subclasses = _torchscript.extension
    _complete_script_object(subclasses.Work)
    _complete_script_object(subclasses.ProcessGroup)
    for name, function in _frontend_methods().items():
        setattr(subclasses.frontend, name, function)
    classes = {name: getattr(torch.classes.dist_c10d, name) for name in _eager.owners()}
    classes |= {
        "ProcessGroup": subclasses.ProcessGroupClass(),
        "frontend": subclasses.FrontendClass(),
    }
    return SimpleNamespace(**classes)


def _plain_classes() -> Any:
    def new_class(name: str, base: type, **attributes: object) -> type:
        return type(name, (base,), {"__module__": "dist_c10d", **attributes})

    classes = [extension.Work, extension.ProcessGroup, extension.Store]
    for name in ("FileStore", "HashStore", "PrefixStore", "TCPStore"):
        classes.append(new_class(name, extension.Store))
    for name in ("ProcessGroupNCCL", "ProcessGroupNCCLOptions"):
        classes.append(new_class(name, extension.Object))
    for class_ in classes:
        for name in _eager.names(class_.__name__):
            setattr(class_, name, _eager.bind(name, None, class_.__name__))
    classes.append(new_class("frontend", object, **_frontend_methods()))
    return SimpleNamespace(**{class_.__name__: class_ for class_ in classes})


eager_frontend = SimpleNamespace(**_frontend_functions())

_classes = _script_classes() if _torchscript.IS_AVAILABLE else _plain_classes()

# The class of the handles that eager code makes, and is given.
EagerHandle = type(extension.new_handle("world"))
_handles.complete(EagerHandle)

frontend = _classes.frontend
ProcessGroup = _classes.ProcessGroup
ProcessGroupNCCL = _classes.ProcessGroupNCCL
ProcessGroupNCCLOptions = _classes.ProcessGroupNCCLOptions
Work = _classes.Work
Store = _classes.Store
FileStore = _classes.FileStore
HashStore = _classes.HashStore
PrefixStore = _classes.PrefixStore
TCPStore = _classes.TCPStore

Group = Union[str, ProcessGroup, None]
AnyStore = Union[Store, FileStore, HashStore, PrefixStore, TCPStore]
