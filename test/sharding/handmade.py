"""Models that declare no plan, and ways to compare shards with the models that they came from."""

import io

import torch
import torch.nn.functional as F
from torch import nn

import dist_c10d as dist

MLP_PLAN = {"0": "colwise", "2": "rowwise"}


def randomised(model, seed=0):
    """Biases start as zeros and norms as ones, which would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        values = torch.randn(parameter.shape, generator=generator, dtype=torch.float64)
        is_vector = parameter.dim() < 2
        parameter.detach().copy_(
            (values + 1) / 2 if is_vector else values / parameter.size(-1) ** 0.5
        )
    return model


def mlp(seed=0, between=None, hidden=7):
    return randomised(
        nn.Sequential(nn.Linear(3, hidden), between or nn.Tanh(), nn.Linear(hidden, 3)), seed
    )


class Attention(nn.Module):
    """Fused and grouped, with its own names for its counts, a norm of each head, and slopes."""

    def __init__(self, heads=6, key_heads=2, dropout=0.0):
        super().__init__()
        self.n_head, self.n_kv, self.width, self.dropout = heads, key_heads, 4, dropout
        self.window = heads  # The same number, with another meaning.
        self.norm, self.head_norm = nn.LayerNorm(8), nn.LayerNorm(4)
        self.qkv, self.out = nn.Linear(8, 4 * (heads + 2 * key_heads)), nn.Linear(4 * heads, 8)
        self.register_buffer("slopes", 0.5 ** torch.arange(heads).view(-1, 1, 1))

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (-1, self.width)).transpose(1, 2)
        q, k, v = heads.split([self.n_head, self.n_kv, self.n_kv], 1)
        places = torch.arange(x.size(1))
        distance = (places[:, None] - places).abs()
        bias = (-self.slopes * distance).masked_fill(distance > self.window, -1e4)
        dropout = self.dropout if self.training else 0.0
        y = F.scaled_dot_product_attention(self.head_norm(q), k, v, bias, dropout, enable_gqa=True)
        return x + self.out(y.transpose(1, 2).flatten(2))


class GatedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up, self.down = nn.Linear(8, 22), nn.Linear(11, 8)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def language_model(seed=0, dropout=0.0):
    layers = [Attention(dropout=dropout), GatedMlp()]
    model = nn.Sequential(nn.Embedding(37, 8), *layers, nn.Linear(8, 37, bias=False))
    model[3].weight = model[0].weight
    return randomised(model, seed)


def tokens(seed=0):
    return torch.randint(37, (3, 9), generator=torch.Generator().manual_seed(seed))


def shards_of(model, size, plan=None, example=None, **options):
    plan = dist.plan(model, size, plan, example=example)
    return [dist.shard(model, rank, size, "world", plan, **options) for rank in range(size)]


def on_each(shards, fn):
    return dist.run_local(lambda rank: fn(shards[rank]), len(shards))


def reloaded(shards, form, x):
    """Each as torch's own functions load it from a file."""

    def saved(shard):
        file = io.BytesIO()
        if form == "export":
            torch.export.save(torch.export.export(shard, (x,)), file)
        elif form == "trace":
            dist.jit.save(dist.jit.trace(shard, x, check_trace=False), file)
        else:
            dist.jit.save(dist.jit.script(shard), file)
        return io.BytesIO(file.getvalue())

    if form == "export":
        return [torch.export.load(saved(shard)).module() for shard in shards]
    # Tracing makes the calls.
    return list(
        map(dist.jit.load, on_each(shards, saved) if form == "trace" else map(saved, shards))
    )


def assert_near(actual, expected, what="", tolerance=1e-3):
    atol = tolerance * (float(expected.detach().abs().max()) + 0.1)
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol, msg=lambda t: f"{what}: {t}")


def assert_same_gradients(shards, model, tolerance=1e-3):
    """On every rank, so each copy of a whole parameter or a shared head is checked."""
    for name, whole in model.named_parameters():
        values, order = whole.detach().flatten().sort()
        for shard in shards if whole.grad is not None else ():
            parts = {
                key.replace("parametrizations.", "").removesuffix(".original"): part
                for key, part in shard.named_parameters()
            }
            # The weights are random, so a value tells where in the whole parameter it lies.
            part = parts[name].detach().flatten()
            first, last = (
                torch.searchsorted(values, part, side=side) for side in ("left", "right")
            )
            is_known = last - first == 1
            assert is_known.any() and (last > first).all(), name
            expected = whole.grad.flatten()[order[first[is_known]]]
            assert_near(parts[name].grad.flatten()[is_known], expected, name, tolerance)


def assert_acts_as(shards, model, x, convert=lambda shard: shard):
    def run(each):
        output = each(x)
        output.sin().sum().backward()
        return output

    model.zero_grad()
    expected = run(model)
    for output in on_each([convert(shard) for shard in shards], run):
        assert_near(output, expected, tolerance=1e-4)
    assert_same_gradients(shards, model)
