"""Elementwise operators, which all equal the reference exactly."""

import itertools

import numpy as np
import pytest
from support.random_cases import CLAMPS, Case, cases

from qfuse.ir import QuantParams, constant
from qfuse.ops import FUNCTIONS

LIMITS = np.finfo(np.float32)
_MAGNITUDES = [0, LIMITS.smallest_subnormal, LIMITS.tiny, 0.5, 1, 3, 88, 88.7, 89, 2**22, 2**31]
SPECIAL = np.array([s * m for m in (*_MAGNITUDES, LIMITS.max, np.inf) for s in (1.0, -1.0)], "f")
INTEGERS = ("bool", "uint8", "int32", "int64")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_over_all_magnitudes(check, name):
    c = Case(0)
    anywhere = c.rng.integers(0, 2**32, 2000, np.uint32).view(np.float32)
    nearby = np.linspace(-12, 12, 2001, dtype=np.float32)
    x = c.with_nans(np.concatenate([SPECIAL, anywhere, nearby, nearby * 8]))
    codes = c.given(np.arange(256, dtype=np.uint8), c.q())
    check(c, c(name, x, parameter=0.3), c(name, x, quant=c.q()), c(name, codes), kernel="map")


def test_every_length(check):
    c, results = Case(1), []
    for length in (*range(1, 68), 255, 256, 257, 511, 512, 513, 1030):
        x = c.given(c.elements(length, "float32"))
        codes = c("quantize", x, quant=c.q())
        results += [codes, c("add", x, codes, activation="silu")]
    check(c, *results)


@pytest.mark.parametrize("zero_point", [0, 1, 128, 255])
def test_quantize_rounds_ties_to_even_and_saturates(check, zero_point):
    c, ties = Case(2), np.arange(-600, 601, dtype=np.float32) / 2
    beside = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    x = c.with_nans(np.concatenate([np.float32([-np.inf, np.inf, np.nan]), SPECIAL, ties, *beside]))
    codes, *_ = check(
        c, *[c("quantize", x, quant=QuantParams(s, zero_point)) for s in (1, 1e-20, 1e20)]
    )
    assert codes[:3].tolist() == [0, 255, 255]


@pytest.mark.parametrize("shape", [(1, 3, 3, 3), (2, 3, 17, 31), (1, 3, 67, 65), (2, 6, 5, 5)])
def test_planes_of_colours_become_pixels_of_codes(check, shape):
    c = Case(4)
    codes = c("quantize", c.given(c.elements(shape, "float32")), quant=QuantParams(0.01, 99))
    window = {"padding": (0, 0), "stride": (1, 1), "dilation": (1, 1), "ceil_mode": False}
    check(c, c("max_pool", codes, kernel=(1, 1), **window), kernel="map")


@pytest.mark.parametrize("scales", [(0.1, 0.1, 0.2), (1e-3, 1, 1), (0.5, 0.4999, 1e-3)])
def test_all_pairs_of_codes(check, scales):
    c, codes = Case(3), np.arange(256, dtype=np.uint8)
    first, second, third = (QuantParams(scale, c.between(0, 255)) for scale in scales)
    a, b = c.given(np.repeat(codes, 256), first), c.given(np.tile(codes, 256), second)
    sums = [c("add", a, b, weights=(1, sign), quant=third) for sign in (1, -1)]
    check(c, *sums, c("mul", a, b, quant=third))


@pytest.mark.parametrize("op", ["add", "mul", "div", "maximum", "minimum"])
def test_arithmetic_in_any_layout(check, op):
    for c in cases(15, seed=len(op)):
        shape = c.shape()
        a, b = (c.tensor(c.broadcastable(shape), c.any_q()) for _ in range(2))
        attrs = {"weights": c.pick((1, 1), (1, -1), (-0.3, 2))} if op == "add" else {}
        check(c, c(op, a, b, quant=c.any_q(), **attrs, **c.activation_attrs()), kernel="map")


def test_all_pairs_of_special_floats(check):
    c, values = Case(4), np.append(SPECIAL, np.float32(np.nan))
    a, b = c.with_nans(values[:, None]), c.with_nans(values)
    binary = ("add", "mul", "div", "maximum", "minimum", "eq", "ne", "lt", "le")
    clamped = [c("clamp", b, clamp=clamp) for clamp in (*CLAMPS[1:], (2.0, 1.0))]
    check(c, *[c(op, a, b) for op in binary], *clamped, c("cast", b, dtype="bool"))


def test_conversions_in_any_layout(check):
    for c in cases(15):
        shape = c.shape()
        codes, floats, axis = c.tensor(shape, c.q()), c.tensor(shape), c.axes(len(shape))[0]
        terms = c.tensor((shape[axis],)), c.floats(shape[axis])
        check(
            c,
            c("quantize", floats, quant=c.q()),
            c("dequantize", codes),
            c("requantize", codes, quant=c.q()),
            c("clamp", c.pick(codes, floats), clamp=c.pick(*CLAMPS[1:]), quant=c.any_q()),
            c("batch_norm", c.pick(codes, floats), *terms, axis=axis, quant=c.any_q()),
            c("lookup", codes, constant(c.elements(256, "uint8")), quant=c.q()),
            c("lookup", codes, c.floats(256)),
        )


def test_long_rows_against_broadcast_ones(check):
    c = Case(5)
    shapes = [((3, n), other) for n in (256, 512, 700) for other in ((n,), (3, 1), ())]
    shapes += [((2, 3, 70, 70), (3, 1, 1)), ((5000, 3), (3,))]
    pairs = [[c.tensor(shape, c.any_q()) for shape in pair] for pair in shapes]
    check(c, *[c("mul", *pair, quant=c.any_q()) for pair in pairs])


@pytest.mark.parametrize("dtype", [*INTEGERS, "float32"])
def test_exact_operators_in_any_layout(check, dtype):
    names = ["eq", "ne", "lt", "le"]
    names += [] if dtype == "float32" else ["and", "or", "add", "mul", "maximum", "minimum"]
    for c in cases(6):
        shape = c.shape()
        a, b, condition = (c.tensor(c.broadcastable(shape), kind=k) for k in (dtype, dtype, "bool"))
        # NumPy leaves a negative float's uint8 to the CPU.
        targets = [to for to in (*INTEGERS, "float32") if (dtype, to) != ("float32", "uint8")]
        casts = [c("cast", a, dtype=to) for to in targets]
        check(
            c, *[c(op, a, b) for op in names], c("where", a, b, condition), *casts, kernel="integer"
        )


@pytest.mark.parametrize("dtype", INTEGERS[1:])
def test_integers_wrap_and_divide_downwards(check, dtype):
    c, limits = Case(6), np.iinfo(dtype)
    values = np.array([limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 7, limits.max]).astype(
        dtype
    )
    a, b = c.given(values[:, None]), c.given(values[values != 0])
    results = [c(op, a, b) for op in ("add", "mul", "floor_divide", "remainder", "lt", "maximum")]
    results += [c("cast", a, dtype=to) for to in (*INTEGERS, "float32")]
    check(c, *results, c("add", a, b, weights=(3, -1)))


@pytest.mark.parametrize(
    ("op", "at"), list(itertools.product(("floor_divide", "remainder"), (0, -1)))
)
def test_division_by_zero_is_an_error(check, op, at):
    c, divisors = Case(7), np.ones(5000, np.int64)
    divisors[at] = 0
    check.refuses(c, c(op, c.given(np.int64(3)), c.given(divisors)), "divides an integer by zero")


def test_a_task_may_start_one_element_before_a_flipped_operand(check):
    c = Case(8)
    x, gate = (c.given(np.random.default_rng(8).random((31, 28, n), np.float32)) for n in (256, 1))
    check(c, c("mul", x, c("slice", gate, axis=0, start=30, length=31, step=-1)))
