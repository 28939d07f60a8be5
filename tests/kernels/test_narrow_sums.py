"""Layers whose 16-bit sums are proved from their inputs: shallow ones, and sparse ones."""

import numpy as np
import pytest
from support.random_cases import Case, cases

from qfuse.ir import QuantParams

PLAIN = {"stride": (1, 1), "dilation": (1, 1), "padding": ((0, 0), (0, 0))}


def named(kind):
    return lambda isa: f"gemm {kind.lower()}" if kind in isa.gemm else None


def image(c, rows, zero_point):
    """One line of pixels, whose channels are the columns of `rows`."""
    x = c.given(np.clip(rows, 0, 255).astype(np.uint8)[None, None], QuantParams(0.02, zero_point))
    return c("permute", x, axes=(0, 3, 1, 2))


def pointwise(c, x, weight, **attrs):
    return c("conv", x, c.int8(weight[:, :, None, None]), **PLAIN, **attrs)


def test_shallow_layers_of_every_loudness(check):
    """Tiles get spans of 16, 8 and 4 steps, or none."""
    for c in cases(16):
        rows, columns = c.pick(4, 6, 29, 77), c.pick(64, 72, 100, 144)
        k, zero_point = c.pick(8, 16, 23, 24, 36, 64, 100, 160, 512), c.pick(1, 100, 128, 255)
        loudness = c.rng.choice([4, 20, 35, 60, 200], (rows // 6 + 1, 1)).repeat(6, 0)[:rows]
        x = image(c, zero_point + c.rng.normal(size=(rows, k)) * loudness, zero_point)
        weight = c.int8(np.clip(c.rng.normal(0, 30, (columns, k, 1, 1)), -64, 64))
        results = c.weighted("conv", x, weight, **PLAIN), c("conv", x, weight, quant=c.q(), **PLAIN)
        check(c, *results, kernel=named("U8S8_SHALLOW"))


def test_shallow_linear_layers_whose_weights_form_no_groups(check):
    for c in cases(6):
        rows, columns, k = c.pick(1, 3, 7, 50), c.pick(64, 100), c.pick(128, 201, 512)
        loudness = c.rng.choice([10, 30, 200], (rows // 6 + 1, 1)).repeat(6, 0)[:rows]
        codes = np.clip(127 + c.rng.normal(size=(rows, k)) * loudness, 0, 255)
        x = c.given(codes.astype(np.uint8), QuantParams(0.03, 127))
        weight = c.int8(c.rng.integers(-64, 65, (columns, k)))
        results = c("linear", x, weight, c.floats(columns)), c("linear", x, weight, quant=c.q())
        check(c, *results, kernel=named("U8S8_SHALLOW"))


def test_shallow_windows_groups_and_residuals(check):
    c = Case(1)
    window = {**PLAIN, "padding": ((1, 1), (1, 1)), "groups": 2}
    codes = c.rng.normal(90, 12, (2, 18, 7, 9))
    codes[:, :, 3] = 255
    x = c.given(codes.astype(np.uint8), QuantParams(0.05, 90))
    residual = c.tensor((2, 160, 7, 9), c.q())
    y = c("conv", x, c.weights((160, 9, 3, 3), "bell"), None, residual, quant=c.q(), **window)
    check(c, y, kernel=named("U8S8_SHALLOW"))


@pytest.mark.parametrize("steps", [4, 8, 16])
@pytest.mark.parametrize("zero_point", [1, 120, 255])
def test_shallow_layers_on_both_sides_of_their_bound(check, steps, zero_point):
    """Distances from the zero point that follow the weights' signs reach the bound."""
    c, results = Case(0), []
    signs = c.rng.choice([1, -1], 64) if zero_point == 120 else np.ones(64, int)
    for size in (43, -43, 64, -64):
        edge = 2**15 // (2 * steps * abs(size))
        levels = np.arange(edge - 6, edge + 3).repeat(6)[:, None] * signs
        x = image(c, zero_point + np.concatenate([levels, -levels]), zero_point)
        weight = np.tile(signs * size, (80, 1))
        weight[:48] //= 8  # The panels that share a proof differ.
        results.append(pointwise(c, x, weight))
        results.append(pointwise(c, x, weight, quant=QuantParams(0.05, 128)))
    check(c, *results, kernel=named("U8S8_SHALLOW"))


@pytest.mark.parametrize(("rows", "columns", "k"), [(49, 384, 1024), (131, 256, 2048)])
def test_sparse_rows(check, rows, columns, k):
    """The last rows are dense, so that a layer of two blocks takes both kernels."""
    c = Case(rows)
    density = np.where(np.arange(rows) < 70, c.rng.choice([0, 0.02, 0.1, 0.2], rows), 0.9)
    codes = c.rng.exponential(30, (rows, k)) * (c.rng.random((rows, k)) < density[:, None])
    weight = c.int8(np.clip(c.rng.normal(0, 25, (columns, k, 1, 1)), -64, 64))
    residual = c.tensor((1, columns, 1, rows), c.q())
    y = c("conv", image(c, codes, 0), weight, c.floats(columns), residual, quant=c.q(), **PLAIN)
    check(c, y, kernel=named("U8S8_SPANS"))


def test_sparse_windows(check):
    c = Case(2)
    codes = c.rng.integers(0, 256, (1, 128, 9, 9)) * (c.rng.random((1, 128, 9, 9)) < 0.05)
    x = c.given(codes.astype(np.uint8), QuantParams(0.05, 0))
    window = {**PLAIN, "stride": (2, 2), "padding": ((1, 1), (1, 1))}
    y = c("conv", x, c.weights((256, 128, 3, 3), "bell"), quant=c.q(), **window)
    check(c, y, kernel=named("U8S8_SPANS"))


@pytest.mark.parametrize("size", [127, -128, 63])
def test_sparse_rows_on_both_sides_of_their_bound(check, size):
    """A few codes whose sum times the weight is near 2^15, and some rows far past it."""
    c, codes = Case(3), np.zeros((24, 1024))
    codes[:, 0:16:2] = 2**15 // abs(size) // 8
    codes[:, 0] += np.arange(24) - 12
    codes[-3:, 200:280] = 255
    weight = np.zeros((384, 1024))
    weight[::3, ::2] = size
    y = pointwise(c, image(c, codes, 0), weight, quant=QuantParams(0.02, 128))
    check(c, y, kernel=named("U8S8_SPANS"))
