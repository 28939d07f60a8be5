"""Operators on each element. PyTorch's type promotion becomes explicit casts."""

import math
from typing import Any

from qfuse.frontends.torch.aten.ordering import nonzero_by_axis
from qfuse.frontends.torch.builder import Builder, Operand, floats, number, translates
from qfuse.frontends.torch.errors import need
from qfuse.ir import Value
from qfuse.ops.composites import xor

_SHORT_POWERS = (-4, -3, -2, -1, -0.5, 0.5, 1, 2, 3, 4)
_COMPARISONS = {
    "greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne",
}  # fmt: skip


def _common_dtype(*operands: Operand) -> str:
    """The dtype to compute in. Narrow integers are widened, and cast back afterwards."""
    kinds = {x.dtype if isinstance(x, Value) else type(x).__name__ for x in operands}
    if kinds & {"float32", "float"}:
        return "float32"
    return "bool" if kinds == {"bool"} else "int64"


def _wrapped(b: Builder, x: Operand, beside: Operand) -> Operand:
    """Beside a tensor of narrow integers, an integer scalar wraps to their type."""
    if not isinstance(beside, Value) or beside.dtype not in ("uint8", "int32"):
        return x
    yields = not isinstance(x, Value) or x.rank == 0 < beside.rank
    return b.cast(x, beside.dtype) if yields else x


def _alike(b: Builder, x: Operand, y: Operand, dtype: str) -> tuple[Value, Value]:
    if dtype == "int64":
        x, y = _wrapped(b, x, y), _wrapped(b, y, x)
    return b.cast(x, dtype), b.cast(y, dtype)


def _binary(b: Builder, op: str, x: Operand, y: Operand, **attrs: Any) -> Value:
    dtype = _common_dtype(x, y)
    operands = _alike(b, x, y, "int64" if dtype == "bool" else dtype)
    return b.cast(b.op(op, *operands, **attrs), b.dtype)


def _weighted(b: Builder, x: Operand, y: Operand, sign: int, alpha: Any) -> Value:
    if not isinstance(alpha, int | float):
        y, alpha = _binary(b, "mul", y, alpha), 1
    return _binary(b, "add", x, y, weights=(1, sign * alpha))


@translates("add")
def add(b: Builder, x: Operand, y: Operand, alpha: Any = 1) -> Value:
    return _weighted(b, x, y, 1, alpha)


@translates("sub subtract")
def sub(b: Builder, x: Operand, y: Operand, alpha: Any = 1) -> Value:
    return _weighted(b, x, y, -1, alpha)


@translates("rsub")
def rsub(b: Builder, x: Operand, y: Operand, alpha: Any = 1) -> Value:
    return _weighted(b, y, x, -1, alpha)


@translates("mul multiply")
def mul(b: Builder, x: Operand, y: Operand) -> Value:
    return _binary(b, "mul", x, y)


@translates("neg negative")
def neg(b: Builder, x: Operand) -> Value:
    return mul(b, x, -1)


@translates("div divide true_divide")
def div(b: Builder, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return b.op("div", b.cast(x, "float32"), b.cast(y, "float32"))
    if rounding_mode == "floor":
        return _binary(b, "floor_divide", x, y)
    if b.dtype == "float32":
        return b.op("trunc", div(b, x, y))
    return _binary(b, "floor_divide", sub(b, x, _binary(b, "fmod", x, y)), y)


@translates("floor_divide remainder fmod")
def division(b: Builder, x: Operand, y: Operand) -> Value:
    return _binary(b, b.name, x, y)


@translates("atan2 arctan2 hypot copysign")
def of_two_floats(b: Builder, x: Operand, y: Operand) -> Value:
    return b.op(b.name.replace("arc", "a"), b.cast(x, "float32"), b.cast(y, "float32"))


@translates("reciprocal")
def reciprocal(b: Builder, x: Operand) -> Value:
    return div(b, 1.0, x)


@translates("maximum minimum")
def extreme(b: Builder, x: Operand, y: Operand) -> Value:
    return _binary(b, "maximum" if "max" in b.name else "minimum", x, y)


@translates("square")
def square(b: Builder, x: Operand) -> Value:
    return mul(b, x, x)


@translates("fmax fmin")
def extreme_number(b: Builder, x: Value, y: Value) -> Value:
    return where(b, isnan(b, x), y, where(b, isnan(b, y), x, extreme(b, x, y)))


@translates("ldexp")
def ldexp(b: Builder, x: Value, exponent: Value) -> Value:
    return mul(b, x, b.op("exp2", b.cast(exponent, "float32")))


@translates("pow float_power")
def power(b: Builder, base: Operand, exponent: Operand) -> Value:
    """The commonest exponents become roots and products, which are faster and can be fused."""
    is_known = isinstance(exponent, Value) and exponent.rank == 0 and exponent.data is not None
    p = number(exponent, "exponent") if is_known else exponent
    x = b.cast(base, b.dtype)
    if not isinstance(p, int | float) or p not in _SHORT_POWERS or (p < 0 and not x.is_float):
        is_two = x.is_float and isinstance(base, int | float) and base == 2
        return b.op("exp2", b.cast(p, b.dtype)) if is_two else _binary(b, "pow", x, p)
    if p in (0.5, -0.5):
        return b.op("sqrt" if p > 0 else "rsqrt", x)
    product = x if abs(p) == 1 else mul(b, x, x)
    if abs(p) > 2:
        product = mul(b, product, x if abs(p) == 3 else product)
    return product if p > 0 else reciprocal(b, product)


@translates("cos erf exp hardsigmoid hardswish log mish rsqrt sigmoid silu sin sqrt tanh")
@translates("exp2 expm1 log1p log2 log10 tan sinh cosh asin acos atan asinh acosh atanh")
@translates("arcsin arccos arctan arcsinh arccosh arctanh")
@translates("special_expit special_erf special_exp2 special_expm1 special_log1p")
def function(b: Builder, x: Operand) -> Value:
    name = b.name.removeprefix("special_").replace("arc", "a").replace("expit", "sigmoid")
    return b.op(name, b.cast(x, b.dtype))


@translates("floor ceil trunc fix")
def rounded(b: Builder, x: Value) -> Value:
    return b.op(b.name.replace("fix", "trunc"), x) if x.is_float else x


@translates("round")
def nearest(b: Builder, x: Value, decimals: int = 0) -> Value:
    if not decimals:
        return rounded(b, x)
    floats(x)
    up, down = (mul, div) if decimals > 0 else (div, mul)
    scale = 10.0 ** abs(decimals)
    return down(b, b.op("round", up(b, x, scale)), scale)


@translates("frac")
def fraction(b: Builder, x: Value) -> Value:
    return sub(b, x, b.op("trunc", x))


@translates("abs absolute")
def absolute(b: Builder, x: Value) -> Value:
    if x.dtype == "uint8":
        return x
    return b.op("abs", x) if x.is_float else _binary(b, "maximum", x, neg(b, x))


@translates("sign sgn")
def sign(b: Builder, x: Value) -> Value:
    return b.cast(b.op("sign", b.cast(x, "float32")), b.dtype)


@translates("signbit")
def is_negative(b: Builder, x: Value) -> Value:
    return b.op(
        "lt", b.op("copysign", b.cast(1, "float32"), b.cast(x, "float32")), b.cast(0, "float32")
    )


@translates("gelu")
def gelu(b: Builder, x: Value, approximate: str = "none") -> Value:
    return b.op("gelu" if approximate == "none" else "gelu_tanh", x)


@translates("leaky_relu")
def leaky_relu(b: Builder, x: Value, slope: Any) -> Value:
    return b.op("leaky_relu", x, parameter=float(number(slope, "slope")))


@translates("prelu _prelu_kernel")
def prelu(b: Builder, x: Value, slopes: Value) -> Value:
    if slopes.data is not None and slopes.data.size == 1:
        return leaky_relu(b, x, slopes)
    if b.name == "prelu":
        slopes = b.reshape(slopes, (*slopes.shape, *[1] * (x.rank - 2)))
    return add(b, relu(b, x), mul(b, clamp(b, x, None, 0), slopes))


@translates("elu")
def elu(b: Builder, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    need(input_scale > 0, "its input scale is not positive")
    x = x if input_scale == 1 else mul(b, x, input_scale)
    y = b.op("elu", x, parameter=float(alpha * input_scale))
    return y if scale == input_scale else mul(b, y, scale / input_scale)


@translates("selu")
def selu(b: Builder, x: Value) -> Value:
    return elu(b, x, 1.6732632423543772, 1.0507009873554805, 1)


@translates("celu")
def celu(b: Builder, x: Value, alpha: float) -> Value:
    return elu(b, x, alpha, 1, 1 / alpha)


@translates("softplus")
def softplus(b: Builder, x: Value, beta: float, threshold: float) -> Value:
    scaled = x if beta == 1 else mul(b, x, beta)
    y = b.op("softplus", scaled)
    y = y if beta == 1 else div(b, y, beta)
    # From 15 on, softplus is the identity to within float32's precision.
    return y if threshold >= 15 else where(b, b.op("lt", b.cast(threshold, b.dtype), scaled), x, y)


@translates("log_sigmoid")
def log_sigmoid(b: Builder, x: Value) -> Value:
    return neg(b, b.op("softplus", neg(b, x)))


@translates("glu")
def glu(b: Builder, x: Value, dim: int) -> Value:
    axis = dim % x.rank
    half = b.shape[axis]
    return mul(b, b.slice(x, axis, 0, half), b.op("sigmoid", b.slice(x, axis, half, half)))


@translates("clamp clip hardtanh clamp_min")
def clamp(b: Builder, x: Value, low: Any = None, high: Any = None) -> Value:
    x = b.cast(x, b.dtype)
    bounds = (-math.inf if low is None else low, math.inf if high is None else high)
    if x.is_float and all(isinstance(n, int | float) for n in bounds) and bounds[0] <= bounds[1]:
        return b.op("clamp", x, clamp=(float(bounds[0]), float(bounds[1])))
    x = x if low is None else _binary(b, "maximum", x, low)
    return x if high is None else _binary(b, "minimum", x, high)


@translates("clamp_max")
def clamp_max(b: Builder, x: Value, high: Any) -> Value:
    return clamp(b, x, None, high)


@translates("relu")
def relu(b: Builder, x: Value) -> Value:
    return clamp(b, x, 0)


@translates("relu6")
def relu6(b: Builder, x: Value) -> Value:
    return clamp(b, x, 0, 6)


@translates("addcmul addcdiv")
def add_product(b: Builder, x: Value, first: Value, second: Value, value: Any = 1) -> Value:
    return add(b, x, (mul if b.name == "addcmul" else div)(b, first, second), value)


@translates("eq ne lt le gt ge")
@translates(" ".join(_COMPARISONS))
def compare(b: Builder, x: Operand, y: Operand) -> Value:
    op = _COMPARISONS.get(b.name, b.name)
    if op in ("gt", "ge"):
        op, x, y = op.replace("g", "l"), y, x
    return b.cast(b.op(op, *_alike(b, x, y, _common_dtype(x, y))), b.dtype)


@translates("isnan")
def isnan(b: Builder, x: Value) -> Value:
    return b.op("ne", x, x)


@translates("isinf")
def isinf(b: Builder, x: Value) -> Value:
    return b.op("eq", b.op("abs", b.cast(x, "float32")), b.cast(math.inf, "float32"))


@translates("logical_and logical_or logical_xor")
def logical(b: Builder, x: Value, y: Value) -> Value:
    op = b.name.removeprefix("logical_").replace("xor", "ne")
    return b.cast(b.op(op, b.cast(x, "bool"), b.cast(y, "bool")), b.dtype)


@translates("bitwise_and bitwise_or bitwise_xor __and__ __or__ __xor__")
def bitwise(b: Builder, x: Operand, y: Operand) -> Value:
    op, operands = (
        b.name.removeprefix("bitwise").strip("_"),
        (b.cast(x, b.dtype), b.cast(y, b.dtype)),
    )
    return xor(b, *operands) if op == "xor" else b.op(op, *operands)


@translates("bitwise_left_shift bitwise_right_shift __lshift__ __rshift__")
def shift(b: Builder, x: Operand, bits: Operand) -> Value:
    """In two halves, since 2 ** 63 is no int64. A negative count shifts everything out."""
    need(b.dtype != "float32", "it is native only for integers")
    y, bits = (b.cast(b.cast(operand, b.dtype), "int64") for operand in (x, bits))
    zero, two, width = (b.cast(n, "int64") for n in (0, 2, 64))
    bits = b.op("where", width, b.op("minimum", bits, width), b.op("lt", bits, zero))
    half = b.op("floor_divide", bits, two)
    op = "mul" if "left" in b.name or "lshift" in b.name else "floor_divide"
    for part in (half, b.op("add", bits, half, weights=(1, -1))):
        y = b.op(op, y, b.op("pow", two, part))
    return b.cast(y, b.dtype)


@translates("logical_not bitwise_not")
def invert(b: Builder, x: Value) -> Value:
    if b.name == "bitwise_not" and x.dtype != "bool":
        return sub(b, -1, x)
    return b.cast(b.op("eq", x, b.cast(0, x.dtype)), b.dtype)


@translates("where")
def where_or_nonzero(b: Builder, condition: Value, *choices: Operand) -> Value | list[Value]:
    return where(b, condition, *choices) if choices else nonzero_by_axis(b, condition)


def where(b: Builder, condition: Value, x: Operand, y: Operand) -> Value:
    return b.op("where", b.cast(x, b.dtype), b.cast(y, b.dtype), b.cast(condition, "bool"))


@translates("masked_fill")
def masked_fill(b: Builder, x: Value, mask: Value, value: Operand) -> Value:
    return where(b, mask, value, x)
