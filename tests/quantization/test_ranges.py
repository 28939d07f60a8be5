"""Observers, and the ranges chosen from them."""

import numpy as np
import pytest

from qfuse.ops.codes import dequantize, quantize
from qfuse.quantization.calibration.observers import Observer
from qfuse.quantization.calibration.ranges import choose_quant, objection, quant_for

METHODS = ["minmax", "percentile", "mse"]


def observed(*arrays, axis=None):
    observer = Observer(axis)
    for array in arrays:
        observer.update(np.asarray(array, np.float32))
    return observer


def round_trip(x, quant):
    return dequantize(quantize(x, quant), quant)


@pytest.mark.parametrize("axis", [0, 1, 3])
def test_channel_extremes_do_not_depend_on_batching_or_layout(axis):
    x = np.random.default_rng(0).normal(size=(6, 5, 4, 3)).astype(np.float32)
    others = tuple(a for a in range(4) if a != axis)
    channels_last = np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)
    for observer in (
        observed(channels_last, axis=axis),
        observed(x[:, :, :1], x[:, :, 1:], axis=axis),
    ):
        np.testing.assert_array_equal(observer.lows, x.min(others))
        np.testing.assert_array_equal(observer.highs, x.max(others))
        assert observer.counts.sum() == x.size


def test_memory_does_not_grow_with_the_data_or_its_range():
    def size(observer):
        return sum(np.asarray(item).nbytes for item in vars(observer).values())

    batches = [np.full((2, 8), 10.0**power) for power in range(-20, 20)]
    assert size(observed(*batches, axis=1)) == size(observed(batches[0], axis=1))


def test_the_histogram_of_a_large_array_takes_in_every_channel():
    x = np.tile(np.arange(1, 17, dtype=np.float32), (65536, 1))
    centres, counts = observed(x).histogram()
    np.testing.assert_allclose(centres, np.arange(1, 17), rtol=0.02)
    np.testing.assert_allclose(counts, 65536, rtol=0.01)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "data", [[0] * 9, [5] * 9, [-5] * 9, [0.3], [3e38, -3e38], [1e-44, 0], [1e6, -1e-6], [-0.0]]
)
def test_degenerate_data_keeps_its_values(data, method, symmetric):
    x = np.array(data, np.float32)
    quant = choose_quant([observed(x)], method, symmetric=symmetric)
    assert 1e-37 < quant.scale < 1e37
    assert quant.zero_point == 128 if symmetric else 0 <= quant.zero_point <= 255
    np.testing.assert_allclose(round_trip(x, quant), x, atol=np.abs(x).max() / 100 + 1e-30)


@pytest.mark.parametrize("symmetric", [False, True])
def test_both_ends_and_zero_are_held(symmetric):
    for low, high in np.random.default_rng(1).lognormal(0, 3, (200, 2)) * (-1, 1):
        quant = quant_for(low, high, symmetric)
        ends = np.array([low, 0, high], np.float32)
        np.testing.assert_allclose(round_trip(ends, quant), ends, atol=quant.scale * 0.501)
        assert quant.scale * 255 < (high - low) * (2.02 if symmetric else 1.5)


def test_a_range_that_starts_at_zero_has_the_lowest_zero_point():
    assert quant_for(0.5, 6).zero_point == 0


def test_percentile_leaves_its_share_beyond_each_end():
    x = np.random.default_rng(2).normal(size=60_000)
    quant = choose_quant([observed(x[:100]), observed(x[100:])], "percentile", 99)
    ends = dequantize(np.array([0, 255], np.uint8), quant)
    np.testing.assert_allclose(ends, np.percentile(x, [1, 99]), rtol=0.03)


def test_percentile_keeps_a_sparse_tensor():
    x = np.zeros(50_000, np.float32)
    x[7] = 3
    assert round_trip(x, choose_quant([observed(x)], "percentile"))[7] == pytest.approx(3)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("rectified", [False, True])
def test_mse_is_as_good_as_a_direct_search(rectified, symmetric):
    x = np.random.default_rng(3).laplace(size=30_000).astype(np.float32)
    x = np.maximum(x, 0) if rectified else x

    def error(quant):
        return np.square(round_trip(x, quant) - x).mean()

    shares = np.linspace(0.4, 1, 13)
    best = min(
        error(quant_for(x.min() * a, x.max() * b, symmetric)) for a in shares for b in shares
    )
    assert error(choose_quant([observed(x)], "mse", symmetric=symmetric)) < 1.03 * best


def test_mse_weighs_a_lone_outlier_in_a_large_array():
    x = np.random.default_rng(4).normal(size=1_000_000).astype(np.float32)
    x[1] = 100
    assert round_trip(x, choose_quant([observed(x)], "mse"))[1] > 40


@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min, -10000, np.nan])
def test_masks_and_non_finite_values_get_no_range(mask):
    assert objection([observed([mask, 0.5, -2, mask + 3])])


def test_large_negative_data_is_no_mask():
    assert objection([observed(np.linspace(-30000, 0, 100))]) is None
