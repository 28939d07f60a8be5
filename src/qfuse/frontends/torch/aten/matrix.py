"""Matrix products and attention."""

from typing import Any

from qfuse.frontends.torch.aten.arithmetic import mul
from qfuse.frontends.torch.builder import Builder, number, translates
from qfuse.frontends.torch.errors import need
from qfuse.ir import Value
from qfuse.ops import expansions

translates("linear")(expansions.linear)
translates("matmul mm bmm mv dot linalg_matmul")(expansions.matmul)
translates("addmm baddbmm addmv")(expansions.addmm)


@translates("outer ger")
def outer(b: Builder, x: Value, y: Value) -> Value:
    return mul(b, b.unsqueeze(x, 1), y)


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
