"""Estimates a quantized model's time. It times nothing, so that the same data gives the same model.

The figures are cycles of a core with AVX2. Only their ratios matter.
"""

from collections import defaultdict
from collections.abc import Collection

from qfuse import ops
from qfuse.ir import Graph, Kind, Node, Value
from qfuse.ir.sizes import count, evaluate
from qfuse.quantization import Placement
from qfuse.quantization.calibration.sample import Piece

FLOAT = 32
# By the bits of the input, for one multiply-add. Depthwise kernels widen any input alike.
_PRODUCT_CYCLES = {8: 1 / 28, 16: 1 / 13, FLOAT: 1 / 8}
_DEPTHWISE_CYCLES = {8: 1 / 4, 16: 1 / 3, FLOAT: 1 / 2.5}
# Winograd's method saves this much of a 3 by 3 convolution on codes.
_WINOGRAD = 0.6
# By its bits, to write an element and to read it again.
_ELEMENT_CYCLES = {8: 0.3, 16: 0.6, FLOAT: 0.7}
# To find a row's range and quantize it, for each element.
_ROW_CYCLES = 0.8
# To fetch a weight's three further bytes if it is a float.
FLOAT_WEIGHT_CYCLES = 0.5
_STEP_CYCLES = 500
# For a size that is known only as the model runs.
_UNKNOWN_SIZE = 16


class CostModel:
    """For one sample of `piece`. `macs` has each node's multiply-adds, `weights` their number."""

    def __init__(self, graph: Graph, piece: Piece) -> None:
        sizes = defaultdict(lambda: _UNKNOWN_SIZE, ops.bind_inputs(graph, piece.arrays))
        nodes = [node for node in graph.walk() if not node.operator.is_view]
        self.macs = {node: evaluate(ops.macs(node), sizes) / piece.size for node in nodes}
        self.weights = {
            n: evaluate(count(n["weight"].shape), sizes) for n in nodes if n.operator.has_weight
        }
        values = {value for node in nodes for value in (*node.operands, *node.outputs)}
        self._elements = {v: evaluate(count(v.shape), sizes) / piece.size for v in values}

    def cycles(
        self, placement: Placement, wide: Collection[Value] = (), floats: Collection[Node] = ()
    ) -> float:
        """With 16 bits for the `wide` values, and no integers in the layers of `floats`."""

        def bits(value: Value) -> int:
            return FLOAT if value not in placement.readers else 16 if value in wide else 8

        total = 0.0
        for node, macs in self.macs.items():
            mode, read = placement.modes.get(node), FLOAT
            if node in floats:
                total += FLOAT_WEIGHT_CYCLES * self.weights[node] * bool(macs)
                total += _ELEMENT_CYCLES[FLOAT] * sum(map(self._elements.__getitem__, node.outputs))
            elif mode == "per_token":
                read = 8
                total += _STEP_CYCLES + _ROW_CYCLES * self._elements[node["x"]]
            elif node in placement.integer and macs:
                factors = node.operands[: 1 + (node.operator.kind is Kind.PRODUCT)]
                read = max((bits(value) for value in factors if value.data is None), default=8)
            elif mode:
                read = 8
            total += _STEP_CYCLES + macs * _cycles_per_product(node, read)
            total += sum(self._elements[v] * _ELEMENT_CYCLES[bits(v)] for v in node.outputs)
        return total


def _cycles_per_product(node: Node, bits: int) -> float:
    if not node.operator.is_layer:
        return _PRODUCT_CYCLES[bits]
    _, inputs, *kernel = node["weight"].shape
    if inputs == 1 and node.attrs.get("groups", 1) > 1:
        return _DEPTHWISE_CYCLES[bits]
    winograd = kernel == [3, 3] and node.attrs["stride"] == (1, 1) and bits != FLOAT
    return _PRODUCT_CYCLES[bits] * (_WINOGRAD if winograd else 1)
