"""A shard knows its place in its set, in a call and in a state_dict; and a set merges."""

import io
from pathlib import Path

import pytest
import torch
from handmade import assert_near, language_model, mlp, on_each, reloaded, shards_of, tokens
from torch import nn

import dist_c10d as dist
from support.errors import raises

GATHERED = {"2.gate_up": "colwise_gather_output", "2.down": "rowwise_split_input"}


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def through_safetensors(state):
    safetensors = pytest.importorskip("safetensors.torch", reason="it is the format under test")
    return safetensors.load(safetensors.save({name: each.clone() for name, each in state.items()}))


def assert_gives_the_logits_of(shards, model):
    for logits in on_each(shards, lambda shard: shard(tokens())):
        assert_near(logits, model(tokens()), tolerance=1e-5)


@pytest.mark.parametrize("form", ["eager", "script", "export"])
@pytest.mark.parametrize("difference", ["one value", "the plan"])
def test_shards_of_two_sets_do_not_work_together(difference, form):
    other, plan = mlp(), None
    if difference == "one value":
        other[0].weight.detach()[0, 1] += 1e-3  # In the part that rank 1 does not hold.
    else:
        plan = {"0": "colwise_gather_output", "2": "rowwise_split_input"}
    shards = [shards_of(mlp(), 2)[0], shards_of(other, 2, plan)[1]]
    shards = shards if form == "eager" else reloaded(shards, form, torch.ones(3))
    with raises("WrongShard"):
        on_each(shards, lambda shard: shard(torch.ones(3)))


@pytest.mark.parametrize("stored", [through_a_file, through_safetensors])
def test_a_state_dict_loads_only_in_its_place_and_brings_its_set(stored):
    model = language_model()
    states = [stored(shard.state_dict()) for shard in shards_of(model, 2)]
    shards = [dist.shard(language_model(seed=rank + 1), rank, 2, "world") for rank in range(2)]
    with raises("WrongShard", "that of rank 0 of 2, but the shard is rank 1 of 2"):
        shards[1].load_state_dict(states[0])
    with raises("WrongShard", "another plan"):
        dist.shard(model, 0, 2, plan=GATHERED).load_state_dict(states[0])
    with raises("WrongShard", '"gate_up.weight" is the part of another rank'):
        shards[1][2].load_state_dict(through_a_file(shards[0][2].state_dict()))
    for shard, state in zip(shards, states, strict=True):
        shard.load_state_dict(state)
    assert_gives_the_logits_of(shards, model)
    merged = dist.merge(states[::-1])
    torch.testing.assert_close(merged, dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["new script", "script", "trace", "export"])
def test_a_graph_loads_only_the_state_dict_of_its_own_rank(form):
    model, x = mlp(hidden=8), torch.ones(3)  # The ranks' parts have one shape.
    shards = shards_of(model, 2)
    graphs = [*map(dist.jit.script, shards)] if form == "new script" else reloaded(shards, form, x)
    states = [through_a_file(graph.state_dict()) for graph in graphs]
    with raises("WrongShard", "that of rank 0 of 2, but the shard is rank 1 of 2"):
        shards[1].load_state_dict(states[0])
    for state in (states[0], shards[0].state_dict()):
        with pytest.raises(RuntimeError, match="size mismatch for dist_c10d_shard"):
            graphs[1].load_state_dict(state, strict=False)
    graphs[0].load_state_dict(shards[0].state_dict())
    graphs[1].load_state_dict(states[1])
    torch.testing.assert_close(on_each(graphs, lambda graph: graph(x)), [model(x)] * 2)
    torch.testing.assert_close(dist.merge(graphs), dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["eager", "whole embedding", "script", "trace", "export"])
def test_ranks_that_sample_tokens_by_themselves_are_refused(form):
    def sample(rank):
        logits = shards[rank](tokens())
        generator = torch.Generator().manual_seed(rank // 2)
        text = logits.flatten(0, 1).softmax(-1).multinomial(1, generator=generator).view(3, 9)
        with refusal():
            shards[rank](text)

    def refusal():
        if form in ("trace", "export"):
            return pytest.raises((IndexError, RuntimeError), match="out of range")
        message = r"dist_c10d:Mismatch\] group rank 2 gave its shard other tokens"
        return pytest.raises((dist.DistError, torch.jit.Error), match=message)

    plan = {"1": "auto", "2": "auto"} if form == "whole embedding" else None
    shards = shards_of(language_model().eval(), 3, plan)
    if form in ("script", "trace", "export"):
        shards = reloaded(shards, form, tokens(1))
    dist.run_local(sample, 3)


class Positions(nn.Embedding):
    def forward(self, length):
        return super().forward(torch.arange(length))


class TypedPositions(nn.Embedding):
    def forward(self, length: int):
        return self.weight[:length]


class WithPositions(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.positions, self.mlp = kind(4, 3), mlp()

    def forward(self, x):
        return self.mlp(x + self.positions(x.size(0)))


@pytest.mark.parametrize(
    ("kind", "convert"), [(Positions, lambda shard: shard), (TypedPositions, dist.jit.script)]
)
def test_an_embedding_may_take_something_other_than_tokens(kind, convert):
    model, x = WithPositions(kind), torch.ones(2, 3)
    shards = shards_of(model, 2, {"mlp.0": "colwise", "mlp.2": "rowwise"}, x)
    torch.testing.assert_close(on_each([*map(convert, shards)], lambda s: s(x)), [model(x)] * 2)


def test_the_comparison_of_tokens_can_be_mapped_over():
    model = language_model().eval()
    shards = shards_of(model, 2, {"0": "auto", "2": "auto", "3": "auto"})
    for vectors in on_each(shards, lambda shard: torch.vmap(shard[0])(tokens())):
        assert_near(vectors, model[0](tokens()))


@pytest.mark.parametrize("assign", [False, True])
def test_a_shard_on_the_meta_device_takes_its_part_of_a_whole_state_dict(assign):
    model, shards = language_model(), shards_of(language_model().to("meta"), 3)
    for shard in shards:
        (shard if assign else shard.to_empty(device="cpu")).load_state_dict(
            model.state_dict(), assign=assign
        )
    assert_gives_the_logits_of(shards, model)


def test_layers_that_release_0_2_0_pickled_still_run():
    """They are two ranks' copies of one head of keys, whose weight is [[1, 2]], with no bias."""
    layers = torch.load(Path(__file__).with_name("shared_head-0.2.0.pth"), weights_only=False)
    on_each(layers, lambda layer: layer(torch.tensor([3.0, 4.0])).square().sum().backward())
    assert [layer.weight.grad.tolist() for layer in layers] == [[[132, 176]]] * 2


def test_merging_takes_one_whole_set():
    shards = shards_of(language_model(), 3)
    merged = dist.merge(shards)
    assert merged["0.weight"] is merged["3.weight"]
    with raises("WrongShard", "each of 3 ranks once, not [0, 0, 2]"):
        dist.merge([shards[0], shards[0], shards[2]])
    with raises("WrongShard", "different models, or different plans"):
        dist.merge([*shards[:2], dist.shard(language_model(seed=1), 2, 3)])
    with raises("InvalidArgument", "dist_c10d_shard"):
        dist.merge([merged])
    shards[1][1].norm.bias.detach().add_(1)
    with raises("WrongShard", '"1.norm.bias" should be the same on every rank'):
        dist.merge(shards)
