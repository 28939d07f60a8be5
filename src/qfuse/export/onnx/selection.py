"""Sorting, finding, scattering and non-maximum suppression."""

import numpy as np

from qfuse.export.onnx.elementwise import widened
from qfuse.export.onnx.registry import translates
from qfuse.export.onnx.scope import Scope, Tensor
from qfuse.ir import Node, Shape
from qfuse.ir.sizes import count
from qfuse.ops.selection import float32_below


def _reshaped(scope: Scope, x: Tensor, shape: Shape) -> Tensor:
    """Any size may turn out to be zero here, which rules out ONNX's -1."""
    return x.apply("Reshape", scope.sizes(shape), allowzero=1)


@translates("argsort")
def argsort(scope: Scope, node: Node, x: Tensor) -> Tensor:
    x, attrs = widened(x), node.attrs
    if x.dtype == "float32":  # ONNX leaves the place of NaN open.
        x = x.where(x.compare("eq", x), np.inf)
    outputs = [scope.tensor(x.dtype), scope.tensor("int64")]
    operands = [x, scope.sizes([attrs["length"]])]
    scope.add("TopK", operands, outputs, axis=attrs["axis"], largest=int(attrs["descending"]))
    return outputs[1]


@translates("nonzero")
def nonzero(scope: Scope, node: Node, mask: Tensor) -> Tensor:
    length = scope.sizes(node.output.shape)
    found = mask.apply("NonZero", dtype="int64").apply("Squeeze", scope.sizes([0]))
    filled = found.apply("Concat", found.like(-1).apply("Expand", length), axis=0)
    return filled.apply("Slice", scope.sizes([0]), length)


@translates("scatter")
def scatter(scope: Scope, node: Node, x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    """The indexed axes are merged into one, since runtimes race on ScatterND's repeated rows."""
    axis, shape = node.attrs["axis"], node.output.shape
    stop, given = axis + len(indices), node["updates"].shape
    picked = given[axis : len(given) - len(shape) + stop]
    position = scope.size(0)
    for index, size in zip(indices, map(scope.size, shape[axis:stop]), strict=True):
        position = position * size + (index + size).where(index.compare("lt", 0), index)
    outer, inner = count(shape[:axis]), count(shape[stop:])
    position = _reshaped(scope, position.apply("Expand", scope.sizes(picked)), (count(picked), 1))
    y = _reshaped(scope, widened(x), (outer, count(shape[axis:stop]), inner)).apply(
        "ScatterElements",
        position.apply("Expand", scope.sizes((outer, count(picked), inner))),
        _reshaped(scope, widened(updates), (outer, count(picked), inner)),
        axis=1,
        reduction=node.attrs["reduce"],
    )
    return _reshaped(scope, y, shape)


@translates("nms")
def nms(scope: Scope, node: Node, boxes: Tensor, candidates: Tensor) -> Tensor:
    """The boxes are in order already, so their scores just count down."""
    shape = node.output.shape
    groups, length = count(shape[:-1]), shape[-1]
    ranks = (scope.size(length) - scope.arange(length)).cast("float32")
    scores = _reshaped(scope, ranks * candidates.cast("float32"), (groups, 1, length))
    chosen = _reshaped(scope, boxes, (groups, length, 4)).apply(
        "NonMaxSuppression",
        scores,
        scope.sizes([length]),
        np.clip([float32_below(node.attrs["threshold"])], 0, 1),
        np.array([0.5], np.float32),
        dtype="int64",
    )
    ones = scores.like(1).apply("Expand", chosen.apply("Shape", end=1))
    return _reshaped(scope, (scores * 0).apply("ScatterND", chosen, ones), shape)
