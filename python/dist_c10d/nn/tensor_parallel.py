"""Layers that are each one rank's part of a torch.nn layer, made with no live group.

Every rank must compute the same loss. Each parameter then gets its part of the gradient that the
whole layer would have got.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional
from .._classes import ProcessGroup
from .._errors import invalid
from .cuts import Cut, Place, split_evenly
from .parts import Parts, watch


class SplitLayer(nn.Module):
    """Holds the features from `start` to `stop`, of `whole`. `sizes` gives each rank's count."""

    split_dim = 0
    """Of the weight. A bias is split along with its rows, and is otherwise whole."""

    if TYPE_CHECKING:  # To TorchScript, a bias must be a tensor or None, as a Linear's is.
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
        place, whole = Place(group, rank, size), layer.get_parameter("weight").size(self.split_dim)
        handle = place.handle()
        sizes = split_evenly(whole, size) if sizes is None else list(sizes)
        if len(sizes) != size or sum(sizes) != whole or min(sizes) < 1:
            raise invalid(
                f"{whole} features cannot be split as {sizes}: each of {size} ranks "
                "needs at least one, and none may be left over"
            )
        super().__init__()
        self.train(layer.training)
        # Models read these, and expect the whole layer's.
        for name in ("in_features", "out_features", "num_embeddings", "embedding_dim"):
            if hasattr(layer, name):
                setattr(self, name, getattr(layer, name))
        cut = Cut.of_sizes(self.split_dim, sizes)
        cuts = {name: cut for name, each in layer.named_parameters() if each.dim() > cut.dim}
        for name, parameter in layer.named_parameters():
            part = cut.take(parameter.detach(), rank) if name in cuts else parameter.detach()
            # A view would bring the whole tensor into a saved file.
            part = part.clone(memory_format=torch.contiguous_format)
            self.register_parameter(name, nn.Parameter(part, parameter.requires_grad))
        if hasattr(layer, "bias") and layer.bias is None:
            self.register_parameter("bias", None)
        self.hold(layer, cut, rank, handle)
        Parts(self, cuts, place)

    def hold(self, layer: nn.Module, cut: Cut, rank: int, group: ProcessGroup) -> None:
        """Notes which part of `layer` its parameters are."""
        self.group, self.rank, self.whole, self.sizes = group, rank, cut.whole, cut.sizes
        self.start, self.stop = cut.runs[rank][0][0], cut.runs[rank][-1][1]

    def extra_repr(self) -> str:
        return f"{self.sizes[self.rank]} of {self.whole}, group={self.group.name()!r}"


def watch_script(script: Any) -> None:
    """Makes the parts of a loaded script known, if it was a `SplitLayer`."""
    if all(hasattr(script, name) for name in ("group", "rank", "whole", "sizes", "start", "stop")):
        cut = Cut.of_sizes(int(hasattr(script, "split_input")), script.sizes)
        for parameter in script.parameters():
            if parameter.dim() > cut.dim:
                watch(parameter, cut, Place(None, script.rank, len(script.sizes)))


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


def look_up(
    tokens: Tensor,
    weight: Tensor,
    start: int,
    whole: int,
    padding: Optional[int],
    sparse: bool,
    group: ProcessGroup,
) -> Tensor:
    """The vectors of any tokens. `weight` holds those from `start` on, and `padding` is its row."""
    elsewhere = (tokens < start) | (tokens >= start + weight.size(0))
    rows = (tokens - start).masked_fill(elsewhere, 0)
    # A token that no rank holds must raise on all of them, rather than come out as zeros.
    rows = rows.masked_fill((tokens < 0) | (tokens >= whole), whole)
    vectors = F.embedding(rows, weight, padding, sparse=sparse)
    return functional.reduce_from_group(vectors.masked_fill(elsewhere.unsqueeze(-1), 0), group)


def padding_row(embedding: Any, cut: Cut, rank: int) -> int | None:
    (start, stop), padding = cut.runs[rank][0], embedding.padding_idx
    return padding - start if padding is not None and start <= padding < stop else None


def obstacle_in(embedding: nn.Embedding) -> str | None:
    if embedding.max_norm is not None or embedding.scale_grad_by_freq:
        return "an embedding with max_norm or scale_grad_by_freq cannot be split"
    return None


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
        if obstacle := obstacle_in(embedding):
            raise invalid(obstacle)
        super().__init__(embedding, rank, size, group, sizes)

    def hold(self, layer: nn.Module, cut: Cut, rank: int, group: ProcessGroup) -> None:
        super().hold(layer, cut, rank, group)
        self.sparse, self.padding_idx = bool(layer.sparse), padding_row(layer, cut, rank)

    def forward(self, tokens: Tensor) -> Tensor:
        return look_up(
            tokens, self.weight, self.start, self.whole, self.padding_idx, self.sparse, self.group
        )
