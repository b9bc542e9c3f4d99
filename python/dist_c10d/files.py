"""Loading saved models of each kind, and making AOTInductor packages."""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import torch
import torch.utils._pytree as pytree

from . import _graph_ops, _inductor, _torchscript, jit
from ._native import extension


class Package:
    """A compiled model, called as the module that it was made from."""

    def __init__(self, path: str, groups: Mapping[str, str], device_index: int) -> None:
        self._package = extension.Package(path, groups, device_index)
        self._inputs, self._outputs = map(pytree.treespec_loads, self._package.call_spec())
        self.metadata: dict[str, str] = self._package.metadata()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from torch.export._tree_utils import reorder_kwargs

        leaves = self._inputs.flatten_up_to((args, reorder_kwargs(kwargs, self._inputs)))
        outputs = self._package.run([leaf for leaf in leaves if isinstance(leaf, torch.Tensor)])
        return pytree.tree_unflatten(outputs, self._outputs)


def package(
    module: "torch.nn.Module | torch.export.ExportedProgram",
    example_inputs: tuple[Any, ...] | None,
    path: str | os.PathLike[str],
    *,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    metadata: Mapping[str, str] | None = None,
    inductor_configs: Mapping[str, Any] | None = None,
) -> str:
    """Exports the module, compiles it with AOTInductor, and returns the path of the .pt2.

    It needs no live group where the module's handles know their rank and size. `kwargs` and
    `dynamic_shapes` are torch.export's. The loaders give `metadata` back.
    """
    from torch._inductor import aoti_compile_and_package

    if not isinstance(module, torch.export.ExportedProgram):
        with torch.no_grad():
            module = torch.export.export(
                module, example_inputs or (), kwargs, dynamic_shapes=dynamic_shapes
            )
    _inductor.mend()  # Calls on bare names leave no op of ours that would.
    configs = {"aot_inductor.metadata": dict(metadata or {}), **(inductor_configs or {})}
    return aoti_compile_and_package(module, package_path=os.fspath(path), inductor_configs=configs)


def load(
    path: str | os.PathLike[str] | IO[bytes],
    groups: Mapping[str, str] | None = None,
    map_location: str | torch.device | None = None,
) -> Any:
    """Verifies a saved model, checks its handles against the live groups, and returns it.

    It may be TorchScript, an exported program or a package. `groups` renames the handles:
    {"tp": "tp.1"}.
    """
    if isinstance(path, (str, os.PathLike)):
        name, contents = os.fspath(path), None
    else:
        name, contents = str(path), path.read()
    renames = dict(groups or {})
    source = name if contents is None else io.BytesIO(contents)
    kind = extension.examine(name, contents, renames)
    if kind == extension.FileKind.ExportedProgram:
        return _load_program(source, renames, map_location)
    if kind == extension.FileKind.Package:
        return _load_package(source, renames, map_location)
    if not _torchscript.IS_AVAILABLE:
        _torchscript.refuse("dist_c10d.load of a .pt")
    return _torchscript.extension.load_examined(
        name, renames, lambda: jit.load(source, map_location)
    )


def _load_program(
    source: str | io.BytesIO, renames: Mapping[str, str], device: str | torch.device | None
) -> torch.nn.Module:
    from torch.export.passes import move_to_device_pass

    # Given a path, torch insists that it ends in .pt2.
    with open(source, "rb") if isinstance(source, str) else source as file:
        program = torch.export.load(file)
    module = (program if device is None else move_to_device_pass(program, device)).module()
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.nodes:
                _rename(node, renames)
            part.recompile()
    return module


def _rename(node: torch.fx.Node, renames: Mapping[str, str]) -> None:
    op, position = node.target, 0
    if op is torch.ops.higher_order.with_effects:
        op, position = node.args[1], 2  # type: ignore[assignment]
    if getattr(op, "namespace", None) == _graph_ops.NAMESPACE and node.args[position] in renames:
        node.update_arg(position, renames[str(node.args[position])])


def _load_package(
    source: str | io.BytesIO, renames: Mapping[str, str], device: str | torch.device | None
) -> Package:
    device = None if device is None else torch.device(device)
    with _as_path(source) as path:
        loaded = Package(
            path, renames, -1 if device is None or device.index is None else device.index
        )
    if device is not None and device.type != (built_for := loaded.metadata["AOTI_DEVICE_KEY"]):
        raise torch.distributed.DistError(
            f"[dist_c10d:InvalidArgument] the package was compiled for {built_for}, not {device}"
        )
    return loaded


@contextlib.contextmanager
def _as_path(source: str | io.BytesIO) -> Iterator[str]:
    if isinstance(source, str):
        yield source
        return
    with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
        file.write(source.getbuffer())
        file.flush()
        yield file.name
