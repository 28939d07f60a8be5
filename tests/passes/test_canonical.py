"""Constant folding, common subexpressions and one spelling for several."""

import numpy as np
import pytest
from support.drafts import Draft, fused, names

from qfuse import passes
from qfuse.ir import ChannelQuantParams, constant, symbol

N = symbol("n")


def ops_of(graph):
    return [node.op for node in graph.walk()]


def test_constants_are_folded():
    d = Draft()
    table = d("exp", d("permute", d.floats(3, 4), axes=(1, 0)))
    assert ops_of(fused(d.graph(d("mul", d.input(4, 3), table)))) == ["mul"]


def test_a_constant_is_not_blown_up():
    d = Draft()
    ones = d("expand", d.floats(1), shape=(64, 64))
    assert "expand" in ops_of(fused(d.graph(d("cat", d.input(2, 64), ones, axis=0))))


def test_an_int8_weight_is_not_folded_back_to_floats():
    d = Draft()
    weight = constant(np.ones((2, 3), np.int8), ChannelQuantParams(np.ones(2, np.float32)))
    graph = fused(d.graph(d("linear", d.input(N, 3), d("dequantize", weight))))
    assert ops_of(graph) == ["dequantize", "linear"]


@pytest.mark.parametrize(("other", "count"), [(2, 1), (3, 2)])
def test_equal_work_is_done_once(other, count):
    d = Draft()
    x, y = d.input(N, 3), d.input(N, 3)
    graph = fused(d.graph(d("maximum", d("mul", x, 2), y), d("minimum", d("mul", x, other), y)))
    assert names(graph).count("mul") == count


def test_views_that_cancel_vanish():
    d = Draft()
    x = d("permute", d("permute", d.input(N, 3, 4), axes=(1, 2, 0)), axes=(2, 0, 1))
    x = d("reshape", d("reshape", x, shape=(N, 12)), shape=(N, 3, 4))
    assert ops_of(fused(d.graph(d("mul", d("cast", x, dtype="float32"), 1)))) == []


def test_views_that_keep_the_shape_but_move_elements_stay():
    d = Draft()
    x = d("permute", d("permute", d.input(3, 3, 3), axes=(1, 2, 0)), axes=(1, 0, 2))
    x = d("slice", x, axis=0, start=2, length=3, step=-1)
    assert ops_of(fused(d.graph(x))) == ["permute", "slice"]


def test_a_factor_of_one_that_broadcasts_stays():
    d = Draft()
    assert names(fused(d.graph(d("mul", d.input(1, 3), np.ones((2, 3)))))) == ["mul"]


@pytest.mark.parametrize(("bound", "left"), [(0.5, ["clamp"]), ([0, 1, 2], ["maximum+clamp"])])
def test_extremes_with_a_number_are_clamps(bound, left):
    d = Draft()
    graph = d.graph(d("minimum", 1.5, d("maximum", d.input(N, 3), bound)))
    assert names(fused(graph)) == left


@pytest.mark.parametrize(("top", "left"), [(1, ["exp", "rsqrt"]), (2, ["exp", "sqrt", "div"])])
def test_a_reciprocal_root(top, left):
    d = Draft()
    assert names(fused(d.graph(d("div", top, d("sqrt", d("exp", d.input(N, 3))))))) == left


@pytest.mark.parametrize(("shape", "op"), [((3, 5), "linear"), ((2, 3, 5), "matmul")])
def test_a_product_with_a_constant_matrix_is_a_linear_layer(shape, op):
    d = Draft()
    assert names(fused(d.graph(d("matmul", d.input(2, 4, 3), d.floats(*shape), factor=2)))) == [op]


@pytest.mark.parametrize(("shape", "left"), [((N, 4, 5), 1), ((4, N, 5), 3)])
def test_a_linear_layer_needs_no_flat_rows(shape, left):
    d = Draft()
    rows = d.linear(d("reshape", d.input(N, 4, 3), shape=(N * 4, 3)), 5)
    assert len(ops_of(fused(d.graph(d("reshape", rows, shape=shape))))) == left


def test_fusing_twice_changes_nothing():
    d = Draft()
    x = d.input(N, 4, 6, 6)
    once = fused(d.graph(d.relu(d("add", d.batch_norm(d.conv(x, 4, 3)), x))))
    assert str(passes.fuse(once)) == str(once)
