"""Finds a model's tensors in a checkpoint, by the rules by which transformers does."""

import copy
import re
import sys
import warnings
from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import invalid
from .files import Files
from .tensors import cannot_split, copy_with, like, parent_of


def _read_generation_config(model: Any, folder: Path) -> None:
    from transformers import GenerationConfig

    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)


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
    _read_generation_config(model, folder)
    return model.eval()


class Checkpoint:
    def __init__(self, path: Path, model: Any) -> None:
        self.files = Files(path)
        self.model = model = copy_with(model, lambda _, tensor: like(tensor, tensor.detach()))
        """A copy, which follows the checkpoint where that and the config disagree."""
        self._expected = model.state_dict(keep_vars=True)
        self._stored: dict[str, Any] = {}
        """By the model's name: the file's, or else a converter and the first name that it makes."""
        self._converted: dict[str, Any] = {}
        transformers = sys.modules.get("transformers.modeling_utils")
        if transformers and isinstance(model, transformers.PreTrainedModel):
            unused = self._match_as_transformers_does()
            self._read_configs(path if path.is_dir() else path.parent)
        else:
            self._stored = {name: name for name in self.files.names if name in self._expected}
            unused = [name for name in self.files.names if name not in self._expected]
        self._untie()
        if unused:
            listed = ", ".join(unused[:8]) + (", ..." if unused[8:] else "")
            what = f"{type(model).__name__} has no use for {len(unused)} tensors of {path}"
            warnings.warn(f"{what}: {listed}", stacklevel=3)

    def values(self, names: list[str], tensor: Tensor) -> Iterable[Tensor]:
        """Of one of the model's tensors, in runs of rows."""
        name = next((each for each in names if each in self._stored), names[0])
        if (stored := self._stored.get(name)) is None:
            optional = getattr(self.model, "_keys_to_ignore_on_load_missing", None) or []
            is_optional = any(re.search(pattern, name) for pattern in optional)
            if name in self._expected and (isinstance(tensor, nn.Parameter) or not is_optional):
                raise cannot_split(name, f"{self.files.path} does not hold it")
            return [self._initial_value(name) if tensor.is_meta else tensor.detach()]
        if isinstance(stored, str):
            shape, chunks = self.files.shapes[stored], self.files.chunks(stored, tensor.dtype)
        else:
            if name not in self._converted:
                converter, first = copy.deepcopy(stored, {id(self.files): self.files})
                config = self.model.config
                self._converted |= converter.convert(first, model=self.model, config=config)
            whole = self._converted.pop(name)
            chunks = whole[:1] if isinstance(whole, list) else [whole]
            shape = [*chunks[0].shape]
        if shape != [*tensor.shape]:
            raise cannot_split(name, f"it is {[*tensor.shape]}, but {shape} in {self.files.path}")
        return chunks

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
                unused += [str(self._stored[name])] if name in self._stored else []
                self._stored[name] = stored
            else:
                if name not in self._stored:
                    converter = copy.deepcopy(by_pattern[pattern])
                    for target in (targets := converter.target_patterns):
                        self._stored[name.replace(targets[0], target)] = converter, name
                read = partial(self.files.read, stored, expected[name].dtype)
                self._stored[name][0].add_tensor(name, stored, pattern, read)
        return unused

    def _read_configs(self, folder: Path) -> None:
        _read_generation_config(self.model, folder)
        vars(self.model.config).pop("quantization_config", None)  # The scales are applied.

    def _untie(self) -> None:
        """A head that is stored with values of its own is not tied, whatever the config says."""
        first_names: dict[Tensor, str] = {}
        for name, tensor in self._expected.items():
            if name not in self._stored or (first := first_names.setdefault(tensor, name)) == name:
                continue
            if not all(map(torch.equal, self.values([first], tensor), self.values([name], tensor))):
                owner = self.model.get_submodule(parent_of(name))
                if owner is self.model.get_submodule(parent_of(first)):
                    raise cannot_split(name, f'it is "{first}" too, but has other stored values')
                setattr(owner, name.rpartition(".")[2], like(tensor, tensor.detach()))
                getattr(self.model, "all_tied_weights_keys", {}).pop(name, None)

    @cached_property
    def _skeleton(self) -> nn.Module:
        return copy_with(self.model, lambda _, x: like(x, torch.empty_like(x, device="meta")))

    def _initial_value(self, name: str) -> Tensor:
        """Of a buffer that no checkpoint holds but transformers makes, like rotary frequencies."""
        *words, attribute = name.split(".")
        paths = (".".join(words[:count]) for count in range(len(words), -1, -1))
        layer, *_ = chain = [self._skeleton.get_submodule(path) for path in paths]
        for depth, module in enumerate(chain):  # It may be made along with any module around it.
            makers: Any = [each for each in chain[depth:] if hasattr(each, "_init_weights")]
            values = []
            for before in (0, 1) if makers else ():  # Both must be overwritten.
                blank = torch.full_like(getattr(layer, attribute), before, device="cpu")
                setattr(layer, attribute, blank)
                makers[0]._init_weights(module)
                values.append(getattr(layer, attribute))
            if values and torch.equal(*values):
                return values[0]
        raise cannot_split(name, "it is a buffer that checkpoints leave out, so cannot be meta")
