"""Makes `generate`, `save_pretrained` and their kin right for a shard, on that one object."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from torch import nn

from .._errors import invalid
from ..objects import broadcast_object_list
from .merging import gather_state
from .state import ShardState
from .tensors import python_modules


def adapt(shard: nn.Module, state: ShardState) -> None:
    for path, module in python_modules(shard).items():
        kind, own = type(module), vars(module)
        if callable(getattr(kind, "generate", None)):
            own["generate"] = partial(_generate, module, state, own.get("generate"))
        if not hasattr(kind, "save_pretrained"):
            continue
        if module is not shard:
            state.guard(module)
        own["save_pretrained"] = partial(_save_pretrained, module, path, state)
        if state.label.cuts and hasattr(kind, "resize_token_embeddings"):
            own["resize_token_embeddings"] = partial(_too_late, "resize_token_embeddings")
            # A static cache then takes its count of heads from the first keys, not the config.
            own["_get_static_cache_init_shape"] = _unknown
            own["peft_config"] = _Adapters(own.get("peft_config", {}))


def _generate(model: Any, state: ShardState, custom: Any, *args: Any, **kwargs: Any) -> Any:
    with state.together(model):
        return (custom or partial(type(model).generate, model))(*args, **kwargs)


def _save_pretrained(
    model: Any, path: str, state: ShardState, *args: Any, state_dict: Any = None, **kwargs: Any
) -> None:
    """Rank 0 writes the whole model, and no rank returns before it has."""
    whole = gather_state(state, path, model.state_dict() if state_dict is None else state_dict)
    failure = [""]
    try:
        if state.place.rank == 0:
            type(model).save_pretrained(model, *args, state_dict=whole, **kwargs)
    except BaseException as error:
        failure = [f"{type(error).__name__}: {error}"]
        raise
    finally:
        broadcast_object_list(failure, group=state.group, group_src=0)
    if failure[0]:
        raise invalid(f"save_pretrained failed on rank 0, with {failure[0]}")


def _unknown() -> None:
    return None


def _too_late(change: str, *_args: object, **_kwargs: object) -> NoReturn:
    raise invalid(f"{change} cannot be done to a shard. Do it to the model, and then shard that")


class _Adapters(dict[str, Any]):
    """peft enters an adapter here before it changes any layer."""

    def __setitem__(self, *_args: Any, **_kwargs: Any) -> None:
        _too_late("adding an adapter")

    update = __setitem__

    def __reduce__(self) -> tuple[type, tuple[Mapping[str, Any]]]:
        return _Adapters, (dict(self),)
