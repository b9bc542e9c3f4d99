"""Writes a shard set's folder. docs/saved-files.md has the format."""

import json
import os
import secrets
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import jit
from .._errors import invalid
from .._native import extension
from .._torch_compat import torchscript
from ..saving import package, package_inputs, state
from . import one_file

MANIFEST = "manifest.json"
FORMAT = 1


class _Described(NamedTuple):
    groups: list[list[str]]
    has_state: bool
    device: str
    methods: list[one_file.Method]


def _describe_script(path: Path) -> _Described:
    loaded: list[Any] = []
    groups = extension.states_in(str(path), lambda: loaded.append(jit.load(path)))
    [module] = loaded
    device = "cuda" if any(x.is_cuda for x in module.state_dict().values()) else "cpu"
    methods = [one_file.of_script(method.schema) for method in torchscript.methods_of(module)]
    return _Described(groups, state.is_kept_by_script(module), device, [m for m in methods if m])


def _describe_package(path: Path) -> _Described:
    groups = extension.states_in(str(path), lambda: None)
    with zipfile.ZipFile(path) as archive:
        records = [name for name in archive.namelist() if name.endswith("wrapper_metadata.json")]
        if len(records) != 1:
            raise invalid(f"{path.name} is no package of one model; dist_c10d.package makes one")
        metadata = json.loads(archive.read(records[0]))
    has_state = json.loads(metadata.get(package_inputs.HAS_STATE, "true"))
    methods = [one_file.of_package(metadata)] if package_inputs.OUTPUTS in metadata else []
    return _Described(groups, has_state, metadata["AOTI_DEVICE_KEY"], methods)


def _save(shard: Any, stem: Path, inputs: tuple[Any, ...] | None, options: dict[str, Any]) -> Path:
    if isinstance(shard, (str, os.PathLike)):
        source = Path(shard).expanduser()
        if source.suffix not in (".pt", ".pt2"):
            raise invalid(f"a shard's file is a .pt or a .pt2, not {source.name!r}")
        return Path(shutil.copyfile(source, stem.with_suffix(source.suffix)))
    is_compiled = inputs is not None or options or isinstance(shard, torch.export.ExportedProgram)
    if is_compiled and not isinstance(shard, torch.jit.ScriptModule):
        return Path(package(shard, inputs, stem.with_suffix(".pt2"), **options))
    jit.save(jit.script(shard), stem.with_suffix(".pt"))
    return stem.with_suffix(".pt")


def save_sharded(
    shards: Iterable[Any],
    folder: str | os.PathLike[str],
    example_inputs: tuple[Any, ...] | None = None,
    *,
    metadata: Mapping[str, str] | None = None,
    has_state: bool | None = None,
    **options: Any,
) -> None:
    """Writes a file for each shard, in the order of their ranks, a manifest, and model.pt.

    A shard is a module, a script, an exported program, or the path of a saved one. A module is
    scripted or, with `example_inputs` or other `options` of `package`, compiled. `has_state` says
    whether calls change the shards, and by default their graphs do.
    """
    target = Path(folder).expanduser().absolute()
    target.mkdir(parents=True, exist_ok=True)
    # A failure leaves the set that was there, whose files may also be among the shards.
    with tempfile.TemporaryDirectory(dir=target, prefix=".unfinished-") as scratch:
        draft, files, parts = Path(scratch), [], []
        for rank, shard in enumerate(shards):
            files.append(path := _save(shard, draft / f"shard{rank}", example_inputs, options))
            parts.append((_describe_script if path.suffix == ".pt" else _describe_package)(path))
        if len({(file.suffix, part.device) for file, part in zip(files, parts, strict=True)}) != 1:
            raise invalid("a set needs one or more shards, all of one kind and for one device")
        manifest = {
            "format": FORMAT,
            "id": secrets.randbits(52) + 1,
            "has_state": any(part.has_state for part in parts) if has_state is None else has_state,
            "device": parts[0].device,
            "metadata": {key: str(value) for key, value in (metadata or {}).items()},
            "shards": [
                {"file": file.name, "groups": sorted(set(map(tuple, part.groups)))}
                for file, part in zip(files, parts, strict=True)
            ],
        }
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
        if torchscript.IS_AVAILABLE:
            files.append(draft / one_file.NAME)
            one_file.save(parts[0].methods, manifest["id"], target, files[-1])
        (target / MANIFEST).unlink(missing_ok=True)
        for file in [*files, draft / MANIFEST]:
            file.replace(target / file.name)
