"""Shards that release 0.2.0 pickled name this class. No new shard has it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional
from ..nn.tensor_parallel import ColumnParallelLinear


class SharedHead(ColumnParallelLinear):
    holders: int

    def forward(self, x: Tensor) -> Tensor:
        # Each holder gets the head's whole gradient, so it passes only its share of that on to x.
        x = torch.lerp(x.detach(), functional.copy_to_group(x, self.group), 1 / self.holders)
        in_place = F.pad(F.linear(x, self.weight, self.bias), [self.start, self.whole - self.stop])
        return functional.copy_to_group(in_place, self.group)[..., self.start : self.stop]
