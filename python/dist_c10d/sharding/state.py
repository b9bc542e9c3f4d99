"""What a shard knows of itself, and the checks that it makes when it is called or loaded."""

import contextlib
import json
import re
import threading
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._torch_compat.dynamo import run_while_tracing
from ..nn.cuts import Cut, Place, invalid, wrong_shard
from ..nn.parts import Part, Parts
from . import layers, randomness
from .plans import Plan, digest
from .scripting import DRAWS, scriptable

KEY = "dist_c10d_shard"
"""In a `state_dict`: 8 bytes that tell which model the values came from, and then JSON."""

_thread = threading.local()
_checked_wrappers: WeakSet[nn.Module] = WeakSet()


def read_label(label: Tensor) -> dict[str, Any]:
    data = bytes(label.to(torch.uint8).tolist())
    return {**json.loads(data[8:]), "origin": int.from_bytes(data[:8], "little")}


class ShardState:
    """`origin` identifies the whole model's values, and is 0 where they are not known."""

    def __init__(self, shard: nn.Module, plan: Plan, place: Place, origin: int) -> None:
        self.cuts, self.layout, self.origin = plan.cuts, plan.identity, origin
        self.styles = digest(sorted(plan.items()))
        self.draws = plan.draws
        self.has_split_heads = any(split.has_heads for split in plan.splits)
        self.place = place._replace(shard_set=digest(self.layout, self.styles, origin))
        self.group = self.place.handle()
        self._seen_buffer = 0, 0
        layers.apply(shard, plan.splits, self.place, self.group)
        layers.replace_dropouts(shard, plan.dropouts, place.rank, self.group)
        if self.draws.in_training:
            randomness.part_ways_in_regions(shard, plan.splits, place.rank)
        vars(shard).update(shard_state=self, __prepare_scriptable__=partial(scriptable, shard))
        # DistributedDataParallel overwrites buffers along with the weights, which gives it away.
        device = next(shard.parameters(), torch.empty(0)).device
        shard.register_buffer("shard_rank", torch.tensor(place.rank, device=device), False)
        shard.register_state_dict_post_hook(partial(self._label))
        shard.register_load_state_dict_pre_hook(self._before_loading)
        self.guard(shard)

    def guard(self, module: nn.Module) -> None:
        """For each module by which a user may enter the shard."""
        module.register_forward_pre_hook(self._before_call, with_kwargs=True)
        if any(self.draws):
            module.register_forward_hook(_after_call, always_call=True)

    def together(self, module: nn.Module) -> contextlib.AbstractContextManager[None]:
        return randomness.together(self.group, self.place.rank, next(module.parameters()).device)

    def _before_call(self, module: nn.Module, _args: object, kwargs: dict[str, Any]) -> None:
        _check_data_parallel()
        is_compiling = torch.compiler.is_compiling()
        if not is_compiling and not torch.jit.is_tracing():
            self._check_tensors(module)
        asked = kwargs.get("output_attentions")
        if asked is None:
            asked = getattr(getattr(module, "config", None), "output_attentions", False)
        if asked and self.has_split_heads:
            raise invalid(
                "output_attentions would give only this rank's heads. Use the whole model, or a "
                'plan in which attention is "colwise_gather_output" and "rowwise_split_input"'
            )
        draws = self.draws.in_training if module.training else self.draws.in_eval
        if draws and (torch.compiler.is_exporting() or torch.jit.is_tracing()):
            raise invalid(DRAWS)
        if module.training and self.draws.apart:
            raise invalid(
                "in training, this model draws random numbers for whole features among split ones, "
                "so its ranks would drift apart. Use nn.Dropout for that, or call eval()"
            )
        if draws and is_compiling:
            torch.compiler.disable(self._join)(module)
        elif draws or (self.draws.unknown and module.training and not is_compiling):
            self._join(module)

    def _join(self, module: nn.Module) -> None:
        _leave(module)  # An interrupt may have ended the last call.
        if not getattr(_thread, "call", None):
            stack = contextlib.ExitStack()
            stack.enter_context(self.together(module))
            _thread.call = module, stack

    def _check_tensors(self, shard: nn.Module) -> None:
        """Whatever overwrites or replaces a module's tensors does so to this buffer too."""
        buffer = shard._buffers.get("shard_rank")
        if buffer is None or buffer.is_meta or buffer.is_inference():
            return
        # Reading it would wait for a GPU.
        if (seen := (id(buffer), buffer._version)) != self._seen_buffer:
            if buffer._version and int(buffer) != self.place.rank:
                raise wrong_shard(_OVERWRITTEN)
            self._seen_buffer = seen
            for parts in _parts_of(shard):
                parts.watch()

    def _label(self, _module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        if any(isinstance(value, nn.Parameter) for value in state.values()):
            return  # Tracing and exporting ask for the parameters, and expect nothing else.
        rank, size = self.place.rank, self.place.size
        facts = {"rank": rank, "size": size, "layout": self.layout, "cuts": self.cuts}
        data = bytearray(self.origin.to_bytes(8, "little") + json.dumps(facts).encode())
        # torch.distributed.checkpoint keeps the origin alone, which holds for any size.
        label = Part.of(torch.frombuffer(data, dtype=torch.uint8).clone(), Cut(0, (((0, 8),),)), 0)
        state[prefix + KEY] = label

    def _before_loading(
        self, shard: nn.Module, state: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        rank, size = self.place.rank, self.place.size
        # Release 0.2.0 saved a parameter whose gradient is summed under its parametrized name.
        own = {prefix + name for name, _ in shard.named_parameters(remove_duplicate=False)}
        for name in state.keys() - own:
            if (bare := re.sub(r"parametrizations\.(\w+)\.original$", r"\1", name)) in own:
                state[bare] = state.pop(name)
        if (label := state.pop(prefix + KEY, None)) is not None:
            facts = read_label(label)
            if (facts["rank"], facts["size"]) != (rank, size):
                raise wrong_shard(
                    f"this state_dict is that of rank {facts['rank']} of {facts['size']}, but the "
                    f"shard is rank {rank} of {size}. Save one on each rank, or use dist.merge"
                )
            if facts["layout"] != self.layout:
                raise wrong_shard("this state_dict was split by another plan. Use dist.merge")
            self._set_origin(shard, facts["origin"])
        elif all(prefix + name in state for name in self.cuts if prefix + name in own):
            self._set_origin(shard, 0)
        else:
            return
        shard.shard_rank = torch.tensor(rank, device=shard.get_buffer("shard_rank").device)

    def _set_origin(self, shard: nn.Module, origin: int) -> None:
        old, self.origin = self.group, origin
        self.place = self.place._replace(shard_set=digest(self.layout, self.styles, origin))
        self.group = self.place.handle()
        for module in shard.modules():
            vars(module).update({k: self.group for k, v in vars(module).items() if v is old})
        for parts in _parts_of(shard):
            parts.place = self.place


def _parts_of(shard: nn.Module) -> list[Parts]:
    hooks = (hook for module in shard.modules() for hook in module._state_dict_hooks.values())
    return [hook for hook in hooks if isinstance(hook, Parts)]


_OVERWRITTEN = (
    "DistributedDataParallel spans ranks that hold different parts of the model, and overwrites "
    "them with rank 0's. Shard again, and pass a process_group of ranks that hold the same part"
)


def _leave(module: nn.Module) -> None:
    call = getattr(_thread, "call", None)
    if call and call[0] is module:
        _thread.call = None
        call[1].close()


def _after_call(module: nn.Module, *_: object) -> None:
    if not torch.compiler.is_compiling():
        _leave(module)


@run_while_tracing
def _check_data_parallel() -> bool:
    wrapper: Any = DistributedDataParallel._get_active_ddp_module()
    if wrapper is not None and wrapper not in _checked_wrappers:
        shards = [each for each in wrapper.modules() if "shard_state" in vars(each)]
        ranks = [shard.shard_state.place.rank for shard in shards]
        ours = torch.tensor(ranks or [0], device=wrapper.device)
        everyone = [torch.empty_like(ours) for _ in range(wrapper.process_group.size())]
        torch.distributed.all_gather(everyone, ours, wrapper.process_group)
        if not all(torch.equal(ours, theirs) for theirs in everyone):
            raise wrong_shard(_OVERWRITTEN)
        _checked_wrappers.add(wrapper)
    return True
