"""Batch normalisation over the batches of all members together."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional
from .._classes import ProcessGroup
from .._torch_compat.sharding import BatchNorm


class SyncBatchNorm(BatchNorm):
    """torch's BatchNorm for any number of dimensions, with the same parameters and buffers.

    Batches may be uneven or empty. Every member must run backward through its output, and either
    all their inputs require grad or none does. The gradients of `weight` and `bias` are this
    member's part, as data parallelism expects.
    """

    def __init__(
        self, num_features: int, *args: Any, group: "str | ProcessGroup" = "world", **kwargs: Any
    ) -> None:
        super().__init__(num_features, *args, **kwargs)
        self.group = ProcessGroup(group) if isinstance(group, str) else group

    @classmethod
    def convert(cls, module: nn.Module, group: "str | ProcessGroup" = "world") -> nn.Module:
        """Returns the module, with each BatchNorm replaced by one that shares its tensors."""
        if not isinstance(module, BatchNorm):
            for name, child in module.named_children():
                module.add_module(name, cls.convert(child, group))
            return module
        settings = (module.eps, module.momentum, module.affine, module.track_running_stats)
        synced = cls(module.num_features, *settings, group=group)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(synced, name, getattr(module, name))
        return synced.train(module.training)

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() < 2 or input.size(1) != self.num_features:
            raise ValueError(f"expected a shape (N, {self.num_features}, ...), not {input.shape}")
        if not self.training and self.running_mean is not None:
            return F.batch_norm(
                input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        # With the channels last, they broadcast.
        x = input.movedim(1, -1).to(torch.promote_types(input.dtype, torch.float32))
        count, mean, squares = self._moments(x.flatten(0, -2))
        if self.training and self.track_running_stats:
            self._track(count, mean.detach(), squares.detach())
        y = (x - mean) * (squares / count.clamp(min=1) + self.eps).rsqrt()
        weight, bias = self.weight, self.bias
        if weight is not None:
            y = y * weight
        if bias is not None:
            y = y + bias
        return y.to(input.dtype).movedim(-1, 1)

    def _moments(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The group's count, mean and sum of squared deviations, from one call.

        Each member centres its own rows first, or a large mean would swamp a small variance.
        """
        own_mean = rows.sum(0) / max(rows.size(0), 1)
        own_count = torch.full_like(own_mean, rows.size(0))
        own = torch.stack([own_count, own_mean, (rows - own_mean).square().sum(0)])
        counts, means, squares = functional.all_gather(own[:, None], 1, self.group).unbind()
        count = counts.detach().sum(0)
        mean = (counts * means).sum(0) / count.clamp(min=1)
        return count, mean, (squares + counts * (means - mean).square()).sum(0)

    def _track(self, count: Tensor, mean: Tensor, squares: Tensor) -> None:
        running_mean, running_var = self.running_mean, self.running_var
        batches, momentum = self.num_batches_tracked, self.momentum
        if running_mean is not None and running_var is not None and batches is not None:
            batches.add_(1)
            # Fewer than two values say nothing of the variance.
            step = (count > 1).to(running_mean.dtype)
            step = step / batches if momentum is None else step * momentum
            running_mean.lerp_(mean.to(step.dtype), step)
            running_var.lerp_((squares / (count - 1).clamp(min=1)).to(step.dtype), step)
