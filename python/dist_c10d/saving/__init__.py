"""Loading saved models of each kind, and making exported programs and packages."""

import contextlib
import io
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import torch

from .. import _graphs
from .._errors import invalid
from .._native import extension
from .._torch_compat import dtensor, torchscript
from .._torch_compat import export as compat
from .._torch_compat.export import pytree
from . import intake, package_inputs, released, state

__all__ = ["Package", "export", "load", "package"]


class Package:
    """A compiled model, called as the module that it was made from."""

    def __init__(self, loaded: Any) -> None:
        self._package = loaded
        self._inputs, self._outputs = map(pytree.treespec_loads, self._package.call_spec())
        self.metadata: dict[str, str] = self._package.metadata()
        constants = json.loads(self.metadata.get(package_inputs.CONSTANTS, "[]"))
        self._constants = {i: text for i, text in enumerate(constants) if text is not None}
        # Where every argument is one tensor, each can also be given by its name.
        names = [x["name"] for x in json.loads(self.metadata.get(package_inputs.INPUTS, "[]"))]
        is_flat = self._inputs == pytree.tree_structure((tuple(names), {}))
        self._names = names if is_flat else []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs and kwargs.keys() == set(rest := self._names[len(args) :]):
            args, kwargs = (*args, *map(kwargs.get, rest)), {}
        leaves = compat.flatten_call(self._inputs, args, kwargs)
        for position, built_in in self._constants.items():
            if repr(leaves[position]) != built_in:
                raise invalid(
                    f"the package was compiled with {built_in} as its "
                    f"input {position}, and cannot take {leaves[position]!r}"
                )
        outputs = self._package.run([leaf for leaf in leaves if isinstance(leaf, torch.Tensor)])
        return pytree.tree_unflatten(outputs, self._outputs)


def export(
    module: torch.nn.Module,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    groups: intake.GroupNames = None,
    any_rank: bool = False,
) -> torch.export.ExportedProgram:
    """torch.export.export, which also takes a module that calls torch.distributed.

    `groups` names such a module's process groups. The program is then tied to this rank, unless
    `any_rank` says that it is the same on all.
    """
    return intake.export(module, args, kwargs, dynamic_shapes, intake.Groups(groups, any_rank))


def package(
    module: "torch.nn.Module | torch.export.ExportedProgram",
    example_inputs: tuple[Any, ...] | None,
    path: str | os.PathLike[str],
    *,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    metadata: Mapping[str, str] | None = None,
    inductor_configs: Mapping[str, Any] | None = None,
    groups: intake.GroupNames = None,
    any_rank: bool = False,
) -> str:
    """Exports the module, compiles it with AOTInductor, and returns the path of the .pt2.

    It needs no live group where the module's handles know their rank and size. `kwargs`,
    `dynamic_shapes`, `groups` and `any_rank` are `export`'s. The loaders give `metadata` back.
    """
    used = intake.Groups(groups, any_rank)
    if not isinstance(module, torch.export.ExportedProgram):
        with torch.no_grad():
            module = intake.export(module, example_inputs or (), kwargs, dynamic_shapes, used)
    elif torch.distributed.is_initialized():
        module = intake.rewriting.with_our_ops(module, used)
    module = dtensor.without_dtensors(module)
    configs = {**package_inputs.KEEPING_THE_CHECK_FIRST, **(inductor_configs or {})}
    inputs = package_inputs.describe_inputs(module, dynamic_shapes)
    is_native = not configs.get("cpp.march")
    configs["aot_inductor.metadata"] = {
        **(metadata or {}),
        **configs.get("aot_inductor.metadata", {}),
        package_inputs.INPUTS: inputs,
        package_inputs.CONSTANTS: package_inputs.describe_constants(module),
        package_inputs.CPU_FEATURES: package_inputs.cpu_features() if is_native else "",
        package_inputs.OUTPUTS: pytree.treespec_dumps(module.call_spec.out_spec),
        package_inputs.HAS_STATE: json.dumps(state.is_kept_by_program(module)),
    }
    with package_inputs.checking(module, inputs):
        return compat.compile_and_package(module, os.path.expanduser(path), configs)


def load(
    path: str | os.PathLike[str] | IO[bytes],
    groups: Mapping[str, str] | None = None,
    map_location: str | torch.device | None = None,
    *,
    model_name: str = "",
    create_groups: bool = False,
) -> Any:
    """Verifies a saved model, checks its handles against the live groups, and returns it.

    It may be TorchScript, an exported program or a package. `groups` renames the handles:
    {"tp": "tp.1"}. `model_name` chooses among several models in one package. With
    `create_groups`, it joins the job and creates the groups that the file records.
    """
    if isinstance(path, (str, os.PathLike)):
        name, contents = os.path.expanduser(path), None
    else:
        name, contents = str(path), path.read()
    renames = dict(groups or {})
    source = name if contents is None else io.BytesIO(contents)
    kind = extension.examine(name, contents, renames, create_groups)
    if kind == extension.FileKind.ExportedProgram:
        return _load_program(source, renames, map_location)
    if kind == extension.FileKind.Package:
        return _load_package(source, renames, map_location, model_name, create_groups)
    if not torchscript.IS_AVAILABLE:
        torchscript.refuse("dist_c10d.load of a .pt")
    model = extension.load_with_live_groups(
        name, renames, create_groups, lambda: torchscript.load(source, map_location)
    )
    torchscript.rename_bare_groups(model, renames)
    return model


def _load_program(
    source: str | io.BytesIO, renames: Mapping[str, str], device: str | torch.device | None
) -> torch.nn.Module:
    from torch.export.passes import move_to_device_pass

    # Given a path, torch insists that it ends in .pt2.
    with open(source, "rb") if isinstance(source, str) else source as file:
        program = torch.export.load(file)
    module = (program if device is None else move_to_device_pass(program, device)).module()
    for node in _graphs.nodes_of(module):
        _rename(node, renames)
    _graphs.recompile(module)
    return module


def _rename(node: torch.fx.Node, renames: Mapping[str, str]) -> None:
    op: Any = node.target
    first, is_renamed = 0, False
    if op is torch.ops.higher_order.with_effects:
        op, first = node.args[1], 2
    if getattr(op, "namespace", None) not in ("dist_c10d_graph", released.NAMESPACE):
        return
    for position, parameter in enumerate(compat.parameters_of(op), first):
        if parameter == "group" and node.args[position] in renames:
            node.update_arg(position, renames[str(node.args[position])])
            is_renamed = True
        # The new name may be that of a replica, on other ranks.
        if parameter == "members" and is_renamed and position < len(node.args):
            node.update_arg(position, None)


def _load_package(
    source: str | io.BytesIO,
    renames: Mapping[str, str],
    device: str | torch.device | None,
    model_name: str,
    create_groups: bool,
) -> Package:
    device = None if device is None else torch.device(device)
    index = -1 if device is None or device.index is None else device.index
    with _as_path(source) as path:
        loaded = Package(extension.Package(path, renames, index, model_name, create_groups))
    if device is not None and device.type != (built_for := loaded.metadata["AOTI_DEVICE_KEY"]):
        raise invalid(f"the package was compiled for {built_for}, not {device}")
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
