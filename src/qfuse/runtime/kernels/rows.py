"""Norms, softmax, dynamic per-token quantization, and attention."""

from typing import Any

from qfuse.ir import Shape
from qfuse.ir.sizes import count
from qfuse.ops.registry import require
from qfuse.runtime.planning.planner import Planner, plans, reals, single, written
from qfuse.runtime.planning.steps import code
from qfuse.runtime.planning.views import Ints, View, last


def along_rows(p: Planner, x: View, order: Ints | None, operation: str, **fields: Any) -> None:
    """A step of the `rows` kernel along the last axis of `order`."""
    x, pitch = p.rows(x, order)
    *outer, inner = order or range(len(x.shape))
    sizes = {"rows": count(x.shape[axis] for axis in outer), "columns": x.shape[inner]}
    p.emit(
        "rows",
        {
            "precise": p.attrs.get("precise"),
            **fields,
            **sizes,
            "x": reals(x, pitch),
            "operation": code(operation),
        },
    )


def _norm(p: Planner, x: View, weight: View | None, bias: View | None, **fields: Any) -> None:
    terms = {"weight": p.floats(weight), "bias": p.floats(bias), "epsilon": single(p.attrs["eps"])}
    along_rows(p, x, None, "rms_norm" if p.attrs["rms"] else "layer_norm", **terms, **fields)


def _row_codes(p: Planner, first: int, gain: View | None, shift: View | None) -> dict[str, Any]:
    names = enumerate(("codes", "scales", "zero_points"), first)
    outputs = {name: p.output(None, index) for index, name in names}
    terms = {"gain": p.floats(gain), "shift": p.floats(shift), "rotation": p.attrs["rotation"]}
    return {**outputs, **terms}


@plans("layer_norm")
def layer_norm(p: Planner, x: View, weight: View | None, bias: View | None) -> View:
    y = p.output()
    _norm(p, x, weight, bias, y=written(y, x.shape[-1]))
    return y


@plans("quantize_rows")
def quantize_rows(p: Planner, x: View, gain: View | None, shift: View | None) -> list[View]:
    fields = _row_codes(p, 0, gain, shift)
    along_rows(p, x, None, "cast", **fields)
    return list(fields.values())[:3]


@plans("gated_rows")
def gated_rows(p: Planner, x: View, factor: View, gain: Any, shift: Any) -> list[View]:
    fields = _row_codes(p, 0, gain, shift)
    along_rows(p, x, None, "cast", factor=reals(*p.rows(factor)), **fields)
    return list(fields.values())[:3]


@plans("layer_norm_rows")
def layer_norm_rows(
    p: Planner, x: View, weight: Any, bias: Any, gain: Any, shift: Any
) -> list[View]:
    y, fields = p.output(), _row_codes(p, 1, gain, shift)
    _norm(p, x, weight, bias, y=written(y, x.shape[-1]) if p.node.output.users else None, **fields)
    return [y, *list(fields.values())[:3]]


@plans("softmax")
def softmax(p: Planner, x: View) -> View:
    axis = p.attrs["axis"]
    order = (*(other for other in x.order if other != axis), axis)
    y = p.output(order)
    along_rows(
        p, x, order, "log_softmax" if p.attrs["log"] else "softmax", y=written(y, x.shape[axis])
    )
    return y


def _mask(p: Planner, mask: View, scores: Shape) -> View:
    """The mask for every score, with neighbouring queries side by side unless they share it."""
    require(mask.dtype == "float32", "the mask is not float32")
    mask = mask.expand(scores)
    if scores[2] == 1 or mask.strides[2] in (0, 1):
        return mask
    for axis in (0, 1, 3):
        mask = mask if mask.strides[axis] else mask.slice(axis, 0, 1)
    return p.dense(mask, last(2, 4)).expand(scores)


@plans("attention")
def attention(p: Planner, query: View, key: View, value: View, mask: View | None) -> View:
    batch, heads, queries, key_size = query.shape
    keys, value_size = key.shape[2], value.shape[3]
    query, key, value = (v if v.strides[3] == 1 else p.dense(v) for v in (query, key, value))
    mask = mask and _mask(p, mask, (batch, heads, queries, keys))
    y = p.output((0, 2, 1, 3))  # Models go on to join the heads of each token.
    macs = count(query.shape[:3]) * keys * (key_size + value_size)
    tensors = (query, key, value, mask, y)
    fields = {
        "query": reals(query, query.strides[2]),
        "key": reals(key, key.strides[2]),
        "value": reals(value, value.strides[2]),
        "mask": mask and reals(mask, mask.strides[3]),
        "y": written(y, y.strides[2]),
        "live_queries": p.live_rows,
        "live_keys": p.live_keys,
        "batch_strides": [view.strides[0] if view else 0 for view in tensors],
        "head_strides": [view.strides[1] if view else 0 for view in tensors],
        "mask_step": bool(mask and queries != 1 and mask.strides[2]),
        "batch": batch,
        "heads": heads,
        "queries": queries,
        "keys": keys,
        "key_size": key_size,
        "value_size": value_size,
        "causal": p.attrs["causal"],
        "compact": p.attrs["compact"],
        "scale": single(p.attrs["scale"]),
    }
    if bits := p.attrs["bits"]:
        p.emit("integer_attention", {"base": fields, "bits": bits}, f"attention int{bits}", macs)
    else:
        p.emit("attention", fields, macs=macs)
    return y
