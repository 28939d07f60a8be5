"""Writes calibration's choices into a float graph, as explicit quantize and dequantize nodes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qfuse.ir import Array, Block, Graph, Kind, Node, QuantParams, Source, Value, constant
from qfuse.ir.quant import ACTIVATION_TYPES
from qfuse.ops import build
from qfuse.ops.codes import quantize
from qfuse.ops.graph_builder import GraphBuilder
from qfuse.ops.quantization import rotate
from qfuse.quantization.placement import Placement, place
from qfuse.quantization.weights import quantize_weight
from qfuse.recipe import Recipe

NEVER_REACHED = "calibration never reached this branch"
TIED = "it restores the rows of a table that is stored once, as another layer's weight"


@dataclass(frozen=True)
class Choices:
    """The numbers that a conversion needs, by the values and nodes of the fused graph.

    In `quants`, a node stands for its result before the residual. `row_factors` has the gain and
    the shift for `quantize_rows`. What has no range or no weight stays float, for its `reasons`.
    A table that is `tied` to a layer takes that layer's codes.
    """

    quants: Mapping[Any, QuantParams]
    weights: Mapping[Node, Value]
    biases: Mapping[Node, Array] = field(default_factory=dict)
    row_factors: Mapping[Value, tuple[Array | None, Array | None]] = field(default_factory=dict)
    reasons: Mapping[Any, str] = field(default_factory=dict)
    rotations: Mapping[Value, int] = field(default_factory=dict)
    tied: Mapping[Node, Node] = field(default_factory=dict)


def insert_qdq(
    graph: Graph, recipe: Recipe, choices: Choices, only: Collection[Value | Node] | None = None
) -> Graph:
    """A copy in which every int8 operator reads `dequantize` nodes.

    With `only`, nothing is rounded but those values and the weights of those layers.
    """
    placement = _feasible(graph, recipe, choices)
    if only is not None:
        modes = {node: mode for node, mode in placement.modes.items() if node in only}
        readers = {value: uses for value, uses in placement.readers.items() if value in only}
        placement = replace(placement, modes=modes, readers=readers, integer=set())
    value_map: dict[Value, Value] = {}
    result = graph.copy(value_map)
    for original, block in zip(graph.body.blocks(), result.body.blocks(), strict=True):
        _Inserter(original, block, placement, choices, value_map).run()
    return result


def _feasible(graph: Graph, recipe: Recipe, choices: Choices) -> Placement:
    """The placement that needs nothing but what was chosen."""
    refused: dict[Value | Node, str] = {}
    while True:
        placement = place(graph, recipe, refused)
        missing: dict[Value | Node, str] = {
            node: choices.reasons.get(node, NEVER_REACHED)
            for node in placement.modes
            if node not in choices.weights
        }
        for group in placement.groups:
            if not all(value in choices.quants for value in group.values):
                given = [choices.reasons[v] for v in group.values if v in choices.reasons]
                missing |= dict.fromkeys(group.values, given[0] if given else NEVER_REACHED)
        if not missing:
            return placement
        assert missing.keys() - refused.keys(), "a refused value is still quantized"
        refused |= missing


class _Inserter:
    """Fills the copy of one block."""

    def __init__(
        self,
        original: Block,
        block: Block,
        placement: Placement,
        choices: Choices,
        value_map: dict[Value, Value],
    ) -> None:
        self.original, self.block, self.value_map = original, block, value_map
        self.placement, self.choices = placement, choices
        self.copies = dict(
            zip((*original.nodes, original.end), (*block.nodes, block.end), strict=True)
        )
        self.nodes: list[Node] = []
        self.rows: dict[Value, Value] = {}

    def run(self) -> None:
        for param in self.original.params:
            self._quantize(param)
        for node in self.original.nodes:
            copy = self.copies[node]
            copy.reason = self.placement.reasons.get(node, node.reason)
            if node in self.placement.modes:
                self._quantize_layer(node, copy)
            if node in self.placement.integer:
                self._quantize_constant_factors(copy)
            self.nodes.append(copy)
            if node in self.placement.modes and node in self.choices.tied:
                self._restore_rows(copy, self.choices.tied[node]["x"])
            for output in node.outputs:
                self._quantize(output)
        self.block.nodes = self.nodes

    def _emit(self, op: str, *inputs: Value | None, **attrs: Any) -> Node:
        self.nodes.append(build(op, *inputs, **attrs))
        return self.nodes[-1]

    def _quantize(self, value: Value) -> None:
        if value in self.placement.readers:
            codes = self._emit("quantize", self.value_map[value], quant=self.choices.quants[value])
            codes.output.name = value.name
            real = self._emit("dequantize", codes.output).output
            for node, index in self.placement.readers[value]:
                self.copies[node].set_input(index, real)

    def _quantize_layer(self, node: Node, copy: Node) -> None:
        codes = self.choices.weights[self.choices.tied.get(node, node)]
        # A value of its own, so that the chosen one does not collect the users of every candidate.
        weight = constant(np.asarray(codes.data), codes.quant, codes.name)
        copy["weight"] = self._emit("dequantize", weight).output
        if node.operand("projection"):
            projection = quantize_weight(node, "projection")
            copy["projection"] = self._emit("dequantize", projection).output
        if (bias := self.choices.biases.get(node)) is not None:
            copy["bias"] = constant(np.asarray(bias, np.float32))
        if node in self.placement.inner and (inner := self.choices.quants.get(node)):
            copy.attrs["inner_quant"] = (inner.scale, inner.zero_point)
        if self.placement.modes[node] == "per_token":
            x = node["x"]
            if x not in self.rows:
                factors = self.choices.row_factors.get(x, (None, None))
                operands = [None if f is None else constant(np.float32(f)) for f in factors]
                rows = self._emit(
                    "quantize_rows", copy["x"], *operands, rotation=self.choices.rotations.get(x, 1)
                )
                rows.output.name = x.name
                self.rows[x] = self._emit("dequantize_rows", *rows.outputs).output
            copy["x"] = self.rows[x]

    def _restore_rows(self, lookup: Node, x: Value) -> None:
        """The table's rows are weights that undo the gain and the rotation of `x`."""
        gain = self.choices.row_factors.get(x, (None, None))[0]
        if gain is None:
            return
        result, block = lookup.output, self.choices.rotations.get(x, 1)
        rows = result.like()
        lookup.outputs, rows.producer, b = (rows,), lookup, GraphBuilder()
        if block > 1:
            hadamard = constant(rotate(np.eye(block, dtype=np.float32), block))
            blocks = b.reshape(rows, (*rows.shape[:-1], len(gain) // block, block))
            rows = b.reshape(b.op("linear", blocks, hadamard), result.shape)
        b.op("mul", rows, constant(gain))
        b.nodes[-1].outputs, result.producer = (result,), b.nodes[-1]
        for node in b.nodes:
            node.sources, node.reason = (Source(node.op, lookup.module),), TIED
        self.nodes += b.nodes

    def _quantize_constant_factors(self, node: Node) -> None:
        """A constant that stands where an activation would is quantized by its own range."""
        factors = {Kind.PRODUCT: 2, Kind.LAYER: 1}.get(node.operator.kind, 0)
        for index, value in enumerate(node.operands[:factors]):
            if value.data is not None:
                low, high = float(value.data.min(initial=0)), float(value.data.max(initial=0))
                scale = max((high - low) / ACTIVATION_TYPES[8].steps, 1e-30)
                quant = QuantParams(scale, round(-low / scale))
                codes = constant(quantize(value.data, quant), quant, value.name)
                node.set_input(index, self._emit("dequantize", codes).output)
