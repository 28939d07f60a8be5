"""Elementary functions, spelt so that they stay accurate where ONNX lacks them."""

import math
from collections.abc import Callable

import numpy as np
import onnx

from qfuse.export.onnx.elementwise import widened
from qfuse.export.onnx.registry import translates
from qfuse.export.onnx.scope import Scope, Tensor
from qfuse.ir import Node

_SAME = (
    "floor", "ceil", "round", "tan", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh",
    "atanh",
)  # fmt: skip


@translates(*_SAME)
def same(scope: Scope, node: Node, x: Tensor) -> Tensor:
    return x.apply(node.op.title())


def _copysign(a: Tensor, b: Tensor) -> Tensor:
    magnitude = a.apply("Abs")
    return magnitude * a.like(-1).where(_is_negative(b), 1)


def _is_negative(x: Tensor) -> Tensor:
    """Also for minus zero."""
    return (x + x.like(1) / x).compare("lt", 0)


def _trunc(x: Tensor) -> Tensor:
    return x.apply("Ceil").where(x.compare("lt", 0), x.apply("Floor"))


def _logarithm(x: Tensor, base: int) -> Tensor:
    """Exact at whole powers."""
    rough = x.apply("Log") / math.log(base)
    whole = rough.apply("Round")
    return whole.where(x.like(base).apply("Pow", whole).compare("eq", x), rough)


def _log1p(x: Tensor) -> Tensor:
    total = x + 1
    lost = (x - (total - 1)) / total
    return total.apply("Log") + lost.where(x.apply("Abs").compare("lt", 0.5), 0)


def _expm1(x: Tensor) -> Tensor:
    series = x + x * x * (((x / 120 + 1 / 24) * x + 1 / 6) * x + 0.5)
    return series.where(x.apply("Abs").compare("lt", 0.1), x.apply("Exp") - 1)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    up, along = y.apply("Abs"), x.apply("Abs")
    tie = y.like(0).where(up.compare("eq", 0), 1)
    angle = tie.where(up.compare("eq", along), up / along).apply("Atan")
    return _copysign((y.like(math.pi) - angle).where(_is_negative(x), angle), y)


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    limits = np.finfo(np.float32)
    scale = a.apply("Abs").combine("Max", b.apply("Abs")).clip(limits.tiny, limits.max)
    a, b = a / scale, b / scale
    return (a * a + b * b).apply("Sqrt") * scale


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == "float32":
        return a.apply("Mod", b, fmod=1)
    return a - a / b * b


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != "float32":
        return a % b
    rest = _fmod(a, b)
    return (rest + b).where((rest.apply("Sign") * b).compare("lt", 0), rest)


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != "float32":
        return a // b
    return (a / b).where(b.compare("eq", 0), ((a - _remainder(a, b)) / b).apply("Round"))


def _through(x: Tensor, narrow: int) -> Tensor:
    return x.apply("Cast", to=narrow).apply("Cast", to=onnx.TensorProto.FLOAT)


_SPELT: dict[str, Callable[..., Tensor]] = {
    "trunc": _trunc,
    "sign": lambda x: x.apply("Sign").where(x.compare("eq", x), 0),
    "round_float16": lambda x: _through(x, onnx.TensorProto.FLOAT16),
    "round_bfloat16": lambda x: _through(x, onnx.TensorProto.BFLOAT16),
    "exp2": lambda x: x.like(2).apply("Pow", x),
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda x: _logarithm(x, 2),
    "log10": lambda x: _logarithm(x, 10),
    "atan2": _atan2,
    "hypot": _hypot,
    "copysign": _copysign,
    "pow": lambda a, b: a.apply("Pow", b),
    "fmod": _fmod,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
}


@translates(*_SPELT)
def spelt(scope: Scope, node: Node, *operands: Tensor) -> Tensor:
    return _SPELT[node.op](*map(widened, operands))
