"""Matrix products and attention."""

from typing import Any

import numpy as np

from qfuse.frontends.torch.aten.arithmetic import mul
from qfuse.frontends.torch.builder import Builder, data, floats, number, translates
from qfuse.frontends.torch.errors import need
from qfuse.ir import Value, constant
from qfuse.ops import expansions

translates("linear")(expansions.linear)
translates("matmul mm bmm mv dot linalg_matmul")(expansions.matmul)
translates("addmm baddbmm addmv")(expansions.addmm)


@translates("outer ger")
def outer(b: Builder, x: Value, y: Value) -> Value:
    return mul(b, b.unsqueeze(x, 1), y)


@translates("_grouped_mm")
@translates("grouped_mm_fallback", namespace="transformers")
def grouped_mm(
    b: Builder, x: Value, weights: Value, ends: Value | None, bias: Any = None, dtype: Any = None
) -> Value:
    """A layer for each group, such as a mixture's expert. The runtime skips the others' rows."""
    floats(x, weights)
    plain = x.rank == 2 and weights.rank == 3 and bias is None and 0 not in weights.shape
    need(plain and ends, "it is native only for groups of rows, without a bias")
    assert ends is not None
    matrices, rows = data(weights, "weight"), b.op("arange", length=x.shape[0])
    edges = b.unsqueeze(b.cat([constant(np.zeros(1, np.int64)), b.cast(ends, "int64")], 0), 1)
    starts, stops = (b.slice(edges, 0, first, len(matrices)) for first in (0, 1))
    members = b.op("and", b.op("le", starts, rows), b.op("lt", rows, stops))
    y = b.cast(0, "float32")
    for group, matrix in enumerate(matrices):
        chosen = b.swap(b.slice(members, 0, group, 1), 0, 1)
        y = b.op("where", b.op("linear", x, constant(np.ascontiguousarray(matrix.T))), y, chosen)
    return y


@translates("einsum")
def einsum(b: Builder, equation: str, operands: list[Value], path: Any = None) -> Value:
    return expansions.einsum(b, equation, operands)


@translates("scaled_dot_product_attention")
def attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    causal: Any,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Value:
    need(dropout == 0, "it drops weights at random")
    causal = bool(number(causal, "causality"))
    return expansions.attention(
        b, query, key, value, mask, causal=causal, scale=scale, grouped=enable_gqa
    )
