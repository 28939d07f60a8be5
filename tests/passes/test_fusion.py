"""What is folded into a layer's weights, and what joins an operator's epilogue."""

import numpy as np
import pytest
from support.drafts import Draft, fused, names, refusals

from qfuse.ir import symbol
from qfuse.ops import FUNCTIONS

N = symbol("n")
WINDOW = {"stride": (2, 2), "padding": ((1, 1), (0, 0)), "dilation": (1, 1)}
LAYERS = {
    "conv": lambda d: d.conv(d.input(N, 4, 6, 6), 4, 3, groups=2),
    "conv_transpose": lambda d: d(
        "conv_transpose", d.input(N, 2, 3, 3), d.weight(4, 2, 3, 3), output_padding=(1, 0), **WINDOW
    ),
    "linear": lambda d: d.linear(d.input(N, 3), 4),
}
HOSTS = {
    **LAYERS,
    "add": lambda d: d("add", d.input(N, 4), d.input(N, 4)),
    "mul": lambda d: d("mul", d.input(N, 4), d.input(N, 4)),
    "batch_norm": lambda d: d.batch_norm(d.input(N, 4)),
    "matmul": lambda d: d("matmul", d.input(N, 4), d.input(4, 4)),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_batch_norm_is_folded(layer):
    d = Draft()
    graph = fused(d.graph(d.relu(d.batch_norm(LAYERS[layer](d)))))
    assert names(graph) == [f"{layer}+clamp"]
    assert [source.op for source in graph.body.nodes[0].sources] == [layer, "batch_norm", "clamp"]


def test_batch_norm_along_another_axis_is_not_folded():
    d = Draft()
    graph = fused(d.graph(d.batch_norm(d.linear(d.input(N, 4, 4), 4))))
    assert names(graph) == ["linear", "batch_norm"]
    assert "another axis" in refusals(graph)


def test_batch_norm_is_folded_through_a_permute():
    d = Draft()
    x = d("permute", d.linear(d.input(N, 4, 4), 4), axes=(0, 2, 1))
    assert names(fused(d.graph(d.relu(d.batch_norm(x))))) == ["linear+clamp"]


def test_batch_norm_after_an_activation_is_not_folded():
    d = Draft()
    graph = fused(d.graph(d.batch_norm(d.relu(LAYERS["conv"](d)))))
    assert names(graph) == ["conv+clamp", "batch_norm"]


def test_folding_leaves_a_shared_weight_alone():
    d = Draft()
    weight, bias = d.weight(4, 4), d.floats(4)
    x = d.batch_norm(d("linear", d.input(N, 4), weight, bias))
    assert names(fused(d.graph(d.batch_norm(d("linear", x, weight, bias))))) == ["linear"] * 2


def test_constants_for_each_channel_are_folded():
    d = Draft()
    x = d("div", d("mul", d.floats(4, 1, 1), LAYERS["conv"](d)), d.floats(1, 4, 1, 1))
    x = d("add", d.floats(4, 1, 1), x, weights=(2, -3))
    assert names(fused(d.graph(x))) == ["conv"]


@pytest.mark.parametrize("factor", [np.arange(6), np.ones((2, 1, 4, 1, 1)), np.inf])
def test_other_constants_are_not_folded(factor):
    d = Draft()
    assert names(fused(d.graph(d("mul", LAYERS["conv"](d), factor)))) == ["conv", "mul"]


def test_a_constant_over_a_layer_is_not_folded():
    d = Draft()
    assert names(fused(d.graph(d("div", 2, LAYERS["linear"](d))))) == ["linear", "div"]


@pytest.mark.parametrize(("shape", "left"), [((4, 1), ["batch_norm"]), ((5,), ["mul", "add"])])
def test_a_scale_and_a_shift_along_one_axis_are_a_batch_norm(shape, left):
    d = Draft()
    x = d("add", d("mul", d.input(N, 4, 5), d.floats(4, 1)), d.floats(*shape))
    assert names(fused(d.graph(x))) == left


@pytest.mark.parametrize(
    ("changes", "folded"),
    [
        ({}, True),
        ({"value": 1.0}, False),
        ({"mode": "reflect"}, False),
        ({"padding": ((0, 0), (1, 0), (0, 1), (0, 1))}, False),
    ],
)
def test_only_zeros_around_the_maps_join_a_convolution(changes, folded):
    d = Draft()
    x = d("pad", d.input(N, 3, 6, 6), **{"padding": ((0, 0), (0, 0), (0, 1), (2, 1)), **changes})
    graph = fused(d.graph(d.conv(x, 4, 3, stride=2)))
    assert names(graph) == (["conv"] if folded else ["pad", "conv"])
    assert graph.body.nodes[-1].name == "layer1"


@pytest.mark.parametrize(
    ("cut", "padding"),
    [
        ({}, (4, 0)),
        ({"start": 2}, (2, 2)),
        ({"length": N - 1}, None),
        ({"length": N // 2, "step": 2}, None),
        ({"axis": 1, "length": 2}, None),
    ],
)
@pytest.mark.parametrize("activates_first", [False, True])
def test_outputs_that_are_cut_off_leave_a_convolutions_padding(cut, padding, activates_first):
    d = Draft()
    window = {"stride": (1,), "padding": ((4, 4),), "dilation": (2,)}
    x = d("conv", d.input(2, 3, N), d.weight(4, 3, 3), **window)
    cut = {"axis": 2, "start": 0, "length": N, "step": 1} | cut
    y = d("slice", d.relu(x), **cut) if activates_first else d.relu(d("slice", x, **cut))
    conv, *rest = fused(d.graph(y)).body.nodes
    assert conv.attrs["padding"] == (padding or (4, 4),)
    assert bool(rest) == (padding is None)


def test_a_products_factor():
    d = Draft()
    assert names(fused(d.graph(d("div", HOSTS["matmul"](d), 3)))) == ["matmul"]


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("function", ["gelu", "leaky_relu"])
def test_activations_and_clamps_join_the_epilogue(host, function):
    d = Draft()
    x = d("clamp", d.relu(d(function, HOSTS[host](d), parameter=0.1)), clamp=(-1, 0.5))
    graph = fused(d.graph(x))
    assert names(graph) == [f"{host}+{function}+clamp"]
    assert graph.body.nodes[0].attrs["clamp"] == (0, 0.5)


@pytest.mark.parametrize("function", sorted(FUNCTIONS))
def test_every_function_can_be_an_epilogue(function):
    d = Draft()
    assert names(fused(d.graph(d(function, LAYERS["linear"](d))))) == [f"linear+{function}"]


def test_clamps_that_do_not_overlap():
    d = Draft()
    x = d("clamp", d("clamp", d.input(N, 4), clamp=(-1, 0)), clamp=(2, 3))
    assert fused(d.graph(x)).body.nodes[0].attrs["clamp"] == (2, 2)


def test_an_epilogue_has_room_for_one_function_before_its_clamp():
    d = Draft()
    assert names(fused(d.graph(d("tanh", d.relu(HOSTS["add"](d)))))) == ["add+clamp", "tanh"]


@pytest.mark.parametrize(("returned", "why"), [(True, "also returned"), (False, "also read")])
def test_an_activation_is_not_fused_if_its_operand_is_needed(returned, why):
    d = Draft()
    x = LAYERS["conv"](d)
    graph = fused(d.graph(d.relu(x), x if returned else d.max_pool(x)))
    assert names(graph)[:2] == ["conv", "clamp"]
    assert why in refusals(graph)


def test_an_activation_passes_views_and_a_clamp_also_max_pooling():
    d = Draft()
    flat = d("reshape", d.max_pool(LAYERS["conv"](d)), shape=(N, 36))
    assert names(fused(d.graph(d.relu(flat)))) == ["conv+clamp", "max_pool"]
    d = Draft()
    flat = d("reshape", d.max_pool(LAYERS["conv"](d)), shape=(N, 36))
    assert names(fused(d.graph(d("gelu", flat)))) == ["conv", "max_pool", "gelu"]


@pytest.mark.parametrize("layer", ["conv", "linear"])
@pytest.mark.parametrize("factor", [1, -2])
@pytest.mark.parametrize("order", [1, -1])
def test_a_residual_joins_the_epilogue(layer, factor, order):
    d = Draft()
    x = LAYERS[layer](d)
    total = d("add", *[x, d.input(*x.shape)][::order], weights=(factor, 1)[::order])
    assert names(fused(d.graph(d.relu(total)))) == [f"{layer}+residual+clamp"]


def test_a_residual_joins_a_linear_layer_behind_a_permute():
    d = Draft()
    x = d.input(N, 4, 5, 6)
    rows = d.linear(d("permute", x, axes=(0, 2, 3, 1)), 4)
    scaled = d("mul", d("permute", rows, axes=(0, 3, 1, 2)), d.floats(4, 1, 1))
    assert names(fused(d.graph(d.relu(d("add", x, scaled))))) == ["linear+residual+clamp"]


@pytest.mark.parametrize(
    ("add", "why"),
    [
        (lambda d, x: d("add", x, d.input(N, 4, 1, 1)), "broadcasts"),
        (lambda d, x: d("add", x, d.input(3, *x.shape)), "broadcasts"),
        (lambda d, x: d("add", x, d.input(*x.shape), weights=(1, -1)), "subtracted"),
        (lambda d, x: d("add", x, x), "itself"),
    ],
)
def test_adds_that_are_no_residual(add, why):
    d = Draft()
    graph = fused(d.graph(add(d, LAYERS["conv"](d))))
    assert names(graph) == ["conv", "add"]
    assert why in refusals(graph)


def test_no_residual_after_an_activation_nor_in_a_transposed_convolution():
    d = Draft()
    x, y = d.relu(LAYERS["conv"](d)), LAYERS["conv_transpose"](d)
    graph = fused(d.graph(d("add", x, d.input(*x.shape)), d("add", y, d.input(*y.shape))))
    assert names(graph) == ["conv+clamp", "conv_transpose", "add", "add"]
    assert not refusals(graph)


def test_rules_reach_inside_blocks():
    def arm(d, x):
        return d.relu(d("add", d.batch_norm(d.conv(x, 4, 3)), x))

    d = Draft()
    graph = fused(d.graph(d.branch(d("lt", d.input(), 0), d.input(N, 4, 5, 5), arm, arm)))
    assert names(graph) == ["lt", "conv+residual+clamp", "conv+residual+clamp"]
