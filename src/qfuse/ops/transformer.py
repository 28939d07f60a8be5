"""Norms, softmax and attention. They compute in float32."""

from typing import Any

import numpy as np

from qfuse.ir import Array, Node, Shape
from qfuse.ir.sizes import count
from qfuse.ops.codes import real, store
from qfuse.ops.pooling import along_axis
from qfuse.ops.quantization import ROW_DTYPES, quantize_rows, row_shapes
from qfuse.ops.registry import REQUIRED, Attrs, Scales, broadcast, operator, require, require_shape

# With `rms`, the mean is not subtracted.
_NORM: Attrs = {"eps": 1e-5, "rms": False}


def _norm_shape(attrs: Attrs, x: Shape, weight: Shape | None, bias: Shape | None) -> Shape:
    return row_shapes(attrs, x, weight, bias)[0]


@operator("layer_norm", "x weight? bias?", _norm_shape, attrs=_NORM, scales=Scales.FLOAT, codes="x")
def layer_norm(node: Node, attrs: Attrs, x: Array, weight: Any, bias: Any) -> Array:
    """Layer norm or RMS norm over the last axis."""
    x = real(node.inputs[0], x)
    if not attrs["rms"]:
        x = x - x.mean(-1, keepdims=True)
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(attrs["eps"]))
    x = x if weight is None else x * weight
    return store(node.output, x if bias is None else x + bias)


def _norm_rows_shape(attrs: Attrs, x: Shape, weight: Any, bias: Any, *rest: Any) -> list[Shape]:
    return [_norm_shape(attrs, x, weight, bias), *row_shapes(attrs, x, *rest)]


@operator(
    "layer_norm_rows",
    "x weight? bias? gain? shift?",
    _norm_rows_shape,
    attrs=_NORM,
    codes="x",
    dtypes=("float32", *ROW_DTYPES),
)
def layer_norm_rows(
    node: Node, attrs: Attrs, x: Array, weight: Any, bias: Any, gain: Any, shift: Any
) -> list[Array]:
    """`layer_norm` and `quantize_rows` in one pass: the float result, then the rows' three."""
    normed = layer_norm(node, attrs, x, weight, bias)
    return [normed, *quantize_rows(node, attrs, normed, gain, shift)]


@operator(
    "softmax",
    "x",
    along_axis,
    attrs={"axis": REQUIRED, "log": False},
    scales=Scales.FLOAT,
    codes="x",
)
def softmax(node: Node, attrs: Attrs, x: Array) -> Array:
    """Softmax along `axis`, or with `log` its logarithm."""
    x = real(node.inputs[0], x)
    x = x - x.max(attrs["axis"], keepdims=True, initial=-np.inf)
    total = np.exp(x).sum(attrs["axis"], keepdims=True)
    return store(node.output, x - np.log(total) if attrs["log"] else np.exp(x) / total)


def _attention_shape(attrs: Attrs, query: Shape, key: Shape, value: Shape, mask: Any) -> Shape:
    require(len(query) == len(key) == len(value) == 4, "attention takes [batch, head, token, size]")
    require_shape(key, (*query[:2], key[2], query[3]), "the key")
    require_shape(value, (*key[:3], value[3]), "the value")
    if mask is not None:
        scores = (*query[:3], key[2])
        require_shape(broadcast(scores, mask), scores, "the masked score")
    return (*query[:3], value[3])


@operator(
    "attention",
    "query key value mask?",
    _attention_shape,
    attrs={"scale": REQUIRED, "causal": False},
    scales=Scales.FLOAT,
    codes="query key value",
    macs=lambda out, query, key, *rest: count(query[:3]) * key[2] * (query[3] + out[3]),
)
def attention(node: Node, attrs: Attrs, *arrays: Any) -> Array:
    """`softmax(query @ key.T * scale + mask) @ value`. A row masked wholly by -inf gives zeros."""
    query, key, value = map(real, node.inputs, arrays[:3])
    scores = query @ key.swapaxes(-1, -2) * np.float32(attrs["scale"])
    if arrays[3] is not None:
        scores = scores + arrays[3]
    if attrs["causal"]:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, np.float32(-np.inf))
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(np.float32).min))
    return store(node.output, weights @ value / np.maximum(weights.sum(-1, keepdims=True), 1))
