"""Operators between floats and codes."""

import numpy as np

from qfuse.ir import Array, Node, Shape
from qfuse.ops.codes import real, round_to_codes, store
from qfuse.ops.registry import Attrs, declare, operator, require, require_shape, same_shape

ROW_DTYPES = ("uint8", "float32", "int32")
SMALLEST_ROW_SCALE = np.float32(1e-30)
LARGEST_ROW_VALUE = np.float32(1e30)  # A finite range lets infinities saturate.


def _convert(node: Node, attrs: Attrs, x: Array) -> Array:
    return store(node.output, real(node.inputs[0], x))


declare("quantize", "x", "Floats to the output's codes.", same_shape, _convert)
declare("dequantize", "x", "Codes, or a weight's, to floats.", same_shape, _convert, codes="x")
declare("requantize", "x", "Codes to those of another scale.", same_shape, _convert, codes="x")


def row_shapes(attrs: Attrs, x: Shape, gain: Shape | None, shift: Shape | None) -> list[Shape]:
    require(x, "a scalar has no rows")
    require_shape(gain, x[-1:], "the gain")
    require_shape(shift, x[-1:], "the shift")
    return [x, x[:-1], x[:-1]]


@operator("quantize_rows", "x gain? shift?", row_shapes, dtypes=ROW_DTYPES)
def quantize_rows(
    node: Node, attrs: Attrs, x: Array, gain: Array | None, shift: Array | None
) -> list[Array]:
    """Quantizes each row of `x * gain + shift` by its own range: codes, scales, zero points."""
    x = x if gain is None else x * gain
    x = x if shift is None else x + shift
    low = np.maximum(x.min(-1, initial=0), -LARGEST_ROW_VALUE)
    high = np.minimum(x.max(-1, initial=0), LARGEST_ROW_VALUE)
    scale = np.asarray(np.maximum((high - low) / np.float32(255), SMALLEST_ROW_SCALE))
    inverse = np.float32(1) / scale
    zero_point = round_to_codes(-low * inverse, 0).astype(np.int32)
    return [round_to_codes(x * inverse[..., None], zero_point[..., None]), scale, zero_point]


def _dequantize_rows_shape(attrs: Attrs, x: Shape, scale: Shape, zero_point: Shape) -> Shape:
    require(x, "a scalar has no rows")
    require_shape(scale, x[:-1], "the scale")
    require_shape(zero_point, x[:-1], "the zero point")
    return x


@operator("dequantize_rows", "x scale zero_point", _dequantize_rows_shape, dtypes=("float32",))
def dequantize_rows(node: Node, attrs: Attrs, x: Array, scale: Array, zero_point: Array) -> Array:
    """The floats that the outputs of `quantize_rows` stand for."""
    return np.asarray((x - zero_point[..., None]).astype(np.float32) * scale[..., None])
