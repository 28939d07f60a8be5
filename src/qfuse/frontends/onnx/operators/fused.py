"""The fused operators that ONNX Runtime's optimisers write. Our passes fuse their parts again."""

import functools
from collections.abc import Sequence
from typing import Any

from qfuse.frontends.onnx.builder import TRANSLATIONS, Builder, translates
from qfuse.frontends.onnx.operators import arithmetic, convolution, indexing, matrix, normalization
from qfuse.frontends.onnx.operators.attention import (
    hiding,
    join_heads,
    rotary_embedding,
    split_heads,
)
from qfuse.frontends.onnx.operators.movement import cut
from qfuse.ir import Value
from qfuse.ops import expansions
from qfuse.ops.graph_builder import need

translates_fused = functools.partial(translates, domain="com.microsoft")


def _activated(b: Builder, x: Value, name: str, parameters: Sequence[float]) -> Value:
    if name == "Clip":
        return arithmetic.clip(b, x, *parameters)
    need(name in TRANSLATIONS, f"its activation is {name}")
    b.kind = name
    y: Value = TRANSLATIONS[name](b, x, **dict(zip(("alpha", "beta"), parameters, strict=False)))
    return y


@translates_fused("FusedConv")
def fused_conv(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "Identity",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Value:
    y = convolution.conv(b, x, weight, bias, **attrs)
    return _activated(
        b, b.apply("add", y, residual) if residual else y, activation, activation_params
    )


@translates_fused("FusedGemm")
def fused_gemm(b: Builder, *inputs: Any, activation: str = "Identity", **attrs: Any) -> Value:
    names = [name for name in ("activation_alpha", "activation_beta") if name in attrs]
    parameters = [attrs.pop(name) for name in names]
    return _activated(b, matrix.gemm(b, *inputs, **attrs), activation, parameters)


@translates_fused("FusedMatMul")
def fused_matmul(
    b: Builder,
    x: Value,
    y: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(factor: Value, batch: int, transposed: int) -> Value:
        last = factor.rank - 1
        factor = b.permute(factor, [*range(1, last), 0, last]) if batch else factor
        return b.swap(factor, -1, -2) if transposed and last else factor

    product = matrix.matmul(b, arranged(x, transBatchA, transA), arranged(y, transBatchB, transB))
    return b.mul(product, alpha)


@translates_fused("BiasGelu FastGelu")
def bias_gelu(b: Builder, x: Value, bias: Value | None = None) -> Value:
    return b.op("gelu" if b.kind == "BiasGelu" else "gelu_tanh", b.add(x, bias) if bias else x)


@translates_fused("QuickGelu")
def quick_gelu(b: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return arithmetic.swish(b, x, alpha=alpha)


@translates_fused("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def skip_layer_norm(
    b: Builder, x: Value, skip: Value, scale: Value, *terms: Value | None, epsilon: float = 1e-12
) -> tuple[Any, ...]:
    need(not (b.wants(1) or b.wants(2)), "its statistics are read")
    rms = "Simplified" in b.kind
    shift, bias = (*[None] * rms, *terms, None, None)[:2]
    total = b.apply("add", b.add(x, bias) if bias else x, skip)
    return (
        normalization.normalized(b, total, scale, shift, x.rank - 1, epsilon, rms),
        None,
        None,
        total,
    )


@translates_fused("EmbedLayerNormalization")
def embed_layer_norm(
    b: Builder,
    ids: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    positions = positions or b.positions(ids.shape, 1)
    tables = [(word_table, ids), (position_table, positions), (segment_table, segments)]
    total = b.total("add", [indexing.gather(b, t, picks) for t, picks in tables if t and picks])
    seen = b.cast(b.apply("eq", mask, 1), "int64") if mask else b.full(ids.shape, 0, "int64")
    lengths = b.cast(b.op("sum", seen, axes=(1,)), "int32")
    return normalization.normalized(b, total, scale, shift, 2, epsilon, False), lengths, total


def _padding_mask(b: Builder, mask: Value, query: Value, key: Value, level: float) -> Value:
    """From the keys' count for each sample, their ends and then their starts, or ones and zeros."""
    batch, keys = query.shape[0], b.op("arange", length=key.shape[2])
    if mask.rank == 1:
        bounds = b.unsqueeze(b.cast(mask, "int64"), 1)
        visible = b.apply("lt", keys, b.slice(bounds, 0, 0, batch))
        if b.symbols.assume("eq", mask.shape[0], batch) == 0:
            need(b.symbols.assume("eq", mask.shape[0], 2 * batch) == 1, "its sequences are packed")
            visible = b.apply("and", visible, b.apply("le", b.slice(bounds, 0, batch, batch), keys))
    else:
        need(mask.rank < 4, "its mask has four axes")
        visible = b.apply("lt", 0, mask)
    rows = visible if visible.rank == 3 else b.unsqueeze(visible, 1)
    return hiding(b, b.unsqueeze(rows, 1), level)


def _attend(
    b: Builder,
    heads: Sequence[Value],
    past: Sequence[Value | None],
    padding: Value | None,
    bias: Value | None,
    *,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    **others: int,
) -> tuple[Value, Value, Value]:
    for name, setting in others.items():
        need(not setting, f"it has the attribute {name}")
    query, key, value = heads
    key, value = (
        b.cat([old, new], 2) if old else new for old, new in zip(past, (key, value), strict=True)
    )
    masks = [bias] if bias else []
    if padding is not None:
        masks.append(_padding_mask(b, padding, query, key, mask_filter_value))
    if unidirectional and past[0]:
        scores = query.shape[2], key.shape[2]
        latest = b.apply("add", b.positions(scores, 0), past[0].shape[2])
        masks.append(hiding(b, b.apply("le", b.positions(scores, 1), latest)))
    mask, causal = b.total("add", masks) if masks else None, bool(unidirectional and not past[0])
    y = expansions.attention(b, query, key, value, mask, causal=causal, scale=scale or None)
    return join_heads(b, y), key, value


@translates_fused("Attention")
def projected_attention(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    padding: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    **attrs: Any,
) -> tuple[Value, Value]:
    projected = expansions.linear(b, x, b.swap(weight, 0, 1), bias)
    parts = cut(b, projected, 2, qkv_hidden_sizes or [weight.shape[1] // 3] * 3)
    heads = [split_heads(b, part, num_heads) for part in parts]
    earlier = [past and indexing.select(b, past, 0, at) for at in (0, 1)]
    y, *present = _attend(b, heads, earlier, padding, score_bias, **attrs)
    return y, b.cat([b.unsqueeze(part, 0) for part in present], 0) if b.wants(1) else y


@translates_fused("MultiHeadAttention")
def multi_head_attention(
    b: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    padding: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *shared_cache: Value,
    num_heads: int,
    **attrs: Any,
) -> tuple[Value, ...]:
    need(not shared_cache, "its cache is updated in place")
    heads: list[Value] = []
    for x in filter(None, (query, key, value)):
        packed = range(b.fixed(x.shape[3], "packing")) if x.rank == 5 else ()
        heads += [b.swap(indexing.select(b, x, 3, at), 1, 2) for at in packed] or [
            split_heads(b, x, num_heads)
        ]
    if bias is not None:
        shifts = cut(b, bias, 0, [num_heads * x.shape[3] for x in heads])
        # Keys and values that come split into heads have their bias already.
        for at in range(1 if key and key.rank == 4 else 3):
            heads[at] = b.add(heads[at], b.reshape(shifts[at], (num_heads, 1, heads[at].shape[3])))
    return _attend(b, heads, (past_key, past_value), padding, score_bias, **attrs)


@translates_fused("RotaryEmbedding")
def fused_rotary_embedding(
    b: Builder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    scale: float = 1.0,
    **attrs: Any,
) -> Value:
    need(not is_packed_batching, "its sequences are packed")
    if positions.rank < 2:  # It is the first token's position.
        tokens = b.op("arange", length=x.shape[-2])
        positions = b.unsqueeze(b.apply("add", tokens, positions), 0)
    heads = num_heads or b.fixed(x.shape[-1] // (2 * cos.shape[1]), "number of heads")
    return rotary_embedding(b, x, cos, sin, positions, num_heads=heads, **attrs)
