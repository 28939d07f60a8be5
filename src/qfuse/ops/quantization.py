"""Operators between floats and codes."""

from typing import Any, NamedTuple

import numpy as np

from qfuse.ir import Array, Axes, Kind, Node, Shape, Value
from qfuse.ir.operator import Attribute
from qfuse.ir.quant import TOKEN_TYPE
from qfuse.ops.codes import real, round_to_codes, store
from qfuse.ops.registry import (
    Attrs,
    Scales,
    agree,
    declare,
    operator,
    require,
    require_shape,
    same_shape,
)

ROW_DTYPES = (TOKEN_TYPE.dtype, "float32", "int32")
SMALLEST_ROW_SCALE = np.float32(1e-30)
LARGEST_ROW_VALUE = np.float32(1e30)  # A finite range lets infinities saturate.
# The sizes of the blocks that a row can be rotated in.
ROTATIONS = (16, 32, 64)
ROTATION = {"rotation": Attribute(lambda item: type(item) is int and item in (1, *ROTATIONS))(1)}


class TokenCodes(NamedTuple):
    """A tensor of `TOKEN_TYPE`. Its scales are computed at run time, so they are values too."""

    codes: Value
    scale: Value
    zero_point: Value


def token_codes(node: Node) -> TokenCodes | None:
    """The per-token tensor that a node reads as its `x`, if it reads one."""
    scale, zero_point = node.operand("row_scale"), node.operand("row_zero_point")
    return TokenCodes(node["x"], scale, zero_point) if scale and zero_point else None


def _convert(node: Node, attrs: Attrs, x: Array) -> Array:
    return store(node.output, real(node["x"], x))


_CONVERTS: dict[str, Any] = {"kind": Kind.CONVERSION, "scales": Scales.NONE, "exact": True}


def _conversion(name: str, x: str, summary: str, *, reads: bool, writes: bool) -> None:
    """`reads` and `writes` say which ends are codes."""

    def check(node: Node) -> None:
        require((node["x"].quant is not None) == reads, "its input is wrong")
        require((node.output.quant is not None) == writes, "its output is wrong")

    declare(name, x, summary, same_shape, _convert, axes=Axes.KEPT, check=check, **_CONVERTS)


_conversion("quantize", "x", "Floats to the output's codes.", reads=False, writes=True)
_conversion(
    "dequantize", "x:codes|weight", "Codes, or a weight's, to floats.", reads=True, writes=False
)
_conversion("requantize", "x:codes", "Codes to those of another scale.", reads=True, writes=True)


def _has_no_static_scale(node: Node) -> None:
    require(node.output.quant is None, "its output cannot have a static scale")


def row_shapes(attrs: Attrs, x: Shape, gain: Shape | None, shift: Shape | None) -> list[Shape]:
    require(x, "a scalar has no rows")
    require_shape(gain, x[-1:], "the gain")
    require_shape(shift, x[-1:], "the shift")
    require(agree(x[-1] % attrs.get("rotation", 1), 0), "the rotation's blocks do not fill a row")
    return [x, x[:-1], x[:-1]]


def rotate(x: Array, block: int) -> Array:
    """Multiplies each `block` elements of the last axis by Sylvester's Hadamard matrix.

    That spreads an outlier over its block. To do it twice multiplies by `block`.
    """
    for level in range(block.bit_length() - 1):
        pairs = x.reshape(-1, 2, 1 << level)
        x = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], 1).reshape(x.shape)
    return x


@operator(
    "quantize_rows",
    "x gain? shift?",
    row_shapes,
    attrs=ROTATION,
    axes=Axes.OTHER,
    dtypes=ROW_DTYPES,
    check=_has_no_static_scale,
    **_CONVERTS,
)
def quantize_rows(
    node: Node, attrs: Attrs, x: Array, gain: Array | None, shift: Array | None
) -> list[Array]:
    """Quantizes each row of `x * gain + shift`, rotated in blocks: codes, scales, zero points."""
    x = x if gain is None else x * gain
    x = x if shift is None else x + shift
    x = rotate(x, attrs.get("rotation", 1))
    low = np.maximum(x.min(-1, initial=0), -LARGEST_ROW_VALUE)
    high = np.minimum(x.max(-1, initial=0), LARGEST_ROW_VALUE)
    scale = np.asarray(np.maximum((high - low) / np.float32(TOKEN_TYPE.steps), SMALLEST_ROW_SCALE))
    inverse = np.float32(1) / scale
    zero_point = round_to_codes(-low * inverse, 0, TOKEN_TYPE).astype(np.int32)
    codes = round_to_codes(x * inverse[..., None], zero_point[..., None], TOKEN_TYPE)
    return [codes, scale, zero_point]


def _dequantize_rows_shape(attrs: Attrs, x: Shape, scale: Shape, zero_point: Shape) -> Shape:
    require(x, "a scalar has no rows")
    require_shape(scale, x[:-1], "the scale")
    require_shape(zero_point, x[:-1], "the zero point")
    return x


@operator(
    "dequantize_rows",
    "x:uint8 row_scale row_zero_point:int32",
    _dequantize_rows_shape,
    axes=Axes.KEPT,
    dtypes=("float32",),
    check=_has_no_static_scale,
    **_CONVERTS,
)
def dequantize_rows(node: Node, attrs: Attrs, x: Array, scale: Array, zero_point: Array) -> Array:
    """The floats that the outputs of `quantize_rows` stand for."""
    return np.asarray((x - zero_point[..., None]).astype(np.float32) * scale[..., None])
