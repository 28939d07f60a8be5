"""Operators on each element. PyTorch's type promotion becomes explicit casts."""

import math
from typing import Any

from qfuse.frontends.torch.builder import Builder, Operand, floats, number, translates
from qfuse.frontends.torch.errors import need
from qfuse.ir import Value

_FUNCTION_ALIASES = {"special_expit": "sigmoid", "special_erf": "erf"}
_COMPARISONS = {
    "greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne",
}  # fmt: skip


def _common_dtype(*operands: Operand) -> str:
    """The dtype to compute in. Narrow integers are widened, and cast back afterwards."""
    kinds = {x.dtype if isinstance(x, Value) else type(x).__name__ for x in operands}
    need(not any("complex" in kind for kind in kinds), "no native operator computes on complex")
    if kinds & {"float32", "float"}:
        return "float32"
    return "bool" if kinds == {"bool"} else "int64"


def _binary(b: Builder, op: str, x: Operand, y: Operand, **attrs: Any) -> Value:
    dtype = _common_dtype(x, y)
    dtype = "int64" if dtype == "bool" else dtype
    return b.cast(b.op(op, b.cast(x, dtype), b.cast(y, dtype), **attrs), b.dtype)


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
        need("complex" not in b.dtype, "no native operator computes on complex")
        return b.op("div", b.cast(x, "float32"), b.cast(y, "float32"))
    need(rounding_mode == "floor", "no native division rounds toward zero")
    return _of_integers(b, "floor_divide", x, y)


@translates("floor_divide remainder")
def integer_division(b: Builder, x: Operand, y: Operand) -> Value:
    return _of_integers(b, b.name, x, y)


def _of_integers(b: Builder, op: str, x: Operand, y: Operand) -> Value:
    need(_common_dtype(x, y) != "float32", "it is native only for integers")
    return _binary(b, op, x, y)


@translates("reciprocal")
def reciprocal(b: Builder, x: Operand) -> Value:
    return div(b, 1.0, x)


@translates("maximum minimum")
def extreme(b: Builder, x: Operand, y: Operand) -> Value:
    return _binary(b, "maximum" if "max" in b.name else "minimum", x, y)


@translates("square")
def square(b: Builder, x: Operand) -> Value:
    return mul(b, x, x)


@translates("pow")
def power(b: Builder, base: Operand, exponent: Operand) -> Value:
    if isinstance(base, int | float):
        need(base > 0 and b.dtype == "float32", "its base is not a positive float")
        return b.op("exp", mul(b, exponent, math.log(base)))
    need(not isinstance(exponent, Value) or exponent.rank == 0, "its exponent is a tensor")
    p, x = number(exponent, "exponent"), b.cast(base, b.dtype)
    if p in (0.5, -0.5):
        return b.op("sqrt" if p > 0 else "rsqrt", x)
    need(abs(p) in (1, 2, 3, 4), f"there is no native power of {p}")
    product = x if abs(p) == 1 else mul(b, x, x)
    if abs(p) > 2:
        product = mul(b, product, x if abs(p) == 3 else product)
    return product if p > 0 else reciprocal(b, product)


@translates("cos erf exp hardsigmoid hardswish log mish rsqrt sigmoid silu sin sqrt tanh")
@translates(" ".join(_FUNCTION_ALIASES))
def function(b: Builder, x: Operand) -> Value:
    return b.op(_FUNCTION_ALIASES.get(b.name, b.name), b.cast(x, b.dtype))


@translates("log2 log10")
def logarithm(b: Builder, x: Value) -> Value:
    base = int(b.name.removeprefix("log"))
    return div(b, b.op("log", b.cast(x, b.dtype)), math.log(base))


@translates("abs absolute")
def absolute(b: Builder, x: Value) -> Value:
    return b.op("abs", x) if x.is_float else _binary(b, "maximum", x, neg(b, x))


@translates("sign sgn")
def sign(b: Builder, x: Value) -> Value:
    zero = b.cast(0, x.dtype)
    above, below = (b.cast(b.op("lt", *pair), b.dtype) for pair in ((zero, x), (x, zero)))
    return sub(b, above, below)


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
    # From 15 on, softplus is the identity to within float32's precision.
    need(threshold >= 15, "its threshold is low enough to show")
    if beta == 1:
        return b.op("softplus", x)
    return div(b, b.op("softplus", mul(b, x, beta)), beta)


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
    dtype = _common_dtype(x, y)
    return b.cast(b.op(op, b.cast(x, dtype), b.cast(y, dtype)), b.dtype)


@translates("isnan")
def isnan(b: Builder, x: Value) -> Value:
    return b.op("ne", x, x)


@translates("isinf")
def isinf(b: Builder, x: Value) -> Value:
    floats(x)
    return b.op("eq", b.op("abs", x), b.cast(math.inf, "float32"))


@translates("logical_and logical_or logical_xor")
def logical(b: Builder, x: Value, y: Value) -> Value:
    op = b.name.removeprefix("logical_").replace("xor", "ne")
    return b.cast(b.op(op, b.cast(x, "bool"), b.cast(y, "bool")), b.dtype)


@translates("bitwise_and bitwise_or bitwise_xor __and__ __or__ __xor__")
def bitwise(b: Builder, x: Operand, y: Operand) -> Value:
    op = b.name.removeprefix("bitwise").strip("_").replace("xor", "ne")
    need(op != "ne" or b.dtype == "bool", "it is native only for booleans")
    return b.op(op, b.cast(x, b.dtype), b.cast(y, b.dtype))


@translates("logical_not bitwise_not")
def invert(b: Builder, x: Value) -> Value:
    if b.name == "bitwise_not" and x.dtype != "bool":
        return sub(b, -1, x)
    return b.cast(b.op("eq", x, b.cast(0, x.dtype)), b.dtype)


@translates("where")
def where(b: Builder, condition: Value, x: Operand, y: Operand) -> Value:
    return b.op("where", b.cast(x, b.dtype), b.cast(y, b.dtype), b.cast(condition, "bool"))


@translates("masked_fill")
def masked_fill(b: Builder, x: Value, mask: Value, value: Operand) -> Value:
    return where(b, mask, value, x)
