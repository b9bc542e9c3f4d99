"""What a shard knows of itself, and the checks that it makes when it is called or loaded."""

import contextlib
import threading
from functools import partial
from typing import Any

import torch
from torch import nn

from .._errors import invalid, wrong_shard
from ..nn.cuts import Cut, Place
from ..nn.parts import Part, bare_name
from . import layers, randomness
from .labels import KEY, ORIGIN_BYTES, Label
from .plans import Plan
from .scripting import DRAWS, scriptable
from .tensors import digest

_thread = threading.local()


class ShardState:
    def __init__(self, shard: nn.Module, plan: Plan, place: Place, origin: int) -> None:
        self.label = Label(origin, place.rank, place.size, dict(sorted(plan.cuts.items())))
        self.styles, self.draws = sorted(plan.items()), plan.draws
        self.has_split_heads = any(split.has_heads for split in plan.splits)
        self._take(place)
        self.parts = layers.apply(shard, plan.splits, self.place, self.group)
        self.hooks = self.draws.apply(shard, plan.splits, place.rank, self.group)
        """Those that a script must do without."""
        vars(shard).update(shard_state=self, __prepare_scriptable__=partial(scriptable, shard))
        shard.register_state_dict_post_hook(partial(self._after_saving))
        shard.register_load_state_dict_pre_hook(self._before_loading)
        shard.register_load_state_dict_post_hook(self.refresh)
        self.guard(shard)
        self.refresh(shard)

    def refresh(self, shard: nn.Module, *_hook_arguments: object) -> None:
        """For when its tensors may have been replaced, or emptied."""
        device = next((each.device for each in shard.parameters() if not each.is_meta), "cpu")
        shard.register_buffer(KEY, self.label.tensor().to(device))
        self._watch_parts(shard.get_buffer(KEY))

    def _watch_parts(self, label: object) -> None:
        self._watched = id(label)
        for layer, parts in self.parts.items():
            parts.place = self.place
            parts.watch(layer)

    def guard(self, module: nn.Module) -> None:
        """For each module by which a user may enter the shard."""
        self.hooks.append(module.register_forward_pre_hook(self._before_call, with_kwargs=True))
        if self.draws.in_eval or self.draws.in_training or self.draws.unknown:
            self.hooks.append(module.register_forward_hook(_leave, always_call=True))

    def together(self, module: nn.Module) -> contextlib.AbstractContextManager[None]:
        return randomness.together(self.group, self.place.rank, next(module.parameters()).device)

    def _before_call(self, module: nn.Module, _args: object, kwargs: dict[str, Any]) -> None:
        is_compiling, is_tracing = torch.compiler.is_compiling(), torch.jit.is_tracing()
        label = None if is_compiling or is_tracing else getattr(module, KEY, None)
        # Whatever replaces a module's parameters does so to its buffers too.
        if label is not None and id(label) != self._watched:
            self._watch_parts(label)
        asked = kwargs.get("output_attentions")
        if asked is None:
            asked = getattr(getattr(module, "config", None), "output_attentions", False)
        if asked and self.has_split_heads:
            raise invalid(
                "output_attentions would give only this rank's heads. Use the whole model, or a "
                'plan in which attention is "colwise_gather_output" and "rowwise_split_input"'
            )
        draws = self.draws.in_training if module.training else self.draws.in_eval
        if draws and (torch.compiler.is_exporting() or is_tracing):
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

    def _after_saving(self, _shard: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        # Tracing and exporting ask for the tensors themselves.
        if not any(isinstance(value, nn.Parameter) for value in state.values()):
            # torch.distributed.checkpoint keeps the origin alone, which holds for any size.
            state[prefix + KEY] = Part.of(self.label.tensor(), Cut.of_sizes(0, [ORIGIN_BYTES]), 0)

    def _before_loading(
        self, shard: nn.Module, state: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        # Release 0.2.0 saved a parameter whose gradient is summed under its parametrized name.
        own = {prefix + name for name, _ in shard.named_parameters(remove_duplicate=False)}
        for name in state.keys() - own:
            if bare_name(name) in own:
                state[bare_name(name)] = state.pop(name)
        ours = self.label
        if prefix + KEY in state:
            theirs = Label.read(state[prefix + KEY])
            if (theirs.rank, theirs.size) != (ours.rank, ours.size):
                raise wrong_shard(
                    f"this state_dict is that of rank {theirs.rank} of {theirs.size}, but the "
                    f"shard is rank {ours.rank} of {ours.size}. Save one on each rank, or use "
                    "dist.merge"
                )
            if theirs.cuts != ours.cuts:
                raise wrong_shard("this state_dict was split by another plan. Use dist.merge")
            self._set_origin(shard, theirs.origin)
        elif own & {prefix + name for name in ours.cuts} <= state.keys():
            self._set_origin(shard, 0)
        state[prefix + KEY] = self.label.tensor()

    def _take(self, place: Place) -> None:
        shard_set = digest(self.styles, self.label.cuts, self.label.origin)
        self.place = place._replace(shard_set=shard_set)
        self.group = self.place.handle()

    def _set_origin(self, shard: nn.Module, origin: int) -> None:
        self.label, old = self.label._replace(origin=origin), self.group
        self._take(self.place)
        for module in shard.modules():
            vars(module).update({k: self.group for k, v in vars(module).items() if v is old})


def _leave(module: nn.Module, *_hook_arguments: object) -> None:
    call = None if torch.compiler.is_compiling() else getattr(_thread, "call", None)
    if call and call[0] is module:
        _thread.call = None
        call[1].close()
