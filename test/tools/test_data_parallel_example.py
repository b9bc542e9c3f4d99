"""examples/data_parallel, on one rank and on several."""

import pytest
import torch
from programs import output_of

import dist_c10d as dist


def train(ranks, folder):
    """The losses that were printed, and the final weights."""
    path = folder / f"weights{ranks}.pt"
    output = output_of("dist-c10d", "launch", "-n", ranks, "data_parallel_train", path)
    return [float(line.split()[-1]) for line in output.splitlines()], dist.jit.load(
        path
    ).state_dict()


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_reach_the_single_process_weights(ranks, tmp_path):
    expected_losses, expected_weights = train(1, tmp_path)
    assert expected_losses[-1] < expected_losses[0] / 10
    assert len(expected_weights) == 4

    losses, weights = train(ranks, tmp_path)
    assert losses == pytest.approx(expected_losses, rel=1e-3)
    torch.testing.assert_close(weights, expected_weights, atol=1e-4, rtol=0)
