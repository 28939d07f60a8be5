"""The reference operators, which every kernel is held to, against PyTorch's own."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from qfuse import ops
from qfuse.errors import QfuseError
from qfuse.ir import ChannelQuantParams, QuantParams, constant

SEEDS = range(60)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def run(op, *tensors, **attrs):
    values = [constant(t.numpy()) if isinstance(t, torch.Tensor) else t for t in tensors]
    node = ops.build(op, *values, **attrs)
    (result,) = ops.compute(node, [value and value.data for value in node.inputs])
    assert (result.shape, result.dtype) == (node.output.shape, node.output.dtype)
    return torch.from_numpy(result.copy())


def close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def agree_or_both_refuse(ours, theirs):
    try:
        expected = theirs()
    except RuntimeError:
        with pytest.raises(QfuseError):
            ours()
    else:
        close(ours(), expected)


def draw(seed):
    """A generator, a number of spatial axes, and a function that draws one integer for each."""
    rng = random.Random(seed)
    axes = rng.choice([1, 2])
    return rng, axes, lambda low, high: tuple(rng.randint(low, high) for _ in range(axes))


def test_conv():
    for rng, axes, each in map(draw, SEEDS):
        groups, stride, padding, dilation = rng.randint(1, 3), each(1, 3), each(0, 2), each(1, 2)
        x = torch.randn(2, groups * rng.randint(1, 2), *each(3, 9))
        weight = torch.randn(groups * rng.randint(1, 2), x.shape[1] // groups, *each(1, 4))
        bias, pairs = torch.randn(len(weight)), tuple((p, p) for p in padding)
        attrs = {"stride": stride, "dilation": dilation, "groups": groups}
        agree_or_both_refuse(
            partial(run, "conv", x, weight, bias, padding=pairs, **attrs),
            partial(getattr(F, f"conv{axes}d"), x, weight, bias, padding=padding, **attrs),
        )


def test_conv_transpose():
    for rng, axes, each in map(draw, SEEDS):
        groups, stride, padding = rng.randint(1, 3), each(1, 3), each(0, 1)
        x, theirs = torch.randn(2, groups * 2, *each(3, 6)), torch.randn(groups * 2, 3, *each(1, 4))
        ours = theirs.unflatten(0, (groups, 2)).transpose(1, 2).flatten(0, 1)
        extra = tuple(rng.randrange(s) for s in stride)
        attrs = {
            "stride": stride,
            "dilation": each(1, 2),
            "groups": groups,
            "output_padding": extra,
        }
        close(
            run("conv_transpose", x, ours, padding=tuple((p, p) for p in padding), **attrs),
            getattr(F, f"conv_transpose{axes}d")(x, theirs, padding=padding, **attrs),
        )


def test_an_int8_conv_is_the_float_conv_of_what_its_codes_mean():
    x, residual = torch.randint(256, (2, 2, 6, 5, 5), dtype=torch.uint8)
    weight, scales = torch.randint(-127, 128, (6, 6, 3, 3), dtype=torch.int8), torch.rand(6) / 300
    bias, gain = torch.randn(6), torch.rand(6)
    real = F.conv2d((x - 99.0) * 0.02, weight * scales[:, None, None, None], bias, padding=1)
    expected = (real + (residual - 7.0) * 0.01).relu() * gain[:, None, None]
    operands = [
        constant(x.numpy(), QuantParams(0.02, 99)),
        constant(weight.numpy(), ChannelQuantParams(scales.numpy())),
        bias,
        constant(residual.numpy(), QuantParams(0.01, 7)),
        gain,
    ]
    attrs = {"stride": (1, 1), "padding": ((1, 1),) * 2, "dilation": (1, 1), "clamp": (0, np.inf)}
    close(run("conv", *operands, **attrs), expected)
    codes = run("conv", *operands, quant=QuantParams(0.015, 30), **attrs)
    assert (codes - (expected / 0.015 + 30).clamp(0, 255)).abs().max() <= 0.501


def test_pooling():
    for rng, axes, each in map(draw, range(300)):
        x, kernel = torch.randn(2, 2, *each(1, 9)), each(1, 4)
        padding, ceil_mode = tuple(rng.randint(0, k // 2) for k in kernel), rng.random() < 0.5
        window = {"stride": each(1, 3), "padding": padding, "ceil_mode": ceil_mode}
        dilation, counted, size = each(1, 2), rng.random() < 0.5, each(1, 6)
        divisor = rng.choice([None, 3]) if axes == 2 else None
        override = {"count_include_pad": counted} | ({"divisor_override": 3} if divisor else {})
        agree_or_both_refuse(
            partial(run, "max_pool", x, kernel=kernel, dilation=dilation, **window),
            partial(getattr(F, f"max_pool{axes}d"), x, kernel, dilation=dilation, **window),
        )
        agree_or_both_refuse(
            partial(
                run, "avg_pool", x, kernel=kernel, count_padding=counted, divisor=divisor, **window
            ),
            partial(getattr(F, f"avg_pool{axes}d"), x, kernel, **override, **window),
        )
        for op in ("adaptive_max_pool", "adaptive_avg_pool"):
            close(run(op, x, size=size), getattr(F, f"{op}{axes}d")(x, size))


@pytest.mark.parametrize(
    ("op", "attrs", "modes"),
    [
        ("resize_nearest", {}, ["nearest"] * 2),
        ("resize_nearest", {"exact": True}, ["nearest-exact"] * 2),
        ("resize_linear", {"align_corners": False}, ["linear", "bilinear"]),
        ("resize_linear", {"align_corners": True}, ["linear", "bilinear"]),
    ],
)
def test_resizing(op, attrs, modes):
    for rng, axes, each in map(draw, range(200)):
        x, factors = torch.randn(1, 2, *each(2, 12)), tuple(n / 10 for n in each(5, 30))
        given = {"size": each(1, 25)} if rng.random() < 0.5 else {"scale_factor": factors}
        expected = F.interpolate(
            x, mode=modes[axes - 1], align_corners=attrs.get("align_corners"), **given
        )
        size = tuple(expected.shape[2:])
        close(run(op, x, size=size, factors=given.get("scale_factor"), **attrs), expected)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding(mode):
    for _, _, each in map(draw, SEEDS):
        x, pairs = torch.randn(1, 2, *each(1, 5)), tuple(zip(each(0, 3), each(0, 3), strict=True))
        value = 1.5 if mode == "constant" else 0
        agree_or_both_refuse(
            partial(run, "pad", x, padding=((0, 0), (0, 0), *pairs), mode=mode, value=value),
            partial(F.pad, x, [side for pair in pairs[::-1] for side in pair], mode, value),
        )


FUNCTIONS = {
    "elu": lambda x: F.elu(x, 0.75),
    "leaky_relu": lambda x: F.leaky_relu(x, 0.75),
    "silu": lambda x: x * torch.sigmoid(0.75 * x),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


@pytest.mark.parametrize("name", ops.FUNCTIONS)
def test_functions(name):
    magnitudes = torch.cat([torch.linspace(0, 20, 4001), torch.logspace(-30, 1.9, 500)])
    x = torch.cat([magnitudes, -magnitudes])
    plain = name.removeprefix("coarse_").removeprefix("erfc_")
    theirs = FUNCTIONS.get(plain) or getattr(F, plain, None) or getattr(torch, plain)
    close(run(name, x, parameter=0.75), theirs(x.double()).float(), 2e-6)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_large_angles(name):
    x = torch.cat([torch.arange(-70_000.0, 70_000, 7), torch.logspace(0, 7, 20_000)])
    assert (run(name, x) - getattr(torch, name)(x.double())).abs().max() < 1e-6


def test_norms_and_softmax():
    x, weight, bias = torch.randn(2, 3, 8) * 5 + 2, torch.randn(8), torch.randn(8)
    close(run("layer_norm", x, weight, bias, eps=0.1), F.layer_norm(x, [8], weight, bias, 0.1))
    close(run("layer_norm", x, weight, rms=True), F.rms_norm(x, [8], weight, 1e-5))
    close(run("softmax", x, axis=1), x.softmax(1))
    close(run("softmax", x * 50, axis=2, log=True), (x * 50).log_softmax(2))


def test_attention():
    query, key, value = torch.randn(2, 3, 4, 8), torch.randn(2, 3, 6, 8), torch.randn(2, 3, 6, 5)
    mask = torch.randn(2, 1, 4, 6)
    mask[0, :, 1], mask[1, ..., 4:] = -torch.inf, torch.finfo(torch.float32).min
    theirs = partial(F.scaled_dot_product_attention, query, key, value, scale=0.3)
    close(run("attention", query, key, value, mask, scale=0.3), theirs(mask))
    close(run("attention", query, key, value, scale=0.3, causal=True), theirs(is_causal=True))


def test_products():
    a, b, weight = torch.randn(2, 1, 4, 5), torch.randn(3, 5, 6), torch.randn(7, 5)
    close(run("matmul", a, b, factor=0.5), a @ b / 2)
    close(run("linear", a, weight, weight[:, 0]), F.linear(a, weight, weight[:, 0]))


@pytest.mark.parametrize("keepdim", [False, True])
def test_reductions(keepdim):
    x = torch.randn(3, 4, 5)
    for op in ("mean", "sum", "amax", "amin"):
        close(run(op, x, axes=(0, 2), keepdim=keepdim), getattr(x, op)((0, 2), keepdim))
    close(run("argmax", x.round(), axes=(1,), keepdim=keepdim), x.round().argmax(1, keepdim))
    close(run("cumsum", x, axis=1), x.cumsum(1))


def test_integer_division_rounds_down():
    a, b = torch.arange(-7, 8)[:, None], torch.tensor([-3, -1, 2, 5])
    close(run("floor_divide", a, b), a // b)
    close(run("remainder", a, b), a % b)
    with pytest.raises(QfuseError, match="by zero"):
        run("remainder", b, a)


def test_picking():
    x, i, j = torch.randn(3, 4, 5, 2), torch.tensor([[0], [-1]]), torch.tensor([4, -5, 1])
    close(run("index", x, i, j, axis=1), x[:, i, j])
    close(run("slice", x, axis=2, start=4, length=3, step=-2), x.flip(2)[:, :, ::2])
    close(run("embedding", x[0, 0], j.abs() % 5), F.embedding(j.abs() % 5, x[0, 0]))
    for op, table, ids in [("embedding", x[0, 0], i), ("embedding", x[0, 0], -j), ("index", x, j)]:
        with pytest.raises(QfuseError, match="out of range"):
            run(op, table, ids)


def test_quantizing_rounds_ties_to_even_and_saturates():
    x = torch.tensor([-torch.inf, -99, -0.75, -0.25, 0.25, 0.75, 1.25, 999, torch.inf])
    assert run("quantize", x, quant=QuantParams(0.5, 3)).tolist() == [0, 0, 1, 3, 3, 5, 5, 255, 255]
