"""Views must address what NumPy's do, and the arena must keep live buffers apart."""

import itertools
import math

import numpy as np
import pytest
from support.random_cases import cases

from qfuse.ir.sizes import FUNCTIONS, call, evaluate, symbol
from qfuse.runtime.planning.arena import place, stack
from qfuse.runtime.planning.formulas import Formulas
from qfuse.runtime.planning.views import Buffer, constant_view


def random_view(c):
    """A view of the integers from 0, so that each element is its own offset, and NumPy's twin."""
    shape = c.between(1, 4, c.between(1, 4))
    array = np.arange(math.prod(shape)).reshape(shape)
    view = constant_view(array)
    for _ in range(c.between(0, 3)):
        axes, step = c.axes(array.ndim), c.pick(1, 2, -1)
        match c.pick("permute", "slice", "expand"):
            case "permute":
                view, array = view.permute(axes), array.transpose(axes)
            case "slice":
                start = c.between(0, array.shape[axes[0]] - 1)
                array = array[(*[slice(None)] * axes[0], slice(start, None, step))]
                view = view.slice(axes[0], start, array.shape[axes[0]], step)
            case "expand":
                shape = tuple(3 if size == 1 else size for size in array.shape)
                view, array = view.expand(shape), np.broadcast_to(array, shape)
    return view, array


def test_views_hold_what_numpy_would():
    for c in cases(300):
        view, array = random_view(c)
        np.testing.assert_array_equal(view.array(), array, strict=True)
        assert view.is_broadcast == (len(np.unique(array)) < array.size)


def test_a_reshape_copies_only_where_numpy_would():
    copies = 0
    for c in cases(300):
        view, array = random_view(c)
        rows = c.pick(*[n for n in range(1, array.size + 1) if array.size % n == 0])
        shape = (rows, 1, array.size // rows)
        reshaped, expected = view.reshape(shape), array.reshape(shape)
        assert (reshaped is not None) == np.shares_memory(expected, array)
        if reshaped is None:
            copies += 1
        else:
            np.testing.assert_array_equal(reshaped.array(), expected, strict=True)
    assert 30 < copies < 270


def test_density_and_pitch_describe_the_offsets():
    for c in cases(300):
        view, array = random_view(c)
        order = c.pick(view.order, c.axes(array.ndim))
        rows = array.transpose(order).reshape(-1, array.shape[order[-1]])
        assert view.is_dense(order) == (np.diff(rows.ravel()) == 1).all()
        pitches = set(np.diff(rows[:, 0]).tolist()) or {rows.shape[1]}
        even = (np.diff(rows) == 1).all() and len(pitches) == 1
        assert view.pitch(order) == (pitches.pop() if even else None)


@pytest.mark.parametrize("alignment", [8, 64])
def test_buffers_alive_at_once_never_overlap(alignment):
    for c in cases(50):
        starts = c.between(0, 20, c.between(1, 30))
        lifetimes = {Buffer(c.between(1, 999)): range(n, n + c.between(1, 8)) for n in starts}
        offsets, total = place(lifetimes, alignment)
        assert all(at % alignment == 0 and at + b.size <= total for b, at in offsets.items())
        for a, b in itertools.combinations(lifetimes, 2):
            if set(lifetimes[a]) & set(lifetimes[b]):
                assert offsets[a] + a.size <= offsets[b] or offsets[b] + b.size <= offsets[a]


def test_a_chain_takes_turns_in_two_buffers():
    _, total = place({Buffer(640): range(step, step + 2) for step in range(10)}, 64)
    assert total == 2 * 640


def test_stacked_buffers_never_overlap_at_other_sizes():
    n = symbol("n")
    for c in cases(30):
        starts = c.between(0, 20, c.between(1, 30))
        sizes = [c.pick(c.between(1, 999), c.between(1, 9) * n, n * n) for _ in starts]
        lifetimes = {
            Buffer(s): range(i, i + c.between(1, 8)) for s, i in zip(sizes, starts, strict=True)
        }
        formulas = Formulas(["n"])
        offsets, total = stack(lifetimes, 64, {"n": 10}, formulas)
        for value in (1, 10, 500):
            numbers = np.frombuffer(formulas.compile().evaluate([value]), np.int64)
            spans = {
                b: (numbers[at], numbers[at] + evaluate(b.size, {"n": value}))
                for b, at in offsets.items()
            }
            assert all(start % 64 == 0 and end <= numbers[total] for start, end in spans.values())
            for a, b in itertools.combinations(lifetimes, 2):
                if set(lifetimes[a]) & set(lifetimes[b]):
                    assert spans[a][1] <= spans[b][0] or spans[b][1] <= spans[a][0]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_formulas_give_what_python_does(function):
    size = 3 * call(function, symbol("a"), symbol("b") - 2) * symbol("a") - 7
    formulas = Formulas(["a", "b"])
    index, native = formulas.of(size), formulas.compile()
    for a, b in itertools.product(range(-5, 6), repeat=2):
        numbers = native.evaluate([a, b])
        if b == 2 and function in ("floordiv", "mod"):
            assert numbers is None
        else:
            assert np.frombuffer(numbers, np.int64)[index] == evaluate(size, {"a": a, "b": b})


def test_a_formula_that_overflows_has_no_value():
    formulas = Formulas(["a"])
    formulas.of(symbol("a") * symbol("a"))
    assert formulas.compile().evaluate([2**31]) is not None
    assert formulas.compile().evaluate([2**32]) is None
