"""Every model type that can be built here, against its shards. With `-s`, it prints a table."""

import pytest
import torch

import dist_c10d as dist

zoo = pytest.importorskip("zoo", reason="the models come from transformers")

pytestmark = [pytest.mark.on_request, pytest.mark.deadline(600)]


@pytest.mark.parametrize("kind", zoo.POPULAR + zoo.OTHERS)
def test_tiny_shards_act_as_the_model(kind):
    try:
        model = zoo.tiny(kind)
        expected = zoo.behaviour(model)
    except Exception as error:
        if kind in zoo.POPULAR:
            raise
        pytest.skip(f"the whole model does not run at a tiny size: {error!r:.100}")
    for size in (2, 3):
        zoo.check(model, size, expected)


@pytest.mark.parametrize("kind", zoo.POPULAR)
def test_a_saved_folder_gives_the_values_that_transformers_loads(kind, tmp_path):
    zoo.tiny(kind).save_pretrained(tmp_path)
    shards = zoo.shards_of(tmp_path, 2)
    model = type(shards[0]).from_pretrained(tmp_path)
    torch.testing.assert_close(dist.merge(shards), dict(model.state_dict()), rtol=0, atol=0)
    inputs = zoo.inputs_for(model)
    for output in zoo.on_each(shards, lambda shard: shard(**inputs)[0]):
        zoo.assert_near(output, model(**inputs)[0])


@pytest.mark.parametrize("kind", zoo.POPULAR)
def test_at_its_default_size_each_of_two_ranks_keeps_about_half(kind):
    model = zoo.default(kind)
    plan = dist.plan(model, 2)
    shards = [dist.shard(model, rank, 2, plan=plan) for rank in range(2)]
    kept = max(sum(each.nbytes for each in shard.parameters()) for shard in shards)
    ends = {name.rpartition(".")[2] for name, style in plan.items() if style == "rowwise"}
    print(f"\n{kind:14} {kept / plan.whole_bytes:4.0%} of {plan.whole_bytes >> 20} MiB", *ends)
    assert kept <= 0.65 * plan.whole_bytes
