"""Activations, norms and attention that a model writes out by hand."""

import math

import numpy as np
import pytest
from support.drafts import Draft, fused, names, refusals
from support.specimens import example

from qfuse import Recipe, Rule
from qfuse.ir import constant, symbol

N, T = symbol("n"), symbol("t")


def relu6(d, x):
    return d("clamp", d("add", x, 3), clamp=(0, 6))


def gelu_erf(d, x, root=2**0.5):
    return d("mul", d("mul", x, 0.5), d("add", d("erf", d("div", x, root)), 1))


def gelu_tanh(d, x, cubic=0.044715):
    cube = d("mul", d("mul", d("mul", x, x), x), cubic)
    gate = d("tanh", d("mul", d("add", x, cube), math.sqrt(2 / math.pi)))
    return d("mul", d("mul", 0.5, x), d("add", 1, gate))


SPELLINGS = [
    ("silu", lambda d, x: d("mul", d("sigmoid", x), x)),
    ("silu", lambda d, x: d("div", x, d("add", d("exp", d("mul", x, -1)), 1))),
    ("silu", lambda d, x: d("mul", x, d("sigmoid", d("mul", x, 1.702)))),
    ("hardsigmoid", lambda d, x: d("div", relu6(d, x), 6)),
    ("hardswish", lambda d, x: d("div", d("mul", x, relu6(d, x)), 6)),
    ("hardswish", lambda d, x: d("mul", x, d("mul", relu6(d, x), 1 / 6))),
    ("gelu", gelu_erf),
    ("gelu", lambda d, x: gelu_erf(d, x, 1.41421)),
    ("gelu_tanh", gelu_tanh),
    ("mish", lambda d, x: d("mul", x, d("tanh", d("softplus", x)))),
    ("leaky_relu", lambda d, x: d("maximum", x, d("mul", x, 0.2))),
]


@pytest.mark.parametrize(("name", "spelling"), SPELLINGS)
def test_an_activation_is_known_by_what_it_computes(name, spelling):
    d = Draft()
    x = d("add", d("mul", d.linear(d.input(N, 8), 16), 3), -2)
    assert names(fused(d.graph(spelling(d, x)))) == [f"linear+{name}"]


@pytest.mark.parametrize(
    "spelling",
    [
        lambda d, x: gelu_erf(d, x, 1.4),
        lambda d, x: gelu_tanh(d, x, 0.05),
        lambda d, x: d("mul", d("sigmoid", x), d.input(N, 8)),
        lambda d, x: d("mul", d("sigmoid", x), d("minimum", x, 1e5)),
        lambda d, x: d("div", d("mul", x, d("clamp", d("add", x, 3), clamp=(0, 7))), 6),
    ],
)
def test_near_misses_are_not_mistaken_for_one(spelling):
    d = Draft()
    graph = fused(d.graph(spelling(d, d.input(N, 8))))
    assert not {"silu", "gelu", "gelu_tanh", "hardswish"} & set("+".join(names(graph)).split("+"))


@pytest.mark.parametrize(
    ("guard", "name"),
    [
        (lambda d, p: d("add", p, 1e-8), "add"),
        (lambda d, p: d("clamp", p, clamp=(1e-6, math.inf)), "clamp"),
        (lambda d, p: d("clamp", p, clamp=(0, 1 - 1e-6)), "clamp"),
    ],
)
def test_an_epsilon_after_a_sigmoid_is_kept(guard, name):
    d = Draft()
    graph = fused(d.graph(guard(d, d("sigmoid", d.input(N, 8)))))
    assert [node.op for node in graph.walk()] == ["sigmoid", name]


def norm(d, x, axis, *, centre, divide=False, other_axis=None):
    if centre:
        mean = d("mean", x, axes=(other_axis or axis,), keepdim=True)
        x = d("add", x, mean, weights=(1, centre))
    power = d("add", d("mean", d("mul", x, x), axes=(axis,), keepdim=True), 1e-3)
    shape = (x.shape[axis], *[1] * (x.rank - 1 - axis))
    if divide:
        x = d("div", d("mul", d.floats(*shape), x), d("sqrt", power))
    else:
        x = d("mul", d.floats(*shape), d("mul", x, d("rsqrt", power)))
    return d("add", x, d.floats(*shape))


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("centre", [0, -1])
@pytest.mark.parametrize("divide", [False, True])
def test_norms(axis, centre, divide):
    d = Draft()
    graph = fused(d.graph(norm(d, d.input(N, 5, 6), axis, centre=centre, divide=divide)))
    assert names(graph) == ["layer_norm"]
    (node,) = [node for node in graph.walk() if node.op == "layer_norm"]
    assert node.attrs["rms"] == (not centre)


@pytest.mark.parametrize("options", [{"centre": 1}, {"centre": -1, "other_axis": 1}])
def test_only_the_rows_own_mean_is_taken_for_centring(options):
    d = Draft()
    graph = fused(d.graph(norm(d, d.input(N, 5, 6), 2, **options)))
    assert names(graph) == ["mean", "add", "layer_norm"]


def test_a_norm_over_two_axes_stays_as_written():
    d = Draft()
    x = d.input(N, 5, 6)
    power = d("add", d("mean", d("mul", x, x), axes=(1, 2), keepdim=True), 1e-3)
    assert "layer_norm" not in names(fused(d.graph(d("mul", x, d("rsqrt", power)))))


def attend(d, leading, between, key_leading=None, axis=None):
    key_leading = leading if key_leading is None else key_leading
    query, key = d("mul", d.input(*leading, T, 4), 0.7), d.input(*key_leading, 4, 6)
    scores = between(d, d("matmul", query, key))
    weights = d("softmax", scores, axis=scores.rank - 1 if axis is None else axis)
    return weights, d("matmul", weights, d.input(*key_leading, 6, 3))


def padding(d, scores, fill):
    return d("where", fill, scores, d("lt", d.input(T, 6), 0))


def grouped(d, scores):
    windows = d("reshape", scores, shape=(N, 3, 2, T, 6))
    return d("reshape", d("add", windows, d.floats(3, 1, 1, 6)), shape=scores.shape)


BETWEEN = [
    lambda d, scores: scores,
    lambda d, scores: d("add", d.input(T, 6), d("div", scores, 2)),
    lambda d, scores: d("mul", d("add", scores, d.input(6), weights=(2, 3)), 0.25),
    lambda d, scores: d("add", padding(d, d("mul", scores, 0.5), -1e9), d.floats(6)),
]


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("leading", [(), (N,), (N, 2), (N, 3, 2)])
def test_attention(between, leading):
    d = Draft()
    graph = fused(d.graph(attend(d, leading, between)[1]))
    assert "attention" in names(graph)
    assert not {"matmul", "softmax"} & set(names(graph))


def test_attention_with_shared_keys_or_regrouped_scores():
    d = Draft()
    shared = attend(d, (N, 2), BETWEEN[1], key_leading=(N, 1))[1]
    graph = fused(d.graph(shared, attend(d, (N * 3, 2), grouped)[1]))
    assert names(graph).count("attention") == 2
    assert "mul" not in names(graph)


@pytest.mark.parametrize("fill", [-1e4, np.finfo(np.float32).min])
def test_a_row_that_is_filled_throughout_stays_uniform(fill):
    d = Draft()
    graph = d.graph(attend(d, (N, 2), lambda d, scores: padding(d, scores, fill))[1])
    arrays = example(graph)
    arrays[2][0] = -1
    assert "attention" in names(fused(graph, arrays))


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"between": lambda d, scores: padding(d, scores, 0)}, "not a scaled and masked"),
        ({"between": lambda d, scores: d("tanh", scores)}, "not a scaled and masked"),
        ({"between": BETWEEN[0], "axis": 2}, "not over the keys"),
    ],
)
def test_what_is_not_attention(options, why):
    d = Draft()
    graph = fused(d.graph(attend(d, (N, 2), **options)[1]))
    assert "attention" not in names(graph)
    assert why in refusals(graph)


@pytest.mark.parametrize(("last", "rows"), [(True, 1), (False, 5)])
def test_a_mask_of_keys_is_not_repeated_for_each_query(last, rows):
    d = Draft()
    q, k, v = d.input(1, 2, 5, 4), d.input(1, 2, 4, 5), d.input(1, 2, 5, 4)
    queries = constant(np.array([True] * 4 + [last]).reshape(1, 1, 5, 1))
    seen = d("and", queries, d("lt", d.input(1, 1, 1, 5), 0.5))
    scores = d("add", d("matmul", q, k), d("where", 0, -1e4, seen))
    arrays = [d.rng.random(x.shape, np.float32) for x in d.params]
    graph = fused(d.graph(d("matmul", d("softmax", scores, axis=3), v)), arrays)
    (attention,) = (node for node in graph.walk() if node.op == "attention")
    assert attention["mask"].shape == (1, 1, rows, 5)


def test_attention_whose_weights_are_returned_is_not_fused():
    d = Draft()
    assert "also returned" in refusals(fused(d.graph(*attend(d, (N, 2), BETWEEN[0]))))


@pytest.mark.parametrize(
    ("recipe", "sizes"),
    [(Recipe(), [24, 8]), (Recipe(rules=[Rule("layer0", per_token=False)]), [8, 16, 8])],
)
def test_projections_with_the_same_settings_are_merged(recipe, sizes):
    d = Draft()
    x = d.input(N, T, 8)
    parts = [d.linear(x, 8), d("linear", x, d.weight(8, 8)), d.linear(x, 8)]
    heads = [d("permute", d("reshape", p, shape=(N, T, 2, 4)), axes=(0, 2, 1, 3)) for p in parts]
    graph = fused(d.graph(d("attention", *heads, scale=0.5), d.linear(x, 8)), recipe=recipe)
    assert [node.output.shape[-1] for node in graph.walk() if node.op == "linear"] == sizes


def encoder_layer(d, *, causal=False):
    x = d.input(N, T, 8)
    parts = [d("reshape", d.linear(x, 8), shape=(N, T, 2, 4)) for _ in range(3)]
    heads = [d("permute", part, axes=(0, 2, 1, 3)) for part in parts]
    mixed = d("attention", *heads, d.input(T, T), scale=0.5, causal=causal)
    mixed = d("reshape", d("permute", mixed, axes=(0, 2, 1, 3)), shape=(N, T, 8))
    x = d("layer_norm", d("add", d.linear(mixed, 8), x))
    return d("layer_norm", d("add", d.linear(d("gelu", d.linear(x, 16)), 8), x))


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, [1, T, 1, 1, 1]),
        ({"causal": True}, [T, 1, 1, 1]),
        ({"returned": True}, [T] * 4),
        ({"axis": 2}, [T] * 4),
    ],
)
def test_only_the_rows_that_are_used_are_computed(options, rows):
    d = Draft()
    y, axis = encoder_layer(d, causal="causal" in options), options.get("axis", 1)
    last = d("slice", y, axis=axis, start=y.shape[axis] - 1, length=1)
    graph = fused(d.graph(last, *[y] * ("returned" in options)))
    found = [node.output.shape[1] for node in graph.walk() if node.op == "linear"]
    assert sorted(found, key=str) == sorted(rows, key=str)
