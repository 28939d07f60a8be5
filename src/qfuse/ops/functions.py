"""Functions of one float32, step for step as the kernels compute them.

Libraries' `exp` and `erf` differ between machines in the last bit, which would flip codes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qfuse.ir import Array

F = np.float32

# Minimax fits: e^r on [-ln 2 / 2, ln 2 / 2], and log2(erfc(x)) / x on [0, 4], highest power first.
EXP = (0.008312521, 0.041890297, 0.16667116, 0.4999923, 1.0, 1.0)
LOG2_ERFC = (0.00014204167, -0.0036642721, 0.030896174, -0.14969942, -0.91816545, -1.627925)
# A fit of the 16th root of the normal distribution function on [-5.5, 0].
NORMAL_ROOT = (
    -1.7263955e-6, 2.994006e-5, 0.0006393036, 0.001311321, -0.017833, 0.047757596, 0.9576034,
)  # fmt: skip
# Taylor's series of erf(x) / x, in powers of x squared.
ERF = (-0.0008548327, 0.0052239776, -0.026866171, 0.11283792, -0.37612639, 1.1283792)
# A fit of sin(2 pi t) / t on [0, 1/4], in powers of t squared.
SINE = (39.760498, -76.58125, 81.60248, -41.341682, 6.2831855)


def fma(a: Any, b: Any, c: Any) -> Array:
    """`a * b + c` rounded once: the float64 sum is rounded to odd, so that narrowing it is safe."""
    product, addend = np.asarray(a, np.float64) * np.asarray(b, np.float64), np.float64(c)
    total = np.asarray(product + addend)
    shifted = total - product
    error = (product - (total - shifted)) + (addend - shifted)
    inexact = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    odd = np.nextafter(total, np.where(error > 0, np.inf, -np.inf))
    return np.where(inexact, odd, total).astype(F)


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    result = np.asarray(F(coefficients[0]))
    for coefficient in coefficients[1:]:
        result = fma(result, x, F(coefficient))
    return result


def _exp_parts(power: Array, rest: Array) -> Array:
    """`2 ** power * e ** rest`. A power of -127 gives zero, and one of 128 infinity."""
    exponent = np.asarray((np.nan_to_num(power).astype(np.int32) + 127) << 23)
    return _polynomial(rest, EXP) * exponent.view(F)


def exp(x: Array) -> Array:
    x = np.clip(x, F(-88), F(88.7))
    power = np.rint(x * F(1.44269504))
    return _exp_parts(power, fma(power, F(2.12194440e-4), fma(power, F(-0.693359375), x)))


def _erfc(magnitude: Array) -> Array:
    x = np.minimum(magnitude, F(4))
    log2 = _polynomial(x, LOG2_ERFC) * x
    power = np.rint(log2)
    return _exp_parts(power, (log2 - power) * F(0.693147181))


def _coarse_erf(x: Array) -> Array:
    return np.asarray(np.copysign(F(1) - _erfc(np.abs(x)), x))


def erf(x: Array) -> Array:
    return np.where(x * x < F(0.25), x * _polynomial(x * x, ERF), _coarse_erf(x))


def _expm1(x: Array) -> Array:
    """For x up to 0."""
    series = fma(x * x, _polynomial(x, (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2)), x)
    return np.where(x > F(-0.25), series, exp(x) - F(1))


def gelu(x: Array) -> Array:
    """`max(x, 0) - |x| Phi(-|x|)`. Four squarings cost less than an exponential."""
    z = np.maximum(-np.abs(x), F(-5.5))
    tail = _polynomial(z, NORMAL_ROOT)
    for _ in range(4):
        tail = tail * tail
    return fma(z, tail, np.maximum(x, F(0)))


def _erfc_gelu(x: Array) -> Array:
    """`max(x, 0) - |x| erfc(|x| / sqrt 2) / 2`."""
    z = np.minimum(np.abs(x) * F(0.707106781), F(4))
    return fma(z * F(-0.707106781), _erfc(z), np.maximum(x, F(0)))


def sigmoid(x: Array) -> Array:
    return F(1) / (F(1) + exp(-x))


def _gated(x: Array, gate: Array) -> Array:
    """`x * sigmoid(gate)`."""
    return np.asarray(x / (F(1) + exp(-gate)))


def tanh(x: Array) -> Array:
    square = x * x
    series = fma(x * square, _polynomial(square, (-17 / 315, 2 / 15, -1 / 3)), x)
    return np.where(square < F(0.03), series, F(1) - F(2) / (exp(x + x) + F(1)))


def hardsigmoid(x: Array) -> Array:
    return np.asarray(np.clip(x + F(3), F(0), F(6)) * F(1 / 6))


def mish(x: Array) -> Array:
    """`tanh(softplus(x))` is `n / (n + 2)` with `n = e^x (e^x + 2)`."""
    e = exp(np.minimum(x, F(20)))
    n = e * (e + F(2))
    return np.asarray(x * (n / (n + F(2))))


def log(x: Array) -> Array:
    """With `x = 2^k m` and `s = (m - 1) / (m + 1)`, it is `k ln 2 + 2 atanh(s)`."""
    tiny = x < F(2**-100)
    bits = np.asarray(np.where(tiny, x * F(2**50), np.abs(x)), F).view(np.int32)
    power = (bits - 0x3F3504F3) >> 23
    mantissa = np.asarray(bits - (power << 23)).view(F)
    s = (mantissa - F(1)) / (mantissa + F(1))
    series = s * _polynomial(s * s, (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2))
    result = fma(power.astype(F) - np.where(tiny, F(50), F(0)), F(0.693147181), series)
    result = np.where(x < np.inf, result, x)
    return np.where(x > 0, result, np.where(x < 0, F(np.nan), F(-1) / np.abs(x)))


def softplus(x: Array) -> Array:
    """`max(x, 0) + log(1 + e)` with `e = exp(-|x|)`, and that is `2 atanh(e / (e + 2))`."""
    e = exp(-np.abs(x))
    s = e / (e + F(2))
    series = _polynomial(s * s, [2 / n for n in (13, 11, 9, 7, 5, 3, 1)])
    return fma(s, series, np.maximum(x, F(0)))


def _coarse_softplus(x: Array) -> Array:
    return np.asarray(np.maximum(x, F(0)) + log(F(1) + exp(-np.abs(x))))


def _fraction(x: Array) -> Array:
    return np.asarray(x - np.rint(x))


def _turns(x: Array) -> Array:
    """The angle as a part of a turn, from -1/2 to 1/2. Two floats hold `1 / (2 pi)`."""
    rough = x * F(0.15915494)
    rest = fma(x, F(6.4206382e-9), fma(x, F(0.15915494), -rough))
    return _fraction(_fraction(rough) + rest)


def _sine_of_turns(t: Array) -> Array:
    return np.asarray(np.clip(t * _polynomial(t * t, SINE), F(-1), F(1)))


def sin(x: Array) -> Array:
    """Angles past a quarter of a turn are mirrored."""
    t = _turns(x)
    return _sine_of_turns(np.maximum(F(-0.5) - t, np.minimum(F(0.5) - t, t)))


def cos(x: Array) -> Array:
    return _sine_of_turns(F(0.25) - np.abs(_turns(x)))


# Each takes the input and one parameter: the slope of leaky_relu, the alpha of elu, or the
# factor inside silu's sigmoid.
FUNCTIONS: dict[str, Callable[[Array, np.float32], Array]] = {
    "abs": lambda x, p: np.abs(x),
    "cos": lambda x, p: cos(x),
    "elu": lambda x, p: np.where(x > 0, x, p * _expm1(x)),
    "erf": lambda x, p: erf(x),
    "exp": lambda x, p: exp(x),
    "gelu": lambda x, p: gelu(x),
    "gelu_tanh": lambda x, p: _gated(x, x * fma(x * x, F(0.0713548163), F(1.59576912))),
    "hardsigmoid": lambda x, p: hardsigmoid(x),
    "hardswish": lambda x, p: x * hardsigmoid(x),
    "leaky_relu": lambda x, p: np.where(x > 0, x, x * p),
    "log": lambda x, p: log(x),
    "mish": lambda x, p: mish(x),
    "rsqrt": lambda x, p: F(1) / np.sqrt(x),
    "sigmoid": lambda x, p: sigmoid(x),
    "silu": lambda x, p: _gated(x, x * p),
    "sin": lambda x, p: sin(x),
    "softplus": lambda x, p: softplus(x),
    "sqrt": lambda x, p: np.sqrt(x),
    "tanh": lambda x, p: tanh(x),
    # Version-1 files keep these forms, which lose the digits of results near zero.
    "coarse_elu": lambda x, p: np.where(x > 0, x, p * (exp(x) - F(1))),
    "coarse_erf": lambda x, p: _coarse_erf(x),
    "coarse_softplus": lambda x, p: _coarse_softplus(x),
    # They also keep this one, which takes twice as long.
    "erfc_gelu": lambda x, p: _erfc_gelu(x),
}
