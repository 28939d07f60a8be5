"""Linear layers, and products of two activations."""

import math
from typing import Any

import numpy as np

from qfuse.ops.matrix import output_gain, product_scale
from qfuse.ops.registry import require
from qfuse.runtime.kernels import packing, products
from qfuse.runtime.planning.planner import Planner, check_size, plans, reals, tensor
from qfuse.runtime.planning.tasks import pieces
from qfuse.runtime.planning.views import View, constant_view, dense, row_major


@plans("linear")
def linear(p: Planner, x: View, weight: View, bias: Any, residual: Any, *rest: Any) -> View:
    _, row_scale, row_zero_point = rest
    packed = p.cached("gemm", lambda: products.pack_rows(p, products.weight_of(p, x), 1))
    y, (columns, depth) = p.output(), weight.shape
    finish = products.epilogue(p, packed, y, residual, row_major(len(x.shape)))
    if row_scale is not None:
        require(x.dtype == "uint8" and row_zero_point.dtype == "int32", "its rows are not codes")
        finish |= {"row_scales": p.floats(row_scale), "row_zero_points": p.dense(row_zero_point)}
    rows = x.elements // depth
    window = products.pointwise(rows, depth)
    products.gemm(p, tensor(*p.rows(x)), packed, finish, window, (1, rows, columns), direct=True)
    return y


def _pack_second(p: Planner, b: View, matrices: int) -> View:
    shape = depth, columns = b.shape[-2:]
    stack = b.reshape((matrices, *shape)) or p.dense(b).reshape((matrices, *shape))
    assert stack is not None
    tasks = matrices * pieces(columns, p.isa.panel)
    words = depth if b.quant is None else pieces(depth, 2)
    packed = dense("int32", (tasks * words * p.isa.panel,), (0,))
    fields = {
        "x": reals(stack, stack.strides[1]),
        "packed": packed,
        "depth": depth,
        "columns": columns,
        "column_stride": stack.strides[2],
        "matrix_stride": stack.strides[0],
    }
    p.emit("pack", tasks, fields)
    return packed


@plans("matmul")
def matmul(p: Planner, a: View, b: View) -> View:
    y, batch = p.output(), p.shapes[0][:-2]
    matrices, (rows, depth), columns = math.prod(batch), a.shape[-2:], b.shape[-1]
    require(a.dtype == b.dtype, "only one factor is quantized")
    require(a.quant is None or depth * 255 * 255 < 2**31, "its sums could overflow: keep it float")
    check_size(32 * columns)
    gain = output_gain(p.node.output, None)
    terms = (0, product_scale(p.node, p.attrs["factor"]), 0, 1 if gain is None else gain)
    channels = [np.full(columns, term, np.float32) for term in terms]
    packed = products.Packed(
        _pack_second(p, b.expand((*batch, depth, columns)), matrices),
        constant_view(packing.channel_panels(channels, 1, p.isa.panel)),
        "real" if a.quant is None else "wide",
    )
    a, pitch = p.rows(a.expand((*batch, rows, depth)))
    products.gemm(
        p,
        reals(a, pitch),
        packed,
        products.epilogue(p, packed, y, None, row_major(len(y.shape))),
        products.pointwise(rows, depth),
        (matrices, rows, columns),
        direct=True,
        group_inputs=rows * pitch,
        group_rows=rows,
    )
    return y
