"""A shard's label. It is a buffer, so it goes wherever the values go: into scripts, graphs, files.

torch tells of each buffer and child that any module is given. That is how a shard is known when
torch's own functions load it, or wrap it in `DistributedDataParallel`.
"""

import json
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registry

from .._errors import wrong_shard
from .._torch_compat.sharding import is_script, script_tensors
from ..nn.cuts import Cut, Place
from ..nn.parts import bare_name, watch
from ..nn.tensor_parallel import watch_script

KEY = "dist_c10d_shard"
ORIGIN_BYTES = 8


def is_label(name: str) -> bool:
    return name.rpartition(".")[2] == KEY


class Label(NamedTuple):
    origin: int
    """Identifies the whole model's values, and is 0 where they are not known."""
    rank: int
    size: int
    cuts: dict[str, Cut]

    def tensor(self) -> Tensor:
        """Each rank's has another length, so even a script, with no hooks, loads only its own."""
        text = json.dumps([self.rank, self.size, self.cuts]) + " " * self.rank
        data = bytearray(self.origin.to_bytes(ORIGIN_BYTES, "little") + text.encode())
        return torch.frombuffer(data, dtype=torch.uint8).clone()

    @classmethod
    def read(cls, tensor: Tensor) -> "Label":
        data = bytes(tensor.to(torch.uint8).tolist())
        rank, size, cuts = json.loads(data[ORIGIN_BYTES:])
        cuts = {name: Cut.of_lists(*cut) for name, cut in cuts.items()}
        return cls(int.from_bytes(data[:ORIGIN_BYTES], "little"), rank, size, cuts)


def _on_buffer(module: nn.Module, name: str, buffer: Tensor) -> None:
    """An exported program's module gets its parameters before its buffers."""
    if name == KEY and "shard_state" not in vars(module):
        _watch_parameters(buffer, dict(module.named_parameters(remove_duplicate=False)))


def _on_child(parent: nn.Module, name: str, child: nn.Module) -> None:
    """A script that is loaded is given its children one by one."""
    if isinstance(parent, nn.parallel.DistributedDataParallel) and name == "module":
        _check_replicas(child, parent.process_group)
    elif not torch.compiler.is_compiling() and is_script(parent):
        watch_script(child)
        if KEY in (own := script_tensors(parent)):
            _watch_parameters(own[KEY], own | dict(child.named_parameters(name)))


def _watch_parameters(buffer: Tensor, parameters: dict[str, Any]) -> None:
    try:
        label = Label.read(buffer)
    except (ValueError, RuntimeError):  # A shard that has no values yet has none here either.
        return
    for name, parameter in parameters.items():
        if cut := label.cuts.get(bare_name(name)):
            watch(parameter, cut, Place(None, label.rank, label.size))


def _check_replicas(model: nn.Module, group: Any) -> None:
    """Before the wrapper has overwritten anything."""
    labels = [each for name, each in model.named_buffers() if is_label(name)]
    if not labels:
        return
    # A label's length tells its rank.
    ours = torch.tensor([len(label) for label in labels], device=labels[0].device)
    everyone = [torch.empty_like(ours) for _ in range(group.size())]
    torch.distributed.all_gather(everyone, ours, group)
    if not all(torch.equal(ours, theirs) for theirs in everyone):
        raise wrong_shard(
            "DistributedDataParallel spans ranks that hold different parts of the model, and would "
            "overwrite them with rank 0's. Pass a process_group of ranks that hold the same part"
        )


registry.register_module_buffer_registration_hook(_on_buffer)
registry.register_module_module_registration_hook(_on_child)
