"""Convolutions on each of their kernels."""

import itertools

import numpy as np
import pytest
from support.random_cases import Case, cases

from qfuse.ir import QuantParams
from qfuse.runtime import machine
from qfuse.runtime.machine import Isa

KINDS = ["narrow", "full", "eighths"]
SAME = {"stride": (1, 1), "dilation": (1, 1), "padding": ((1, 1), (1, 1))}


def draw(c, op, kind, inputs, outputs, groups, *, longest=12):
    """A layer with any window. `inputs` and `outputs` count one group's channels."""
    axes = c.pick(1, 2, 2)
    kernel = c.pick(c.between(1, 5, axes), (1,) * axes, (3,) * axes)
    stride, dilation = (c.pick(c.between(1, 3, axes), (1,) * axes) for _ in range(2))
    padding = c.pick(tuple(c.between(0, 4, 2) for _ in range(axes)), ((0, 0),) * axes)
    attrs = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    reaches = [(k - 1) * d + 1 - sum(p) for k, d, p in zip(kernel, dilation, padding, strict=True)]
    if op == "conv_transpose":
        reaches = [2 - reach for reach in reaches]
        attrs["output_padding"] = tuple(c.between(0, step - 1) for step in stride)
    sizes = [max(reach, 1) + c.between(0, longest) for reach in reaches]
    x_shape = (c.between(1, 2), groups * inputs, *sizes)
    return c.weighted(op, *c.factors(kind, x_shape, (groups * outputs, inputs, *kernel)), **attrs)


@pytest.mark.parametrize("kind", KINDS)
def test_any_window(check, kind):
    for c in cases(30):
        check(c, draw(c, "conv", kind, c.pick(1, 2, 3, 4, 7, 16, 20), c.edge(), 1))


@pytest.mark.parametrize("kind", KINDS)
def test_groups(check, kind):
    for c in cases(15, seed=1):
        check(c, draw(c, "conv", kind, c.pick(1, 2, 4, 5, 8), c.pick(2, 3, 8, 17), c.between(2, 4)))


def test_many_narrow_groups(check):
    for c in cases(12, seed=4):
        inputs, outputs = c.pick((1, 2), (2, 1), (3, 3), (4, 4), (8, 8))
        check(
            c, draw(c, "conv", c.pick("bell", "full"), inputs, outputs, c.pick(6, 7, 16), longest=5)
        )


def test_runs_with_windows_and_groups(check):
    for c in cases(12, seed=1):
        y = draw(c, "conv", "bell", c.pick(129, 131), c.edge(), c.between(1, 3), longest=4)
        check(c, y, kernel=lambda isa: "gemm u8s8_int16" if "U8S8_INT16" in isa.gemm else None)


@pytest.mark.parametrize("kind", KINDS)
def test_transposed(check, kind):
    for c in cases(15, seed=2):
        channels = c.pick((3, c.edge(), 1), (8, 5, 2), (1, 1, 19), (16, 16, 1))
        check(c, draw(c, "conv_transpose", kind, *channels, longest=5))


@pytest.mark.parametrize("kind", KINDS)
def test_transposed_into_tiles_of_few_channels(check, kind):
    for c in cases(8, seed=5, bits=(8, 16)):
        stride = c.pick((2, 2), (3,), (1, 4), (2, 2, 2))
        zeros, ones = (0,) * len(stride), (1,) * len(stride)
        window = {"padding": ((0, 0),) * len(stride), "dilation": ones, "output_padding": zeros}
        x_shape = (c.between(1, 2), c.pick(3, 24), *c.between(1, 6, len(stride)))
        factors = c.factors(kind, x_shape, (c.pick(1, 3, 8), x_shape[1], *stride))
        check(c, c.weighted("conv_transpose", *factors, stride=stride, groups=1, **window))


@pytest.mark.parametrize("kind", ["full", "eighths"])
def test_depthwise(check, kind):
    for c in cases(35, seed=3):
        y = draw(c, "conv", kind, 1, 1, 1 + c.edge(), longest=c.pick(4, 12, 36))
        check(c, y, kernel="depthwise")


@pytest.mark.parametrize(("kernel", "stride"), list(itertools.product((3, 5, 7), (1, 2))))
def test_depthwise_as_mobile_networks_have_it(check, kernel, stride):
    c, layers = Case(kernel), []
    window = {**SAME, "stride": (stride, stride), "padding": ((kernel // 2,) * 2,) * 2}
    for channels, *size in ((32, 33, 61), (144, 14, 14), (72, 7, 7), (16, 1, 2)):
        x, weight = c.factors("full", (1, channels, *size), (channels, 1, kernel, kernel))
        layers.append(c.weighted("conv", x, weight, groups=channels, **window))
    check(c, *layers, kernel="depthwise")


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(7, 2, 3), (3, 2, 1), (3, 1, 1), (16, 16, 0)]
)
def test_the_first_layer_of_an_image_network(check, kernel, stride, padding):
    window = {**SAME, "stride": (stride, stride), "padding": ((padding, padding),) * 2}
    for c in cases(4, seed=kernel):
        x = c("quantize", c.tensor((c.between(1, 2), 3, *c.between(16, 50, 2))), quant=c.q())
        weight = c.weights((c.pick(24, 32, 64), 3, kernel, kernel), c.pick("bell", "full"))
        check(c, c.weighted("conv", x, weight, **window))


@pytest.mark.parametrize("weight", [127, -128])
@pytest.mark.parametrize("groups", [1, 36])
def test_extreme_codes(check, weight, groups):
    c = Case(4)
    weight = c.int8(np.full((36, 36 // groups, 3, 3), weight))
    ends = itertools.product((0, 255), repeat=2)
    inputs = [
        c.given(np.full((1, 36, 5, 6), code, np.uint8), QuantParams(1, z)) for code, z in ends
    ]
    check(c, *[c("conv", x, weight, groups=groups, **SAME) for x in inputs])


@pytest.mark.parametrize("gap", [64, 65])
def test_depthwise_with_wide_gaps(check, gap):
    c = Case(gap)
    x, weight = c.factors("full", (1, 5, 3, 140), (5, 1, 3, 3))
    windows = [{**SAME, key: (1, gap)} for key in ("stride", "dilation")]
    check(c, *[c("conv", x, weight, groups=5, **window) for window in windows])


def test_float_sums_have_one_order(check):
    c = Case(5)
    layers = [(g, *c.factors("float32", (2, 34, 9, 11), (34, 34 // g, 3, 5))) for g in (1, 2, 34)]
    check(c, *[c("conv", x, w, groups=groups, **SAME) for groups, x, w in layers], tolerance=1e-5)


@pytest.fixture
def eager_winograd(monkeypatch):
    """Makes the direct loop seem so slow that Winograd's method runs wherever it can."""
    cycles = Isa.cycles
    monkeypatch.setattr(
        Isa, "cycles", lambda isa, kind, n: cycles(isa, kind, n) * (1e6 if kind == "U8S8" else 1)
    )


def winograd(isa):
    return "winograd" if "winograd" in isa.kernels else "gemm u8s8"


@pytest.mark.usefixtures("eager_winograd")
def test_winograd(check):
    for c in cases(25, seed=6):
        inputs, padding = c.pick(32, 34, 46, 48, 64, 66), (c.between(0, 2, 2), c.between(0, 2, 2))
        sizes = [c.between(max(3 - sum(sides), 1), c.pick(6, 19)) for sides in padding]
        x, weight = c.factors("full", (c.between(1, 3), inputs, *sizes), (c.edge(), inputs, 3, 3))
        check(c, c.weighted("conv", x, weight, **{**SAME, "padding": padding}), kernel=winograd)


@pytest.mark.usefixtures("eager_winograd")
@pytest.mark.parametrize("kernel", [1, 3])
def test_outputs_that_end_anywhere_in_a_tile_of_two_panels(check, kernel):
    for c, outputs in zip(cases(8, seed=21), (72, 96, 97, 127, 128, 129, 160, 200), strict=True):
        x, weight = c.factors("narrow", (1, 32, 5, 7), (outputs, 32, kernel, kernel))
        check(c, c.weighted("conv", x, weight, **SAME))


@pytest.mark.usefixtures("eager_winograd")
def test_winograd_with_few_channels(check):
    c = Case(7)
    layers = [c.factors("full", (1, n, 6, 9), (9, n, 3, 3)) for n in (2, 7, 8, 10, 16, 17, 18, 30)]
    check(c, *[c.weighted("conv", *layer, **SAME) for layer in layers])


@pytest.mark.usefixtures("eager_winograd")
def test_winograd_with_paired_products(check, monkeypatch):
    monkeypatch.setattr(machine, "ZEN", True)
    for c in cases(6, seed=22, bits=(8, 16)):
        inputs, outputs, sizes = c.pick(64, 68, 84), c.pick(64, 72, 100), c.between(3, 23, 2)
        x, weight = c.factors("narrow", (c.between(1, 2), inputs, *sizes), (outputs, inputs, 3, 3))
        conv = c.weighted("conv", x, weight, **SAME)
        check(c, conv, kernel=lambda isa: "winograd" if "winograd" in isa.kernels else None)


@pytest.mark.usefixtures("eager_winograd")
@pytest.mark.parametrize("largest", [107, 108, 127])
def test_winograd_transforms_of_extreme_patterns(check, monkeypatch, largest):
    """The signs of the transforms' own rows drive each transformed value to its largest.
    Weights of 107 are the largest that allow paired products."""
    monkeypatch.setattr(machine, "ZEN", True)
    c = Case(8)
    signs = np.array(
        [[1, 1, -1, 1, 1, 1], [1, -1, -1, 1, 1, 1], [1, 1, -1, -1, 1, 1], [1, 1, 1, -1, 1, 1]]
    )
    tiles = [side * np.outer(a, b) > 0 for a in signs for b in signs for side in (1, -1)]
    codes = np.repeat(np.array(tiles, np.uint8)[:, None] * 255, 64, 1)
    taps = np.array([[1, 1, 1], [1, -1, 1]])
    kernels = [side * np.outer(a, b) > 0 for a in taps for b in taps for side in (1, -1)]
    weight = c.int8(
        np.tile(np.where(kernels, largest, -largest - (largest == 127))[:, None], (8, 64, 1, 1))
    )
    inputs = [c.given(codes, QuantParams(1, zero_point)) for zero_point in (0, 255)]
    window = {**SAME, "padding": ((0, 0), (0, 0))}
    check(c, *[c("conv", x, weight, **window) for x in inputs], kernel=winograd)


@pytest.mark.usefixtures("eager_winograd")
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("over", [False, True])
def test_winograd_stops_at_its_bound(check, sign, over):
    c, total = Case(9), 2**25 // 255 + over
    weight = np.diff(np.minimum(np.arange(256 * 9 + 1) * 64, total)).reshape(1, 256, 3, 3) * sign
    codes = np.full((1, 256, 5, 5), 255, np.uint8)
    layers = [
        c("conv", c.given(codes, QuantParams(1, z)), c.int8(weight), **SAME) for z in (0, 255)
    ]
    check(c, *layers, kernel="gemm u8s8" if over else winograd)


@pytest.mark.parametrize(("channels", "size"), [(64, 28), (128, 14)])
def test_a_residual_block_as_planned(check, channels, size):
    c = Case(size)
    x, weight = c.factors("narrow", (1, channels, size, size), (channels, channels, 3, 3))
    middle = c("conv", x, weight, c.floats(channels), quant=QuantParams(0.02, 0), **SAME)
    y = c("conv", middle, weight, None, x, clamp=(0.0, np.inf), quant=c.q(), **SAME)
    check(c, y, kernel=lambda isa: "winograd" if isa.name == "avx2" else None)
