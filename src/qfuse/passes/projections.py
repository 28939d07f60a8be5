"""Merges the query, key and value projections into one linear layer, whose output is sliced."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from qfuse.ir import Array, Block, Graph, Kind, Node, Value, constant
from qfuse.ops import build
from qfuse.passes.flow import Flow
from qfuse.passes.rules.common import all_constant, data, floats, has_epilogue
from qfuse.recipe import Recipe, Settings
from qfuse.spill import Spill, is_large


def merge_projections(graph: Graph, recipe: Recipe) -> None:
    """Layers are merged if they read one value, feed attention and have the same settings."""
    attended = [v for node in graph.walk() if node.op == "attention" for v in node.operands[:3]]
    projected = Flow(graph).before(attended)
    # At 4 bits, these may yet be given 8.
    apart = {layer for layer in narrow_values(graph) if recipe.settings(layer).weight_bits == 4}
    keep = Spill().keep if is_large(graph) else np.asarray
    for block in graph.body.blocks():
        groups: dict[tuple[Value, Settings], list[Node]] = defaultdict(list)
        for node in block.nodes:
            projects = node.op == "linear" and node.output in projected
            if projects and _is_plain(node) and node not in apart:
                groups[node.operands[0], recipe.settings(node)].append(node)
        for layers in groups.values():
            if len(layers) > 1:
                _merge(block, layers, keep)


def narrow_values(graph: Graph) -> list[Node]:
    """The layers that make attention's values, if they have twice as many inputs as outputs."""
    makers = [_maker(node["value"]) for node in graph.walk() if node.op == "attention"]
    layers = [node for node in makers if node and node.op == "linear" and _is_plain(node)]
    return [layer for layer in layers if _is_narrow(data(layer["weight"], 0))]


def _is_narrow(weight: Array) -> bool:
    return bool(2 * weight.shape[0] <= weight.shape[1])


def _maker(value: Value) -> Node | None:
    """The node that computes the numbers which this value shows or repeats."""
    while (node := value.producer) and node.operator.kind in (Kind.VIEW, Kind.COPY):
        value = node.operands[0]
    return node


def _is_plain(layer: Node) -> bool:
    bare = not has_epilogue(layer) and layer.operand("residual") is None
    return bare and all_constant(*layer.inputs[1:])


def _merge(block: Block, layers: list[Node], keep: Callable[[Array], Array]) -> None:
    first = layers[0]
    weights = [data(layer.operands[1], 0) for layer in layers]
    biases = [layer.operand("bias") for layer in layers]
    filled = [np.broadcast_to(data(b, 0), len(w)) for b, w in zip(biases, weights, strict=True)]
    merged = build(
        "linear",
        first.operands[0],
        constant(keep(np.concatenate(weights)), name=first.operands[1].name),
        floats(np.concatenate(filled)) if any(biases) else None,
        sources=[source for layer in layers for source in layer.sources],
    )
    merged.output.name = first.output.name
    block.insert_before(first, merged)
    start = 0
    for layer, weight in zip(layers, weights, strict=True):
        axis = layer.output.rank - 1
        part = build("slice", merged.output, axis=axis, start=start, length=len(weight))
        block.insert_before(layer, part)
        layer.output.replace_with(part.output)
        block.remove(layer)
        start += len(weight)
