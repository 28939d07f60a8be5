"""Linear layers and matrix products, and the epilogue that all products share."""

import itertools

import numpy as np
import pytest
from support.random_cases import EDGES, Case, cases

from qfuse.errors import QfuseError
from qfuse.ir import ChannelQuantParams, QuantParams, constant
from qfuse.ops import FUNCTIONS
from qfuse.ops.weights import PAIR_LIMIT, pair_peaks
from qfuse.runtime.executor import Executor


def gemm_for(weight):
    """Which loop each instruction set must take for a linear layer's weight."""
    if weight.is_float:
        return "gemm f32"
    over = pair_peaks(weight.data).max() > PAIR_LIMIT
    return lambda isa: "gemm s16" if over and isa.gemm["U8S8"].pair_limited else "gemm u8s8"


@pytest.mark.parametrize("kind", ["narrow", "full", "eighths"])
def test_linear(check, kind):
    for c in cases(25):
        depth = c.edge()
        x, weight = c.factors(kind, (*c.shape(c.between(1, 2)), depth), (c.edge(), depth))
        check(c, c.weighted("linear", x, weight), kernel=gemm_for(weight))


@pytest.mark.parametrize("kind", ["narrow", "full", "eighths"])
def test_every_remainder_of_rows_columns_and_depth(check, kind):
    c = Case(0)
    sizes = zip(range(1, 35), itertools.cycle(range(1, 18)), itertools.cycle(range(1, 10)))
    layers = [c.factors(kind, (rows, depth), (columns, depth)) for columns, rows, depth in sizes]
    check(c, *[c("linear", *layer, quant=c.any_q()) for layer in layers])


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 768, 520), (210, 512, 400), (7, 9000, 33)]
)
@pytest.mark.parametrize("kind", ["bell", "full"])
def test_layers_that_outgrow_the_caches(check, kind, rows, depth, columns):
    c = Case(rows)
    check(c, c.weighted("linear", *c.factors(kind, (rows, depth), (columns, depth))))


@pytest.mark.parametrize("kind", ["bell", "full", "eighths"])
def test_few_rows_by_weights_that_are_streamed(check, kind):
    for rows, c in enumerate(cases(7), 1):
        depth, columns = c.pick(260, 516), 512 + c.edge()
        check(c, c.weighted("linear", *c.factors(kind, (rows, depth), (columns, depth))))


def test_every_remainder_of_matrix_tiles(check):
    """AMX's are 16 rows by 16 steps, and the last of each overlaps the one before it."""
    c, layers = Case(7), []
    for rows, steps in zip(range(15, 50), itertools.cycle(range(15, 34))):
        depth = 4 * steps - c.pick(0, 0, 1)
        x, weight = c.factors("full", (rows, depth), (c.pick(7, 32, 70), depth))
        layers.append(c.weighted("linear", x, weight))
    check(c, *layers)


@pytest.mark.parametrize("kind", ["narrow", "full"])
def test_rows_with_scales_of_their_own(check, kind):
    for c in cases(15):
        depth = c.edge()
        codes, *rows = c("quantize_rows", c.tensor((*c.shape(2), depth)))
        weight = c.weights((c.edge(), depth), kind)
        check(c, c.weighted("linear", codes, weight, *rows), kernel=gemm_for(weight))


@pytest.mark.parametrize("source", ["static", "per row", "float"])
def test_every_epilogue(check, source):
    c, shape, layers = Case(1), (7, 37), []
    x, weight = c.factors("eighths" if source == "float" else "narrow", (7, 12), (37, 12))
    x, *rows = c("quantize_rows", c.tensor((7, 12))) if source == "per row" else (x,)
    residuals = (None, c.tensor(shape), c.tensor(shape, c.q()))
    for residual, activation, clamp, quant in itertools.product(
        residuals,
        (None, "gelu"),
        (None, (0.0, np.inf), (-0.5, 1.0)),
        (None, c.q(), QuantParams(0.02, 0)),
    ):
        terms = c.maybe_floats(37), residual, c.maybe_floats(37), *rows
        layers.append(
            c("linear", x, weight, *terms, activation=activation, clamp=clamp, quant=quant)
        )
    layers += [c("linear", x, weight, None, None, None, *rows, activation=f) for f in FUNCTIONS]
    check(c, *layers)


def extreme_codes(depth):
    """Rows that are all 0, all 255, and each alternation of the two."""
    patterns = np.array(list(itertools.product((0, 255), repeat=4)), np.uint8)
    return np.tile(patterns, (1, depth // 4))


@pytest.mark.parametrize(
    "pair",
    [(64, 64), (-64, -64), (127, 1), (-128, 0), (127, -128), (-128, 127),  # At the pair limit.
     (64, 65), (-65, -64), (-128, -1), (127, 127), (-128, -128)],
)  # fmt: skip
def test_extreme_codes_never_saturate(check, pair):
    c = Case(2)
    weight = c.int8(np.tile(pair, (33, 32)))
    inputs = [
        c.given(extreme_codes(64), QuantParams(1, zero_point)) for zero_point in (0, 128, 255)
    ]
    check(c, *[c("linear", x, weight) for x in inputs], kernel=gemm_for(weight))


def runs(isa):
    return "gemm u8s8_int16" if "U8S8_INT16" in isa.gemm else "gemm u8s8"


def test_runs(check):
    for c, rows in zip(cases(14), range(1, 15), strict=True):
        depth = c.pick(128, 130, 255, 1024, 1028, 2500)
        x, weight = c.factors("bell", (rows, depth), (c.edge(), depth))
        x, *scales = c("quantize_rows", c.tensor(x.shape)) if c.chance(0.3) else (x,)
        check(c, c.weighted("linear", x, weight, *scales), kernel=runs)


def test_runs_finish_tokens_tile_by_tile(check):
    c, layers = Case(8), []
    for rows, activation, adds in itertools.product((6, 7, 8), (None, "gelu"), (False, True)):
        codes, *scales = c("quantize_rows", c.tensor((rows, 256)))
        terms = c.maybe_floats(40), c.tensor((rows, 40)) if adds else None, c.maybe_floats(40)
        weight = c.weights((40, 256), "bell")
        layers.append(c("linear", codes, weight, *terms, *scales, activation=activation))
    check(c, *layers, kernel=runs)


@pytest.mark.parametrize(
    "pair",
    [(16, 16), (-16, -16), (32, -32), (16, 17), (-16, -17), (43, 0), (64, -64), (0, -64)],
)
def test_runs_that_fill_their_16_bits(check, pair):
    """Two to four steps of these add up to exactly 128, or to just over."""
    c = Case(2)
    weight = c.int8(np.tile(pair, (17, 600)))
    inputs = [c.given(extreme_codes(1200), QuantParams(1, zero_point)) for zero_point in (0, 255)]
    check(c, *[c("linear", x, weight) for x in inputs], kernel=runs)


def test_runs_of_every_length_against_the_codes_that_fill_them_most(check):
    c = Case(3)
    sizes = c.rng.choice([0.1, 0.3, 0.5, 1], 300).repeat(4)
    weight = c.int8(c.rng.integers(-64, 65, (32, 1200)) * sizes)
    codes = np.concatenate([weight.data > 0, weight.data < 0]).astype(np.uint8) * 255
    check(c, c("linear", c.given(codes, QuantParams(1, 0)), weight), kernel=runs)


def test_sums_up_to_the_limit_of_int32(check):
    def layer(c, depth):
        weight = constant(
            np.full((2, depth), -128, np.int8), ChannelQuantParams(np.ones(2, np.float32))
        )
        codes = np.repeat(np.array([[0], [255]], np.uint8), depth, 1)
        return [c("linear", c.given(codes, QuantParams(1, zero)), weight) for zero in (0, 255)]

    depth = 2**31 // (255 * 128)
    c = Case(3)
    low, high = check(c, *layer(c, depth))
    assert -low.min() == high.max() == np.float32(depth * 255 * 128)
    c = Case(3)
    with pytest.raises(QfuseError, match="could overflow"):
        Executor(c.graph(layer(c, depth + 1))).run(c.arrays)


@pytest.mark.parametrize("steps", [3e4, 7e4, 2**29, 2**31, 2**40])
def test_results_far_outside_the_output_range_saturate(check, steps):
    """Up to a bound the kernels leave out a clamp, and rely on saturating conversions."""
    c, quant = Case(4), QuantParams(1, 200)
    x, weight = c.factors("narrow", (3, 8), (64, 8))
    far = constant(c.rng.choice([-steps, steps, 0], 64).astype(np.float32))
    residual = c.tensor((3, 64), QuantParams(steps / 128, 128))
    layers = [
        c("linear", x, weight, *terms, quant=quant)
        for terms in ([far], [None, residual], [None, None, far])
    ]
    clamped = [
        c("linear", x, weight, clamp=(n, n), quant=quant) for n in (float(steps), -float(steps))
    ]
    check(c, *layers, *clamped, c("linear", x, weight, quant=QuantParams(1 / steps, 3)))


def test_infinite_terms_saturate(check):
    c = Case(4)
    x, weight = c.factors("narrow", (3, 40), (40, 40))
    residual = c.given(c.rng.choice([np.inf, -np.inf, 3e38, -3e38, 1], (3, 40)).astype(np.float32))
    bias = constant(c.rng.choice([np.inf, -np.inf, 0], 40).astype(np.float32))
    variants = itertools.product((None, c.q()), (None, (0.0, 6.0)))
    check(c, *[c("linear", x, weight, bias, residual, quant=q, clamp=r) for q, r in variants])


@pytest.mark.parametrize("codes", [True, False])
def test_matmul(check, codes):
    for c in cases(25):
        batch, depth = c.between(1, 3, c.between(0, 2)), c.edge()
        shapes = (
            (*c.broadcastable(batch), c.edge(), depth),
            (*c.broadcastable(batch), depth, c.edge()),
        )
        a, b = (c.tensor(shape, c.q() if codes else None, "eighths") for shape in shapes)
        y = c("matmul", a, b, factor=c.pick(1.0, 0.3), quant=c.any_q(), **c.activation_attrs())
        check(c, y, kernel="gemm s16" if codes else "gemm f32")


def test_matmul_of_extreme_codes(check):
    c, codes = Case(5), extreme_codes(64)
    zero_points = itertools.product((0, 255), repeat=2)
    pairs = [
        (c.given(codes, QuantParams(1, i)), c.given(codes.T, QuantParams(1, j)))
        for i, j in zero_points
    ]
    check(c, *[c("matmul", *pair) for pair in pairs], kernel="pack")


def test_float_sums_have_one_order(check):
    c, results = Case(6), []
    for depth in (*EDGES, 1000):
        x, weight = c.factors("float32", (c.edge(), depth), (c.edge(), depth))
        results += [c("linear", x, weight), c("matmul", x, c.tensor((depth, c.edge())))]
    check(c, *results, tolerance=1e-5)


def spans(isa):
    return "gemm u8s8_spans" if "U8S8_SPANS" in isa.gemm else "gemm u8s8"


def test_spans_of_every_length_are_exact(check):
    """Rows of all loudnesses, so that a tile mixes spans of 16, 8 and 4 steps and unproved ones."""
    for c in cases(8):
        rows, columns, k = c.pick(4, 7, 29, 70), c.pick(128, 130, 200), c.pick(128, 150, 244, 1100)
        loudness = (
            c.rng.choice([8, 40, 90, 256], (rows // 6 + 1, k // 48 + 1)).repeat(6, 0).repeat(48, 1)
        )
        codes = (c.rng.random((rows, k)) * loudness[:rows, :k]).astype(np.uint8)
        weight = c.int8(np.clip(c.rng.normal(0, 28, (columns, k)), -64, 64))
        check(c, c.weighted("linear", c.given(codes, QuantParams(0.02, 0)), weight), kernel=spans)


@pytest.mark.parametrize("steps", [4, 8, 16])
@pytest.mark.parametrize("sign", [1, -1])
def test_spans_are_exact_on_both_sides_of_their_bound(check, steps, sign):
    """Equal codes and equal weights reach the Cauchy-Schwarz bound, which is 2 * steps * a * w."""
    c, results = Case(0), []
    for size in (31, 32, 63, 64):
        weight = c.int8(np.full((128, 128), sign * size))
        edge = 2**15 // (2 * steps * size)
        levels = np.arange(edge - 5, edge + 3).repeat(6).astype(np.uint8)
        results.append(
            c("linear", c.given(levels[:, None].repeat(128, 1), QuantParams(1, 0)), weight)
        )
    check(c, *results, kernel=spans)


def test_tokens_after_a_gelu_take_spans(check):
    """Results that are all negative have the zero point 255, and few spans are proved."""
    for c, rows, high in zip(cases(3), (4, 13, 9), (3, 3, 0), strict=True):
        x = c.given(c.rng.uniform(-6, high, (rows, 4)).astype(np.float32))
        repeating = constant(np.tile(np.eye(4, dtype=np.float32), (257, 1)))
        codes, *scales = c("quantize_rows", c("linear", x, repeating, activation="gelu"))
        terms = c.maybe_floats(70), c.tensor((rows, 70)), None
        check(c, c("linear", codes, c.weights((70, 1028), "bell"), *terms, *scales), kernel=spans)
