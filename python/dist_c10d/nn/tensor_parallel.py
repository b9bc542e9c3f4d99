"""Layers that are each one rank's part of a torch.nn layer, made with no live group.

Every rank must compute the same loss. Each parameter then gets its part of the gradient that the
whole layer would have got.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import DistError

from .. import functional
from .._classes import ProcessGroup


def invalid(reason: str) -> DistError:
    return DistError(f"[dist_c10d:InvalidArgument] {reason}")


def check_place(rank: int, size: int) -> None:
    if not 0 <= rank < size:
        raise invalid(f"there is no rank {rank} of {size}")


def split_evenly(whole: int, parts: int) -> list[int]:
    """The first parts take the remainder, as in `torch.tensor_split`."""
    return [whole // parts + (part < whole % parts) for part in range(parts)]


class SplitLayer(nn.Module):
    """Holds the features from `start` to `stop`, of `whole`. `sizes` gives each rank's count."""

    split_dim = 0
    """Of the weight. A bias is split along with its rows, and is otherwise whole."""

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        layer: nn.Module,
        rank: int,
        size: int,
        group: str = "tp",
        sizes: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        check_place(rank, size)
        self.group, self.rank = ProcessGroup(group, rank, size), rank
        self.whole = layer.get_parameter("weight").shape[self.split_dim]
        self.sizes = split_evenly(self.whole, size) if sizes is None else list(sizes)
        if len(self.sizes) != size or sum(self.sizes) != self.whole or min(self.sizes) < 1:
            raise invalid(
                f"{self.whole} features cannot be split as {self.sizes}: each of {size} ranks "
                "needs at least one, and none may be left over"
            )
        self.start, self.stop = sum(self.sizes[:rank]), sum(self.sizes[: rank + 1])
        for name, parameter in layer._parameters.items():
            if parameter is not None:
                # A view would bring the whole tensor into a saved file.
                part = parameter.detach()[self.index_of(name)]
                part = part.clone(memory_format=torch.contiguous_format)
                parameter = nn.Parameter(part, parameter.requires_grad)
            self.register_parameter(name, parameter)
        # Models read these, and expect the whole layer's.
        for name in ("in_features", "out_features", "num_embeddings", "embedding_dim"):
            if hasattr(layer, name):
                setattr(self, name, getattr(layer, name))
        self.train(layer.training)

    def index_of(self, parameter: str) -> tuple[slice, ...]:
        """What selects this rank's part from the whole layer's parameter of this name."""
        part = slice(self.start, self.stop)
        if self.split_dim == 0:
            return (part,)
        return (slice(None), part) if parameter == "weight" else ()

    def extra_repr(self) -> str:
        return f"{self.start}:{self.stop} of {self.whole}, group={self.group.name()!r}"


class ColumnParallelLinear(SplitLayer):
    """Takes the whole input, and gives this rank's part of the output features."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(functional.copy_to_group(x, self.group), self.weight, self.bias)


class VocabParallelHead(ColumnParallelLinear):
    """A column-parallel layer that gathers its output, so that every rank gets all of it."""

    def forward(self, x: Tensor) -> Tensor:
        part = F.linear(functional.copy_to_group(x, self.group), self.weight, self.bias)
        return functional.gather_from_group(part, -1, self.group, self.sizes)


class RowParallelLinear(SplitLayer):
    """Takes this rank's part of the input features, and gives the whole output.

    With `split_input` it takes the whole input, and picks its part.
    """

    split_dim = 1

    def __init__(
        self,
        linear: nn.Linear,
        rank: int,
        size: int,
        group: str = "tp",
        sizes: Sequence[int] | None = None,
        split_input: bool = False,
    ) -> None:
        super().__init__(linear, rank, size, group, sizes)
        self.split_input = split_input

    def forward(self, x: Tensor) -> Tensor:
        if self.split_input:
            x = functional.copy_to_group(x, self.group).split(self.sizes, -1)[self.rank]
        total = functional.reduce_from_group(F.linear(x, self.weight), self.group)
        bias = self.bias
        # Under autocast the product is narrower than the bias, and must stay so.
        return total if bias is None else total + bias.to(total.dtype)


class VocabParallelEmbedding(SplitLayer):
    """Holds some tokens' vectors, and gives those of any tokens."""

    def __init__(
        self,
        embedding: nn.Embedding,
        rank: int,
        size: int,
        group: str = "tp",
        sizes: Sequence[int] | None = None,
    ) -> None:
        if embedding.max_norm is not None or embedding.scale_grad_by_freq:
            raise invalid("an embedding with max_norm or scale_grad_by_freq cannot be split")
        super().__init__(embedding, rank, size, group, sizes)
        self.sparse = embedding.sparse
        padding = embedding.padding_idx
        self.padding_idx = None
        if padding is not None and self.start <= padding < self.stop:
            self.padding_idx = padding - self.start

    def forward(self, tokens: Tensor) -> Tensor:
        elsewhere = (tokens < self.start) | (tokens >= self.stop)
        rows = (tokens - self.start).masked_fill(elsewhere, 0)
        # A token that no rank holds must raise on all of them, rather than come out as zeros.
        rows = rows.masked_fill((tokens < 0) | (tokens >= self.whole), self.whole)
        vectors = F.embedding(rows, self.weight, self.padding_idx, sparse=self.sparse)
        ours = vectors.masked_fill(elsewhere.unsqueeze(-1), 0)
        return functional.reduce_from_group(ours, self.group)
