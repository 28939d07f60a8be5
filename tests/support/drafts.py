"""Tiny float graphs written by hand, and every pass run on them under the verifier."""

import numpy as np
from support.specimens import Sketch, example

from qfuse import ops, passes, quantization
from qfuse.ir import Block, Graph, Node, QuantParams, Source, Value, constant
from qfuse.quantization.steps import steps
from qfuse.quantization.weights import quantize_weight
from qfuse.recipe import Recipe

RELU = (0.0, float("inf"))


class Draft(Sketch):
    """`d("add", x, 3)` makes a node, with numbers and arrays as float constants."""

    def __init__(self):
        super().__init__(np.random.default_rng(0), codes=False)

    def __call__(self, op, *inputs, **attrs):
        values = [
            v if v is None or isinstance(v, Value) else constant(np.float32(v)) for v in inputs
        ]
        return super().__call__(op, *values, **attrs)

    def relu(self, x):
        return self("clamp", x, clamp=RELU)

    def linear(self, x, features):
        return self("linear", x, self.weight(features, x.shape[-1]), self.floats(features))

    def batch_norm(self, x, axis=1):
        size = x.shape[axis]
        return self("batch_norm", x, self.floats(size), self.rng.normal(size=size), axis=axis)

    def max_pool(self, x):
        return self("max_pool", x, kernel=(2, 2), stride=(2, 2), padding=(0, 0), dilation=(1, 1))

    def branch(self, condition, x, *arms):
        """An `if` whose arms are functions of a draft and of `x`."""
        blocks = []
        for arm in arms:
            inner = Draft()
            result = arm(inner, inner.input(*x.shape))
            blocks.append(Block(inner.params, inner.nodes, [result]))
        node = Node("if", [condition, x], [result.like()], {}, blocks, [Source("cond", "")])
        return self.add(node)

    def graph(self, *results):
        return Graph.of(self.block(results))


def names(graph):
    """The operators that compute, each with its activation: `conv+silu`, `add+clamp`."""

    def name(node):
        clamp = node.op != "clamp" and node.attrs.get("clamp") and "clamp"
        residual = ops.operand(node, "residual") and "residual"
        return "+".join(filter(None, [node.op, residual, node.attrs.get("activation"), clamp]))

    return [name(node) for node in steps(graph.body)]


def run(graph, arrays):
    return ops.Interpreter(graph).run(arrays)


def fused(graph, arrays=None, recipe=None):
    """The fused graph, once it is known to be valid and to give the same floats."""
    ops.verify(graph)
    before = str(graph)
    result = passes.fuse(graph, recipe)
    ops.verify(result)
    assert str(graph) == before
    arrays = arrays or example(graph)
    for expected, actual in zip(run(graph, arrays), run(result, arrays), strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)
    return result


def refusals(graph):
    return " ".join(entry["reason"] for entry in graph.metadata.get("qfuse.refusals", []))


def stages(graph, arrays=None, recipe=None):
    """The Q/DQ and the lowered graph from min/max ranges, once both are close to the floats."""
    recipe, arrays = recipe or Recipe(), arrays or example(graph)
    graph = fused(graph, arrays, recipe)
    placement = quantization.place(graph, recipe)
    groups = [(site.values, site.observed) for site in placement.groups]
    groups += [([node], [node]) for node in placement.inner]
    sites = {key: index for index, (_, observed) in enumerate(groups) for key in observed}
    observed, seen = quantization.insert_observers(graph, sites), {}
    ops.verify(observed)

    def observe(node, array):
        seen.setdefault(node.attrs["site"], [0]).extend([array.min(), array.max()])

    expected = ops.Interpreter(observed, observer=observe).run(arrays)
    np.testing.assert_allclose(expected[0], run(graph, arrays)[0], rtol=1e-5, atol=1e-6)
    quants = {
        key: _quant(seen[index], recipe.symmetric_activations)
        for index in seen
        for key in groups[index][0]
    }
    choices = quantization.Choices(
        quants, {node: quantize_weight(node) for node in placement.modes}
    )
    qdq = quantization.insert_qdq(graph, recipe, choices)
    ops.verify(qdq)
    lowered = quantization.lower(qdq)
    ops.verify(lowered)
    for stage in (qdq, lowered):
        for wanted, actual in zip(expected, run(stage, arrays), strict=True):
            assert np.abs(actual - wanted).max() <= 0.05 * np.abs(wanted).max()
    return qdq, lowered


def _quant(extremes, symmetric):
    low, high = min(extremes), max(extremes)
    if symmetric:
        return QuantParams(max(-low, high) / 127, 128)
    return QuantParams((high - low) / 255, round(-low * 255 / (high - low)))
