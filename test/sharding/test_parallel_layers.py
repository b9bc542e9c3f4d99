"""dist.nn's layers, against the whole layers that they are parts of."""

import pytest
import torch
from torch import nn

import dist_c10d as dist
from support.errors import raises

TOKENS = torch.tensor([[0, 10, 4, 4], [3, 7, 8, 1]])


def whole_model():
    torch.manual_seed(0)
    layers = [nn.Embedding(11, 5, padding_idx=4), nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5)]
    return nn.Sequential(*layers, nn.Linear(5, 6, bias=False), nn.Linear(6, 11)).double()


def part_of(whole, rank, size):
    hidden = [7 - size + 1] + [1] * (size - 1)
    return nn.Sequential(
        dist.nn.VocabParallelEmbedding(whole[0], rank, size, "world"),
        dist.nn.ColumnParallelLinear(whole[1], rank, size, "world", hidden),
        nn.Tanh(),
        dist.nn.RowParallelLinear(whole[3], rank, size, "world", hidden),
        dist.nn.RowParallelLinear(whole[4], rank, size, "world", split_input=True),
        dist.nn.VocabParallelHead(whole[5], rank, size, "world"),
    )


def run(model):
    output = model(TOKENS)
    output.sin().sum().backward()
    return output, {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("form", ["eager", "saved script"])
def test_outputs_and_gradients_are_those_of_the_whole_layers(size, form, tmp_path):
    whole = whole_model()
    parts = [part_of(whole, rank, size) for rank in range(size)]
    if form == "saved script":
        for rank, part in enumerate(parts):
            dist.jit.script(part).save(tmp_path / f"{rank}.pt")
        parts = [dist.jit.load(tmp_path / f"{rank}.pt") for rank in range(size)]
    outputs, gradients = zip(*dist.run_local(lambda rank: run(parts[rank]), size), strict=True)

    expected, expected_gradients = run(whole)
    torch.testing.assert_close(outputs, [expected] * size)
    for name, gradient in expected_gradients.items():
        ours = [each[name] for each in gradients]
        if name == "3.bias":
            torch.testing.assert_close(ours, [gradient] * size)
        else:
            dim = 1 if name in ("3.weight", "4.weight") else 0
            torch.testing.assert_close(torch.cat(ours, dim), gradient)


@pytest.mark.parametrize("strict", [False, True])
def test_the_layers_export_with_no_live_group(strict):
    whole = whole_model()
    programs = [
        torch.export.export(part_of(whole, rank, 2), (TOKENS.flip(0),), strict=strict).module()
        for rank in range(2)
    ]
    outputs = dist.run_local(lambda rank: programs[rank](TOKENS), 2)
    torch.testing.assert_close(outputs, [whole(TOKENS)] * 2)


def test_a_part_owns_no_more_than_its_data():
    for parameter in part_of(whole_model(), 1, 3).parameters():
        assert parameter.untyped_storage().nbytes() == parameter.nbytes


@pytest.mark.parametrize("token", [-1, 11])
def test_a_token_outside_the_vocabulary_raises_on_every_rank(token):
    whole = whole_model()

    def look_up(rank):
        with pytest.raises(IndexError):
            part_of(whole, rank, 3)[0](torch.tensor([1, token]))

    dist.run_local(look_up, 3)


def test_autocast_gives_the_dtype_of_the_whole_layer():
    def dtype_on(rank):
        layer = dist.nn.RowParallelLinear(nn.Linear(4, 2), rank, 2, "world")
        with torch.autocast("cpu", torch.bfloat16):
            return layer(torch.ones(2)).dtype

    assert dist.run_local(dtype_on, 2) == [torch.bfloat16] * 2


def test_another_ranks_part_is_refused():
    parts = [part_of(whole_model(), 1 - rank, 2) for rank in range(2)]
    with raises("WrongShard"):
        dist.run_local(lambda rank: parts[rank](TOKENS), 2)


@pytest.mark.parametrize("sizes", [[3], [1, 1], [3, 0], [4, -1], [1, 1, 1]])
def test_sizes_must_cover_the_features(sizes):
    with raises("InvalidArgument", f"3 features cannot be split as {sizes}"):
        dist.nn.ColumnParallelLinear(nn.Linear(2, 3), 0, 2, sizes=sizes)
