"""Where codes go, and what lowering makes of the explicit Q/DQ nodes."""

import numpy as np
import pytest
from support.drafts import Draft, fused, names, run, stages
from support.specimens import example

from qfuse import Recipe, Rule, ops, quantization
from qfuse.ir import QuantParams, symbol
from qfuse.quantization.calibration.ranges import quant_for
from qfuse.quantization.observer_groups import share_wide_scales
from qfuse.quantization.steps import reason, steps

N, T = symbol("n"), symbol("t")


def lowered(graph, arrays=None, **settings):
    return stages(graph, arrays, Recipe(**settings))[1]


def find(graph, op):
    return [node for node in graph.walk() if node.op == op]


def floats(graph):
    return [node.op for node in steps(graph.body) if reason(node)]


def residual_network(d):
    x = d.max_pool(d.relu(d.batch_norm(d.conv(d.input(N, 3, 8, 8), 8, 3))))
    x = d.relu(d("add", d.conv(d.relu(d.conv(x, 8, 3)), 8, 3), x))
    return d.graph(d.linear(d("mean", x, axes=(2, 3)), 5))


def test_a_convolutional_network_passes_codes_from_end_to_end():
    graph = lowered(residual_network(Draft()))
    assert names(graph) == [
        "quantize",
        "conv",
        "max_pool",
        "conv",
        "conv+residual",
        "adaptive_avg_pool",
        "linear",
    ]
    assert [node.output.dtype for node in graph.body.nodes] == ["uint8"] * 7 + ["float32"]
    assert [conv.attrs["inner_quant"] is None for conv in find(graph, "conv")] == [1, 1, 0]
    assert not any(node.reason for node in graph.walk())


def test_relu_stays_a_clamp_where_the_range_keeps_negatives():
    graph = lowered(residual_network(Draft()), symmetric_activations=True)
    assert [name.endswith("clamp") for name in names(graph) if "conv" in name] == [True] * 3


def test_relu_stays_a_clamp_for_a_float_output_or_a_shared_scale():
    d = Draft()
    x = d.input(N, 3, 6, 6)
    joined = d("cat", d.relu(d.conv(x, 4, 3)), d.conv(x, 4, 1), axis=1)
    graph = lowered(d.graph(d.relu(d.conv(joined, 4, 1))))
    assert names(graph) == ["quantize", "conv+clamp", "conv", "cat", "conv+clamp"]


@pytest.mark.parametrize(("scale", "kept"), [(6 / 255, False), (7 / 255, True)])
def test_an_upper_bound_is_dropped_only_if_the_range_ends_there(scale, kept):
    d = Draft()
    x = d("add", d.input(N, 4), d.input(N, 4), clamp=(0, 6))
    graph = quantization.lower(d.graph(d("quantize", x, quant=QuantParams(scale, 0))))
    assert bool(graph.body.nodes[0].attrs["clamp"]) == kept


def test_a_value_is_quantized_once():
    d = Draft()
    x = d.input(N, 4, 3, 3)
    qdq, graph = stages(d.graph(d.conv(x, 4, 3), d.linear(d("reshape", x, shape=(N, 36)), 2)))
    assert qdq.body.params[0].users == find(qdq, "quantize")[:1]
    assert names(graph) == ["quantize", "conv", "linear"]


def test_an_output_comes_from_the_sums_even_if_a_layer_reads_it_too():
    d = Draft()
    x = d.conv(d.input(N, 3, 4, 4), 4, 3)
    graph = lowered(d.graph(d("cat", d("permute", x, axes=(0, 1, 3, 2)), d.conv(x, 4, 3), axis=1)))
    assert names(graph) == ["quantize", "conv", "quantize", "conv", "cat"]
    assert all(conv.output.is_float for conv in find(graph, "conv"))


def test_a_part_shares_the_scale_of_its_concatenation_unless_others_read_it():
    d = Draft()
    x = d.input(N, 3, 6, 6)
    small = d.conv(x, 4, 3)
    joined = d("cat", small, d("mul", d.conv(small, 4, 1), 100), axis=1)
    (cat,) = find(lowered(d.graph(d.conv(joined, 4, 1))), "cat")
    first, second = (part.quant for part in cat.operands)
    assert second == cat.output.quant
    assert first.scale < second.scale / 10


@pytest.mark.parametrize(("refusals", "coded"), [(1, True), (2, False)])
def test_parts_stay_codes_while_any_reader_of_their_concatenation_is_int8(refusals, coded):
    d = Draft()
    x = d.input(N, 3, 6, 6)
    parts = [d.conv(x, 4, 3), d.conv(x, 4, 1)]
    joined = d("cat", *parts, axis=1)
    results = [d.conv(joined, 4, 1), d.conv(joined, 4, 3)]
    refused = {y.producer: "it is sensitive" for y in results[:refusals]}
    placement = quantization.place(d.graph(*results), Recipe(), refused)
    assert [value in placement.readers for value in (*parts, joined)] == [coded] * 3


@pytest.mark.parametrize(("ends", "shared"), [((0, 4), True), ((0, 99), False), ((-3, 0.5), False)])
def test_a_wide_part_takes_its_concatenations_scale_if_that_covers_it_finely(ends, shared):
    d = Draft()
    part = d.conv(x := d.input(N, 3, 6, 6), 4, 3)
    joined = d("cat", part, d.conv(part, 4, 1), axis=1)
    groups = quantization.place(d.graph(d.conv(joined, 4, 1)), Recipe()).groups
    owners = {value: group for group in groups for value in group.values}
    ranges = {x: (0, 2), part: (0, 1), joined: ends}
    own = {owners[value]: quant_for(*ranges[value], bits=16) for value in ranges}
    assert share_wide_scales(own) == own | {owners[part]: own[owners[joined if shared else part]]}


def test_squeeze_and_excite_stays_on_codes():
    d = Draft()
    x = d("silu", d.conv(d.input(N, 3, 6, 6), 8, 3))
    gate = d.conv(d.relu(d.conv(d("mean", x, axes=(2, 3), keepdim=True), 4, 1)), 8, 1)
    source = d.graph(d.conv(d("mul", x, d("sigmoid", gate)), 4, 1))
    graph = lowered(source)
    assert names(graph) == [
        "quantize",
        "conv+silu",
        "adaptive_avg_pool",
        "conv",
        "conv+sigmoid",
        "mul",
        "conv",
    ]
    assert not floats(graph)
    sites = quantization.place(fused(source), Recipe()).groups
    assert [site.fixed for site in sites if site.fixed] == [(0, 1)]


@pytest.mark.parametrize("last", [False, True])
def test_a_chain_of_functions_is_one_table(last):
    d = Draft()
    x = d.max_pool(d.conv(d.input(N, 3, 6, 6), 4, 3))
    y = d("add", d("mul", d("tanh", x), d("sigmoid", d("mul", x, 2))), d("abs", x))
    reader = d.linear(y, 4) if last else d.conv(y, 4, 1)
    graph = lowered(d.graph(reader), per_token=last)
    assert names(graph)[:4] == ["quantize", "conv", "max_pool", "lookup"]
    (table,) = find(graph, "lookup")
    assert (table.output.is_float, len(table.sources)) == (last, 6)


def test_a_link_that_others_read_gets_a_table_of_its_own():
    d = Draft()
    link = d("tanh", d.input(N, 4))
    graph = lowered(d.graph(d("add", link, d.input(N, 4)), d("exp", link)))
    assert sorted(names(graph)) == ["add", "lookup", "lookup", "quantize", "quantize"]


def transformer(d):
    x = d("embedding", d.floats(9, 8), d.input(N, T, dtype="int64"))
    normed = d("layer_norm", d("add", x, d.floats(8)))
    heads = [d("reshape", d.linear(normed, 8), shape=(N, 1, T, 8)) for _ in range(3)]
    mixed = d("attention", *heads, d("mul", d.input(N, 1, 1, T), -1e4), scale=0.3)
    x = d("add", d.linear(d("reshape", mixed, shape=(N, T, 8)), 8), x)
    return d.graph(d("add", d.linear(d("gelu", d.linear(d("layer_norm", x), 16)), 8), x))


def test_a_transformer_keeps_its_stream_in_float_and_scales_each_token():
    source = transformer(Draft())
    assert not quantization.place(fused(source), Recipe()).groups
    graph = lowered(source)
    assert names(graph) == [
        "embedding", "add", "layer_norm_rows", "linear", "mul", "attention", "quantize_rows",
        "linear+residual", "layer_norm_rows", "linear+gelu", "quantize_rows", "linear+residual",
    ]  # fmt: skip
    assert floats(graph) == ["add", "layer_norm_rows", "mul", "attention", "layer_norm_rows"]


def test_with_static_scales_the_float_operators_write_codes_themselves():
    graph = lowered(transformer(Draft()), per_token=False)
    assert not {"quantize", "dequantize", "quantize_rows"} & set(names(graph))
    assert all(ops.quant_of(node.operands[0]) for node in find(graph, "linear"))


@pytest.mark.parametrize(("per_token", "op"), [("auto", "quantize"), (True, "quantize_rows")])
def test_a_plain_linear_layer_is_static_unless_the_recipe_says(per_token, op):
    d = Draft()
    assert names(lowered(d.graph(d.linear(d.input(N, 8), 4)), per_token=per_token)) == [
        op,
        "linear",
    ]


def test_products_of_activations_and_with_a_batch_of_constants_are_int8():
    d = Draft()
    x = d.linear(d.input(2, 4, 8), 4)
    graph = lowered(d.graph(d("matmul", d.floats(2, 3, 4), d("matmul", x, d.input(2, 4, 5)))))
    assert [node.operands[0].dtype for node in find(graph, "matmul")] == ["uint8"] * 2
    assert not floats(graph)


def test_attention_that_is_not_fused_stays_in_float():
    d = Draft()
    weights = d("softmax", d("matmul", d.input(N, 4), d.input(4, 6)), axis=1)
    graph = lowered(d.graph(weights, d("matmul", weights, d.input(6, 3))))
    assert floats(graph) == names(graph) == ["matmul", "softmax", "matmul"]


@pytest.mark.parametrize(
    "tail",
    [
        lambda d, x: d("softmax", d("add", x, d.input(N, 1)), axis=1),
        lambda d, x: d("div", x, d("add", d("sum", d("abs", x), axes=(1,), keepdim=True), 1e-6)),
        lambda d, x: d("log", d("add", d("mul", x, x), 1e-6)),
        lambda d, x: d("where", x, 0, d("lt", d("mean", x, axes=(1,), keepdim=True), 0.6)),
    ],
)
def test_what_would_magnify_rounding_is_fed_floats(tail):
    d = Draft()
    graph = lowered(d.graph(tail(d, d.linear(d.input(N, 8), 4))))
    assert [node.op for node in graph.walk() if node.output.quant] == ["quantize"]


@pytest.mark.parametrize("floor", ["add", "maximum"])
def test_a_filter_bank_before_a_logarithm_stays_in_float(floor):
    d = Draft()
    x = d("exp", d("mul", d.input(N, 8), 5))
    bands = d("log", d(floor, d("matmul", x, np.eye(8)), 1e-6))
    graph = lowered(d.graph(d.linear(bands, 4)))
    assert [bool(node.reason) for node in find(graph, "linear")] == [True, False]


def test_integers_and_what_is_cast_from_them_set_no_range():
    d = Draft()
    counts = d("add", d.input(N, 4, dtype="int64"), d.input(N, 4, dtype="int64"))
    graph = lowered(d.graph(d("mul", d("cast", counts, dtype="float32"), 0.5)))
    assert floats(graph) == names(graph) == ["add", "cast", "mul"]


def test_a_layer_kept_in_float_reads_floats_and_says_why():
    graph = lowered(residual_network(Draft()), rules=[Rule("layer4", keep_float=True)])
    (kept,) = [node for node in find(graph, "conv") if node.reason]
    assert (kept.name, kept.operands[0].dtype) == ("layer4", "float32")
    assert "recipe" in kept.reason
    assert kept.attrs["clamp"] is None or kept.output.is_float


def test_each_branch_observes_its_own_input_and_one_never_taken_stays_float():
    def arm(d, x):
        return d.conv(d.relu(d.conv(x, 4, 3)), 4, 3)

    d = Draft()
    source = d.graph(d.conv(d.branch(d("lt", d.input(), 9), d.input(N, 4, 5, 5), arm, arm), 2, 1))
    (branch,) = find(lowered(source), "if")
    taken, skipped = branch.blocks
    assert [node.op for node in taken.nodes] == ["quantize", "conv", "conv"]
    assert [node.reason for node in skipped.nodes] == [quantization.NEVER_REACHED] * 2


@pytest.mark.parametrize(("scale", "ops_left"), [(0.1, []), (0.2, ["requantize"])])
def test_quantizing_again_cancels_or_changes_the_scale(scale, ops_left):
    d = Draft()
    x = d("dequantize", d("quantize", d.input(N, 2, 4, 4), quant=QuantParams(0.1, 128)))
    source = d.graph(d("quantize", d.max_pool(x), quant=QuantParams(scale, 128)))
    graph = quantization.lower(source)
    ops.verify(graph)
    assert names(graph) == ["quantize", "max_pool", *ops_left, "dequantize"]
    np.testing.assert_array_equal(run(graph, example(graph))[0], run(source, example(graph))[0])


def test_padding_with_a_number_that_the_codes_lack_stays_in_float():
    d = Draft()
    x = d("dequantize", d("quantize", d.input(N, 4), quant=QuantParams(0.01, 128)))
    graph = quantization.lower(d.graph(d("pad", x, padding=((0, 0), (1, 1)), value=7.0)))
    assert run(graph, example(graph))[0].max() == 7


def test_a_scale_covers_the_padding():
    d = Draft()
    x = d("pad", d.conv(d.input(N, 3, 4, 4), 4, 3), padding=((0, 0),) * 3 + ((1, 1),), value=9.0)
    assert names(lowered(d.graph(d.conv(x, 2, 1)))) == ["quantize", "conv", "pad", "conv"]


@pytest.mark.parametrize("activation", ["clamp", "silu"])
def test_the_inner_range_holds_all_of_a_layers_result_that_matters(activation):
    d = Draft()
    x = d.input(N, 4, 6, 6)
    own = d("mul", d.conv(x, 4, 3), 10)
    total = d("add", own, x)
    source = d.graph(d.relu(total) if activation == "clamp" else d("silu", total))
    (conv,) = find(lowered(source), "conv")
    scale, zero_point = conv.attrs["inner_quant"]
    source.body.results = [own]
    (values,) = run(source, example(source))
    assert (255 - zero_point) * scale == pytest.approx(values.max(), rel=0.01)
    assert (-zero_point * scale < 0.9 * values.min()) == (activation == "silu")
