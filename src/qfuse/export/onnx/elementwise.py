"""Operators on each element, and those between floats and codes."""

import numpy as np

from qfuse import ops
from qfuse.export.onnx import epilogue
from qfuse.export.onnx.registry import translates
from qfuse.export.onnx.scope import Scope, Tensor
from qfuse.ir import Node, QuantParams
from qfuse.ir.quant import TOKEN_TYPE
from qfuse.ops.codes import real, store
from qfuse.ops.quantization import SMALLEST_ROW_SCALE, rotate

_ARITHMETIC = {"mul": "Mul", "div": "Div", "maximum": "Max", "minimum": "Min"}
# The codes of `quantize_rows` as such: each row's own scale is applied apart.
ROW_CODES = QuantParams(1, 0)


def widened(x: Tensor) -> Tensor:
    """Runtimes have few kernels for bool and uint8. Results are cast back when they are stored."""
    return x.cast("int32") if x.dtype in ("bool", "uint8") else x


@translates("quantize", "dequantize", "requantize", "cast", "observe")
def convert(scope: Scope, node: Node, x: Tensor) -> Tensor:
    return x


@translates("add")
def add(scope: Scope, node: Node, a: Tensor, b: Tensor) -> Tensor:
    first, second = node.attrs["weights"]
    a, b = widened(a) * first, widened(b)
    return epilogue.finish(scope, node, a - b if second == -1 else a + b * second)


@translates(*_ARITHMETIC)
def arithmetic(scope: Scope, node: Node, a: Tensor, b: Tensor) -> Tensor:
    return epilogue.finish(scope, node, widened(a).combine(_ARITHMETIC[node.op], widened(b)))


@translates("eq", "ne", "lt", "le")
def compare(scope: Scope, node: Node, a: Tensor, b: Tensor) -> Tensor:
    return widened(a).compare(node.op, widened(b))


@translates("and", "or")
def logic(scope: Scope, node: Node, a: Tensor, b: Tensor) -> Tensor:
    return a.combine(("" if a.dtype == "bool" else "Bitwise") + node.op.title(), b)


@translates("where")
def where(scope: Scope, node: Node, a: Tensor, b: Tensor, condition: Tensor) -> Tensor:
    return widened(a).where(condition, widened(b))


@translates("prelu")
def prelu(scope: Scope, node: Node, x: Tensor, slope: Tensor) -> Tensor:
    # ONNX's own does not broadcast its input.
    return epilogue.finish(scope, node, x.combine("Max", 0) + x.combine("Min", 0) * slope)


@translates("clamp")
def clamp(scope: Scope, node: Node, x: Tensor) -> Tensor:
    return epilogue.finish(scope, node, x)


@translates(*epilogue.FUNCTIONS)
def function(scope: Scope, node: Node, x: Tensor) -> Tensor:
    return epilogue.FUNCTIONS[node.op](x, float(node.attrs["parameter"]))


@translates("batch_norm")
def batch_norm(scope: Scope, node: Node, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    trailing = range(1, node.output.rank - node.attrs["axis"])
    return epilogue.finish(scope, node, x * scale.unsqueeze(*trailing) + shift.unsqueeze(*trailing))


@translates("lookup", operands=False)
def lookup(scope: Scope, node: Node) -> Tensor:
    """A table of one known function becomes that function, for which runtimes have kernels."""
    x, table = node.operands
    assert table.data is not None
    inputs = real(x, np.arange(len(table.data), dtype=x.dtype))
    with np.errstate(all="ignore"):
        for name, write in epilogue.FUNCTIONS.items():
            known = ops.FUNCTIONS[name]
            if np.array_equal(store(node.output, known(inputs, np.float32(1))), table.data):
                return write(scope.real(x), 1.0)
    return scope.emit("Gather", real(node.output, table.data), scope.stored(x).cast("int32"))


@translates("quantize_rows")
def quantize_rows(
    scope: Scope, node: Node, x: Tensor, gain: Tensor | None, shift: Tensor | None
) -> list[Tensor]:
    """ONNX has no scale per row, so each row is stretched over 0 to 255 and rounded at scale 1."""
    x = x if gain is None else x * gain
    x = x if shift is None else x + shift
    if (block := node.attrs["rotation"]) > 1:
        hadamard = rotate(np.eye(block, dtype=np.float32), block)
        blocks = x.apply("Reshape", np.array([-1, block], np.int64)) @ hadamard
        x = blocks.apply("Reshape", x.apply("Shape", dtype="int64"), allowzero=1)
    low = x.reduce("ReduceMin", [-1]).combine("Min", 0)
    high = x.reduce("ReduceMax", [-1]).combine("Max", 0)
    scale = ((high - low) / TOKEN_TYPE.steps).combine("Max", SMALLEST_ROW_SCALE)
    inverse = x.like(1) / scale
    zero_point = (low * inverse).apply("Neg").apply("Round")
    stretched = x * inverse.unsqueeze(-1) + zero_point.unsqueeze(-1)
    return [scope.quantize(stretched, ROW_CODES), scale, zero_point]


@translates("dequantize_rows")
def dequantize_rows(scope: Scope, node: Node, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    centred = scope.dequantize(x, ROW_CODES) - zero.cast("float32").unsqueeze(-1)
    return centred * scale.unsqueeze(-1)
