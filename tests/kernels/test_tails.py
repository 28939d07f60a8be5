"""Elementary functions, sorting, scatters, sampling and the Fourier transform."""

import numpy as np
import pytest
from support.random_cases import Case, cases

from qfuse import ops
from qfuse.ir import constant

SPECIAL = np.float32(
    [0, 1e-45, 1e-20, 0.5, 1, 1.5, 2, 2.5, 3, 10, 65520, 2**24, 3e38, np.inf, np.nan]
)


@pytest.mark.parametrize("op", ops.elementary.ELEMENTARY)
def test_elementary_functions_give_the_nearest_float(check, op):
    c, count = Case(0), len(ops.OPERATORS[op].operands)
    special = np.meshgrid(*[np.concatenate([SPECIAL, -SPECIAL])] * count)
    anything = c.rng.integers(0, 2**32, (count, 500), np.uint32).view(np.float32)
    shape = c.shape(3)
    views = [c.tensor(shape), c.tensor(c.broadcastable(shape))][:count]
    results = [c(op, *map(c.with_nans, operands)) for operands in (special, anything)]
    check(c, *results, c(op, *views), kernel="elementary")


def test_integer_powers_and_remainders(check):
    for c in cases(4):
        a, b = (c.tensor((5, 40), kind="int64") for _ in range(2))
        check(c, c("pow", a, b), c("fmod", a, c("or", b, constant(np.int64(1)))))
    c = Case(0)
    check.refuses(c, c("fmod", c.given(np.int64([4])), c.given(np.int64([0]))), "by zero")


def test_products(check):
    for c in cases(8):
        x = c.tensor(c.shape(3), kind=c.pick("float32", "int64"))
        axis = c.between(0, 2)
        check(c, c("prod", x, axes=(axis,)), c("cumprod", x, axis=axis), kernel="scan")


def test_long_sums(check):
    c = Case(0)
    x = c.given(c.rng.uniform(1, 2, (2, 5000, 3)).astype(np.float32))
    rows = c("reshape", x, shape=(2, 15000))
    sums = c("mean", x, axes=(1,)), c("sum", rows, axes=(1,)), c("cumsum", x, axis=1)
    check(c, *sums, c("layer_norm", rows), c("softmax", rows, axis=1), tolerance=1e-6)


def test_sorting_is_stable(check):
    for c in cases(25):
        shape = c.pick(c.shape(), (2, 700))
        x, axis = c.tensor(shape, kind=c.pick("eighths", *ops.DTYPES)), c.between(0, len(shape) - 1)
        length = c.pick(shape[axis], c.between(1, shape[axis]), 1)
        check(c, c("argsort", x, axis=axis, length=length, descending=c.chance()), kernel="argsort")
    c = Case(0)
    x = c.with_nans(c.rng.choice(np.concatenate([SPECIAL, -SPECIAL]), 200))
    check(
        c,
        *(c("argsort", x, axis=0, length=n, descending=d) for n in (5, 200) for d in (False, True)),
    )


def test_nonzero(check):
    for c in cases(8):
        mask = c.tensor((c.edge(),), kind="bool")
        check(c, c("nonzero", mask, length=c.edge()), kernel="nonzero")


@pytest.mark.parametrize("reduce", ["none", "add", "mul", "max", "min"])
def test_scatters_apply_repeated_indices_in_order(check, reduce):
    for c in cases(8):
        shape, kind = c.pick(c.shape(), (3, 200)), c.pick("float32", *ops.DTYPES)
        axis = c.between(0, len(shape) - 1)
        stop, picked = c.between(axis + 1, len(shape)), c.between(1, 5, c.between(1, 2))
        indices = [c.given(c.rng.integers(-size, size, picked)) for size in shape[axis:stop]]
        updates = c.tensor((*shape[:axis], *picked, *shape[stop:]), kind=kind)
        y = c("scatter", c.tensor(shape, kind=kind), updates, *indices, axis=axis, reduce=reduce)
        check(c, y, kernel="scatter")


def test_non_maximum_suppression(check):
    for c in cases(6):
        shape = (c.between(1, 3), c.pick(c.edge(), 300))
        corners = np.cumsum(c.rng.integers(0, 30, (*shape, 2, 2)), 2).reshape(*shape, 4)
        operands = c.given(np.float32(corners)), c.given(c.rng.random(shape) < 0.9)
        check(c, c("nms", *operands, threshold=c.pick(0.0, 0.2, 0.5, 0.7)), kernel="nms")


def test_resampling(check):
    for c in cases(10):
        x = c.tensor(c.shape())
        axis, table = c.between(0, x.rank - 1), (c.edge(), c.between(1, 5))
        taps = c.given(c.rng.integers(0, x.shape[axis], table))
        check(c, c("resample", x, taps, c.tensor(table), axis=axis), tolerance=1e-6)


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_grid_sampling(check, mode):
    for c in cases(9):
        rank = c.between(2, 3)
        x = c.tensor((2, c.pick(c.edge(), 150), *c.between(1, 6, rank)))
        points = np.float32(c.rng.normal(0, 1.5, (2, *c.between(2, 4, rank), rank)))
        points.flat[:5] = np.nan, np.inf, -3e38, 1, -1
        options = {"padding": c.pick("zeros", "border", "reflection"), "align_corners": c.chance()}
        y = c("grid_sample", x, c.with_nans(points), mode=mode, **options)
        check(c, y, kernel="grid_sample", tolerance=1e-5)


def test_pooling_boxes(check):
    for c in cases(10):
        x = c.tensor((2, c.pick(c.edge(), 150), *c.between(1, 9, 2)))
        boxes = np.float32(np.c_[c.rng.integers(0, 2, 6), c.rng.uniform(-5, 25, (6, 4))])
        boxes[0, 1:] = 0, -np.inf, 1e30, 3
        options = {"scale": 0.5, "samples": c.between(0, 3), "aligned": c.chance()}
        y = c("roi_align", x, c.given(boxes), size=c.between(1, 3, 2), **options)
        check(c, y, kernel="roi_align", tolerance=1e-5)


@pytest.mark.parametrize("index", [-3, 2])
def test_positions_outside_a_tensor_are_refused(check, index):
    for draw in (
        lambda c, x: c("scatter", x, x, c.given(np.int64([0, index]))),
        lambda c, x: c("resample", x, c.given(np.int64([[index]])), c.floats(1, 1), axis=0),
        lambda c, x: c("roi_align", x, c.given(np.float32([[index, 0, 0, 1, 1]])), size=(1, 1)),
    ):
        c = Case(0)
        check.refuses(c, draw(c, c.tensor((2, 3, 4, 5))), "out of range")


@pytest.mark.parametrize("length", [1, 2, 3, 8, 61, 67, 120, 400, 512, 2 * 331])
def test_fourier_transforms_of_any_length(check, length):
    for c in cases(2, length):
        shape = (c.pick(1, 9, 17, 33), length)
        imaginary = c.tensor(shape) if c.chance() else None
        y = c("dft", c.tensor(shape), imaginary, bins=c.pick(length, length // 2 + 1))
        check(c, y, kernel="dft", tolerance=1e-6)
