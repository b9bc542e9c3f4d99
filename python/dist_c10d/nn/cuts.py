"""Which rank holds which part of a tensor."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .._classes import ProcessGroup
from .._errors import invalid

Runs = tuple[tuple[int, int], ...]


def split_evenly(whole: int, parts: int) -> list[int]:
    """The first parts take the remainder, as in `torch.tensor_split`."""
    return [whole // parts + (part < whole % parts) for part in range(parts)]


class Place(NamedTuple):
    """A shard's place in its set. It stands for a handle where one must be saved or compared."""

    group: str | None
    """None for a shard that was loaded from a file, whose handles may have been renamed."""
    rank: int
    size: int
    shard_set: int = 0

    def handle(self) -> ProcessGroup:
        if not 0 <= self.rank < self.size:
            raise invalid(f"there is no rank {self.rank} of {self.size}")
        if self.group is None:
            raise invalid(
                "this shard was loaded from a file, so its group is not known. Pass `group` to "
                "dist.nn.clip_grad_norm_. A GradScaler needs the shard that dist.shard returns"
            )
        return ProcessGroup(self.group, self.rank, self.size, self.shard_set)


class Chunk(NamedTuple):
    """A stretch that any rank holds either all of or none of."""

    start: int
    length: int
    local_start: int
    holders: list[int]


class Cut(NamedTuple):
    """Along `dim`, each rank holds some runs from a start to a stop. Ranks may share a run."""

    dim: int
    runs: tuple[Runs, ...]

    @classmethod
    def of_sizes(cls, dim: int, sizes: Sequence[int]) -> "Cut":
        return cls(dim, tuple((run,) for run in pairwise(accumulate(sizes, initial=0))))

    @classmethod
    def of_lists(cls, dim: int, runs: Iterable[list[list[int]]]) -> "Cut":
        return cls(dim, tuple(tuple((start, stop) for start, stop in each) for each in runs))

    @classmethod
    def of_masks(cls, dim: int, masks: Tensor) -> "Cut":
        """From a row of booleans for each rank."""
        edges = torch.nn.functional.pad(masks.int(), [1, 1]).diff()
        return cls.of_lists(dim, (row.nonzero().view(-1, 2).tolist() for row in edges))

    @property
    def whole(self) -> int:
        return max(runs[-1][1] for runs in self.runs)

    @property
    def sizes(self) -> list[int]:
        return [sum(stop - start for start, stop in runs) for runs in self.runs]

    @property
    def is_shared(self) -> bool:
        in_order = sorted(run for runs in self.runs for run in runs)
        return any(stop > start for (_, stop), (start, _) in pairwise(in_order))

    def resized(self, shape: Sequence[int], length: int) -> tuple[int, ...]:
        return (*shape[: self.dim], length, *shape[self.dim + 1 :])

    def take(self, whole: Tensor, rank: int) -> Tensor:
        """It may be a view."""
        parts = [whole.narrow(self.dim, start, stop - start) for start, stop in self.runs[rank]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.dim)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        whole = parts[0].new_empty(self.resized(parts[0].shape, self.whole))
        for rank, part in enumerate(parts):
            for start, length, local_start, _ in self.chunks(rank):
                chunk = part.narrow(self.dim, local_start, length)
                whole.narrow(self.dim, start, length).copy_(chunk)
        return whole

    def chunks(self, rank: int) -> Iterator[Chunk]:
        others = self.runs if self.is_shared else ()
        edges = sorted({edge for runs in others for run in runs for edge in run})
        local_start = 0
        for first, last in self.runs[rank]:
            for start, stop in pairwise([first, *(e for e in edges if first < e < last), last]):
                holders = [
                    i for i, runs in enumerate(others) if any(a <= start < b for a, b in runs)
                ]
                yield Chunk(start, stop - start, local_start, holders or [rank])
                local_start += stop - start
