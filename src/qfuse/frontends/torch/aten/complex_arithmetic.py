"""Arithmetic on complex tensors, in terms of their real and imaginary parts."""

from typing import Any

from qfuse.frontends.torch.aten import arithmetic
from qfuse.frontends.torch.aten.indexing import select
from qfuse.frontends.torch.builder import TRANSLATIONS, Builder
from qfuse.frontends.torch.complex_numbers import Complex, as_complex, translates_complex
from qfuse.frontends.torch.errors import need
from qfuse.ir import Value
from qfuse.torch_internals import tree_map


def _real_form(b: Builder, *args: Any, **kwargs: Any) -> Any:
    return TRANSLATIONS[f"aten.{b.name}"](b, *args, **kwargs)


@translates_complex("alias clone contiguous detach lift_fresh_copy resolve_conj resolve_neg copy")
@translates_complex("view reshape _unsafe_view flatten unflatten squeeze unsqueeze expand repeat")
@translates_complex("permute transpose t mT cat stack flip roll slice narrow select unbind split")
@translates_complex("split_with_sizes chunk index index_select gather index_put slice_scatter")
@translates_complex("select_scatter zeros zeros_like new_zeros sum mean cumsum neg")
def by_parts(b: Builder, *args: Any, **kwargs: Any) -> Any:
    """These operators treat the real and the imaginary parts alike, and apart."""

    def lifted(x: Any) -> Any:
        return as_complex(b, x) if isinstance(x, Value) and x.is_float else x

    def apply(part: str) -> Any:
        given = tree_map(lambda x: getattr(x, part) if isinstance(x, Complex) else x, pairs)
        return _real_form(b, *given, **kwargs)

    pairs = tree_map(lifted, args)
    return tree_map(Complex, apply("real"), apply("imag"))


@translates_complex("pad constant_pad_nd")
def pad(b: Builder, *args: Any) -> Any:
    need(not args[-1], "it pads a complex tensor with another number than zero")
    return by_parts(b, *args)


@translates_complex("add sub rsub")
def add(b: Builder, x: Any, y: Any, alpha: Any = 1) -> Any:
    need(not isinstance(alpha, Complex), "its alpha is complex")
    return by_parts(b, as_complex(b, x), as_complex(b, y), alpha)


@translates_complex("where")
def where(b: Builder, condition: Value, x: Any, y: Any) -> Any:
    return by_parts(b, condition, as_complex(b, x), as_complex(b, y))


def _product(b: Builder, multiply: Any, x: Any, y: Any) -> Complex:
    if not isinstance(x, Complex):
        return as_complex(b, y).map(lambda part: multiply(x, part))
    if not isinstance(y, Complex):
        return x.map(lambda part: multiply(part, y))
    return Complex(
        arithmetic.sub(b, multiply(x.real, y.real), multiply(x.imag, y.imag)),
        b.add(multiply(x.real, y.imag), multiply(x.imag, y.real)),
    )


@translates_complex("mul")
def mul(b: Builder, x: Any, y: Any) -> Complex:
    return _product(b, b.mul, x, y)


@translates_complex("matmul mm bmm")
def matmul(b: Builder, x: Complex, y: Complex) -> Complex:
    return _product(b, lambda *pair: _real_form(b, *pair), x, y)


@translates_complex("einsum")
def einsum(b: Builder, equation: str, operands: list[Any], path: Any = None) -> Complex:
    need(len(operands) == 2, "it is native only for two complex operands")
    return _product(b, lambda *pair: _real_form(b, equation, list(pair)), *operands)


@translates_complex("div")
def div(b: Builder, x: Any, y: Any) -> Complex:
    if isinstance(y, Complex):  # Through the unit phasor, since the squares might overflow.
        magnitude = absolute(b, y)
        x, y = mul(b, x, conjugate(b, div(b, y, magnitude))), magnitude
    return as_complex(b, x).map(lambda part: arithmetic.div(b, part, y))


@translates_complex("conj _conj conj_physical")
def conjugate(b: Builder, z: Complex) -> Complex:
    return Complex(z.real, b.mul(z.imag, -1))


@translates_complex("abs absolute")
def absolute(b: Builder, z: Complex) -> Value:
    return b.op("hypot", z.real, z.imag)


@translates_complex("angle")
def angle(b: Builder, z: Complex) -> Value:
    return b.op("atan2", z.imag, z.real)


@translates_complex("polar")
def polar(b: Builder, magnitude: Value, phase: Value) -> Complex:
    return Complex(b.mul(magnitude, b.op("cos", phase)), b.mul(magnitude, b.op("sin", phase)))


@translates_complex("exp")
def exp(b: Builder, z: Complex) -> Complex:
    return polar(b, b.op("exp", z.real), z.imag)


@translates_complex("log")
def log(b: Builder, z: Complex) -> Complex:
    return Complex(b.op("log", absolute(b, z)), angle(b, z))


@translates_complex("pow square")
def power(b: Builder, z: Any, exponent: Any = 2) -> Complex:
    need(isinstance(z, Complex) and not isinstance(exponent, Complex), "its exponent is complex")
    if exponent == 2:
        return mul(b, z, z)
    return polar(b, arithmetic.power(b, absolute(b, z), exponent), b.mul(angle(b, z), exponent))


@translates_complex("complex")
def from_parts(b: Builder, real: Value, imag: Value) -> Complex:
    return Complex(b.expand(real, b.shape), b.expand(imag, b.shape))


@translates_complex("real imag")
def part(b: Builder, z: Complex) -> Value:
    return z.real if b.name == "real" else z.imag


@translates_complex("view_as_real")
def view_as_real(b: Builder, z: Complex) -> Value:
    return z.interleaved(b)


@translates_complex("view_as_complex")
def view_as_complex(b: Builder, x: Value) -> Complex:
    return Complex(select(b, x, -1, 0), select(b, x, -1, 1))


@translates_complex("to _to_copy type_as")
def cast(b: Builder, x: Any, *args: Any, **kwargs: Any) -> Any:
    if b.traced.is_complex():
        return as_complex(b, x)
    need(b.dtype != "bool", "it tests a complex tensor for zero")
    return b.cast(as_complex(b, x).real, b.dtype)
