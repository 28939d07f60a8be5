"""Elementary functions that are computed in float64 and rounded once.

So a result that float32 can hold is exact: `2 ** 13`, `log10(1000)`. The faster functions that
can follow a layer or become a table are in `functions`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Axes, Kind, Node
from qfuse.ops.dtypes import require_alike
from qfuse.ops.registry import Attrs, Scales, broadcast, declare

Function = Callable[..., Array]


def _narrowed(x: Array, digits: int, lowest_exponent: int, largest: float) -> Array:
    """The nearest number of a float type with that many binary digits after the point."""
    step = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, lowest_exponent) - digits)
    nearest = np.rint(x / step) * step
    return np.where(np.abs(nearest) > largest, np.copysign(np.inf, x), nearest)


def _integer_power(base: Array, exponent: Array) -> Array:
    """A negative power is truncated to zero, unless the base is 1 or -1."""
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


def _define(
    name: str,
    function: Function,
    summary: str,
    operands: str = "x",
    of_integers: Function | None = None,
    **traits: Any,
) -> None:
    def reference(node: Node, attrs: Attrs, *arrays: Array) -> Array:
        if arrays[0].dtype == np.float32:
            return np.asarray(function(*(x.astype(np.float64) for x in arrays)), np.float32)
        if of_integers is None and not arrays[1].all():
            raise QfuseError(f"{node.name} divides an integer by zero. Check the inputs.")
        return (of_integers or function)(*arrays)

    declare(
        name,
        operands,
        summary,
        lambda attrs, *shapes: broadcast(*shapes),
        reference,
        axes=Axes.KEPT,
        scales=Scales.NONE,
        check=lambda node: require_alike(node.operands),
        **{"kind": Kind.OTHER, "exact": False, **traits},
    )
    ELEMENTARY.append(name)


ELEMENTARY: list[str] = []

_rounding = partial(_define, kind=Kind.DECISION, exact=True)
_rounding("floor", np.floor, "Rounds floats down.")
_rounding("ceil", np.ceil, "Rounds floats up.")
_rounding("trunc", np.trunc, "Rounds floats toward zero.")
_rounding("round", np.rint, "Rounds floats to the nearest integer, ties to even.")
_rounding("sign", lambda x: (x > 0) * 1.0 - (x < 0), "1 above zero, -1 below, and otherwise 0.")
_rounding(
    "round_float16", lambda x: _narrowed(x, 10, -14, 65504), "The nearest float16, as a float32."
)
_rounding(
    "round_bfloat16", lambda x: _narrowed(x, 7, -126, 3.4e38), "The nearest bfloat16, as a float32."
)

for _name in (
    "exp2", "expm1", "log1p", "log2", "log10", "tan", "sinh", "cosh", "asin", "acos", "atan",
    "asinh", "acosh", "atanh",
):  # fmt: skip
    _define(_name, getattr(np, _name), f"The function `{_name}` of each float.")

_define("atan2", np.atan2, "The angle of the point that is `b` along and `a` up.", "a b")
_define("hypot", np.hypot, "`sqrt(a * a + b * b)`, without overflow.", "a b")
_define(
    "copysign",
    lambda a, b: np.copysign(a, np.where(np.isnan(b), 1, b)),
    "`a` with the sign of `b`. NaN counts as positive.",
    "a b",
    exact=True,
)

_NUMBERS = "a:float32|integer b:float32|integer"
_define("pow", np.power, "`a` to the power `b`.", _NUMBERS, _integer_power)
_division = partial(_rounding, operands=_NUMBERS)
_division("floor_divide", np.floor_divide, "The quotient, rounded down.", exact=False)
_division("remainder", np.remainder, "The remainder with the divisor's sign.")
_division("fmod", np.fmod, "The remainder with the dividend's sign.")
