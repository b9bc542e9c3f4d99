"""Keeps the ranks' random numbers equal on whole features, and independent on split ones."""

import contextlib
import os
import secrets
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor, nn
from torch.utils.hooks import RemovableHandle

from .. import functional
from .._classes import ProcessGroup
from .._torch_compat.sharding import DispatchMode
from ..nn.cuts import Cut
from .splits import Split, styles_of
from .styles import COLUMNS, EXPERTS

CPU = torch.device("cpu")

_this_import = secrets.randbits(62)
_lock = threading.RLock()
_thread = threading.local()


class Draws(NamedTuple):
    """Where and when a model draws random numbers."""

    dropouts: Mapping[str, Cut | None] = {}
    """The modules that can make their own masks, with the ranks' shares if features are split."""
    in_eval: bool = False
    """Whether it draws anywhere else, in this mode."""
    in_training: bool = False
    unknown: bool = False
    """It could not be run."""
    apart: bool = False
    """In training, it draws for whole features where each rank has a stream of its own."""

    def apply(
        self, model: nn.Module, splits: Sequence[Split], rank: int, group: ProcessGroup
    ) -> list[RemovableHandle]:
        """Each rank has a stream of its own from a region's first layer to its last."""
        for name, share in self.dropouts.items():
            dropout: Any = model.get_submodule(name)
            dropout.__class__, dropout.group = ShardDropout, group
            dropout.part = (*share.runs[rank][0], share.whole) if share else (0, 0, 0)
        regions = [split for split in splits if split.share and self.in_training]
        firsts = [name for name, style in styles_of(regions).items() if style in (COLUMNS, EXPERTS)]
        enter, leave = partial(_switch, rank, True), partial(_switch, rank, False)
        hooks = [model.get_submodule(name).register_forward_pre_hook(enter) for name in firsts]
        return hooks + [model.get_submodule(r.name).register_forward_hook(leave) for r in regions]


class ShardDropout(nn.Dropout):
    """On whole features, all ranks use rank 0's mask. On split ones, each uses its part of one."""

    group: ProcessGroup
    part: tuple[int, int, int]

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        start, stop, whole = self.part
        if whole == 0:
            kept = torch.rand(input.shape, device=input.device) >= self.p
            kept = functional.broadcast(kept, group=self.group, group_src=0)
        else:
            # Every rank draws as many numbers, so generators that were in step stay so.
            rows = (input.numel() + stop - start - 1) // (stop - start)
            draws = torch.rand([rows, whole], device=input.device)[:, start:stop]
            kept = (draws >= self.p).flatten()[: input.numel()].view(input.shape)
        scaled = kept.to(input.dtype) * (1 / (1 - self.p) if self.p < 1 else 0.0)
        return input.mul_(scaled) if self.inplace else input * scaled


def _default_generators(device: torch.device) -> list[Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[device.index]]


def _set_states(generators: Sequence[Generator], states: Sequence[Tensor]) -> None:
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)


class PrivateGenerators(DispatchMode):
    """Gives one thread generators of its own, since torch's belong to the whole process."""

    def __init__(self, device: torch.device = CPU) -> None:
        super().__init__()
        self.defaults = _default_generators(device)
        self.generators = [Generator(each.device) for each in self.defaults]

    def __enter__(self) -> Any:
        _thread.generators = self.generators
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        _thread.generators = None
        super().__exit__(*exception)

    @property
    def were_used(self) -> bool:
        return not torch.equal(self.generators[0].get_state(), Generator().get_state())

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **(kwargs or {}))
        with _lock:
            before = [each.get_state() for each in self.defaults]
            _set_states(self.defaults, [each.get_state() for each in self.generators])
            try:
                return op(*args, **(kwargs or {}))
            finally:
                _set_states(self.generators, [each.get_state() for each in self.defaults])
                _set_states(self.defaults, before)


@contextlib.contextmanager
def together(group: ProcessGroup, rank: int, device: torch.device) -> Iterator[None]:
    """All ranks draw what rank 0 would. One that had another state gets it back afterwards."""
    if getattr(_thread, "generators", None):
        yield
        return
    defaults = _default_generators(device)
    with _lock:
        own = [each.get_state() for each in defaults]
    process = torch.tensor([_this_import + os.getpid()], device="cpu").view(torch.uint8)
    ours = torch.cat([process, *own])
    everyone = functional.all_gather(ours[None].to(device), 0, group).cpu()
    processes, *states = everyone.split([len(process), *map(len, own)], 1)
    has_company = (processes == process).all(1).sum() > 1  # As under run_local.
    mode = PrivateGenerators(device) if has_company else contextlib.nullcontext()
    _thread.generators = generators = getattr(mode, "generators", defaults)
    _set_states(generators, [state[0].clone() for state in states])
    try:
        with mode:
            yield
    finally:
        _thread.generators = None
        with _lock:
            if has_company and rank == 0:
                _set_states(defaults, [each.get_state() for each in generators])
            elif not has_company and not torch.equal(everyone[0, 8:], ours[8:]):
                _set_states(defaults, own)


def _own_seed(base: int, rank: int) -> int:
    """The CPU's generator uses the low half. The high half remembers the common seed."""
    return base << 32 | (base + (rank + 1) * 0x9E3779B9) % 2**32


def _switch(rank: int, to_own: bool, layer: nn.Module, *_hook_arguments: object) -> None:
    if not layer.training:
        return
    if torch.compiler.is_compiling():
        torch.compiler.disable(_switch)(rank, to_own, layer)
        return
    # All that this knows is in the generator's state, so a checkpoint can replay it.
    device = next(layer.parameters()).device
    generators = getattr(_thread, "generators", None) or _default_generators(device)
    seed = generators[0].initial_seed()
    if to_own != (seed == _own_seed(seed >> 32, rank)):
        draw = torch.Generator().set_state(generators[0].get_state())
        base = int(torch.randint(1 << 31, (), generator=draw, device="cpu"))
        for generator in generators:
            generator.manual_seed(_own_seed(base, rank) if to_own else seed >> 32)
