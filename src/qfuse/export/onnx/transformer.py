"""Norms, softmax, attention and the product of two activations."""

import numpy as np

from qfuse.export.onnx import epilogue
from qfuse.export.onnx.elementwise import quantize_rows
from qfuse.export.onnx.registry import translates
from qfuse.export.onnx.scope import Scope, Tensor
from qfuse.ir import Node


@translates("layer_norm")
def layer_norm(
    scope: Scope, node: Node, x: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    eps = float(node.attrs["eps"])
    if not node.attrs["rms"]:
        weight = weight or x.like(1).apply("Expand", scope.sizes(node.output.shape[-1:]))
        return x.apply("LayerNormalization", weight, bias, epsilon=eps)
    x = x / (x.combine("Pow", 2).reduce("ReduceMean", [-1], keep=True) + eps).apply("Sqrt")
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@translates("layer_norm_rows")
def layer_norm_rows(scope: Scope, node: Node, x: Tensor, *rest: Tensor | None) -> list[Tensor]:
    weight, bias, gain, shift = rest
    normed = layer_norm(scope, node, x, weight, bias)
    return [normed, *quantize_rows(scope, node, normed, gain, shift)]


@translates("softmax")
def softmax(scope: Scope, node: Node, x: Tensor) -> Tensor:
    return x.apply("LogSoftmax" if node.attrs["log"] else "Softmax", axis=node.attrs["axis"])


@translates("matmul")
def matmul(scope: Scope, node: Node, a: Tensor, b: Tensor) -> Tensor:
    return epilogue.finish(scope, node, (a @ b) * node.attrs["factor"])


@translates("attention")
def attention(
    scope: Scope, node: Node, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    """Integer attention is written in float too, which is the form that runtimes fuse."""
    scores = (query @ key.apply("Transpose", perm=[0, 1, 3, 2])) * float(node.attrs["scale"])
    if node.attrs["causal"]:
        queries, keys = (scope.arange(operand.shape[2]) for operand in node.operands[:2])
        mask = (mask or query.like(0)).where(keys.compare("le", queries.unsqueeze(1)), -np.inf)
    if mask is None:
        return scores.apply("Softmax", axis=-1) @ value
    # A wholly masked row must give zeros, where ONNX's softmax would give NaN.
    peaks = (mask + np.zeros(1)).reduce("ReduceMax", [-1], keep=True)
    is_open = mask.like(-np.inf).compare("lt", peaks)
    weights = (scores + mask.where(is_open, 0)).apply("Softmax", axis=-1)
    return (weights @ value) * is_open.cast("float32")
