"""Takes the last tokens' rows of a value, and computes no others where that is easy."""

import itertools
from typing import Any

from qfuse.ir import Dim, Kind, Node, Value
from qfuse.ops import build
from qfuse.ops.graph_builder import GraphBuilder

_BY_TOKEN = ("linear", "layer_norm", "layer_norm_rows", "quantize_rows")


class Cutter(GraphBuilder):
    def __init__(self) -> None:
        super().__init__()
        self._cuts: dict[tuple[Value, int, Dim], Value] = {}
        self._cut_nodes: dict[tuple[Node, Dim], Node] = {}
        self._tail: set[Node] = set()

    def op(self, name: str, *inputs: Value | None, **attrs: Any) -> Value:
        """Unlike a front end's nodes, these may read codes of 16 bits."""
        self.nodes.append(build(name, *inputs, **attrs))
        return self.nodes[-1].output

    def last_logits(self, logits: Value, rows: Dim) -> Value:
        """The layers after the last that mixes tokens then compute only those rows too."""
        self._tail = set(itertools.takewhile(_keeps_tokens_apart, reversed(self.nodes)))
        return self.last(logits, 1, rows)

    def again(self, value: Value, operands: list[Value | None], attrs: dict[str, Any]) -> Value:
        """What the value's producer gives for other operands."""
        node = value.producer
        assert node is not None
        quant: Any = node.output.quant
        self.nodes.append(build(node.op, *operands, quant=quant, sources=node.sources, **attrs))
        return self.nodes[-1].outputs[node.outputs.index(value)]

    def last(self, value: Value, axis: int, rows: Dim) -> Value:
        """The last rows along an axis. Where that is easy, the others are not computed."""
        if (value, axis, rows) not in self._cuts:
            self._cuts[value, axis, rows] = self._cut(value, axis, rows)
        return self._cuts[value, axis, rows]

    def _cut(self, value: Value, axis: int, rows: Dim) -> Value:
        node, size = value.producer, value.shape[axis]
        if size == rows:
            return value
        if node in self._tail and node.op in _BY_TOKEN and (node.output.rank, axis) == (3, 1):
            if (node, rows) not in self._cut_nodes:
                operands = [
                    self.last(v, 1, rows) if v and v.shape[1:2] == (size,) else v
                    for v in node.inputs
                ]
                self.again(node.output, operands, node.attrs)
                self._cut_nodes[node, rows] = self.nodes[-1]
            return self._cut_nodes[node, rows].outputs[node.outputs.index(value)]
        if node and node.op == "reshape" and _squeezed(node["x"]) == _squeezed(value):
            x, shape = node["x"], (*value.shape[:axis], rows, *value.shape[axis + 1 :])
            alike = [own for own, n in enumerate(x.shape) if n == size]
            return self.reshape(self.last(x, alike[value.shape[:axis].count(size)], rows), shape)
        if node and node.op == "permute":
            x = self.last(node["x"], node.attrs["axes"][axis], rows)
            return self.permute(x, node.attrs["axes"])
        if node and _picks_rows(node) and axis < node.operands[1].rank:
            table, ids = node.operands
            return self.again(value, [table, self.last(ids, axis, rows)], node.attrs)
        if node is None or not _is_pointwise(node, axis - value.rank):
            return self.slice(value, axis, size - rows, rows)
        operands = [
            self.last(v, own, rows) if v and own >= 0 and v.shape[own] == size else v
            for v in node.inputs
            for own in [axis - value.rank + (v.rank if v else 0)]
        ]
        attrs = dict(node.attrs)
        if node.op == "expand":
            attrs["shape"] = (*value.shape[:axis], rows, *value.shape[axis + 1 :])
        return self.again(value, operands, attrs)


def _keeps_tokens_apart(node: Node) -> bool:
    mixes = node.op in ("attention", "cached_attention", "conv")
    return not mixes and node.operator.kind is not Kind.PRODUCT


def _picks_rows(node: Node) -> bool:
    """As from a table of positions."""
    is_lookup = node.op == "index" and not node.attrs["axis"] and len(node.operands) == 2
    return is_lookup or node.op == "embedding"


def _squeezed(value: Value) -> list[Dim]:
    return [size for size in value.shape if size != 1]


def _is_pointwise(node: Node, axis: int) -> bool:
    """Whether a row of its output, along an axis counted from the end, needs only that row."""
    sizes = {v.shape[axis] for v in node.operands if v.rank >= -axis}
    plain = node.operator.keeps_axes and not ({"axis", "padding"} & node.attrs.keys())
    beside = node.op == "cat" and node.attrs["axis"] != node.output.rank + axis
    return (plain or beside or node.op == "expand") and sizes <= {1, node.output.shape[axis]}
