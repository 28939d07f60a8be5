"""Norms, softmax and attention. They compute in float32, but for integer attention's products."""

from typing import Any

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Axes, Kind, Node, Shape
from qfuse.ir.sizes import count
from qfuse.ops.attributes import (
    FLAG,
    INTEGER,
    NUMBER,
    optional,
)
from qfuse.ops.codes import real, store
from qfuse.ops.integer_attention import integer_attention
from qfuse.ops.pooling import PRECISE, along_axis, widened
from qfuse.ops.quantization import ROTATION, ROW_DTYPES, quantize_rows, row_shapes
from qfuse.ops.registry import Attrs, Scales, broadcast, operator, require, require_shape

# With `rms`, the mean is not subtracted.
_NORM: dict[str, Any] = {
    "attrs": {"eps": NUMBER(1e-5), "rms": FLAG(False), **PRECISE},
    "why_float": "norms run in float: they rescale each row by its own statistics",
}
# The least number that float16 rounds to an infinity.
_HALF_OVERFLOWS = 65520
# NumPy's sums of floats differ from CPU to CPU.
_ON_ROWS: dict[str, Any] = {"kind": Kind.OTHER, "axes": Axes.OTHER, "exact": False}


def _row_means(x: Array) -> Array:
    return np.asarray(widened(x).mean(-1, keepdims=True), np.float32)


def _norm_shape(attrs: Attrs, x: Shape, weight: Shape | None, bias: Shape | None) -> Shape:
    return row_shapes({}, x, weight, bias)[0]


@operator(
    "layer_norm", "x:codes weight? bias?", _norm_shape, scales=Scales.FLOAT, **_NORM, **_ON_ROWS
)
def layer_norm(node: Node, attrs: Attrs, x: Array, weight: Any, bias: Any) -> Array:
    """Layer norm or RMS norm over the last axis."""
    x = real(node["x"], x)
    if not attrs["rms"]:
        x = x - _row_means(x)
    x = x / np.sqrt(_row_means(x * x) + np.float32(attrs["eps"]))
    x = x if weight is None else x * weight
    return store(node.output, x if bias is None else x + bias)


def _norm_rows_shape(attrs: Attrs, x: Shape, weight: Any, bias: Any, *rest: Any) -> list[Shape]:
    return [_norm_shape(attrs, x, weight, bias), *row_shapes(attrs, x, *rest)]


@operator(
    "layer_norm_rows",
    "x:codes weight? bias? gain? shift?",
    _norm_rows_shape,
    scales=Scales.NONE,
    dtypes=("float32", *ROW_DTYPES),
    **_NORM | {"attrs": _NORM["attrs"] | ROTATION},
    **_ON_ROWS,
)
def layer_norm_rows(
    node: Node, attrs: Attrs, x: Array, weight: Any, bias: Any, gain: Any, shift: Any
) -> list[Array]:
    """`layer_norm` and `quantize_rows` in one pass: the float result, then the rows' three."""
    normed = layer_norm(node, attrs, x, weight, bias)
    return [normed, *quantize_rows(node, attrs, normed, gain, shift)]


@operator(
    "softmax",
    "x:codes",
    along_axis,
    attrs={"axis": INTEGER, "log": FLAG(False), **PRECISE},
    scales=Scales.FLOAT,
    why_float="softmax runs in float: its results are too small for 8 bits",
    **_ON_ROWS,
)
def softmax(node: Node, attrs: Attrs, x: Array) -> Array:
    """Softmax along `axis`, or with `log` its logarithm."""
    x = real(node["x"], x)
    x = x - x.max(attrs["axis"], keepdims=True, initial=-np.inf)
    total = widened(np.exp(x)).sum(attrs["axis"], keepdims=True).astype(np.float32)
    return store(node.output, x - np.log(total) if attrs["log"] else np.exp(x) / total)


def overflow_error(name: str) -> QfuseError:
    return QfuseError(
        f"The keys or values of {name} are far larger than in calibration, and overflow its cache "
        'of float16. Calibrate on such inputs, or with Rule(op="attention", keep_float=True).'
    )


def _attention_shape(attrs: Attrs, query: Shape, key: Shape, value: Shape, mask: Any) -> Shape:
    require(len(query) == len(key) == len(value) == 4, "attention takes [batch, head, token, size]")
    require_shape(key, (*query[:2], key[2], query[3]), "the key")
    require_shape(value, (*key[:3], value[3]), "the value")
    require(attrs["bits"] in (None, 8, 16), "integer attention has 8 or 16 bits")
    require(not (attrs["bits"] and attrs["compact"]), "integer attention has no compact form")
    if mask is not None:
        scores = (*query[:3], key[2])
        require_shape(broadcast(scores, mask), scores, "the masked score")
    return (*query[:3], value[3])


@operator(
    "attention",
    "query:codes key:codes value:codes mask?",
    _attention_shape,
    attrs={
        "scale": NUMBER,
        "causal": FLAG(False),
        "bits": optional(INTEGER),
        "compact": FLAG(False),
    },
    scales=Scales.FLOAT,
    why_float="attention runs in float unless held-out samples show no loss in integers",
    macs=lambda out, query, key, *rest: count(query[:3]) * key[2] * (query[3] + out[3]),
    **_ON_ROWS,
)
def attention(node: Node, attrs: Attrs, *arrays: Any) -> Array:
    """`softmax(query @ key.T * scale + mask) @ value`. A row masked wholly by -inf gives zeros."""
    query, key, value = map(real, node.inputs, arrays[:3])
    if attrs["bits"]:  # Both products are taken on codes of so many bits.
        terms = {name: attrs[name] for name in ("scale", "causal", "bits")}
        return store(node.output, integer_attention(query, key, value, arrays[3], **terms))
    if attrs["compact"]:  # Keys and values are rounded as a cache of float16 would round them.
        if any((np.abs(x) >= _HALF_OVERFLOWS).any() for x in (key, value)):
            raise overflow_error(node.name)
        key, value = (x.astype(np.float16).astype(np.float32) for x in (key, value))
    scores = query @ key.swapaxes(-1, -2) * np.float32(attrs["scale"])
    if arrays[3] is not None:
        scores = scores + arrays[3]
    if attrs["causal"]:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, np.float32(-np.inf))
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(np.float32).min))
    return store(node.output, weights @ value / np.maximum(weights.sum(-1, keepdims=True), 1))
