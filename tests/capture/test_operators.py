"""Every translation against PyTorch's own output, at the example's sizes and at others.

Tracing is the slow part, so each table is traced as one model with an output per entry.
"""

import functools

import pytest
import torch
from support.capturing import Function, operators, randn, reloaded, run
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from qfuse import ops
from qfuse.frontends.torch import capture

torch.manual_seed(0)
W, V, ROW, COLUMN = randn(6, 5), randn(5, 6), randn(6), randn(4, 1, 1)
KERNEL, KERNEL_1D = randn(6, 2, 3, 2), randn(4, 3, 3)
PICKS = torch.tensor([2, 0, 3])


def trained(norm):
    for tensor in (*norm.parameters(), *norm.buffers()):
        if tensor.is_floating_point():
            tensor.data.uniform_(0.5, 1.5)
    return norm


def add_in_place(x, y):
    z = x * 2
    z += y
    return z.sub_(x, alpha=3).relu_()


def add_into(x, y):
    out = torch.empty_like(x)
    torch.add(x, y, alpha=2, out=out)
    return out.relu()


def assigned(key, value):
    def assign(x, y):
        z = x.clone()
        z[key(x)] = value(y)
        return z

    return assign


def through_view(x, y):
    z = x + 1
    view = z[:, :2]
    z.mul_(2)
    view.add_(1)
    return view + 0, z


# Functions of two [batch, 4, height, 6] tensors.
ARITHMETIC = {
    "add": lambda x, y: (x + y, x + x, torch.add(x, y, alpha=-0.5), x + 2, 2.5 + x),
    "add broadcast": lambda x, y: (x + ROW, COLUMN + x, y[:, :1] + x, torch.add(x, 3, alpha=2)),
    "sub": lambda x, y: (x - y, torch.sub(x, y, alpha=3), ROW - x, torch.sub(x, 1, alpha=2)),
    "rsub": lambda x, y: (1 - x, torch.rsub(x, y, alpha=2), torch.rsub(x, 3, alpha=-2)),
    "in place": add_in_place,
    "mul div": lambda x, y: (x * y, -x, x / (y.abs() + 1), 2 / (x * x + 1), x.square()),
    "pow": lambda x, y: [(x.abs() + 1) ** p for p in (1, 2, 3, 4, 0.5, -0.5, -1, -2)] + [2**x],
    "extremes": lambda x, y: (torch.maximum(x, y), torch.min(x, y), x.clamp(y, y + 1)),
    "clamp": lambda x, y: (x.clamp(-1, 0.5), x.clamp(max=0), x.clamp_min(1), x.clamp(1, -1)),
    "relu": lambda x, y: (x.relu(), F.relu6(x * 9), F.hardtanh(x), F.leaky_relu(x, 0.2)),
    "prelu": lambda x, y: (F.prelu(x, ROW[:4]), F.prelu(x, ROW[:1])),
    "smooth": lambda x, y: (x.sigmoid(), x.tanh(), x.erf(), x.exp(), F.silu(x), F.mish(x)),
    "waves": lambda x, y: (x.sin(), (x * 100).cos()),
    "roots": lambda x, y: (x.abs().sqrt(), (x * x + 1).rsqrt(), (x * x + 1).log()),
    "gelu": lambda x, y: (F.gelu(x), F.gelu(x, approximate="tanh"), F.glu(x, 1)),
    "hard": lambda x, y: (F.hardswish(x * 4), F.hardsigmoid(x * 4)),
    "elu": lambda x, y: (F.elu(x, 0.5), F.selu(x), F.celu(x, 2.0)),
    "softplus": lambda x, y: (F.softplus(x), F.softplus(x, 2), F.logsigmoid(x)),
    "addcmul": lambda x, y: (x.addcmul(y, y, value=2), x.addcdiv(y, x * x + 1)),
    "compare": lambda x, y: (x > y, x >= 0, x < y, x <= 0.5, x == x.relu(), x != x.relu()),
    "logic": lambda x, y: ((x > 0) & (y > 0), (x > 0) | ~(y > 0), (x > 0) ^ (y > 0)),
    "logical": lambda x, y: (torch.logical_and(x.relu(), y), torch.logical_not(x.relu())),
    "where": lambda x, y: (torch.where(x > 0, x, 0), x.masked_fill(y > 0, float("-inf"))),
    "not finite": lambda x, y: ((x / x.relu()).isinf(), (x.relu() / x.relu()).isnan()),
    "promotion": lambda x, y: (x + (y > 0), (x * 9).long() * 0.5, (x > 0) + (y > 0), x.int() + 1),
    "integers": lambda x, y: ((n := (x * 9).long()) // 4, n % -4, n / 4, n.abs(), n.clamp(0), ~n),
    "bytes": lambda x, y: (x.abs() * 50).to(torch.uint8) * 3,
    "sizes": lambda x, y: (x * x.shape[0], x / x.shape[2] ** 0.5, x + x.shape[2] / 2),
    "nothing": lambda x, y: F.dropout(x.clone().contiguous().detach().float(), training=False),
    "decomposed": lambda x, y: (F.softsign(x), F.threshold(x, 0.1, 2), x.lerp(y, 0.3), x.sign()),
}
MOVEMENT = {
    "reshape": lambda x, y: (x.flatten(1), x.view(-1, 6), x.unflatten(1, (2, 2)), x[:, None]),
    "permute": lambda x, y: (x.permute(0, 2, 3, 1), x.transpose(1, -1), x.mT, x.movedim(1, -1)),
    "expand": lambda x, y: (x[:, :1].expand(-1, 3, -1, -1), ROW.expand_as(x)),
    "slice": lambda x, y: (x[:, 1:], x[..., -4:-1:2], x[:, :, ::2], x[:, :, -2:], x[:, 3:1]),
    "select": lambda x, y: (x[0], x[:, :, -1], x.narrow(3, -3, 2)),
    "split": lambda x, y: (x.chunk(2, 1), x.split(4, -1), x.split([1, 3], 1), x.unbind(1)),
    "join": lambda x, y: (torch.cat([x, y > 0], -2), torch.stack([x, y], -1), torch.hstack([x, y])),
    "flip roll": lambda x, y: (x.flip(1, 2), x.roll((1, -2), (2, 3)), x.roll(5), x.roll(0, 1)),
    "repeat": lambda x, y: (x.repeat(2, 1, 2, 1, 3), x.tile(2), x.repeat_interleave(2, 1)),
    "shuffle": lambda x, y: (F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2), F.channel_shuffle(x, 2)),
    "pad": lambda x, y: [F.pad(x, (1, 2, 2, 0), m) for m in ("reflect", "replicate", "circular")],
    "pad or crop": lambda x, y: (F.pad(x, (1, 2), value=3), F.pad(x, (-1, 2, 1, -1, 0, 1))),
    "pad to fit": lambda x, y: F.pad(x, (0, 0, 0, -x.shape[2] % 4)),
    "unfold": lambda x, y: (x.unfold(3, 3, 2), x.unfold(3, 2, 2), F.unfold(x, (2, 3), 1, 1, 2)),
    "index": lambda x, y: (x[:, PICKS], x[:, PICKS, :, PICKS], x[:, PICKS, -PICKS // 2]),
    "gather": lambda x, y: (x.gather(1, (y > 0).long()[..., :2]), x.index_select(3, PICKS)),
    "embedding": lambda x, y: (F.embedding((x > 0).long(), W), F.embedding(PICKS, x[0, :, 0])),
    "triangle": lambda x, y: (x.tril(), x.triu(1), torch.ones(x.shape[2], x.shape[2]).tril(-1)),
    "create": lambda x, y: (torch.zeros_like(x), x.new_ones(x.shape[0]), torch.full_like(x, 2)),
    "arange": lambda x, y: (torch.arange(n := x.shape[2]), torch.arange(1.0, n, 2), torch.eye(n)),
}
MUTATION = {
    "out": add_into,
    "slice": assigned(lambda x: (slice(None), slice(1, 3)), lambda y: y[:, :2]),
    "stride": assigned(lambda x: (..., slice(1, None, 2)), lambda y: y[..., :3]),
    "select": assigned(lambda x: (slice(None), slice(None), -1), lambda y: 7),
    "mask": assigned(lambda x: x > 0, lambda y: 0.5),
    "view": through_view,
}
REDUCTION = {
    "mean sum": lambda x, y: (x.mean(), x.mean((3, -2), True), x.sum(1), (x > 0).sum()),
    "extreme": lambda x, y: (x.amax((1, 2)), x.min(), *x.max(1), *x.min(-1, True)),
    "arg": lambda x, y: (x.argmax(), x.argmin(2), x.argmax(1, True)),
    "any all": lambda x, y: ((x > 2).any(1), (x > -2).all(), (x > 0).any()),
    "cumsum": lambda x, y: (x.cumsum(2), (x > 0).cumsum(-1)),
    "variance": lambda x, y: (x.var(), x.std(1), x.var((2, 3), False, True), torch.var_mean(x, 1)),
    "norm": lambda x, y: (x.norm(dim=1), x.norm(1, -1, True), F.normalize(x), x.norm()),
    "softmax": lambda x, y: (x.softmax(1), x.log_softmax(-1), F.cosine_similarity(x, y)),
    "layer norm": lambda x, y: (F.layer_norm(x, (6,), ROW), F.layer_norm(x, x.shape[2:])),
    "live layer norm": lambda x, y: F.layer_norm(x, (6,), y[0, 0, 0], ROW),
    "rms norm": lambda x, y: (F.rms_norm(x, (6,), ROW), F.rms_norm(x, (6,), eps=0.1)),
    "batch norm": trained(nn.BatchNorm2d(4)),
    "batch norm, no affine terms": trained(nn.BatchNorm2d(4, affine=False)),
    "batch norm, no statistics": trained(nn.BatchNorm2d(4, track_running_stats=False)),
    "group norm": trained(nn.GroupNorm(2, 4)),
    "instance norm": trained(nn.InstanceNorm2d(4, affine=True)),
    "instance norm, statistics": trained(nn.InstanceNorm2d(4, track_running_stats=True)),
}
PRODUCTS = {
    "linear": lambda x, y: (F.linear(x, V), F.linear(x, V, ROW[:5]), x @ W, x @ ROW),
    "weight first": lambda x, y: (V @ x.mT, ROW @ x.mT),
    "live weight": lambda x, y: F.linear(x, y[0, :, 0], y[0, :, 0, 0]),
    "addmm": lambda x, y: [torch.addmm(V[:, 0], x[:, 0, 0], W, beta=b, alpha=2) for b in (0, 1, 3)],
    "matmul": lambda x, y: (x @ y.mT, x[:, 0].bmm(y[:, 1].mT), x[0, 0, 0] @ y[0, 0, 0]),
    "baddbmm": lambda x, y: torch.baddbmm(ROW, x[:, 0].mT, y[:, 0], beta=2, alpha=0.5),
    "einsum": lambda x, y: [
        torch.einsum("bhid,bhjd->bhij", x, y),
        torch.einsum("de,...d", W, x),
        torch.einsum("bchw,bchw,w->cb", x, y, ROW),
        torch.einsum("bchw,v->bvc", x, ROW),
    ],
    "attention": lambda x, y: [
        F.scaled_dot_product_attention(x, y, y),
        F.scaled_dot_product_attention(x, y, y, is_causal=True, scale=0.3),
        F.scaled_dot_product_attention(x, y, y, (x @ y.mT)[:, :1] > 0),
        F.scaled_dot_product_attention(x, y[:, :2], y[:, 2:], enable_gqa=True),
        F.scaled_dot_product_attention(x[:, 0], y[:, 0], y[:, 1], (x @ y.mT)[:, 0]),
        F.scaled_dot_product_attention(x[0, 0], y[0, 0], y[0, 1]),
        F.scaled_dot_product_attention(x[:, None], y[:, None], y[:, None], (x @ y.mT)[0]),
        F.scaled_dot_product_attention(x.mT, y.mT, y.mT),
    ],
    "conv": lambda x, y: F.conv2d(x, KERNEL, ROW, (2, 1), (1, 2), (1, 2), 2),
    "conv same": lambda x, y: [F.conv2d(x, KERNEL, None, 1, p, 1, 2) for p in ("same", "valid")],
    "conv unbatched": lambda x, y: F.conv2d(x[0], KERNEL, groups=2),
    "conv 1-D": lambda x, y: F.conv1d(x[:, :3, 0], KERNEL_1D, stride=2, padding=1),
    "conv reflect": nn.Conv2d(4, 3, 3, padding=2, padding_mode="reflect"),
    "conv circular": nn.Conv2d(4, 3, 2, padding="same", padding_mode="circular"),
    "transposed": nn.ConvTranspose2d(4, 6, (3, 2), 2, 1, (1, 0), groups=2, dilation=(1, 2)),
    "transposed 1-D": lambda x, y: F.conv_transpose1d(x[:, :, 0], KERNEL_1D, None, 3, 1, 2),
}
POOLING = {
    "max": lambda x, y: (F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1, ceil_mode=True)),
    "max dilated": lambda x, y: (F.max_pool2d(x, 2, 1, 1, 2), F.max_pool1d(x[:, 0], 3, 2)),
    "avg": lambda x, y: (F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool1d(x[0, 0], 2)),
    "avg divisor": lambda x, y: F.avg_pool2d(x, (2, 3), divisor_override=5),
    "whole": lambda x, y: (F.avg_pool2d(x, x.shape[2:]), F.max_pool2d(x, x.shape[2:])),
    "adaptive": lambda x, y: (F.adaptive_avg_pool2d(x, (2, None)), F.adaptive_max_pool2d(x, 2)),
    "adaptive 1-D": lambda x, y: (F.adaptive_avg_pool1d(x[0], 4), F.adaptive_max_pool1d(x[0], 1)),
    "nearest": lambda x, y: (F.interpolate(x, scale_factor=2), F.interpolate(x, (7, 4))),
    "fractional": lambda x, y: F.interpolate(x, scale_factor=1.5, mode="nearest-exact"),
    "bilinear": lambda x, y: [
        F.interpolate(x, scale_factor=2.5, mode="bilinear"),
        F.interpolate(x, (x.shape[2] + 1, 9), mode="bilinear", align_corners=True),
        F.interpolate(x[:, 0], 11, mode="linear"),
    ],
}
FALLBACK = {
    "lgamma": lambda x, y: x.lgamma(),
    "complex sine": lambda x, y: (torch.fft.rfft(x) * 2j).sin().abs(),
    "live kernel": lambda x, y: F.conv2d(x, y[:1, :, :2, :2]),
    "pool indices": lambda x, y: F.adaptive_max_pool2d(x, 2, return_indices=True),
    "int16": lambda x, y: (x * 9).to(torch.int16) + 1,
    "data-sized": lambda x, y: (x > 0).long().unique_consecutive() * 2,
}
TABLES = {
    "arithmetic": ARITHMETIC,
    "movement": MOVEMENT,
    "mutation": MUTATION,
    "reduction": REDUCTION,
    "products": PRODUCTS,
    "pooling": POOLING,
    "fallback": FALLBACK,
}


def apply(case, x, y):
    if isinstance(case, nn.Module):
        return case(x)
    return case(x, y)


@functools.cache
def traced(table):
    cases = TABLES[table]
    layers = nn.ModuleList(case for case in cases.values() if isinstance(case, nn.Module))
    model = Function(lambda _, x, y: {k: apply(f, x, y) for k, f in cases.items()}, layers=layers)
    graph = capture(model, inputs(2, 5))
    ops.verify(graph)
    return graph


def inputs(batch, height):
    return randn(batch, 4, height, 6), randn(batch, 4, height, 6, seed=1)


@functools.cache
def results(table, batch, height):
    return run(reloaded(traced(table)), *inputs(batch, height))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("table", "name"), [(t, name) for t in TABLES for name in TABLES[t]])
def test_gives_pytorchs_result(table, name):
    for sizes in ((2, 5), (1, 8), (3, 7)):
        ours = results(table, *sizes)[name]
        with torch.no_grad():
            theirs = apply(TABLES[table][name], *inputs(*sizes))
        if isinstance(theirs, tuple | list):
            ours, theirs = ([*tree_leaves(tuple(result))] for result in (ours, theirs))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("table", [table for table in TABLES if table != "fallback"])
def test_needs_no_pytorch(table):
    assert [node.reason for node in traced(table).walk() if node.op == "torch"] == []


def test_says_why_pytorch_runs_an_operator():
    reasons = {node.reason for node in traced("fallback").walk() if node.op == "torch"}
    assert reasons >= {
        "lgamma runs in PyTorch: there is no native operator for it",
        "conv2d runs in PyTorch: its weight is computed at run time",
        "adaptive_max_pool2d runs in PyTorch: only its first result is native",
    }


def test_constant_subgraphs_are_folded():
    model = Function(lambda x: x @ (W.sin() * torch.arange(5)).flip(0))
    assert operators(capture(model, (randn(2, 6),))) == ["linear"]
