"""The standard's attention and rotary positions."""

import math
from typing import Any

from qfuse.frontends.onnx.builder import Builder, translates
from qfuse.frontends.onnx.operators.movement import padded
from qfuse.ir import Dim, Value
from qfuse.ops import expansions


def split_heads(b: Builder, x: Value, heads: Dim) -> Value:
    """[batch, token, head * size] as [batch, head, token, size]."""
    if x.rank == 4:
        return x
    return b.swap(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def join_heads(b: Builder, x: Value) -> Value:
    batch, heads, tokens, size = x.shape
    return b.reshape(b.swap(x, 1, 2), (batch, tokens, heads * size))


def hiding(b: Builder, visible: Value, level: float = -math.inf) -> Value:
    """A mask to add to the scores."""
    return b.where(visible, 0, level)


@translates("Attention")
def attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> tuple[Any, ...]:
    q = split_heads(b, query, q_num_heads)
    key, value = (split_heads(b, x, kv_num_heads) for x in (key, value))
    if past_key and past_value:
        key, value = b.cat([past_key, key], 2), b.cat([past_value, value], 2)
    k, v = (expansions.repeat_heads(b, x, q.shape[1]) for x in (key, value))
    scores, masks = (*q.shape[:3], k.shape[2]), []
    if mask is not None:
        mask = hiding(b, mask) if mask.dtype == "bool" else b.cast(mask, "float32")
        short = 0 if b.opset < 24 or mask.shape[-1] == 1 else scores[3] - mask.shape[-1]
        masks.append(padded(b, mask, [*[(0, 0)] * (mask.rank - 1), (0, short)], value=-math.inf))
    keys, offset = b.positions(scores, 3), b.cast(past_key.shape[2] if past_key else 0, "int64")
    if lengths is not None:
        ends = b.reshape(lengths, (scores[0], 1, 1, 1))
        masks.append(hiding(b, b.apply("lt", keys, ends)))
        offset = offset if past_key else b.sub(ends, scores[2])
    ahead = b.sub(keys, b.apply("add", b.positions(scores, 2), offset))
    fused = not (softcap or b.wants(3))
    causal = bool(is_causal) and fused and offset.data == 0
    if is_causal and not causal:
        masks.append(hiding(b, b.apply("le", ahead, 0)))
    if right_window_size >= 0:
        masks.append(hiding(b, b.apply("le", ahead, right_window_size)))
    if left_window_size >= 0:
        masks.append(hiding(b, b.apply("le", -left_window_size, ahead)))
    total = b.total("add", masks) if masks else None
    if fused:
        y, shown = expansions.attention(b, q, k, v, total, causal=bool(causal), scale=scale), None
    else:
        stages = _weights(b, q, k, total, scale, softcap)
        y, shown = expansions.matmul(b, stages[-1], v), stages[qk_matmul_output_mode]
    return join_heads(b, y) if query.rank == 3 else y, key, value, shown


def _weights(
    b: Builder, query: Value, key: Value, mask: Value | None, scale: float | None, cap: float
) -> list[Value]:
    """The scores; capped; masked; and after the softmax, where a hidden row is all zeros."""
    factor = b.op("rsqrt", b.cast(query.shape[3], "float32")) if scale is None else scale
    scores = b.mul(expansions.matmul(b, query, b.swap(key, 2, 3)), factor)
    capped = b.mul(b.op("tanh", b.mul(scores, 1 / cap)), cap) if cap else scores
    if mask is None:
        return [scores, capped, capped, b.op("softmax", capped, axis=3)]
    masked = b.apply("add", capped, mask)
    hidden = b.apply("eq", b.op("amax", mask, axes=(mask.rank - 1,), keepdim=True), -math.inf)
    weights = b.op("softmax", b.where(hidden, 0, masked), axis=3)
    return [scores, capped, masked, b.where(hidden, 0, weights)]


@translates("RotaryEmbedding")
def rotary_embedding(
    b: Builder,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = split_heads(b, x, num_heads)
    size = heads.shape[3]
    half = (rotary_embedding_dim or size) // 2
    cos, sin = (
        b.unsqueeze(b.slice(b.op("index", table, positions) if positions else table, 2, 0, half), 1)
        for table in (cos, sin)
    )
    step, offset = (2, 1) if interleaved else (1, half)
    first, second = (b.slice(heads, 3, start, half, step) for start in (0, offset))
    turned = [
        b.sub(b.apply("mul", first, cos), b.apply("mul", second, sin)),
        b.apply("add", b.apply("mul", first, sin), b.apply("mul", second, cos)),
    ]
    if interleaved:
        pairs = b.cat([b.unsqueeze(part, 4) for part in turned], 4)
        turned = [b.reshape(pairs, (*heads.shape[:3], 2 * half))]
    y = b.cat([*turned, b.slice(heads, 3, 2 * half, size - 2 * half)], 3)
    return join_heads(b, y) if x.rank == 3 else y
