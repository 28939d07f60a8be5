"""Recurrent layers: one step for the whole sequence, of one stage or two for each time step."""

import functools
import math
from typing import Any

import numpy as np

from qfuse.ir import Array, ChannelQuantParams, Value
from qfuse.ops.registry import require
from qfuse.ops.weights import largest_sum
from qfuse.runtime.kernels import gemm, packing
from qfuse.runtime.planning.planner import Planner, plans
from qfuse.runtime.planning.steps import Fields, code
from qfuse.runtime.planning.views import View, dense, magnitude, numbers


def _by_panel(array: Array, gates: int, panel: int) -> Array:
    """The rows of all gates for one panel of units, then those for the next, padded with zeros."""
    split = array.reshape(gates, -1, *array.shape[1:])
    split = packing.padded(split, 1, panel).reshape(gates, -1, panel, *array.shape[1:])
    return split.swapaxes(0, 1).reshape(-1, *array.shape[1:])


def _unpacked(
    weights: View, gemm_type: str, order: View | None, gates: int, weight: Value
) -> Array:
    """The weight that `_by_panel` and `gemm.pack_weights` made these panels of."""
    (_, count, _, panel), (rows, inputs) = numbers(weights.shape), numbers(weight.shape)
    found = gemm.unpack_weights(weights, gemm_type, order, (count * panel, inputs))
    split = found.reshape(-1, gates, panel, inputs).swapaxes(0, 1).reshape(gates, -1, inputs)
    return split[:, : rows // gates].reshape(rows, inputs)


def _stage(
    p: Planner,
    cell: str,
    gates: int,
    *,
    name: str = "weight",
    part: slice = slice(None),
    bias: Array | None = None,
) -> Fields:
    """The product with a `part` of the operand `name`. `bias` belongs to its last gate."""
    value, panel = p.node[name], p.isa.panel
    require(value.is_released or value.data is not None, "its weight is no constant")

    def pack() -> Fields:
        weight = np.asarray(value.data)[part]
        sums, scales, biases = (np.zeros(len(weight), t) for t in (np.int32, *[np.float32] * 2))
        if isinstance(value.quant, ChannelQuantParams):
            require(largest_sum(weight) < 2**31, "its sums could overflow: keep it float")
            sums, scales = weight.sum(1, dtype=np.int32), value.quant.scales[part]
        if bias is not None:
            biases[-len(bias) :] = bias
        terms = [_by_panel(term, gates, panel) for term in (sums, scales, biases)]
        weights, gemm_type, order = gemm.pack_weights(p, _by_panel(weight, gates, panel), 1)
        if part == slice(None):
            p.release(name, functools.partial(_unpacked, weights, gemm_type, order, gates, value))
        return {
            "cell": code(cell),
            "weights": weights,
            "order": order,
            "gemm_type": code(gemm_type),
            "terms": p.keep(packing.channel_panels(terms, 1, panel)),
            "inputs": weight.shape[1],
            "units": len(weight) // gates,
        }

    return p.cached(cell, pack)


def _run(
    p: Planner, stages: list[Fields], gates: View, states: list[View], lengths: View | None
) -> list[View]:
    steps, batch, width = gates.shape
    if width != 1 and gates.strides[2] != 1:
        gates = p.dense(gates)
    # The next layer reads rows in the order that this one's came in.
    batch_first = magnitude(gates.strides[1]) > magnitude(gates.strides[0])
    y = p.output((1, 0, 2) if batch_first else (0, 1, 2))
    lasts = [p.output(index=index) for index in range(1, len(p.shapes))]
    fields: dict[str, Any] = {
        "gates": gates,
        "gate_strides": list(gates.strides[:2]),
        "y": y,
        "y_strides": list(y.strides[:2]),
        "lengths": lengths and p.dense(lengths),
        "steps": steps,
        "batch": batch,
        "reverse": p.attrs["reverse"],
        **dict(zip(("first", "second"), stages, strict=False)),
        **dict(zip(("hidden", "cell"), map(p.floats, states), strict=False)),
        **dict(zip(("last_hidden", "last_cell"), lasts, strict=False)),
    }
    if len(stages) > 1:
        fields["inner"] = dense("float32", (batch, fields["second"]["inputs"]), (0, 1))
    weights = [p.node.operand(name) for name in ("weight", "projection")]
    macs = steps * batch * sum(math.prod(numbers(v.shape)) for v in weights if v)
    p.emit("recurrent", fields, macs=macs)
    return [y, *lasts]


@plans("lstm")
def lstm(p: Planner, gates: View, _: View, hidden: View, cell: View, *rest: Any) -> list[View]:
    projection, lengths = rest
    stages = [_stage(p, "lstm", 4)]
    if projection is not None:
        stages.append(_stage(p, "projection", 1, name="projection"))
    return _run(p, stages, gates, [hidden, cell], lengths)


@plans("gru")
def gru(p: Planner, gates: View, weight: View, hidden: View, *rest: Any) -> list[View]:
    bias, lengths = rest
    require(bias is None or bias.is_static, "its bias is no constant")
    added, new = bias and bias.array(), weight.shape[0] // 3 * 2
    if p.attrs["linear_before_reset"]:
        stages = [_stage(p, "gru", 3, bias=added)]
    else:
        stages = [
            _stage(p, "gru_gates", 2, part=slice(new)),
            _stage(p, "gru_candidate", 1, part=slice(new, None), bias=added),
        ]
    return _run(p, stages, gates, [hidden], lengths)


@plans("rnn")
def rnn(p: Planner, gates: View, _: View, hidden: View, lengths: View | None) -> list[View]:
    return _run(p, [_stage(p, f"rnn_{p.attrs['nonlinearity']}", 1)], gates, [hidden], lengths)
