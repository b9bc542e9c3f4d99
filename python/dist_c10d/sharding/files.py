"""Safetensors files, read a few rows at a time, with the scales of quantised weights applied."""

import json
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._errors import invalid
from .tensors import cannot_split, parent_of

CHUNK_ELEMENTS = 1 << 21
INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
SCALES = ("_scale_inv", "_scale")
SCALED_FORMATS = ("fp8", "fbgemm_fp8", "float-quantized", "int-quantized", "naive-quantized")
_OTHER_FORMATS = re.compile(
    r"(\.(qweight|qzeros|g_idx|SCB|absmax|quant_map|W_q)|weight_(packed|zero_point|scale_2)"
    r"|_proj_(blocks|scales))$"
)


def locate(source: str | os.PathLike[str], with_weights: bool = True) -> Path:
    """A file or a folder, which is downloaded if `source` names a model on the Hugging Face Hub."""
    path = Path(source).expanduser()
    is_name = isinstance(source, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source)
    if path.exists() or not is_name or path.suffix == ".safetensors":
        return path
    import huggingface_hub

    try:
        download = huggingface_hub.snapshot_download
        wanted = ["config.json", "generation_config.json", *[INDEX, SINGLE] * with_weights]
        path = Path(download(str(source), allow_patterns=wanted))
        if with_weights:
            download(
                str(source),
                allow_patterns=[str(each.relative_to(path)) for each in _files_of(path)],
            )
    except Exception as error:
        reason = f'"{source}" is no file or folder, and could not be downloaded: {error}'
        raise invalid(reason) from error
    return path


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise invalid(f"{path} cannot be read as JSON: {error}") from None


def _open(path: Path) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(path, framework="pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise invalid(f"{path} cannot be read as safetensors: {error}") from None


def _files_of(path: Path) -> list[Path]:
    """As in transformers, the single file comes before the index, and either rules out others."""
    if not path.is_dir():
        return [path]
    if (path / SINGLE).exists():
        return [path / SINGLE]
    if listed := _read_json(path / INDEX).get("weight_map"):
        return [path / name for name in sorted({*listed.values()})]
    if found := sorted(path.glob("[!.]*.safetensors")):
        return found
    raise invalid(f"{path} holds no .safetensors file")


class Files:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.shapes: dict[str, list[int]] = {}
        self._paths: dict[str, Path] = {}
        for each in _files_of(path):
            file = _open(each)
            if twice := self._paths.keys() & file.keys():
                raise invalid(f'{each} is not the only file in its folder with "{min(twice)}"')
            for name in file.keys():  # noqa: SIM118 - it is no mapping
                self._paths[name], self.shapes[name] = each, file.get_slice(name).get_shape()
        config = _read_json((path if path.is_dir() else path.parent) / "config.json")
        self._quantisation = config.get("quantization_config") or {}
        method = self._quantisation.get("quant_method", "unknown" if self._quantisation else "fp8")
        if method == "compressed-tensors":
            method = self._quantisation.get("format")
        sign = next(filter(_OTHER_FORMATS.search, self.shapes), None)
        if sign or method not in SCALED_FORMATS:
            raise invalid(
                f'{path} is quantised ("{sign or method}") in a form that cannot be split. Only '
                "int8 and float8 weights with scales can. Use a checkpoint that is not quantised"
            )
        self._scales = {
            name: name + suffix
            for name in self.shapes
            for suffix in SCALES
            if name + suffix in self.shapes and self._read(name, slice(0)).element_size() == 1
        }
        scales = {*self._scales.values()}
        self.names = [name for name in self.shapes if name not in scales]

    def _read(self, name: str, rows: slice = slice(None)) -> Tensor:
        # The file is mapped, and the pages that were read stay resident until it is closed.
        whole = _open(self._paths[name]).get_tensor(name)
        return whole[rows] if whole.dim() else whole

    def chunks(self, name: str, dtype: torch.dtype) -> Iterable[Tensor]:
        """Runs of rows, few enough to be held twice."""
        rows, *rest = self.shapes[name] or [1]
        step = max(CHUNK_ELEMENTS // max(math.prod(rest), 1), 1)
        return (self.read(name, dtype, slice(row, row + step)) for row in range(0, rows, step))

    def read(self, name: str, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        values = self._read(name, rows)
        if name in self._scales:
            values = values.float() * self._scale_of(name, rows)
        elif dtype.is_floating_point and self._lacks_a_scale(name, values.dtype):
            reason = f'it is stored as {values.dtype}, and has no scale named "{name}_scale"'
            raise cannot_split(name, reason)
        return values.to(dtype)

    def _lacks_a_scale(self, name: str, stored: torch.dtype) -> bool:
        """Float8 may be a plain cast, unless its layer has a scale under some other name."""
        if not stored.is_floating_point or stored.itemsize > 1:
            return stored in (torch.int8, torch.uint8, torch.int32)
        beside = (each for each in self.names if parent_of(each) == parent_of(name))
        return any("scale" in each.rpartition(".")[2] for each in beside)

    def _scale_of(self, name: str, rows: slice) -> Tensor:
        """There is one for the tensor, for each row, or for each block."""
        shape, scale = self.shapes[name], self._read(self._scales[name])
        if not scale.is_floating_point() or scale.dim() > len(shape):
            raise cannot_split(self._scales[name], "it is not a scale that can be applied")
        scale = scale.float().reshape(*scale.shape, *[1] * (len(shape) - scale.dim()))
        groups = self._quantisation.get("config_groups", {}).values()
        stated = [self._quantisation.get("weight_block_size")]
        stated += [(group.get("weights") or {}).get("block_structure") for group in groups]
        blocks = [*[0] * len(shape), *next(filter(None, stated), [])][-len(shape) :]
        for dim, (length, count, block) in enumerate(zip(shape, scale.shape, blocks, strict=True)):
            if not block or -(-length // block) != count:
                block = length // count
                if length % count:
                    raise cannot_split(name, "its config.json does not give the size of its blocks")
            places = torch.arange(length, device="cpu")[rows if dim == 0 else slice(None)]
            scale = scale.index_select(dim, places // block) if count > 1 else scale
        return scale
