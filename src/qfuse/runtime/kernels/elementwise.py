"""Elementwise operators: floats and codes on the `map` kernel, the rest on `integer`."""

from typing import Any

from qfuse.ir import QuantParams
from qfuse.ops import FUNCTIONS, Attrs
from qfuse.ops.elementary import ELEMENTARY
from qfuse.ops.registry import require
from qfuse.runtime.planning.planner import (
    Planner,
    activation,
    is_real,
    plans,
    reals,
    single,
    tensor,
    written,
)
from qfuse.runtime.planning.steps import code
from qfuse.runtime.planning.views import View, dense
from qfuse.runtime.planning.walks import walk


def map_into(
    p: Planner, y: View, operation: str, *operands: View, attrs: Attrs | None = None
) -> View:
    attrs = attrs or {}
    views = [view.expand(y.shape) for view in operands]
    a_weight, b_weight = attrs.get("weights", (1, 1))
    arguments = {
        **dict(zip("abc", map(reals, views), strict=False)),
        "y": written(y),
        "walk": walk(y, views),
        "operation": code(operation),
        "a_weight": single(a_weight),
        "b_weight": single(b_weight),
        "activation": activation(attrs),
    }
    p.emit("map", arguments)
    return y


def integer_op(p: Planner, dtype: str, operation: str, *operands: View, **more: Any) -> View:
    """Operands have one shape. Along an axis that all are broadcast on, so is the result."""
    shape = operands[0].shape
    for axis in range(len(shape)):
        if not any(view.strides[axis] for view in operands):
            operands = tuple(view.slice(axis, 0, 1) for view in operands)
    whole = [view for view in operands if not view.is_broadcast]
    y = dense(dtype, operands[0].shape, whole[0].order if whole else tuple(range(len(shape))))
    tensors = dict(zip("yabc", map(tensor, (y, *operands)), strict=False))
    p.emit("integer", {**tensors, "walk": walk(y, operands), "operation": code(operation), **more})
    return y.expand(shape)


@plans("quantize", "dequantize", "requantize", "clamp")
def convert(p: Planner, x: View) -> View:
    return map_into(p, p.output_like(x), "cast", x, attrs=p.attrs)


@plans(*FUNCTIONS)
def function(p: Planner, x: View) -> View:
    return map_into(p, p.output_like(x), "cast", x, attrs={**p.attrs, "activation": p.node.op})


@plans("add", "mul", "div", "maximum", "minimum", "prelu")
def arithmetic(p: Planner, a: View, b: View) -> View:
    if is_real(a) or p.node.op == "div":
        return map_into(p, p.output_like(a, b), p.node.op, a, b, attrs=p.attrs)
    require(p.attrs["activation"] is None and p.attrs["clamp"] is None, "integers have no epilogue")
    weights = [int(weight) for weight in p.attrs.get("weights", (1, 1))]
    require(all(abs(weight) < 2**63 for weight in weights), "a weight is too large")
    return _elementwise_integers(p, a, b, a_weight=weights[0], b_weight=weights[1])


@plans(*ELEMENTARY)
def elementary(p: Planner, *operands: View) -> View:
    if not is_real(operands[0]):
        return _elementwise_integers(p, *operands)
    y = p.output_like(*operands)
    fields = {"y": y, **dict(zip("ab", operands, strict=False)), "function": code(p.node.op)}
    p.emit("elementary", {**fields, "walk": walk(y, [view.expand(y.shape) for view in operands])})
    return y


@plans("and", "or")
def integer_only(p: Planner, a: View, b: View) -> View:
    require(not is_real(a), "it takes integers")
    return _elementwise_integers(p, a, b)


@plans("eq", "ne", "lt", "le", "where", "cast")
def _elementwise_integers(p: Planner, *operands: View, **more: Any) -> View:
    require(len({view.dtype for view in operands[:2]}) == 1, "its operands' dtypes differ")
    require(all(view.dtype == "bool" for view in operands[2:]), "its condition is not boolean")
    if p.node.op == "cast" and operands[0].dtype == p.node.output.dtype:
        return operands[0]
    if p.node in p.overlaid:
        return operands[0]
    expanded = [view.expand(p.shapes[0]) for view in operands]
    return integer_op(p, p.node.output.dtype, p.node.op, *expanded, **more)


@plans("batch_norm")
def batch_norm(p: Planner, x: View, scale: View, shift: View) -> View:
    trailing = len(x.shape) - 1 - p.attrs["axis"]
    terms = [view.unsqueeze(1, trailing) for view in (scale, shift)]
    return map_into(p, p.output_like(x), "batch_norm", x, *terms, attrs=p.attrs)


@plans("lookup")
def lookup(p: Planner, x: View, table: View) -> View:
    require(x.dtype == "uint8" and table.dtype == p.node.output.dtype, "it takes codes and a table")
    y = p.output_like(x)
    p.copy(x, y, table=p.dense(table))
    return y


@plans("dequantize_rows")
def dequantize_rows(p: Planner, x: View, scale: View, zero_point: View) -> View:
    require((x.dtype, zero_point.dtype) == ("uint8", "int32"), "its rows are not codes")
    rank = len(scale.shape)
    terms = (
        x._replace(quant=QuantParams(1, 0)),
        integer_op(p, "float32", "cast", zero_point).unsqueeze(rank),
    )
    centred = map_into(p, p.output(), "add", *terms, attrs={"weights": (1, -1)})
    return map_into(p, p.output(), "mul", centred, scale.unsqueeze(rank))
