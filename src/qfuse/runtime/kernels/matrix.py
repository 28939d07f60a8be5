"""Linear layers, and products of two activations."""

from typing import Any

import numpy as np

from qfuse.ir import Dim
from qfuse.ir.assumptions import at_least
from qfuse.ir.sizes import ceil_div, count
from qfuse.ops.matrix import output_gain, product_scale
from qfuse.ops.registry import require
from qfuse.runtime.kernels import gemm, packing
from qfuse.runtime.kernels.overlays import overlay
from qfuse.runtime.planning.planner import Planner, plans, reals, tensor
from qfuse.runtime.planning.views import View, constant_view, dense, row_major


@plans("linear")
def linear(p: Planner, x: View, weight: View, bias: Any, residual: Any, *rest: Any) -> View:
    _, row_scale, row_zero_point, slope = rest
    packed = p.cached(
        "gemm", lambda: gemm.pack_rows(p, gemm.weight_of(p, x), 1, small_tokens=_suits_spans(p))
    )
    p.release("weight", packed.unpack)
    over = overlay(p) if packed.limits is None else None
    y, (columns, k) = over.y if over else p.output(), weight.shape
    finish = gemm.epilogue(p, packed, y, residual, row_major(len(x.shape)))
    finish["slopes"] = p.floats(slope)
    if row_scale is not None:
        require(x.dtype == "uint8" and row_zero_point.dtype == "int32", "its rows are not codes")
        finish |= {"row_scales": p.floats(row_scale), "row_zero_points": p.dense(row_zero_point)}
    rows = count(x.shape[:-1])
    window = gemm.pointwise(rows, k)
    shape, chosen = (1, rows, columns), over and over.rows
    gemm.multiply(p, tensor(*p.rows(x)), packed, finish, window, shape, direct=True, chosen=chosen)
    return y


def _suits_spans(p: Planner) -> bool:
    """Whether the layer reads many plain results of a GELU, and has no rows to skip."""
    quantizer = p.node["x"].producer
    if quantizer is None or quantizer.op != "quantize_rows" or gemm.may_skip_rows(p):
        return False
    source, (columns, terms) = quantizer["x"].producer, p.node["weight"].shape
    plain = quantizer.operand("shift") is None and quantizer.attrs["rotation"] == 1
    gelu = source is not None and "gelu" in str(source.attrs.get("activation"))
    return plain and gelu and at_least(terms, 1024) and at_least(columns, 64)


def _pack_second(p: Planner, b: View, matrices: Dim) -> View:
    shape = k, columns = b.shape[-2:]
    stack = b.reshape((matrices, *shape)) or p.dense(b).reshape((matrices, *shape))
    assert stack is not None
    panels = matrices * ceil_div(columns, p.isa.panel)
    words = k if b.quant is None else ceil_div(k, 2)
    packed = dense("int32", (panels * words * p.isa.panel,), (0,))
    fields = {
        "x": reals(stack, stack.strides[1]),
        "packed": packed,
        "matrices": matrices,
        "k": k,
        "columns": columns,
        "column_stride": stack.strides[2],
        "matrix_stride": stack.strides[0],
    }
    p.emit("pack", fields)
    return packed


@plans("matmul")
def matmul(p: Planner, a: View, b: View) -> View:
    y, batch = p.output(), p.shapes[0][:-2]
    matrices, (rows, k), columns = count(batch), a.shape[-2:], b.shape[-1]
    require(a.dtype == b.dtype, "only one factor is quantized")
    require(a.dtype != "uint16", "its factors have more than 8 bits")
    require(
        a.quant is None or at_least(2**31 // 255**2, k), "its sums could overflow: keep it float"
    )
    gain = output_gain(p.node.output, None)
    terms = (0, product_scale(p.node, p.attrs["factor"]), 0, 1 if gain is None else gain)
    channels = [np.full(p.isa.panel, term, np.float32) for term in terms]
    packed = gemm.Packed(
        _pack_second(p, b.expand((*batch, k, columns)), matrices),
        constant_view(packing.channel_panels(channels, 1, p.isa.panel)),
        "F32" if a.quant is None else "S16",
    )
    a, pitch = p.rows(a.expand((*batch, rows, k)))
    gemm.multiply(
        p,
        reals(a, pitch),
        packed,
        gemm.epilogue(p, packed, y, None, row_major(len(y.shape))),
        gemm.pointwise(rows, k),
        (matrices, rows, columns),
        direct=True,
        group_inputs=rows * pitch,
        group_rows=rows,
    )
    return y
