"""A plan that has passed the proof, and how it is shown."""

import contextlib
import hashlib
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..local import run_local
from ..nn.cuts import Cut, invalid
from .randomness import Draws
from .rules import Rules
from .search import Search
from .splits import WHOLE, Split, cuts_of, pattern_of
from .tensors import aliases, parent_of, python_modules
from .trace import Trace

_one_at_a_time = threading.Lock()


def digest(*things: object) -> int:
    """A number from 1 to 2**63 - 1."""
    return int.from_bytes(hashlib.sha256(repr(things).encode()).digest()[:8], "little") >> 1 or 1


def _uncompiled() -> Any:
    is_in_use = "torch._dynamo" in sys.modules  # Importing it takes seconds.
    return torch.compiler.set_stance("force_eager") if is_in_use else contextlib.nullcontext()


def _fingerprint(model: nn.Module, size: int) -> int:
    """Of all that the proof has depended on, as far as it can be read."""

    def settings(owner: object) -> list[object]:
        simple = (bool, int, float, str)
        return [(k, v) for k, v in vars(owner).items() if isinstance(v, simple) and k != "training"]

    modules = [
        (name, id(type(each)), settings(each), [*each._forward_hooks, *each._forward_pre_hooks])
        for name, each in python_modules(model).items()
    ]
    tensors = [(names, tensor.shape) for tensor, names in aliases(model).items()]
    return digest(size, modules, tensors, getattr(model, "config", None))


class Plan(Mapping[str, str]):
    """Styles by layer name. `shard` proves it again only if the model or the size has changed."""

    def __init__(self, model: nn.Module, size: int, plan: Any, example: Any) -> None:
        if size < 1:
            raise invalid(f"a model cannot be split among {size} ranks")
        if any(hasattr(module, "shard_state") for module in model.modules()):
            raise invalid("this model is a shard already. Load dist.merge's result into the model")
        if not python_modules(model):
            raise invalid("a script cannot be sharded. Shard the model, and then script the shard")
        self.size, self._given, self._example = size, plan, example
        self._fingerprint = _fingerprint(model, size)
        self.splits: list[Split] = []
        self.draws, self.dropouts = Draws(), dict[str, Cut | None]()
        self._unproved: list[str] = []
        rules = Rules(model, plan)
        if size > 1:
            # A thread of its own has none of the caller's groups, and none of its torch modes.
            with _one_at_a_time, _uncompiled(), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They would be about inputs that we made up.
                run_local(lambda _: self._search(model, rules), 1)
        self._styles = {name: style for each in self.splits for name, style in each.styles.items()}
        self.cuts = cuts_of(self.splits)
        self._bytes = {
            names[0]: tensor.nbytes
            for tensor, names in aliases(model).items()
            if isinstance(tensor, nn.Parameter)
        }

    def _search(self, model: nn.Module, rules: Rules) -> None:
        trace = Trace(model, self._example)
        search = Search(trace, rules, self.size)
        proof = search.run()
        self.splits, self._unproved = list(proof.splits), search.unproved
        self.dropouts = proof.dropouts
        self.draws = Draws(
            in_eval=trace.draws_in_eval,
            in_training=proof.draws_in_training,
            unknown=not any(example.path == "" for example in trace.examples),
            apart=proof.draws_in_training and not proof.stays_together_in_training(),
        )

    def fitted_to(self, model: nn.Module, size: int, example: Any) -> "Plan":
        if example is None and _fingerprint(model, size) == self._fingerprint:
            return self
        return Plan(model, size, self._given, self._example if example is None else example)

    def __getitem__(self, name: str) -> str:
        return self._styles[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._styles)

    def __len__(self) -> int:
        return len(self._styles)

    @property
    def identity(self) -> int:
        """Of where each value lies, so that one shard can load the `state_dict` of another."""
        return digest(self.size, sorted(self.cuts.items()))

    @property
    def whole_bytes(self) -> int:
        return sum(self._bytes.values())

    @property
    def rank_bytes(self) -> list[int]:
        """Of each rank's parameters."""
        return [sum(self._bytes_of(name, r) for name in self._bytes) for r in range(self.size)]

    def _bytes_of(self, name: str, rank: int) -> int:
        cut = self.cuts.get(name)
        return self._bytes[name] * cut.sizes[rank] // cut.whole if cut else self._bytes[name]

    def warn(self) -> None:
        advice = "Pass `example`, with inputs that reach them, or a `plan`"
        if self._unproved and self._given is not None:
            warnings.warn(
                f'no input was found that reaches "{self._unproved[0]}", so such layers gather '
                "their features, which is right but slower. Pass `example`",
                stacklevel=3,
            )
        whole = Counter[str]()
        for name in self._bytes.keys() - self.cuts.keys():
            whole[pattern_of(parent_of(name) or name)] += self._bytes[name]
        if self.size > 1 and 2 * whole.total() > self.whole_bytes:
            largest = ", ".join(f'"{name}" ({_amount(n)})' for name, n in whole.most_common(3))
            warnings.warn(
                f"{whole.total() / self.whole_bytes:.0%} of the model's bytes stay whole on every "
                f"rank, most of them in {largest}. {advice}",
                stacklevel=3,
            )

    def __str__(self) -> str:
        rows: dict[tuple[str, str], int] = Counter()
        for name, count in self._bytes.items():
            layer = name if name in self else parent_of(name) or name
            rows[pattern_of(layer), self.get(layer, WHOLE)] += count
        width = max((len(name) for name, _ in rows), default=0)
        lines = [f"{name:{width}}  {style:30}{_amount(n):>10}" for (name, style), n in rows.items()]
        for rank, count in enumerate(self.rank_bytes):
            lines.append(f"rank {rank}: {_amount(count)}, {count / max(self.whole_bytes, 1):.0%}")
        return "\n".join(lines)

    __repr__ = __str__


def _amount(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"
