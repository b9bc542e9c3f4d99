"""Finding plans, keeping to given ones, and refusing wrong ones, for hand-written models."""

import copy
import pickle
import sys
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from handmade import (
    MLP_PLAN,
    Attention,
    GatedMlp,
    assert_acts_as,
    assert_near,
    language_model,
    mlp,
    on_each,
    randomised,
    shards_of,
    tokens,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import dist_c10d as dist
from support import processes
from support.errors import raises

X = torch.linspace(-2, 2, 12).view(4, 3)
FEATURES = torch.linspace(0, 99, 2 * 9 * 8).sin().view(2, 9, 8)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_plan_is_found_and_its_shards_script(size):
    model = language_model().eval()
    assert_acts_as(shards_of(model, size), model, tokens())
    model[1].head_norm = nn.Identity()
    assert_acts_as(shards_of(model, size), model, tokens(), dist.jit.script)


def test_a_script_that_could_not_sum_a_gradient_runs_but_does_not_train():
    model = language_model().eval()
    scripts = [dist.jit.script(shard) for shard in shards_of(model, 2)]
    for logits in on_each(scripts, lambda script: script(tokens())):
        assert_near(logits, model(tokens()))
    with pytest.raises(torch.jit.Error, match=r'cannot sum the gradients in "1\.head_norm"'):
        on_each(scripts, lambda script: script.train()(tokens()))


def test_a_plan_shows_its_styles_and_bytes():
    plan = dist.plan(language_model(), 2)
    assert plan == {
        "0": "embedding_rowwise",
        "1.qkv": "colwise",
        "1.head_norm.weight": "replicated_with_grad_allreduce",
        "1.head_norm.bias": "replicated_with_grad_allreduce",
        "1.slopes": "by_head",
        "1.out": "rowwise",
        "2.gate_up": "colwise",
        "2.down": "rowwise",
        "3": "colwise_gather_output",
    }
    assert dist.plan(language_model(), 2, dict(plan)) == plan
    shards = shards_of(language_model(), 2)
    assert plan.rank_bytes == [sum(each.nbytes for each in s.parameters()) for s in shards]
    lines = [line.split() for line in str(plan).splitlines()]
    assert ["*.gate_up", "colwise", "792", "B"] in lines
    assert ["*.norm", "replicate", "64", "B"] in lines
    assert lines[-1] == ["rank", "1:", "2.3", "KiB,", "50%"]


def test_only_the_counts_that_need_to_change_do():
    attention = dist.shard(language_model(), 1, 2)[1]
    assert (attention.n_head, attention.n_kv, attention.width, attention.window) == (3, 1, 4, 6)


@pytest.mark.parametrize(
    ("block", "plan"),
    [
        (GatedMlp, {"gate_up": "colwise", "down": "rowwise"}),
        (Attention, {"qkv": " Colwise", "out": "ROWWISE"}),
    ],
)
def test_a_packed_projection_is_split_part_by_part(block, plan):
    model = randomised(block()).eval()
    assert_acts_as(shards_of(model, 2, plan), model, FEATURES)


def test_a_module_that_is_used_twice_is_split_once():
    model = nn.Sequential(shared := mlp(), shared)
    assert_acts_as(shards_of(model, 3, {"*.0": "colwise", "*.2": "rowwise"}), model, X)


def test_torchs_styles_are_taken():
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel

    model = language_model().eval()
    styles = {
        "0": RowwiseParallel(input_layouts=Replicate()),
        "2.gate_up": ColwiseParallel(),
        "2.down": RowwiseParallel(),
        "3": ColwiseParallel(output_layouts=Replicate()),
    }
    words = ["embedding_rowwise", "colwise", "rowwise", "colwise_gather_output"]
    assert dist.plan(model, 2, styles) == dict(zip(styles, words, strict=True))
    assert_acts_as(shards_of(model, 2, styles), model, tokens())
    for style in (SequenceParallel(), RowwiseParallel(output_layouts=Shard(1))):
        with raises("InvalidArgument", '"2.down"', "is not supported"):
            dist.plan(model, 2, {"2.down": style})


class Alibi(Attention):
    def forward(self, x):
        self.slopes = 0.5 ** torch.arange(self.n_head).view(-1, 1, 1)
        return super().forward(x)


class Rescale(nn.Module):
    """No gradient shows that it looks at all features."""

    def forward(self, x):
        return x / x.detach().abs().amax(-1, keepdim=True)


class CentredInTraining(nn.Module):
    def forward(self, x):
        return x - x.mean(-1, keepdim=True) if self.training else x


class GatedByInput(nn.Module):
    """Only its gradients would be wrong."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 6), nn.Linear(6, 8)

    def forward(self, x):
        return self.down(self.up(x) * x.mean(-1, keepdim=True))


class ShowsWeights(GatedMlp):
    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return torch.cat([self.down(gate * up), gate], -1)


class Clipped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(-1000, 1000)


def clipped():
    return nn.Sequential(nn.Linear(8, 6), nn.Tanh(), Clipped(6, 8))


def with_between(layer):
    return lambda: nn.Sequential(nn.Linear(8, 6), layer, nn.Linear(6, 8))


ATTENTION = {"qkv": "colwise", "out": "rowwise"}
WRONG_PLANS = {
    "a norm over split features": (
        with_between(nn.LayerNorm(6)),
        MLP_PLAN,
        '"2"',
        "depends on all",
    ),
    "a softmax over them": (with_between(nn.Softmax(-1)), MLP_PLAN, '"2"', "depends on all"),
    "a mean in training": (with_between(CentredInTraining()), MLP_PLAN, '"2"', "its output is not"),
    "a scale from them": (with_between(Rescale()), MLP_PLAN, '"2"', "its output is not"),
    "slopes from the count of heads": (
        Alibi,
        ATTENTION,
        '"out"',
        '"colwise_gather_output" for "qkv"',
    ),
    "a whole gradient that is partial": (
        GatedByInput,
        {"up": "colwise", "down": "rowwise"},
        '"down"',
        "gradient",
    ),
    "features that leak": (
        ShowsWeights,
        {"gate_up": "colwise", "down": "rowwise"},
        '"down"',
        "output changes",
    ),
    "a limit on a partial sum": (clipped, MLP_PLAN, '"2"', "not simply its output"),
    "columns alone": (
        GatedMlp,
        {"gate_up": "colwise"},
        '"gate_up"',
        'Pass "colwise_gather_output" for it',
    ),
    "rows alone": (GatedMlp, {"down": "rowwise"}, '"down"', '"gate_up" to be "colwise"'),
    "a norm of heads left whole": (
        Attention,
        {**ATTENTION, "head_norm": "replicate"},
        '"out"',
        "grad_allreduce",
    ),
}


@pytest.mark.parametrize("fault", WRONG_PLANS)
def test_a_wrong_plan_is_refused_and_a_right_one_is_found(fault):
    make, plan, layer, reason = WRONG_PLANS[fault]
    model = randomised(make()).eval()
    with raises("InvalidArgument", f"cannot shard {layer}", reason):
        dist.shard(copy.deepcopy(model).to("meta"), 0, 2, plan=plan)
    shards = shards_of(model, 2, "auto")
    assert_acts_as(shards, model, FEATURES)
    assert sum(each.numel() for each in shards[1].parameters()) < 0.7 * sum(
        each.numel() for each in model.parameters()
    )


def hooked():
    model = mlp()
    model[0].register_forward_hook(lambda _layer, _inputs, output: 2 * output)
    return model


@pytest.mark.parametrize(
    ("make", "size", "plan", "message"),
    [
        (mlp, 0, MLP_PLAN, "there is no rank 0 of 0"),
        (mlp, 2, "colwise", 'a plan is "auto" or a mapping'),
        (mlp, 2, {"up": "colwise"}, '"up" matches no layer'),
        (mlp, 2, {"0": "columns"}, '"0": its style "columns" is none of colwise, rowwise'),
        (mlp, 2, {"1": "colwise"}, '"1": "colwise" is for a Linear, not a Tanh'),
        (mlp, 2, {"0.bias": "colwise"}, '"0.bias": "colwise" is for layers'),
        (mlp, 8, MLP_PLAN, "its features allow at most 7 ranks, not 8"),
        (mlp, 4, {"2": "colwise_rep"}, '"2": 3 features cannot be split among 4 ranks'),
        (hooked, 2, MLP_PLAN, '"0" cannot be split, as it has hooks'),
        (Attention, 7, ATTENTION, "its heads allow at most 6 ranks, not 7"),
        (language_model, 2, {"3": "colwise_gather_output"}, '"3": its weight is tied to "0"'),
        (lambda: dist.shard(mlp(), 0, 2), 2, None, "is a shard already"),
        (
            lambda: nn.Sequential(nn.Embedding(4, 2, max_norm=1)),
            2,
            {"0": "embedding_rowwise"},
            '"0": an embedding with max_norm',
        ),
    ],
)
def test_what_cannot_be_split_is_named(make, size, plan, message):
    with raises("InvalidArgument", message):
        dist.shard(make(), 0, size, plan=plan)


class Fussy(nn.Module):
    """No guess fits its arguments."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(3, 8), nn.Linear(8, 3)

    def forward(self, batch):
        return self.down(F.relu(self.up(batch["x"])))


@pytest.mark.parametrize(
    "wrap", [dist.jit.script, lambda layer: torch.compile(layer, backend="eager")]
)
def test_a_model_may_have_scripted_or_compiled_parts(wrap):
    model = nn.Sequential(mlp(), wrap(randomised(nn.Linear(3, 3), 1)))
    shards = shards_of(model, 2, {"0.0": "colwise", "0.2": "rowwise"})
    assert_acts_as(shards, model, X)


@pytest.mark.parametrize("convert", [lambda shard: shard, dist.jit.script])
def test_torchs_transformer_does_not_give_parts_to_its_fused_kernel(convert):
    layer = nn.TransformerEncoderLayer(8, 2, 32, batch_first=True)
    model = randomised(nn.TransformerEncoder(layer, 2)).eval()
    shards = [convert(shard) for shard in shards_of(model, 2)]
    assert shards[0].state_dict()["layers.1.linear2.weight"].shape == (8, 16)
    for output in on_each(shards, torch.no_grad()(lambda shard: shard(FEATURES))):
        assert_near(output, model(FEATURES))


class Mixture(nn.Module):
    """There are more experts than the proof has tokens."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 12), nn.ModuleList(GatedMlp() for _ in range(12))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            y[chosen == number] = expert(x[chosen == number])
        return y * weights[..., None]


def test_a_list_of_experts_is_split():
    model = randomised(Mixture())
    plan = dist.plan(model, 2)
    assert max(plan.rank_bytes) < 0.6 * plan.whole_bytes
    assert_acts_as(shards_of(model, 2, plan), model, FEATURES)


class FusedOnGpu(GatedMlp):
    def forward(self, x):
        if x.is_cuda:
            return F.linear(F.glu(self.gate_up(x)), self.down.weight)
        return super().forward(x)


def test_a_weight_that_a_path_for_gpus_uses_stays_whole():
    assert dist.plan(FusedOnGpu(), 2) == {"gate_up": "colwise_gather_output"}


def test_a_model_that_cannot_be_guessed_at_takes_an_example():
    model, batch, plan = randomised(Fussy()), {"x": X}, {"up": "colwise", "down": "rowwise"}
    assert dist.plan(model, 2, example=(batch,)) == plan
    assert dist.plan(model, 2, example={"batch": batch}) == plan
    with pytest.warns(UserWarning, match='100% of the model.s bytes stay whole.*"up"'):
        dist.shard(model, 0, 2)
    with pytest.warns(UserWarning, match="gather their features"):
        assert_acts_as(shards_of(model, 2, plan), model, batch)
    with raises("InvalidArgument", "the model cannot be run on `example`", "TypeError"):
        dist.plan(model, 2, example=X)


def test_a_plan_is_proved_again_for_a_model_that_has_changed():
    model = mlp(between=nn.Identity())
    plan = dist.plan(model, 2, MLP_PLAN)
    model[1] = nn.Softmax(-1)
    with raises("InvalidArgument", '"2"'):
        dist.shard(model, 0, 2, plan=plan)


class Scaled(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) * 3 + (tokens == 20)[..., None]


def test_a_subclass_of_embedding_keeps_its_code():
    model = randomised(nn.Sequential(Scaled(37, 4, padding_idx=20)))
    shards = [pickle.loads(pickle.dumps(shard)) for shard in shards_of(model, 2)]
    assert [len(shard[0].weight) for shard in shards] == [19, 18]
    assert_acts_as(shards, model, torch.arange(37))
    with raises("InvalidArgument", 'TorchScript cannot compile "0"'):
        dist.jit.script(shards[0])


def test_the_model_and_the_random_state_are_unchanged():
    model = language_model(dropout=0.5).eval()
    model[0].requires_grad_(False)
    description, logits, state = repr(model), model(tokens()), torch.get_rng_state()
    with torch.no_grad(), torch.device("meta"):
        shard = dist.shard(model, 1, 2, dist.ProcessGroup("mine"))
    assert torch.equal(torch.get_rng_state(), state)
    assert (shard[3].weight.requires_grad, shard[3].training) == (False, False)
    assert shard[3].weight is shard[0].weight
    assert shard[3].group.name() == "mine"
    for tensor in [*shard.parameters(), *shard.buffers()]:
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        tensor.detach().zero_()
    assert repr(model) == description
    assert torch.equal(model(tokens()), logits)


def test_one_rank_of_a_live_group_can_make_every_shard():
    def widths(_rank):
        return [len(dist.shard(mlp(), r, 2, "world", MLP_PLAN)[0].weight) for r in range(2)]

    assert dist.run_local(widths, 1) == [[4, 3]]


def compiled_checkpoint(shard):
    call = partial(checkpoint, shard, use_reentrant=False)
    return torch.compile(lambda x: call(x), fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("form", ["trace", "export", "strict export", "compile"])
def test_a_shard_with_shared_heads_becomes_a_graph(form):
    convert = {
        "trace": lambda shard: dist.jit.trace(shard, tokens(1), check_trace=False),
        "export": lambda shard: torch.export.export(shard, (tokens(1),)).module(),
        "strict export": lambda shard: torch.export.export(
            shard, (tokens(1),), strict=True
        ).module(),
        "compile": compiled_checkpoint,
    }[form]
    model = language_model().eval()
    shards = shards_of(model, 3)
    if form == "trace":  # Tracing makes the calls.
        graphs = dist.run_local(lambda rank: convert(shards[rank]), 3)
        convert = dict(zip(shards, graphs, strict=True)).get
    assert_acts_as(shards, model, tokens(), convert)


def modules_after_sharding(_rank):
    dist.shard(nn.Sequential(nn.Linear(2, 4), nn.Dropout(), nn.Linear(4, 2)), 0, 2)
    return set(sys.modules)


def test_sharding_imports_nothing_slow():
    slow = {"transformers", "safetensors", "torch._dynamo", "torch.distributed.tensor"}
    with processes.Job(1) as job:
        assert not job.start(0, modules_after_sharding).result() & slow


def test_the_proof_keeps_the_activations_of_only_a_few_blocks():
    made, alive = [], []

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

        def forward(self, x):
            y = self.up(x).tanh()
            if type(self.up) is not nn.Linear:  # Only in a shard.
                made.append(weakref.ref(y.untyped_storage()))
                alive.append(sum(each() is not None for each in made))
            return x + self.down(y)

    model = nn.Sequential(*(Block() for _ in range(20)))
    dist.plan(
        model, 2, {"*.up": "colwise_gather_output", "*.down": "replicate"}, example=torch.ones(3, 8)
    )
    assert 0 < max(alive) < 20
