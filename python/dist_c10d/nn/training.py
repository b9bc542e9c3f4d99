"""The steps of training that look at more than one element of a split parameter."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import functional
from .._classes import ProcessGroup
from .._errors import invalid
from .parts import Part, placements, plain


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    group: "str | ProcessGroup | None" = None,
) -> Tensor:
    """torch's, by the norm of the whole model's gradients. Every rank must call it.

    `group` is that of a shard that was loaded from a file. Any other knows its own.
    """
    name = group if group is None or isinstance(group, str) else group.name()
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    norm_type = float(norm_type)
    by_place: dict[Any, list[Tensor]] = {}
    for parameter in parameters:
        cut, place = placements.get(parameter, (None, None))
        counted = by_place.setdefault(place, [parameter.new_zeros(1)])
        if parameter.grad is None:
            continue
        gradient = plain(parameter.grad)
        if cut and cut.is_shared:  # A shared head counts once.
            ours = [chunk for chunk in cut.chunks(place.rank) if chunk.holders[0] == place.rank]
            counted += [gradient.narrow(cut.dim, each.local_start, each.length) for each in ours]
        else:
            counted.append(gradient)

    norms = []
    for place, gradients in by_place.items():
        norm = nn.utils.get_total_norm(gradients, norm_type, foreach=foreach).view(1)
        place = place and place._replace(group=place.group or name)
        norms.append(functional.all_gather(norm, 0, place.handle()) if place else norm)
    total = nn.utils.get_total_norm(norms, norm_type, error_if_nonfinite)
    if max_norm != math.inf:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, total, foreach)
    return total


_groups_seen: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
_with_marked_state: WeakSet[Optimizer] = WeakSet()


def _before_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    """torch calls this for every optimiser. It leaves alone those with no split parameter."""
    if torch.compiler.is_compiling() or not placements:
        return
    seen = _groups_seen.get(optimizer, 0)
    # One that wraps another leaves the arithmetic to it.
    if seen == len(optimizer.param_groups) or _wraps_another(optimizer):
        return
    for group in optimizer.param_groups[seen:]:
        split = {each.dim(): each for each in group["params"] if each in placements}
        if not all(_is_element_wise(optimizer, group, each) for each in split.values()):
            raise invalid(
                f"{type(optimizer).__name__} does not update each element by itself, so on a shard "
                "it would not give the whole model's result. Use one that does, such as AdamW"
            )
        if split and optimizer not in _with_marked_state:
            _with_marked_state.add(optimizer)
            optimizer.register_state_dict_post_hook(_mark_state)
    _groups_seen[optimizer] = len(optimizer.param_groups)


def _wraps_another(optimizer: Optimizer) -> bool:
    return any(isinstance(value, Optimizer) for value in vars(optimizer).values())


def _is_element_wise(optimizer: Optimizer, group: dict[str, Any], like: Tensor) -> bool:
    """Whether an empty copy of it updates a corner of a tensor as it updates all of the tensor."""
    generator = torch.Generator().manual_seed(0)
    shape = [2] + [4] * like.dim()
    values = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float64)
    values, corner = values.to(like.device), (slice(2),) * like.dim()

    def steps(index: tuple[slice, ...]) -> Tensor:
        parameter, trial = nn.Parameter(values[0][index].clone()), object.__new__(type(optimizer))
        vars(trial).update(vars(optimizer))
        vars(trial).update({key: OrderedDict() for key in vars(trial) if key.endswith("_hooks")})
        trial.state, trial.param_groups = defaultdict(dict), []
        # A schedule may start at a rate of zero.
        rate = {} if group.get("lr") is None else {"lr": 0.1}
        trial.param_groups.append({**group, **rate, "params": [parameter]})
        if isinstance(optimizer, torch.optim.Adagrad):  # It makes its state when it is made.
            trial = torch.optim.Adagrad(trial.param_groups)
        for step in range(8):  # Some find their rate from how steady the gradient is.
            gradient = values[1][index] + step / 10
            is_sparse = isinstance(optimizer, torch.optim.SparseAdam)
            parameter.grad = gradient.to_sparse() if is_sparse else gradient
            type(trial).step(trial)
        return (parameter.detach() - values[0][index])[corner]

    try:
        return torch.allclose(steps(()), steps(corner), rtol=1e-6, atol=1e-14)
    except Exception:  # It needs a closure, say, or knows its parameters in some other way.
        return False


def _mark_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """State that has a split parameter's shape is split as that is."""
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, number in zip(group["params"], saved_group["params"], strict=True):
            if parameter in placements and number in saved["state"]:
                cut, place = placements[parameter]
                state = saved["state"][number] = dict(saved["state"][number])
                for key, value in state.items():
                    if isinstance(value, Tensor) and value.shape == parameter.shape:
                        state[key] = Part.of(plain(value), cut, place.rank)


register_optimizer_step_pre_hook(_before_step)
