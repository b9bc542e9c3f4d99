"""A small message-passing potential, for one rank's atoms: `python model.py FILE` saves it.

FILE ends in .pt, or in .pt2 and is followed by the number of ranks. Each layer needs the features
of the ghosts: neighbours that other ranks own. The backward pass of that exchange returns the
forces on ghosts to their owners.
"""

import math
import sys

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import dist_c10d as dist


class Potential(nn.Module):
    def __init__(self, features: int = 8, layers: int = 2) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.cutoff = 1.5
        self.group = dist.ProcessGroup("world")
        self.species = nn.Parameter(torch.randn(features))
        self.decays = nn.Parameter(torch.rand(features))
        self.layers = nn.ModuleList(nn.Linear(features, features) for _ in range(layers))
        self.readout = nn.Linear(features, 1)
        self.double().requires_grad_(False)

    def with_ghosts(self, values: Tensor, sent: Tensor, counts: Tensor) -> Tensor:
        ghosts, _ = dist.functional.exchange(values.index_select(0, sent), counts, self.group)
        return torch.cat([values, ghosts])

    def forward(
        self, positions: Tensor, sent: Tensor, counts: Tensor, centres: Tensor, neighbours: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The energy of all atoms, and the forces on these.

        `sent` lists the atoms that other ranks need, and `counts` how many go to each. A pair is an
        atom in `centres` and one in `neighbours`, where ghosts are numbered after this rank's own.
        """
        positions = positions.detach().requires_grad_()
        ends = self.with_ghosts(positions, sent, counts).index_select(0, neighbours)
        distances = (ends - positions.index_select(0, centres)).square().sum(1, keepdim=True).sqrt()
        fading = (distances.clamp(max=self.cutoff) * (math.pi / self.cutoff)).cos() + 1
        filters = fading * (-distances * self.decays).exp()

        # Tied to the positions, so that every rank runs backward through every exchange.
        features = self.species + 0 * positions[:, :1]
        for layer in self.layers:
            messages = (
                self.with_ghosts(features, sent, counts).index_select(0, neighbours) * filters
            )
            features = (
                features + layer(torch.zeros_like(features).index_add(0, centres, messages)).tanh()
            )

        energy = self.readout(features).sum() + (fading / distances**4).sum()
        gradient = torch.autograd.grad([energy], [positions])[0]
        assert gradient is not None
        return dist.functional.all_reduce(energy.detach(), "sum", self.group), -gradient


def package(model: Potential, ranks: int, path: str) -> None:
    """torch.export does not follow autograd.grad, so make_fx first writes the backward pass out."""
    sent, centres, neighbours = (torch.zeros(count, dtype=torch.int64) for count in (7, 11, 11))
    example = (torch.rand(13, 3).double(), sent, torch.zeros(ranks).long(), centres, neighbours)
    graph = make_fx(model, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*example)
    any_length = {0: Dim.AUTO}
    dist.package(graph, example, path, dynamic_shapes=[*[any_length] * 2, None, *[any_length] * 2])


if __name__ == "__main__":
    if sys.argv[1].endswith(".pt2"):
        package(Potential(), int(sys.argv[2]), sys.argv[1])
    else:
        dist.jit.script(Potential()).save(sys.argv[1])
