"""Training a shard gives the whole model's result, or is refused."""

import contextlib
import copy
import gc
import math

import pytest
import torch
import torch.nn.functional as F
from handmade import (
    assert_near,
    language_model,
    mlp,
    on_each,
    randomised,
    reloaded,
    shards_of,
    tokens,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import dist_c10d as dist
from support import processes
from support.errors import raises


def loss_of(model, batch):
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


@pytest.mark.parametrize("norm_type", [1, 2, math.inf])
def test_clipping_uses_the_whole_norm(norm_type):
    def clipped(model, clip):
        loss_of(model, tokens()).backward()
        norm = clip(model.parameters(), 0.01, norm_type)
        return norm, clip(model.parameters(), math.inf, norm_type)

    model = language_model()
    shards = [copy.deepcopy(shard) for shard in shards_of(model, 3)]  # Two share a head.
    norms = on_each(shards, lambda shard: clipped(shard, dist.nn.clip_grad_norm_))
    torch.testing.assert_close(norms, [clipped(model, nn.utils.clip_grad_norm_)] * 3)


@pytest.mark.parametrize(
    "norm",
    [
        lambda each: nn.utils.clip_grad_norm_(each, 1),
        lambda each: nn.utils.clip_grad_norm_(each, 1, foreach=False),
        lambda each: torch.cat([p.grad.detach().flatten() for p in each]).norm(),
        lambda each: sum(p.grad.data.pow(2).sum() for p in each),
    ],
)
def test_the_norm_of_a_part_is_refused(norm):
    shards = shards_of(mlp().requires_grad_(False), 2)
    on_each(shards, lambda shard: shard.requires_grad_()(torch.ones(3)).sum().backward())
    with raises("InvalidArgument", "dist.nn.clip_grad_norm_"):
        norm(list(shards[0].parameters()))


@pytest.mark.parametrize("form", ["script", "trace", "export", "layers"])
def test_a_shard_from_a_file_is_clipped_by_the_whole_norm_or_refused(form):
    def clipped(module, clip, **group):
        module(x).sin().sum().backward()
        return [clip(module.parameters(), limit, **group) for limit in (0.01, math.inf)]

    def by_hand(rank):
        up = dist.nn.ColumnParallelLinear(model[0], rank, 3, "world")
        return nn.Sequential(up, nn.Tanh(), dist.nn.RowParallelLinear(model[2], rank, 3, "world"))

    if form == "layers":
        model, x = mlp(), torch.ones(3)
        loaded = reloaded(map(by_hand, range(3)), "script", x)
    else:
        model, x = language_model(), tokens()
        model[1].head_norm, model[3] = nn.Identity(), nn.Identity()
        loaded = reloaded(shards_of(model, 3), form, x)  # Two share a head.
    gc.collect()  # Python's objects for a script's parameters must not be what keeps the marks.
    norms = on_each(loaded, lambda each: clipped(each, dist.nn.clip_grad_norm_, group="world"))
    torch.testing.assert_close(norms, [clipped(model, nn.utils.clip_grad_norm_)] * 3)
    with raises("InvalidArgument", "Use dist.nn.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(loaded[0].parameters(), 1)
    with raises("InvalidArgument", "loaded from a file", "Pass `group`"):
        dist.nn.clip_grad_norm_(loaded[0].parameters(), 1)
    with raises("InvalidArgument", "Adafactor does not update each element by itself"):
        torch.optim.Adafactor(loaded[0].parameters()).step()


def test_a_loaded_script_can_be_copied():
    scripts = [copy.deepcopy(each) for each in reloaded(shards_of(mlp(), 2), "script", None)]
    assert_near(on_each(scripts, lambda script: script(torch.ones(3)))[1], mlp()(torch.ones(3)))


def test_parameters_that_were_replaced_are_still_known_as_parts():
    shards = [shard.to_empty(device="cpu") for shard in shards_of(mlp().to("meta"), 2)]
    on_each(shards, lambda shard: shard(torch.ones(3)).sum().backward())
    with raises("InvalidArgument", "dist.nn.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(shards[0].parameters(), 1)


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    def step(rank):
        shard, scaler = shards[rank], torch.amp.GradScaler("cpu")
        optimizer, before = torch.optim.SGD(shard.parameters(), 1), shard[2].bias.clone()
        scaler.scale(shard(torch.ones(3)).sum()).backward()
        shard[0].weight.grad[0, 0] = math.inf if rank else 0
        scaler.step(optimizer)
        return torch.equal(shard[2].bias, before)

    shards = shards_of(mlp(), 2)
    assert dist.run_local(step, 2) == [True, True]


class Sign(torch.optim.Optimizer):
    def __init__(self, parameters, lr, is_scaled=False):
        super().__init__(parameters, {"lr": lr, "is_scaled": is_scaled})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                each -= group["lr"] * each.grad.tanh() * (each.std() if group["is_scaled"] else 1)


def train(model, optimizer, steps, clip=None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, tokens(step)).backward()
        if clip:
            assert clip(model.parameters(), 0.1) > 0.1
        optimizer.step()


@pytest.mark.parametrize("name", ["Adagrad", "NAdam", "Sign"])
def test_an_element_wise_optimiser_gives_the_whole_result(name):
    def trained(model):
        train(model, getattr(torch.optim, name, Sign)(model.parameters(), lr=0.01), range(2))
        return model

    model = language_model().double()
    merged = dist.merge(on_each(shards_of(model, 3), trained))
    torch.testing.assert_close(merged, dict(trained(model).state_dict()), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", ["Adafactor", "Muon", "LBFGS", "Sign"])
def test_any_other_optimiser_is_refused(name):
    weights = [dist.shard(mlp(), 0, 2)[0].weight]
    make = getattr(torch.optim, name, lambda *args: Sign(*args, is_scaled=True))
    with raises("InvalidArgument", f"{name} does not update each element by itself"):
        make(weights, 0.01).step()


class Noisy(nn.Module):
    """Drops split features and then whole ones, and shows the former's mask in its output."""

    def __init__(self, width, form):
        super().__init__()
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)
        self.inner, self.form = nn.Dropout(), form
        self.outer = self.inner if form == "one module" else nn.Dropout()
        nn.init.zeros_(self.up.weight), nn.init.ones_(self.up.bias)
        nn.init.eye_(self.down.weight), nn.init.zeros_(self.down.bias)

    def forward(self, x):
        if self.form == "functional":
            y = self.down(F.dropout(self.up(x), training=self.training))
            return y, F.dropout(y, training=self.training)
        y = self.up(x)
        y = self.down(self.inner(y) if self.training or self.form != "in training" else y)
        return y, self.outer(y)


FORMS = ["functional", "two modules", "one module", "in training", "script"]


def drop(rank, has_one_seed):
    results = []
    for width, form in [(w, f) for w in (7, 8) for f in FORMS]:
        shard = dist.shard(Noisy(width, form), rank, 2, "world")
        shard = dist.jit.script(shard) if form == "script" else shard
        if has_one_seed is not None:
            torch.manual_seed(0 if has_one_seed else rank)
        results.append([each.detach() for _ in "12" for each in shard(torch.ones(500, width))])
    return results, torch.rand(1)


@pytest.mark.parametrize("ranks", ["one seed", "two seeds", "threads"])
def test_masks_agree_on_whole_features_and_are_independent_on_split_ones(ranks):
    if ranks == "threads":
        first, second = dist.run_local(lambda rank: drop(rank, None), 2)
    else:
        first, second = processes.run(drop, 2, None, ranks == "one seed")
        assert torch.equal(first[1], second[1]) == (ranks == "one seed")
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)
    for inner, outer, next_inner, _ in first[0]:
        assert inner.unique().tolist() == [0, 2] and outer.unique().tolist() == [0, 2 * 2]
        ours, theirs = inner[:, :4].flatten()[:1500], inner[:, 4:].flatten()[:1500]
        for agreement in (ours == theirs, inner[:, :3] == inner[:, 4:7], inner == next_inner):
            assert 0.4 < agreement.float().mean() < 0.6


class Recomputed(nn.Sequential):
    recomputes = True

    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x)
        return x


def gradients_with_dropout(rank):
    shard, results = dist.shard(Recomputed(*language_model(dropout=0.5)), rank, 2), []
    assert shard[1].n_head == 3
    for shard.recomputes in (False, True):
        torch.manual_seed(rank)
        shard.zero_grad()
        loss_of(shard, tokens()).backward()
        results.append([each.grad for each in shard.parameters()])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return shard[1].norm.weight.grad


def test_a_checkpoint_replays_the_same_masks(job_results):
    assert torch.equal(*job_results["recomputed"][:2])


class Sampler(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def test_a_model_that_samples_in_eval_draws_as_the_whole_one():
    model = nn.Sequential(Sampler(), mlp()).eval()
    shards = shards_of(model, 2, {"1.0": "colwise", "1.2": "rowwise"})
    torch.manual_seed(0)
    expected = model(torch.ones(3))
    torch.manual_seed(0)
    torch.testing.assert_close(on_each(shards, lambda shard: shard(torch.ones(3))), [expected] * 2)


class Writer(nn.Sequential):
    def generate(self, text):
        for _ in range(5):
            text = torch.cat([text, self(text)[:, -1].softmax(-1).multinomial(1)], 1)
        return text.tolist()


def test_a_generate_of_ones_own_samples_one_sequence():
    model = Writer(*language_model()).eval()
    shards = shards_of(model, 2)
    torch.manual_seed(0)
    expected = model.generate(tokens())
    torch.manual_seed(0)
    assert on_each(shards, lambda shard: shard.generate(tokens())) == [expected] * 2


def test_a_graph_that_would_draw_apart_is_refused():
    model = language_model(dropout=0.5)
    model[1].head_norm = nn.Identity()
    shards = shards_of(model, 2)
    with raises("InvalidArgument", "Call eval() first"):
        torch.export.export(shards[0], (tokens(),))
    scripts = [dist.jit.script(shard) for shard in shards]
    with pytest.raises(torch.jit.Error, match="draws random numbers outside"):
        on_each(scripts, lambda script: script(tokens()))
    for logits in on_each(scripts, lambda script: script.eval()(tokens())):
        assert_near(logits, model.eval()(tokens()))


class DropsBeside(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(3, 8), nn.Linear(8, 3)

    def forward(self, x):
        hidden = self.up(x)
        return F.dropout(x, training=self.training) + self.down(hidden)


def test_training_that_would_drift_apart_is_refused():
    with raises("InvalidArgument", "would drift apart"):
        dist.shard(randomised(DropsBeside()), 0, 2)(torch.ones(3))


def in_parallel(place, replica):
    shard = dist.shard(mlp(hidden=8), place, 2)
    for form in (shard, dist.jit.script(shard)):
        with raises("WrongShard", "DistributedDataParallel spans"):
            DistributedDataParallel(form, process_group=dist.to_torch("tp"))
    assert torch.equal(shard[0].weight, mlp(hidden=8)[0].weight.chunk(2)[place])
    shard = dist.shard(language_model(), place, 2)
    options = {"process_group": dist.to_torch("dp"), "gradient_as_bucket_view": True}
    wrapper = DistributedDataParallel(shard, **options)
    optimizer = torch.optim.SGD(shard.parameters(), 1)
    for step in range(3):
        optimizer.zero_grad()
        loss_of(wrapper, tokens(2 * step + replica)).backward()
        with raises("InvalidArgument", "dist.nn.clip_grad_norm_"):
            nn.utils.clip_grad_norm_(shard.parameters(), 0.1)
        dist.nn.clip_grad_norm_(shard.parameters(), 0.1)
        optimizer.step()
    return shard.state_dict()


def test_data_parallelism_works_across_shards_that_are_alike_and_is_refused_otherwise(job_results):
    states = job_results["data parallel"]
    model = language_model()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    for step in range(3):
        optimizer.zero_grad()
        loss_of(model, torch.cat([tokens(2 * step), tokens(2 * step + 1)])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    for replica in (states[:2], states[2:]):
        torch.testing.assert_close(dist.merge(replica), dict(model.state_dict()))


def resume(rank, size, folder, steps):
    from torch.distributed import checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    # Those that resume start from a different model each.
    shard = dist.shard(language_model(seed=steps[0] * (rank + 1)).double(), rank, size, "world")
    optimizer = torch.optim.AdamW(shard.parameters(), 0.01)
    if steps[0]:
        weights, moments = get_state_dict(shard, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder / str(steps[0]))
        set_state_dict(shard, optimizer, model_state_dict=weights, optim_state_dict=moments)
    train(shard, optimizer, steps, dist.nn.clip_grad_norm_)
    state = dict(zip(["model", "optimizer"], get_state_dict(shard, optimizer), strict=True))
    if steps[0]:
        dcp.async_save(state, checkpoint_id=folder / str(steps.stop)).result()
    else:
        dcp.save(state, checkpoint_id=folder / str(steps.stop))
    return shard.state_dict()


@contextlib.contextmanager
def both_worlds(rank, size, folder):
    place = {"rank": rank, "world_size": size}
    torch.distributed.init_process_group("gloo", f"file://{folder}/torch{size}", **place)
    dist.init_process_group(init_method=f"file://{folder}/store{size}", **place)
    yield
    dist.destroy_process_group()
    torch.distributed.destroy_process_group()


def in_worlds_of_each_size(rank, folder):
    results = {}
    with both_worlds(rank, 4, folder):
        mesh = dist.new_mesh({"dp": 2, "tp": 2})
        results["recomputed"] = gradients_with_dropout(mesh["tp"].rank())
        results["data parallel"] = in_parallel(mesh["tp"].rank(), mesh["dp"].rank())
    for size, steps in [(2, range(10)), (3, range(10, 20))]:
        if rank < size:
            with both_worlds(rank, size, folder):
                results["resumed"] = resume(rank, size, folder, steps)
    return results


@pytest.fixture(scope="module")
def job_results(tmp_path_factory):
    """One job serves three tests, since most of its time goes to importing torch's compiler."""
    folder = tmp_path_factory.mktemp("job")
    with processes.Job(4) as job:
        job.start_all(in_worlds_of_each_size, folder)
        ranks = job.results()
    return {"folder": folder} | {k: [each[k] for each in ranks if k in each] for k in ranks[0]}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_training_is_saved_on_two_ranks_and_resumed_on_three(job_results):
    from torch.distributed import checkpoint as dcp

    model = language_model().double()
    train(model, torch.optim.AdamW(model.parameters(), 0.01), range(20), nn.utils.clip_grad_norm_)
    whole = language_model(seed=5).double().state_dict()
    dcp.load({"model": whole}, checkpoint_id=job_results["folder"] / "20")
    for result in (dist.merge(job_results["resumed"]), whole):
        torch.testing.assert_close(dict(result), dict(model.state_dict()), atol=1e-6, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_of_one_rank_alone_is_refused(tmp_path):
    from torch.distributed import checkpoint as dcp

    with pytest.raises(dcp.CheckpointException, match="would save one rank's part alone"):
        dcp.save(dist.shard(mlp(), 0, 2).state_dict(), checkpoint_id=tmp_path)
