"""Linear layers and tables with 4-bit weights."""

import itertools

import numpy as np
import pytest
from support.random_cases import Case, cases

from qfuse.ir import constant
from qfuse.runtime.executor import Executor


@pytest.mark.parametrize("source", ["8 bits", "16 bits", "per row"])
def test_linear(check, source):
    for c in cases(10, bits=(16,) if source == "16 bits" else (8,)):
        depth = c.edge()
        shape, weight = (*c.shape(c.between(1, 2)), depth), c.four_bits(c.edge(), depth)
        if source == "per row":
            x, *rows = c("quantize_rows", c.tensor(shape))
        else:
            x, rows = c.tensor(shape, c.q()), []
        check(c, c.weighted("linear", x, weight, *rows), kernel="gemm u8s4")


def test_every_remainder_of_rows_columns_and_depth(check):
    c = Case(0)
    sizes = zip(range(1, 71), itertools.cycle(range(1, 10)), itertools.cycle(range(1, 68, 3)))
    layers = [(c.tensor((m, k), c.q()), c.four_bits(n, k)) for k, m, n in sizes]
    check(c, *[c("linear", *layer, quant=c.any_q()) for layer in layers])


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 768, 520), (210, 512, 130)])
def test_layers_that_outgrow_the_caches(check, rows, depth, columns):
    c = Case(rows)
    check(c, c.weighted("linear", c.tensor((rows, depth), c.q()), c.four_bits(columns, depth)))


@pytest.mark.parametrize(("limit", "depth"), [(16, 256), (32, 301), (40, 1100)])
def test_small_levels_are_added_in_16_bits_even_for_the_largest_codes(check, limit, depth):
    c = Case(depth)
    weight, layers = c.four_bits(41, depth, limit), []
    for rows in (1, 2, 13):
        codes = c.rng.integers(0, 256, (rows, depth), np.uint8)
        codes[0], codes[1:2] = 255, 255 * (weight.data[0] > 0)
        layers.append(c("linear", c.given(codes, c.q()), weight))
    wide = Case(depth, bits=(16,))
    check(wide, wide("linear", wide.tensor((7, depth), wide.q()), weight), kernel="gemm u8s4")
    check(c, *layers, kernel="gemm u8s4")


@pytest.mark.parametrize("rows", [1, 9])
def test_levels_that_could_saturate_a_pair_stay_exact(check, rows):
    c = Case(2)
    layer = c("linear", c.tensor((rows, 70), c.q()), c.four_bits(40, 70, limit=128))
    check(c, layer, kernel=lambda isa: "gemm s16" if isa.gemm["U8S8"].pair_limited else "gemm u8s4")


def test_tables(check):
    for c in cases(6):
        entries, width = c.edge(), c.edge() + 100 * c.between(0, 1)
        ids = c.given(c.rng.integers(0, entries, 9))
        offsets = constant(np.array([0, 1, 1, 6]))
        rows = c("embedding", c.four_bits(entries, width), ids)
        mode = c.pick("sum", "mean", "max")
        check(c, rows, c("embedding_bag", c.four_bits(entries, width), ids, offsets, mode=mode))


def test_a_weight_is_kept_only_packed_and_comes_back_the_same():
    c = Case(3)
    weights = [c.four_bits(37, 70) for _ in range(3)]
    originals, ids = [weight.data.copy() for weight in weights], c.given(np.arange(4))
    results = [
        c("linear", c.tensor((2, 70), c.q()), weights[0]),
        c("embedding", weights[1], ids),
        c("embedding_bag", weights[2], ids, constant(np.array([0])), mode="sum"),
    ]
    Executor(c.graph(results), release_weights=True).run(c.arrays)
    for weight, original in zip(weights, originals, strict=True):
        assert weight.is_released
        np.testing.assert_array_equal(weight.data, original)
