"""Bags of embeddings, as scattered sums, and searches in sorted lists, as counts."""

import numpy as np

from qfuse.export.onnx.movement import embedding
from qfuse.export.onnx.registry import translates
from qfuse.export.onnx.scope import Scope, Tensor
from qfuse.ir import Node, Shape


def _full(scope: Scope, shape: Shape, value: np.generic) -> Tensor:
    return scope.constant(value).apply("Expand", scope.sizes(shape))


@translates("embedding_bag", operands=False)
def embedding_bag(scope: Scope, node: Node) -> Tensor:
    """One more bag than asked for takes the padding, and the ids past the last offset."""
    (bags, width), (length,) = node.output.shape, node["ids"].shape
    ids, offsets = scope.stored(node["ids"]), scope.stored(node["offsets"])
    rows = embedding(scope, node)
    if factors := node.operand("factors"):
        rows = rows * scope.real(factors).unsqueeze(1)
    ones = _full(scope, node["offsets"].shape, np.int64(1))
    starts = _full(scope, (length + 1,), np.int64(0))
    starts = starts.apply("ScatterElements", offsets, ones, reduction="add")
    bag = starts.apply("CumSum", np.int64(0)).apply("Gather", scope.arange(length)) - 1
    if node.attrs["padding_id"] is not None:
        bag = bag.where(ids.compare("ne", node.attrs["padding_id"]), scope.size(bags))

    def gathered(terms: Tensor, columns: int, start: float, reduction: str) -> Tensor:
        places = bag.unsqueeze(1).apply("Expand", scope.sizes((length, columns)))
        folded = _full(scope, (bags + 1, columns), np.float32(start))
        folded = folded.apply("ScatterElements", places, terms, reduction=reduction)
        return folded.apply("Gather", scope.arange(bags))

    assert isinstance(width, int)
    if node.attrs["mode"] == "sum":
        return gathered(rows, width, 0, "add")
    counts = gathered(_full(scope, (length, 1), np.float32(1)), 1, 0, "add")
    if node.attrs["mode"] == "mean":
        return gathered(rows, width, 0, "add") / counts.combine("Max", 1)
    return gathered(rows, width, -np.inf, "max").where(counts.compare("ne", 0), 0)


@translates("search_sorted")
def search_sorted(scope: Scope, node: Node, boundaries: Tensor, x: Tensor) -> Tensor:
    past = x.unsqueeze(-1).compare("lt" if node.attrs["right"] else "le", boundaries)
    return past.apply("Not").cast("int64").reduce("ReduceSum", [-1])
