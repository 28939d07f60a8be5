"""Operators on each element."""

import math
from typing import Any

import numpy as np

from qfuse.frontends.onnx.builder import Builder, translates
from qfuse.frontends.onnx.tensors import HELD_AS, NARROW, type_name
from qfuse.ir import Value
from qfuse.ops import composites
from qfuse.ops.graph_builder import Operand, need
from qfuse.passes.kinds import scalar

_BINARY = {
    "Add": "add", "Mul": "mul", "And": "and", "Or": "or", "BitwiseAnd": "and", "BitwiseOr": "or",
    "Equal": "eq", "Less": "lt", "LessOrEqual": "le",
}  # fmt: skip


def wrapped(b: Builder, x: Value, kind: str) -> Value:
    """Integers as a narrow type holds them."""
    low, high = NARROW[kind]
    return b.apply("add", b.apply("remainder", b.sub(x, low), high - low + 1), low)


@translates("Identity", moves=True)
def identity(b: Builder, x: Any) -> Any:
    return x


@translates("Dropout")
def dropout(
    b: Builder, x: Value, ratio: Any = 0.5, training_mode: Any = False, *, seed: int = 0
) -> Any:
    training = b.array(training_mode, "mode").any()
    need(not (training and b.array(ratio, "ratio").any()), "it drops elements at random")
    return x, b.full(x.shape, True, "bool")


@translates("Cast")
def cast(b: Builder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _converted(b, x, type_name(to))


@translates("CastLike")
def cast_like(
    b: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = ""
) -> Value:
    return _converted(b, x, b.type_of(like))


def _converted(b: Builder, x: Value, kind: str) -> Value:
    if kind == b.type_of(x):
        return x
    if kind in NARROW:
        need(kind[-1] not in "24", f"it converts to {kind}")
        return b.typed(wrapped(b, b.cast(x, "int32"), kind), kind)
    # Even where both are held as int32, the result must be a value of its own type.
    same = x in b.types and HELD_AS[kind] == x.dtype
    return b.op("cast", x, dtype=x.dtype) if same else b.cast(x, HELD_AS[kind])


@translates(" ".join(_BINARY))
def binary(b: Builder, x: Value, y: Value) -> Value:
    return b.apply(_BINARY[b.kind], x, y)


@translates("Greater GreaterOrEqual")
def greater(b: Builder, x: Value, y: Value) -> Value:
    return b.apply("lt" if b.kind == "Greater" else "le", y, x)


@translates("Sub")
def sub(b: Builder, x: Value, y: Value) -> Value:
    return b.sub(x, y)


@translates("Neg")
def neg(b: Builder, x: Value) -> Value:
    return b.apply("mul", x, -1)


@translates("Div")
def div(b: Builder, x: Value, y: Value) -> Value:
    """Integers round toward zero."""
    if x.is_float:
        return b.apply("div", x, y)
    return b.apply("floor_divide", x if x.dtype == "uint8" else b.sub(x, _rest(b, x, y)), y)


def _rest(b: Builder, x: Value, y: Value) -> Value:
    """The remainder of integers with the dividend's sign."""
    rest = b.apply("remainder", x, y)
    opposed = b.apply("ne", b.apply("lt", x, 0), b.apply("lt", y, 0))
    if scalar(opposed) is False:
        return rest
    return b.where(b.apply("and", opposed, b.apply("ne", rest, 0)), b.sub(rest, y), rest)


@translates("Mod")
def mod(b: Builder, x: Value, y: Value, *, fmod: int = 0) -> Value:
    if not x.is_float:
        return _rest(b, x, y) if fmod else b.apply("remainder", x, y)
    rest = b.apply("fmod", x, y)
    if fmod:
        return rest
    opposed = b.apply("ne", b.apply("lt", rest, 0), b.apply("lt", y, 0))
    return b.where(b.apply("and", opposed, b.apply("ne", rest, 0)), b.apply("add", rest, y), rest)


@translates("Reciprocal")
def reciprocal(b: Builder, x: Value) -> Value:
    return b.apply("div", 1, x)


@translates("Sum Max Min")
def variadic(b: Builder, *operands: Value) -> Value:
    return b.total({"Sum": "add", "Max": "maximum", "Min": "minimum"}[b.kind], operands)


@translates("Mean")
def mean(b: Builder, *operands: Value) -> Value:
    return b.apply("div", b.total("add", operands), len(operands))


@translates("Pow")
def power(b: Builder, x: Value, exponent: Value) -> Value:
    p = scalar(exponent) if exponent.rank <= x.rank else None
    if x.is_float and p in (0.5, -0.5):
        return b.op("sqrt" if p > 0 else "rsqrt", x)
    if p in (1, 2, 3, 4) or (x.is_float and p in (-1, -2)):
        product = b.total("mul", [x] * abs(int(p)))
        return product if p > 0 else reciprocal(b, product)
    dtype = "float32" if x.is_float or exponent.is_float else "int64"
    return b.cast(b.apply("pow", b.cast(x, dtype), b.cast(exponent, dtype)), x.dtype)


@translates("Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Mish")
@translates("Round Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh HardSwish")
def function(b: Builder, x: Value) -> Value:
    return b.cast(b.op(b.kind.lower(), b.cast(x, "float32")), x.dtype)


@translates("Abs")
def absolute(b: Builder, x: Value) -> Value:
    if x.dtype == "uint8":
        return x
    return b.op("abs", x) if x.is_float else b.apply("maximum", x, neg(b, x))


@translates("Clip")
def clip(b: Builder, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    bounds: list[Any] = [
        default if bound is None else scalar(bound) if isinstance(bound, Value) else bound
        for bound, default in ((low, -math.inf), (high, math.inf))
    ]
    if x.is_float and None not in bounds and bounds[0] <= bounds[1]:
        return b.op("clamp", x, clamp=tuple(map(float, bounds)))
    x = x if low is None else b.apply("maximum", x, low)
    return x if high is None else b.apply("minimum", x, high)


@translates("Relu")
def relu(b: Builder, x: Value) -> Value:
    return clip(b, x, 0)


@translates("LeakyRelu")
def leaky_relu(b: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return b.op("leaky_relu", x, parameter=alpha)


@translates("PRelu")
def prelu(b: Builder, x: Value, slopes: Value) -> Value:
    if x.is_float and (slope := scalar(slopes)) is not None:
        return leaky_relu(b, x, alpha=slope)
    if x.is_float:
        return b.apply("prelu", x, slopes)
    return b.apply("add", relu(b, x), b.apply("mul", clip(b, x, None, 0), slopes))


@translates("Elu")
def elu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.op("elu", x, parameter=alpha)


@translates("Selu")
def selu(b: Builder, x: Value, *, alpha: float = 1.67326324, gamma: float = 1.05070099) -> Value:
    return b.mul(elu(b, x, alpha=alpha), gamma)


@translates("Celu")
def celu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    need(alpha > 0, "its alpha is not positive")
    return elu(b, x) if alpha == 1 else b.mul(elu(b, b.mul(x, 1 / alpha)), alpha)


@translates("HardSigmoid")
def hard_sigmoid(b: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    """The graph's own has the slope 1/6. Other slopes fold into the layer before."""
    if beta != 0.5:
        return clip(b, b.add(b.mul(x, alpha), beta), 0, 1)
    return b.op(
        "hardsigmoid", x if math.isclose(alpha, 1 / 6, rel_tol=1e-5) else b.mul(x, 6 * alpha)
    )


@translates("Gelu")
@translates("Gelu", domain="com.microsoft")
def gelu(b: Builder, x: Value, *, approximate: str = "none") -> Value:
    return b.op({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x)


@translates("Swish")
def swish(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.op("silu", x, parameter=alpha)


@translates("Softsign")
def softsign(b: Builder, x: Value) -> Value:
    return b.apply("div", x, b.add(b.op("abs", x), 1))


@translates("ThresholdedRelu")
def thresholded_relu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.where(b.apply("lt", alpha, x), x, 0)


@translates("Shrink")
def shrink(b: Builder, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    real = b.cast(x, "float32")
    upper = b.where(b.apply("lt", lambd, real), b.sub(real, bias), 0)
    return b.cast(b.where(b.apply("lt", real, -lambd), b.add(real, bias), upper), x.dtype)


@translates("Where")
def where(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    return b.where(condition, x, y)


@translates("Not")
def logical_not(b: Builder, x: Value) -> Value:
    return b.apply("eq", x, False)


@translates("Xor BitwiseXor")
def xor(b: Builder, x: Value, y: Value) -> Value:
    return composites.xor(b, x, y)


@translates("BitwiseNot")
def bitwise_not(b: Builder, x: Value) -> Value:
    return b.sub(255 if x.dtype == "uint8" else -1, x)


@translates("IsNaN")
def is_nan(b: Builder, x: Value) -> Value:
    return b.op("ne", x, x)


@translates("IsInf")
def is_inf(b: Builder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    signs = ((-np.inf, detect_negative), (np.inf, detect_positive))
    found = [b.apply("eq", x, infinity) for infinity, detects in signs if detects]
    return b.total("or", found) if found else b.full(x.shape, False, "bool")


@translates("BitShift")
def bit_shift(b: Builder, x: Value, amounts: Value, *, direction: str) -> Value:
    """By any amount outside the type's width, only the sign is left."""
    bits, wide, amounts = np.iinfo(b.type_of(x)).bits, b.cast(x, "int64"), b.cast(amounts, "int64")
    inside = b.apply("and", b.apply("le", 0, amounts), b.apply("lt", amounts, bits))
    # In two halves, since 2**63 is no int64.
    whole = b.where(inside, amounts, 64)
    half = b.apply("floor_divide", whole, 2)
    for part in (half, b.sub(whole, half)):
        factor = b.op("index", b.tensor(2 ** np.arange(33, dtype=np.int64)), part)
        wide = b.apply("mul" if direction == "LEFT" else "floor_divide", wide, factor)
    return b.cast(wide, x.dtype)
