"""Every kernel on 16-bit codes, alone and beside 8-bit ones and floats."""

import itertools

import numpy as np
import pytest
from support import specimens
from support.random_cases import INT8, Case, cases

from qfuse.ir import QuantParams
from qfuse.runtime.kernels import convolution

WIDE, MIXED = (16,), (8, 16, 16)
TOP = 65535
BUILDS = specimens.wide_builds()


def same_window(kernel):
    return {"stride": (1, 1), "dilation": (1, 1), "padding": ((kernel // 2,) * 2,) * 2}


def any_window(c, kernel):
    padding = tuple(c.between(kernel - 1, kernel, 2) for _ in range(2))
    return {"stride": c.between(1, 2, 2), "dilation": c.between(1, 2, 2), "padding": padding}


def ends(c, shape):
    """Inputs of the lowest and the highest code, with the zero point at either end."""
    pairs = itertools.product((0, TOP), repeat=2)
    return [c.given(np.full(shape, code, np.uint16), QuantParams(1, z, 16)) for code, z in pairs]


@pytest.fixture
def eager_winograd(monkeypatch):
    def is_possible(p, c):
        return "winograd" in p.isa.kernels

    monkeypatch.setattr(convolution, "_winograd_pays", is_possible)


def winograd(isa):
    return "winograd" if "winograd" in isa.kernels else "gemm u8s8"


@pytest.mark.parametrize("kind", INT8)
def test_linear(check, kind):
    for c in cases(10, bits=MIXED):
        rows, k = c.pick(c.edge(), 130), c.pick(c.edge(), 520)
        check(c, c.weighted("linear", *c.factors(kind, (rows, k), (c.edge(), k))))


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_convolutions(check, op):
    for c in cases(16, bits=MIXED):
        kernel, groups, inputs = c.pick(1, 2, 3), c.pick(1, 1, 3), c.pick(1, 3, 8, 20)
        shapes = (
            (2, groups * inputs, *c.between(6, 9, 2)),
            (groups * c.edge(), inputs, kernel, kernel),
        )
        attrs = any_window(c, kernel) if c.chance() else same_window(kernel)
        attrs |= {"output_padding": (0, 0)} if op == "conv_transpose" else {}
        check(c, c.weighted(op, *c.factors(c.pick(*INT8), *shapes), groups=groups, **attrs))


def test_depthwise(check):
    for c in cases(14, bits=MIXED):
        kernel, channels = c.pick(1, 3, 4, 5), 1 + c.edge()
        shapes = (2, channels, c.between(1, 6), c.between(1, 33)), (channels, 1, kernel, kernel)
        y = c.weighted(
            "conv", *c.factors("full", *shapes), groups=channels, **any_window(c, kernel)
        )
        check(c, y, kernel="depthwise")


@pytest.mark.usefixtures("eager_winograd")
def test_winograd(check):
    for c in cases(8, bits=MIXED):
        inputs = c.pick(32, 34, 48)
        shapes = (c.between(1, 2), inputs, *c.between(1, 14, 2)), (c.edge(), inputs, 3, 3)
        y = c.weighted("conv", *c.factors("full", *shapes), **same_window(3))
        check(c, y, kernel=winograd)


@pytest.mark.parametrize("weight", [64, 127, -128])
def test_sums_of_forty_bits_are_rounded_once(check, weight):
    c, k = Case(0), 2**31 // 255 // 128
    weights = c.int8(np.full((3, k), weight))
    weights.quant.scales[:] = 1
    codes = c.rng.integers(TOP - 999, TOP + 1, (5, k), np.uint16)
    inputs = [c.given(codes, QuantParams(1, 12345, 16)), *ends(c, (1, k))]
    drawn, _, lowest, highest, _ = check(c, *[c("linear", x, weights) for x in inputs])
    exact = (codes.astype(np.int64) - 12345).sum(1) * weight
    assert drawn[:, 0].tolist() == exact.astype(np.float32).tolist()
    assert highest[0, 0] == -lowest[0, 0] == np.float32(TOP * k * weight)


@pytest.mark.usefixtures("eager_winograd")
@pytest.mark.parametrize("weight", [127, -128])
def test_extreme_codes_in_winograd(check, weight):
    c = Case(1)
    weights = c.int8(np.full((5, 112, 3, 3), weight))
    layers = [c("conv", x, weights, **same_window(3)) for x in ends(c, (1, 112, 5, 6))]
    check(c, *layers, kernel=winograd)


@pytest.mark.parametrize(("size", "fits"), [(16, True), (17, False)])
def test_a_depthwise_sum_too_large_for_an_int32_goes_to_gemm(check, size, fits):
    c = Case(2)
    weights, attrs = c.int8(np.full((2, 1, size, size), -128)), same_window(1)
    layers = [c("conv", x, weights, groups=2, **attrs) for x in ends(c, (1, 2, 17, 18))]
    check(c, *layers, kernel="depthwise" if fits else None)


@pytest.mark.parametrize("zero_point", [0, 1, 32768, TOP])
def test_quantize_rounds_ties_to_even_and_saturates(check, zero_point):
    c, near = Case(3), np.arange(-8, 9) / 2
    ties = np.concatenate([near + centre for centre in (0, 256, -zero_point, TOP - zero_point)])
    x = c.with_nans(np.float32([-np.inf, np.inf, np.nan, 3e38, -3e38, *ties]))
    (codes,) = check(c, c("quantize", x, quant=QuantParams(1, zero_point, 16)))
    assert codes[:5].tolist() == [0, TOP, TOP, TOP, 0]


def test_elementwise_operators_in_any_layout(check):
    for c in cases(10, bits=MIXED):
        shape = c.shape()
        x, other = c.tensor(shape, c.q()), c.tensor(c.broadcastable(shape), c.any_q())
        results = [
            c(op, x, other, quant=c.any_q(), **c.activation_attrs()) for op in ("add", "mul")
        ]
        results += [c("requantize", x, quant=c.q()), c("dequantize", x), c("silu", x, quant=c.q())]
        check(c, *results, c("cat", x, c.tensor(shape, c.any_q()), axis=0, quant=c.any_q()))


def test_pools_moves_and_reductions(check):
    pooled = {"kernel": (3, 2), "stride": (2, 1), "padding": (1, 1)}
    for c in cases(8, bits=WIDE):
        x = c.tensor((2, c.edge(), *c.between(3, 7, 2)), c.q())
        axes = tuple(sorted(c.axes(4)[: c.between(1, 3)]))
        padding = ((0, 0), (0, 0), (1, 2), (2, 0))
        check(
            c,
            c("max_pool", x, dilation=(1, 1), **pooled),
            c("avg_pool", x, quant=c.any_q(), **pooled),
            c("resize_nearest", x, size=(5, 9)),
            c("resize_linear", x, size=(5, 9), quant=c.any_q()),
            c("pad", x, padding=padding, mode=c.pick("constant", "reflect"), value=0.5),
            c("reshape", c("permute", x, axes=c.axes(4)), shape=(np.prod(x.shape).item(),)),
            *[c(op, x, axes=axes) for op in ("amax", "amin")],
            *[c(op, x, axes=axes, quant=c.any_q()) for op in ("sum", "mean")],
        )


@pytest.mark.parametrize("length", [256, 259, 40_001])
def test_sums_of_codes_are_exact_beyond_float32_and_int32(check, length):
    c = Case(4)
    _, lowest, highest, _ = check(c, *[c("sum", x, axes=(1,)) for x in ends(c, (1, length))])
    assert highest.item() == -lowest.item() == np.float32(TOP * length)


def test_norms_softmax_and_attention(check):
    for c in cases(4, bits=WIDE):
        heads = [c.tensor((1, 2, 5, 17), c.q()) for _ in range(3)]
        x = heads[0]
        results = c("layer_norm", x), c("softmax", x, axis=3), c("attention", *heads, scale=0.1)
        check(c, *results, tolerance=1e-5)


@pytest.mark.parametrize("name", BUILDS)
def test_whole_graphs(check, name):
    graph = BUILDS[name]()
    # After a float sum, a code may round the other way.
    check.graph(graph, specimens.example(graph), tolerance=0.02 * name.startswith("encoder"))
