"""Carries quantized weights through capture, which sees and rearranges only their floats."""

from collections import defaultdict

import numpy as np

from qfuse.ir import Array, ChannelQuantParams, Graph, Value, constant
from qfuse.ops import build
from qfuse.ops.weights import largest_sum

_OTHER_FORM = "its weight is not symmetric int8 with a scale for each output channel"
_TOO_LONG = "its sums could overflow 32 bits"


class Weights:
    def __init__(self) -> None:
        self._scales: dict[tuple[int, float], dict[bytes, Array]] = defaultdict(dict)

    @property
    def is_empty(self) -> bool:
        return not self._scales

    def floats(self, codes: Array, scales: Array, zero_points: Array, axis: int = 0) -> Array:
        """The floats that stand for a weight. There is one scale, or one for each along `axis`."""
        scales = np.asarray(scales, np.float32).ravel()
        shape = [-1 if index == axis % max(codes.ndim, 1) else 1 for index in range(codes.ndim)]
        steps = codes.astype(np.int64) - np.asarray(zero_points, np.int64).reshape(shape)
        floats = np.asarray(steps.astype(np.float32) * scales.reshape(shape), order="C")
        self._scales[_summary(floats)][scales.tobytes()] = scales
        return floats

    def restore(self, graph: Graph) -> None:
        """Gives each layer its own codes and scales back."""
        restored: dict[Value, Value | None] = {}
        for block in graph.body.blocks():
            for node in [node for node in block.nodes if node.operator.has_weight]:
                index = node.operator.positions["weight"]
                weight = node.operands[index]
                if weight.data is None or _summary(weight.data) not in self._scales:
                    node.reason = "the imported model has it in float"
                    continue
                if weight not in restored:
                    restored[weight] = self._codes(weight.data, weight.name)
                codes = restored[weight]
                if codes is None or codes.data is None:
                    node.reason = _OTHER_FORM
                elif index and largest_sum(codes.data) >= 2**31:
                    node.reason = _TOO_LONG
                else:
                    block.insert_before(node, floats := build("dequantize", codes))
                    node.inputs = [*node.inputs[:index], floats.output, *node.inputs[index + 1 :]]

    def _codes(self, floats: Array, name: str) -> Value | None:
        """The int8 constant that gives exactly these floats, with scales that were added."""
        for scales in self._scales[_summary(floats)].values():
            # The groups of a transposed convolution share their scales.
            scales = np.resize(scales, len(floats))
            factors = scales.reshape(-1, *[1] * (floats.ndim - 1))
            if (scales > 0).all():
                codes = np.rint(floats / factors).clip(-128, 127).astype(np.int8, order="C")
                if np.array_equal(codes * factors, floats):
                    return constant(codes, ChannelQuantParams(scales), name)
        return None


def _summary(floats: Array) -> tuple[int, float]:
    """The same in any layout."""
    return floats.size, float(np.abs(floats).max(initial=0))
