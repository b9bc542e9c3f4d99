"""Runs the shards of all ranks beside the whole model, and compares what they compute.

They have sketches for weights, and the very layers and collectives of a real shard. The output of
each split is compared, and so are the model's outputs, a step from its cache, and all gradients.
"""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import DistError

from .._torch_compat.export import pytree
from ..local import run_local
from ..nn.cuts import Place
from . import layers
from .examples import Example
from .randomness import Draws, PrivateGenerators
from .sketch import Leaves, noise, set_training, sketched
from .splits import Split, cuts_of
from .tensors import is_within, parent_of, python_modules, tensors_in
from .trace import Trace

TOLERANCE = 2e-4


class Disproved(Exception):
    def __init__(self, split: Split, reason: str) -> None:
        super().__init__(reason)
        self.split = split


class Proof:
    def __init__(self, trace: Trace, splits: Sequence[Split], size: int) -> None:
        self.trace, self.splits, self.size = trace, splits, size
        self._whole: _Run | None = None

    def twin(self, place: Place | None) -> tuple[nn.Module, Leaves]:
        if place is None:
            return sketched(self.trace.model, {})
        twin, leaves = sketched(self.trace.model, cuts_of(self.splits), place.rank)
        layers.apply(twin, self.splits, place, place.handle())
        return twin, leaves

    def fault(self) -> Disproved | None:
        if not self.splits or not self.trace.examples:
            return None
        whole = self._whole = self._whole or _Run(self).go()
        faults: list[tuple[bool, int, Disproved]] = []

        def run(rank: int) -> None:
            try:
                _Run(self, whole, Place("world", rank, self.size)).go()
            except Disproved as fault:
                # Once one rank has failed, the others do in their next call.
                faults.append((isinstance(fault.__cause__, DistError), rank, fault))
                raise

        try:
            run_local(run, self.size)
        except (Disproved, DistError):
            if not faults:
                raise
        return min(faults)[-1] if faults else None

    def draws(self) -> Draws:
        trace = self.trace
        found = {name: (each.share, n) for each in self.splits for name, n in each.dropouts.items()}
        # One that may act on both split and whole features is like any other draw.
        loose = trace.training_dropouts | {k for k, (_, n) in found.items() if n < trace.calls[k]}
        names = [k for k, v in trace.modules.items() if type(v) is nn.Dropout and k not in loose]
        draws = Draws(
            {name: found[name][0] if name in found else None for name in names},
            in_eval=trace.draws_in_eval,
            in_training=trace.draws_in_training or bool(loose),
            unknown=all(example.path for example in trace.examples),
        )

        def train(rank: int) -> list[Tensor]:
            place = Place("world", rank, self.size)
            twin = self.twin(place)[0].train()
            draws.apply(twin, self.splits, rank, place.handle())
            with PrivateGenerators(), torch.no_grad():
                return [*tensors_in([example.run(twin) for example in trace.examples])]

        if draws.in_training:  # The ranks can then only be compared with each other.
            with contextlib.suppress(Exception):  # Examples that do not suit training tell nothing.
                first, *others = run_local(train, self.size)
                return draws._replace(apart=not all(all(map(_is_close, y, first)) for y in others))
        return draws


class _Run:
    """One pass over the examples, by the whole model or, given its run, by one rank."""

    def __init__(self, proof: Proof, whole: "_Run | None" = None, place: Place | None = None):
        self.proof, self.whole, self.place = proof, whole, place
        self.twin, self.leaves = proof.twin(place)
        self.values: dict[object, list[Tensor]] = {}
        """By step. One that the whole model cannot take is missing, and is not asked of a shard."""
        self.has_gradients: bool = whole.has_gradients if whole else True
        self.order: dict[str, int] = {}
        self._open = [proof.splits[0]]
        """The last is blamed for a fault."""
        modules, repeats = python_modules(self.twin), Counter[object]()
        blocks: dict[str, bool] = defaultdict(bool)
        for split in proof.splits:
            repeats[split.kind] += 1
            # Gradients through more blocks of one kind would take memory, and tell nothing new.
            has_gradient = repeats[split.kind] < 3
            modules[split.name].register_forward_hook(partial(self._leave, split, has_gradient))
            if numbered := re.match(r"(.*\.)?\d+(?=\.|$)", split.name):
                blocks[numbered[0]] |= has_gradient
            for name in {split.block, *split.styles} & modules.keys():
                modules[name].register_forward_pre_hook(partial(self._enter, split), prepend=True)
        # The parts of such a block that stay whole would otherwise keep its graph alive.
        for name in (name for name, has_gradient in blocks.items() if not has_gradient):
            modules[name].register_forward_hook(
                lambda _block, _args, y: pytree.tree_map_only(Tensor, Tensor.detach, y)
            )
        for name in () if whole else modules:
            modules[name].register_forward_pre_hook(partial(self._note, name))

    def go(self) -> "_Run":
        trace = self.proof.trace
        with PrivateGenerators() if trace.draws_in_eval else contextlib.nullcontext():
            for number, example in enumerate(trace.examples):
                self._step((number, "eval"), partial(self._differentiate, example, False))
                self._step((number, "decode"), partial(self._decode, example))
                if not trace.draws_in_training:
                    self._step((number, "training"), partial(self._differentiate, example, True))
        if self.whole and self.place and self.has_gradients:
            self._compare_gradients(self.whole, self.place.rank)
        return self

    def _step(self, key: object, step: Callable[[], None]) -> None:
        if self.whole and key not in self.whole.values:
            return
        self._values = values = self.whole.values[key][::-1] if self.whole else []
        """The whole model adds to them, and a shard takes them off."""
        self._outputs: list[Tensor] | None = []
        try:
            step()
            self.values[key] = values
        except Disproved:
            raise
        except Exception as error:
            if self.whole:
                what = f"{type(error).__name__}: {error}".partition("\n")[0]
                raise Disproved(self._open[-1], f"it raises {what}") from error

    def _differentiate(self, example: Example, is_training: bool) -> None:
        self._compare(example.run(set_training(self.twin, is_training), self.leaves))
        outputs, self._outputs = self._outputs, None  # A checkpoint runs some layers again.
        try:
            if outputs and self.has_gradients:
                weights = [noise(i, *y.shape).to(y.dtype) for i, y in enumerate(outputs)]
                torch.autograd.backward(outputs, weights)
        except Exception:
            if self.whole:
                raise
            self.has_gradients = False  # It has left only some of them.

    @torch.no_grad()
    def _decode(self, example: Example) -> None:
        self._compare(example.decode(self.twin))

    def _note(self, name: str, *_: object) -> None:
        self.order.setdefault(name, len(self.order))

    def _enter(self, split: Split, *_: object) -> None:
        """A region is blamed until the next begins, since its features may leak out of it."""
        self._open = [split] if split.share else [*self._open, split]

    def _leave(self, split: Split, has_gradient: bool, _layer: Any, _args: Any, y: Any) -> Any:
        self._compare(y, "its output is not the whole layer's", has_gradient)
        if not split.share:
            self._open = self._open[:-1] or self._open
            return y if has_gradient else y.detach()
        # All runs go on from the same values, so that rounding errors do not add up.
        fresh = noise(split.name, *y.shape).to(y.dtype)
        return y - y.detach() + fresh if has_gradient else fresh

    def _compare(
        self, output: object, fault: str = "the model's output changes", has_gradient: bool = True
    ) -> None:
        if self._outputs is None:
            return
        for value in tensors_in(output):
            if self.whole is None:
                self._values.append(value.detach().clone())
            elif not _is_close(value.detach(), self._values.pop()):
                raise Disproved(self._open[-1], fault)
            if has_gradient and value.requires_grad:
                self._outputs.append(value)

    def _compare_gradients(self, whole: "_Run", rank: int) -> None:
        cuts, wrong = cuts_of(self.proof.splits), []
        expected = {key: leaf.grad for key, leaf in whole.leaves.items() if leaf.grad is not None}
        # Some gradients are zero but for rounding, like that of the keys' bias.
        largest: dict[str, float] = defaultdict(float)
        for (name, _), gradient in expected.items():
            block = parent_of(parent_of(name))
            largest[block] = max(largest[block], _magnitude(gradient))
        for (name, axis), gradient in expected.items():
            cut, ours = cuts.get(name), self.leaves[name, axis].grad
            if cut is None or axis in (None, cut.dim):
                gradient = cut._replace(dim=0).take(gradient, rank) if cut else gradient
                ours = torch.zeros_like(gradient) if ours is None else ours
                if not _is_close(ours, gradient, 1e-5 * largest[parent_of(parent_of(name))]):
                    wrong.append(name)
        if not wrong:
            return
        # A wrong gradient spreads to the layers before it, so the last one is nearest the cause.
        name = max(wrong, key=lambda name: whole.order.get(parent_of(name), -1))

        def distance(split: Split) -> tuple[bool, bool, int]:
            steps = whole.order.get(split.name, 0) - whole.order.get(parent_of(name), -1)
            is_part = any(is_within(name, layer) for layer in split.styles)
            return not is_part, not split.share, steps % (len(whole.order) + 1)

        reason = f'the gradient of "{name}" is not the whole model\'s'
        raise Disproved(min(self.proof.splits, key=distance), reason)


def _magnitude(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def _is_close(value: Tensor, expected: Tensor, floor: float = 0.0) -> bool:
    if value.shape != expected.shape or not value.is_floating_point():
        return torch.equal(value, expected)
    # Logits that are masked out would otherwise set the scale.
    scale = _magnitude(expected.masked_fill(expected.abs() > 1e8, 0))
    return torch.allclose(value, expected, 1e-6, TOLERANCE * scale + floor, equal_nan=True)
