"""A plan that has passed the proof, and how it is shown."""

import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from .._errors import invalid
from .._torch_compat.sharding import call_hooks, uncompiled
from ..local import run_local
from .randomness import Draws
from .search import Search
from .splits import Split, cuts_of, styles_of
from .styles import WHOLE, Rules
from .tensors import aliases, digest, parent_of, pattern_of, python_modules
from .trace import Trace

_one_at_a_time = threading.Lock()


def proved(model: nn.Module, size: int, plan: Any, example: Any) -> "Plan":
    if not isinstance(plan, Plan):
        return Plan(model, size, plan, example)
    if example is None and _fingerprint(model, size) == plan._fingerprint:
        return plan
    return Plan(model, size, plan._given, plan._example if example is None else example)


def _fingerprint(model: nn.Module, size: int) -> int:
    """Of all that the proof has depended on, as far as it can be read."""

    def settings(owner: object) -> list[object]:
        simple = (bool, int, float, str)
        return [(k, v) for k, v in vars(owner).items() if isinstance(v, simple) and k != "training"]

    modules = [
        (name, id(type(each)), settings(each), call_hooks(each))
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
        self.splits, self.draws, self._unproved = list[Split](), Draws(), list[str]()
        rules = Rules(model, plan)
        if size > 1:
            # A thread of its own has none of the caller's groups, and none of its torch modes.
            with _one_at_a_time, uncompiled(), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They would be about inputs that we made up.
                run_local(lambda _: self._search(model, rules), 1)
        self._styles, self.cuts = styles_of(self.splits), cuts_of(self.splits)
        self._bytes = {name: parameter.nbytes for name, parameter in model.named_parameters()}
        self.whole_bytes = sum(self._bytes.values())
        self.rank_bytes = [sum(self._bytes_of(k, r) for k in self._bytes) for r in range(size)]
        """Of each rank's parameters."""

    def _search(self, model: nn.Module, rules: Rules) -> None:
        search = Search(Trace(model, self._example), rules, self.size)
        proof = search.run()
        self.splits, self.draws, self._unproved = list(proof.splits), proof.draws(), search.unproved

    def __getitem__(self, name: str) -> str:
        return self._styles[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._styles)

    def __len__(self) -> int:
        return len(self._styles)

    def _bytes_of(self, name: str, rank: int) -> int:
        cut = self.cuts.get(name)
        return self._bytes[name] * cut.sizes[rank] // cut.whole if cut else self._bytes[name]

    def warn(self) -> None:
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
                f"rank, most of them in {largest}. Pass `example`, with inputs that reach them, or "
                "a `plan`",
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
