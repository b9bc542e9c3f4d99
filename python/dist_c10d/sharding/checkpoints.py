"""Finds a model's tensors in a checkpoint, by the rules by which transformers does."""

import copy
import re
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.cuts import invalid
from .files import Files
from .tensors import cannot_split, like, parent_of

CHUNK_ELEMENTS = 1 << 21


def chunks_of(shape: torch.Size) -> list[slice]:
    """Runs of rows, few enough to be held twice."""
    rows = shape[0] if shape else 1
    step = max(CHUNK_ELEMENTS * rows // max(shape.numel(), 1), 1)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def is_pretrained(model: object) -> bool:
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def empty_model(folder: Path) -> nn.Module:
    """On the meta device, of the class and the dtype that the folder's config names."""
    import transformers

    if not (folder / "config.json").is_file():
        raise invalid(f"{folder} has no config.json, so pass a model, and this as `weights`")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    name = (config.architectures or ["AutoModel"])[0]
    if not hasattr(transformers, name):
        raise invalid(f"transformers has no {name!r}, so pass a model, and {folder} as `weights`")
    kind = getattr(transformers, name)
    with torch.device("meta"):
        model = (getattr(kind, "from_config", None) or kind._from_config)(config)
    for pattern, dtype in model._get_dtype_plan(model.dtype).items():  # Some layers need float32.
        for key, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern, key) and tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype)
    return model.eval()


class Checkpoint:
    """It changes the model that it is given, where the checkpoint and the config disagree."""

    def __init__(self, path: Path, model: Any) -> None:
        self.files, self.model = Files(path), model
        self._expected = model.state_dict(keep_vars=True)
        self._stored: dict[str, str] = {}
        """By the model's name, the file's."""
        self._converters: dict[str, tuple[str, Any]] = {}
        """For what is merged or split from stored tensors, with the first name that each makes."""
        self._converted: dict[str, Tensor] = {}
        if is_pretrained(model):
            unused = self._match_as_transformers_does()
            self._read_configs(path if path.is_dir() else path.parent)
        else:
            self._stored = {name: name for name in self.files.names if name in self._expected}
            unused = [name for name in self.files.names if name not in self._expected]
        self._untie()
        if unused:
            listed = ", ".join(unused[:8]) + (", ..." if unused[8:] else "")
            message = (
                f"{type(model).__name__} has no use for {len(unused)} tensors of {path}: {listed}"
            )
            warnings.warn(message, stacklevel=3)

    def holds(self, name: str) -> bool:
        return name in self._stored or name in self._converters

    def may_lack(self, name: str) -> bool:
        patterns = getattr(self.model, "_keys_to_ignore_on_load_missing", None) or []
        is_buffer = not isinstance(self._expected.get(name), nn.Parameter)
        return is_buffer and any(re.search(pattern, name) for pattern in patterns)

    def rows(self, name: str) -> Iterator[Tensor]:
        """The tensor, in its dtype in the model, in the chunks of `chunks_of`."""
        whole = self._expected[name]
        if name in self._converters and name not in self._converted:
            self._convert(*self._converters[name])
        converted = self._converted.pop(name, None)
        shape = self.files.shapes[self._stored[name]] if converted is None else [*converted.shape]
        if shape != [*whole.shape]:
            raise cannot_split(name, f"it is {[*whole.shape]}, but {shape} in {self.files.path}")
        for rows in chunks_of(whole.shape):
            if converted is None:
                yield self.files.read(self._stored[name], whole.dtype, rows)
            else:
                yield torch.atleast_1d(converted)[rows]

    def _convert(self, first: str, converter: Any) -> None:
        made = copy.deepcopy(converter, {id(self.files): self.files})
        made = made.convert(first, model=self.model, config=self.model.config)
        self._converted |= {k: v[0] if isinstance(v, list) else v for k, v in made.items()}

    def _match_as_transformers_does(self) -> list[str]:
        """Returns the stored names that the model neither has nor says that it ignores."""
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        model, expected, unused = self.model, self._expected, []
        mapping = get_model_conversion_mapping(model)
        renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        ignored = [r"rotary_emb\.inv_freq", r"position_ids$"]
        ignored += model._keys_to_ignore_on_load_unexpected or []
        for stored in sorted(self.files.names, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(
                stored, renamings, converters, model.base_model_prefix, expected
            )
            if name not in expected and stored in expected:
                name, pattern = stored, None
            if name not in expected:
                unused += [] if any(re.search(each, name) for each in ignored) else [stored]
            elif pattern is None:
                unused += [self._stored[name]] if name in self._stored else []
                self._stored[name] = stored
            else:
                if name not in self._converters:
                    converter = copy.deepcopy(by_pattern[pattern])
                    targets = converter.target_patterns
                    for target in targets:
                        self._converters[name.replace(targets[0], target)] = name, converter
                read = partial(self.files.read, stored, expected[name].dtype)
                self._converters[name][1].add_tensor(name, stored, pattern, read)
        return unused

    def _read_configs(self, folder: Path) -> None:
        from transformers import GenerationConfig

        if self.model.can_generate() and (folder / "generation_config.json").is_file():
            self.model.generation_config = GenerationConfig.from_pretrained(folder)
        vars(self.model.config).pop("quantization_config", None)  # The scales are applied.

    def _untie(self) -> None:
        """A head that is stored with values of its own is not tied, whatever the config says."""
        first_names: dict[Tensor, str] = {}
        for name, tensor in self._expected.items():
            if not self.holds(name) or (first := first_names.setdefault(tensor, name)) == name:
                continue
            owners = [self.model.get_submodule(parent_of(each)) for each in (first, name)]
            if not all(map(torch.equal, self.rows(first), self.rows(name))):
                if owners[0] is owners[1]:
                    raise cannot_split(
                        name, f'it is "{first}" too, but is stored with other values'
                    )
                setattr(owners[1], name.rpartition(".")[2], like(tensor, tensor.detach()))
                getattr(self.model, "all_tied_weights_keys", {}).pop(name, None)
