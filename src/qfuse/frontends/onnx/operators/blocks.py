"""ONNX Runtime's weights of 2 to 8 bits, with a scale and a zero point for each block.

They become the floats that they stand for, which qfuse then rounds in its own way.
"""

import functools

import numpy as np

from qfuse.frontends.onnx.builder import Builder, translates
from qfuse.frontends.onnx.operators import indexing, matrix
from qfuse.ir import Array, Value, constant
from qfuse.ops.graph_builder import data, need
from qfuse.ops.registry import require

translates_fused = functools.partial(translates, domain="com.microsoft")


def _unpacked(packed: Array, bits: int) -> Array:
    """The codes in the bytes of the last axis, the lowest bits first."""
    codes = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return np.asarray(codes.reshape(*packed.shape[:-1], -1))


def _floats(codes: Array, scales: Array, zeros: Array, block: int) -> Array:
    """The blocks lie along the last axis."""
    blocks = np.arange(codes.shape[-1]) // block
    fitting = (*codes.shape[:-1], blocks[-1] + 1)
    zeros = zeros[..., : fitting[-1]]
    require(scales.shape == zeros.shape == fitting, "its scales or zero points do not fit")
    return np.asarray((codes.astype(np.float32) - zeros[..., blocks]) * scales[..., blocks], "f4")


@translates_fused("MatMulNBits")
def matmul_n_bits(
    b: Builder,
    x: Value,
    weight: Value,
    scale: Value,
    zero_point: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    need(bits in (2, 4, 8), f"its weights have {bits} bits")
    need(groups is None, "its blocks are reordered by g_idx")
    given = [data(value, "weight") for value in (weight, scale, zero_point) if value is not None]
    whole = min(N, K, block_size) > 0 and not any(array.size % N for array in given)
    require(whole and weight.dtype == "uint8", "its weight does not fit its sizes")
    packed, scales, *rest = (array.reshape(N, -1) for array in given)
    zeros = rest[0] if rest else np.full_like(scales, 2 ** (bits - 1))
    zeros = _unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros
    floats = _floats(_unpacked(packed, bits)[:, :K], scales, zeros, block_size)
    y = matrix.matmul(b, x, constant(floats.T, name=weight.name))
    return b.add(y, bias) if bias else y


@translates_fused("GatherBlockQuantized")
def gather_blocks(
    b: Builder,
    table: Value,
    indices: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    need(bits in (2, 4, 8), f"its weights have {bits} bits")
    need(quantize_axis in (-1, table.rank - 1), "its blocks do not lie along the last axis")
    codes, scales = data(table, "table"), data(scale, "scale")
    require(codes.size and block_size > 0, "its table or its blocks are empty")
    zeros = data(zero_point, "zero point") if zero_point else np.zeros_like(scales)
    if codes.dtype == np.uint8:
        codes = _unpacked(codes, bits)
        zeros = _unpacked(zeros, bits) if zero_point else zeros + 2 ** (bits - 1)
    floats = constant(_floats(codes, scales, zeros, block_size), name=table.name)
    return indexing.gather(b, floats, indices, axis=gather_axis)
