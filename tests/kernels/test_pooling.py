"""Pooling, resizing and reductions."""

import numpy as np
import pytest
from support.random_cases import Case, cases

from qfuse.ir import QuantParams


def feature_map(c, sizes, kind="eighths"):
    return c.tensor((c.between(1, 2), c.pick(c.edge(), 150), *sizes), c.any_q(), kind)


@pytest.mark.parametrize("op", ["max_pool", "avg_pool"])
def test_windows(check, op):
    for c in cases(30):
        axes = c.between(1, 3)
        kernel, dilation = c.between(1, 4, axes), c.between(1, 2 if op == "max_pool" else 1, axes)
        padding = tuple(c.between(0, size // 2) for size in kernel)
        reaches = [
            (k - 1) * d + 1 - 2 * p for k, d, p in zip(kernel, dilation, padding, strict=True)
        ]
        x = feature_map(c, [max(reach, 1) + c.between(0, 8) for reach in reaches])
        attrs = {"kernel": kernel, "padding": padding, "stride": c.between(1, 3, axes)}
        if op == "max_pool":
            attrs["dilation"] = dilation
        else:
            attrs.update(count_padding=c.chance(), divisor=c.pick(None, None, 5), quant=c.any_q())
        check(c, c(op, x, ceil_mode=c.chance(), **attrs), kernel="pool")


@pytest.mark.parametrize(("channels", "bits"), [(16, 8), (29, 8), (64, 8), (150, 8), (24, 16)])
def test_maxima_of_codes_in_small_squares(check, channels, bits):
    c = Case(channels, (bits,))
    x = c.tensor((2, channels, 7, 6), c.refined(QuantParams(1, 0)), "codes")
    window = {"padding": (1, 1), "stride": (2, 1), "dilation": (1, 2), "ceil_mode": False}
    check(c, *[c("max_pool", x, kernel=(side, side), **window) for side in (2, 3)], kernel="pool")


def test_adaptive_windows(check):
    for c in cases(15):
        axes = c.between(1, 3)
        x, size = feature_map(c, c.between(1, 9, axes)), c.pick(c.between(1, 7, axes), (1,) * axes)
        mean = c("adaptive_avg_pool", x, size=size, quant=c.any_q())
        check(c, mean, c("adaptive_max_pool", x, size=size), kernel="pool")


@pytest.mark.parametrize("op", ["resize_nearest", "resize_linear"])
def test_resize(check, op):
    for c in cases(20):
        sizes = c.between(2, 7, c.between(1, 3))
        factors = c.pick(None, tuple(c.pick(0.5, 1.0, 1.7, 2.0) for _ in sizes))
        size = c.between(1, 12, len(sizes))
        if factors:
            size = tuple(int(n * factor) for n, factor in zip(sizes, factors, strict=True))
        linear = op == "resize_linear"
        attrs = (
            {"align_corners": c.chance(), "quant": c.any_q()} if linear else {"exact": c.chance()}
        )
        y = c(op, feature_map(c, sizes, "float32"), size=size, factors=factors, **attrs)
        check(c, y, kernel="resize" if linear else "copy")


def some_axes(c, rank):
    return {"axes": tuple(sorted(c.axes(rank)[: c.between(1, rank)])), "keepdim": c.chance()}


def test_sums_and_means(check):
    for c in cases(30):
        x = c.tensor(c.shape(), c.any_q(), "eighths")
        check(c, *[c(op, x, quant=c.any_q(), **some_axes(c, x.rank)) for op in ("sum", "mean")])


@pytest.mark.parametrize("kind", ["codes", "eighths", "bool", "uint8", "int32", "int64"])
def test_extremes(check, kind):
    for c in cases(8, seed=len(kind)):
        x = c.tensor(c.shape(), c.q() if kind == "codes" else None, kind)
        results = [c(op, x, **some_axes(c, x.rank)) for op in ("amax", "amin")]
        if kind != "codes":
            results.append(c("argmax", x, axes=c.axes(x.rank)[:1], keepdim=c.chance()))
        check(c, *results, kernel="scan")


def test_running_and_integer_sums(check):
    for c in cases(10):
        floats, integers = (c.tensor(c.shape(), kind=kind) for kind in ("float32", "int64"))
        running = [c("cumsum", x, axis=c.axes(x.rank)[0]) for x in (floats, integers)]
        check(c, *running, c("sum", integers, **some_axes(c, integers.rank)), kernel="scan")


def test_float_sums_have_one_order(check):
    c = Case(1)
    x = c.given(c.elements((3, 35, 9, 67), "float32"))
    means = [c("mean", x, axes=axes) for axes in ((1,), (3,), (2, 3), (0, 2), (0, 1, 2, 3))]
    check(c, *means, c("adaptive_avg_pool", x, size=(2, 3)), tolerance=1e-5)


@pytest.mark.parametrize("length", [2**24 // 255, 2**24 // 255 + 2, 200_001])
def test_sums_of_codes_are_exact_beyond_float32(check, length):
    c = Case(2)
    x = c.given(np.full((1, length), 255, np.uint8), QuantParams(1, 0))
    (total,) = check(c, c("sum", x, axes=(1,)))
    assert total.item() == np.float32(255 * length)


def test_nan_and_infinities_win_or_lose_as_in_numpy(check):
    c = Case(3)
    values = c.rng.choice(
        [np.nan, np.inf, -np.inf, 0, 1], (2, 19, 4, 5), p=[0.1, 0.1, 0.6, 0.1, 0.1]
    )
    x = c.with_nans(values.astype(np.float32))
    window = {"kernel": (2, 2), "stride": (1, 1), "padding": (1, 1)}
    results = [c(op, x, axes=(n,)) for op in ("amax", "amin", "argmax", "sum") for n in (0, 3)]
    check(c, c("max_pool", x, dilation=(1, 1), **window), c("avg_pool", x, **window), *results)
