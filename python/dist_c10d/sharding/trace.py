"""Runs a model once, and records what feeds each product with a weight.

The result of each product is replaced by a new leaf, which cuts autograd's graph into pieces that
each lead from some products to the next. A gradient through such a piece then shows which features
of the former each feature of the latter needs, whatever code lies between them.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from .._errors import invalid
from .._torch_compat.sharding import call_hooks
from ..nn.tensor_parallel import obstacle_in
from .examples import Example, guesses
from .inspection import weights_handed_on
from .randomness import PrivateGenerators
from .sketch import Leaves, noise, set_training, sketched
from .tensors import aliases, is_within, join, own_tensors, parent_of, python_modules, tensors_in

MOST_SAVED_ELEMENTS = 1 << 18


class Source(NamedTuple):
    """Something that a piece of the graph starts from."""

    kind: str
    """"product", "tensor", "argument" or "dropout"."""
    name: str
    """Of a tensor; of a module, for the last two kinds."""
    key: int | str | None = None
    """The tensor's axis, if the leaf stands for only one; or the argument's position or name."""


class Trace:
    def __init__(self, model: nn.Module, example: Any) -> None:
        self.model, self.modules, held = model, python_modules(model), aliases(model)
        self.tensors = {names[0]: tensor for tensor, names in held.items()}
        self.names = {name: names for names in held.values() for name in names}
        self.examples: list[Example] = []
        self.axes: dict[str, dict[str, tuple[int, int]]] = {}
        """By weight and by holder: the axis that meets the input, and the one for the output."""
        self.inputs: dict[str, list[Tensor]] = {}
        """By weight, what it was multiplied with."""
        self.stray: set[str] = set()
        """Tensors that are used outside the modules that hold them."""
        self.irregular: set[str] = set()
        """Tensors that are used in other ways than products."""
        self.clamping: set[str] = set()
        """Modules that limit their output, which small values would not show."""
        self.draws_in_eval = False
        """Whether the model draws random numbers, other than in `nn.Dropout`."""
        self.calls = Counter[str]()
        self.training_dropouts: set[str] = set()
        """Those that only training calls, so that it is not known what they act on."""
        self._sources: dict[Any, tuple[Source, Tensor]] = {}
        self.twin, leaves = sketched(model, {}, observe=self._observe)
        self._watch(leaves)
        if example is not None:
            try:
                self._run(Example.of(example))
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
                raise invalid(f"the model cannot be run on `example`: {reason}") from error
        self._explore("")
        self.draws_in_training = self._draws_in_training()

    def holders(self, name: str) -> list[str]:
        return [parent_of(alias) for alias in self.names[name]]

    def obstacle(self, layer: str, weight: str) -> str | None:
        """Why a layer cannot be given a part of its weight."""
        module = self.modules[layer]
        if call_hooks(module) or "forward" in vars(module):
            return "it has hooks; add them to the shard instead"
        parent, _, child = layer.rpartition(".")
        if weight in self.stray or child in weights_handed_on(self.modules[parent].__class__):
            return "other modules use its weight"
        if isinstance(module, nn.Embedding) and (obstacle := obstacle_in(module)):
            return obstacle
        if type(module) in (nn.Linear, nn.Embedding):
            return None
        users = self.axes.get(weight, {})
        is_product = any(type(self.modules[user]) is type(module) for user in users)
        is_leaf = join(layer, "weight") in self.names[weight] and not [*module.children()]
        is_stack = self.tensors[weight].dim() == 3
        if is_product and weight not in self.irregular and (is_leaf or is_stack):
            return None
        return f"a {type(module).__name__} was not seen to be a product with its weight"

    def sources_of(self, tensors: Iterable[Tensor]) -> dict[Source, list[Tensor]]:
        found = defaultdict(list)
        for node in _graph_of(tensors):
            if known := self._sources.get(getattr(node, "variable", node)):
                found[known[0]].append(known[1])
        return found

    def _observe(self, name: str, axes: Any, x: Tensor | None, y: Tensor) -> Tensor:
        has_graph = x is not None and x.numel() and torch.is_grad_enabled()
        self._uses.append((name, self._stack[-1], axes, x if has_graph else None))
        if axes is None:
            return y
        # Values above zero leave no ReLU shut.
        return self._mark(Source("product", name, axes[1]), noise(name, *y.shape).sigmoid())

    def _mark(self, source: Source, tensor: Tensor) -> Tensor:
        leaf = tensor.detach().requires_grad_()
        self._sources[leaf] = source, leaf
        return leaf.clone()  # The model may write to it.

    def _watch(self, leaves: Leaves) -> None:
        for (name, axis), leaf in leaves.items():
            self._sources[leaf] = Source("tensor", name, axis), leaf
        for tensor, names in aliases(self.twin).items():
            owner = self.twin.get_submodule(parent_of(names[0]))
            is_fixed = type(tensor) is Tensor and tensor.is_floating_point()
            if is_fixed and not hasattr(owner, "running_mean"):  # Those take no gradient.
                marked = self._mark(Source("tensor", names[0]), tensor)
                setattr(owner, names[0].rpartition(".")[2], marked)
        for name, module in python_modules(self.twin).items():
            module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
            module.register_forward_hook(partial(self._leave, name))

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Marks arguments that no weight has made, since some go by head, as ALiBi's biases do."""
        self._stack.append(name)
        self._entered.append(name)

        def marked(key: int | str, value: Any) -> Any:
            if not (type(value) is Tensor and value.is_floating_point() and value.dim() > 2):
                return value
            if value.requires_grad and not getattr(value, "is_argument", False):
                return value
            value = self._mark(Source("argument", name, key), value)
            value.is_argument = True
            return value

        if not [*module.children()]:
            return None
        args = tuple(marked(*each) for each in enumerate(args))
        return args, {key: marked(key, value) for key, value in kwargs.items()}

    def _leave(self, name: str, module: nn.Module, _args: Any, output: Any) -> Any:
        self._stack.pop()
        if type(module) is nn.Dropout and output.requires_grad:
            output = output.clone()
            self._sources[output.grad_fn] = Source("dropout", name), output
        elif getattr(own_tensors(module).get("weight"), "ndim", 0) == 2:
            steps = (node.name() for node in _graph_of(tensors_in(output)))
            if any(step.startswith(("Clamp", "Hardtanh")) for step in steps):
                self.clamping.add(name)
        return output

    def _run(self, example: Example) -> None:
        """Only a run that ends is recorded."""
        self._stack, self._entered = [""], list[str]()
        self._uses: list[tuple[str, str, tuple[int, int] | None, Tensor | None]] = []
        with PrivateGenerators() as random, saved_tensors_hooks(_if_small, lambda saved: saved):
            example.run(self.twin)
        self.draws_in_eval |= random.were_used
        self.examples.append(example)
        self.calls.update(self._entered)
        for name, module, axes, x in self._uses:
            if module not in self.holders(name):
                self.stray.add(name)
            elif axes is None or self.axes.setdefault(name, {}).setdefault(module, axes) != axes:
                self.irregular.add(name)
            if x is not None:
                self.inputs.setdefault(name, []).append(x)

    def _draws_in_training(self) -> bool:
        twin = set_training(sketched(self.model, {})[0], True)
        for name, module in twin.named_modules():
            if type(module) is nn.Dropout and name not in self.calls:
                module.register_forward_hook(lambda *_, it=name: self.training_dropouts.add(it))
        with contextlib.suppress(Exception), PrivateGenerators() as random, torch.no_grad():
            for example in self.examples:
                example.run(twin)
        return random.were_used

    def _explore(self, path: str) -> None:
        """Tries guesses on the largest modules that no example has reached."""
        module = self.twin.get_submodule(path)
        if not any(each.dim() > 1 for each in module.parameters()):
            return
        was_entered = any(is_within(name, path) for name in self.calls)
        if not was_entered and ([*module.children()] or not path):
            for example in guesses(path, module):
                with contextlib.suppress(Exception):
                    self._run(example)
                    break
        for name, _ in module.named_children():
            if (child := join(path, name)) in self.modules:
                self._explore(child)


def _if_small(saved: Tensor) -> Tensor:
    """Backward need only show what depends on what, and for that random values will do."""
    if not saved.is_floating_point() or saved.numel() <= MOST_SAVED_ELEMENTS:
        return saved.detach()
    values = noise(saved.shape, sum(saved.shape)).sigmoid().to(saved.dtype)
    return values.as_strided(saved.shape, [1] * saved.dim())


def _graph_of(tensors: Iterable[Tensor]) -> Iterator[Any]:
    pending, seen = [tensor.grad_fn for tensor in tensors], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [each for each, _ in node.next_functions]
