"""Recurrent layers in one direction: the part that has to run step by step.

`gates` is `[time, batch, gates * units]`, and holds what the input and the biases add to each
gate. With int8 weights, each step quantizes each row of the state by its own range for the
product alone. The state that is carried on stays float. A sequence that is shorter than the
others by its `lengths` gives zeros past its end, and a `reverse` one starts from that end.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from qfuse.ir import Array, Axes, ChannelQuantParams, Dim, Kind, Node, Shape
from qfuse.ir.sizes import count
from qfuse.ops.attributes import FLAG, one_of
from qfuse.ops.functions import sigmoid, tanh
from qfuse.ops.movement import index_error
from qfuse.ops.quantization import quantize_rows
from qfuse.ops.registry import Attrs, Scales, at_least, operator, require, require_shape

# Takes one time step's gates and the states, and gives the new states.
Step: TypeAlias = Callable[..., list[Array]]


def _shapes(
    gate_count: int, gates: Shape, weight: Shape, hidden: Shape, units: Dim, lengths: Shape | None
) -> list[Shape]:
    require(len(gates) == 3 and len(hidden) == 2, "it takes [time, batch, gates] and a state")
    require(at_least(gates[0], 1), "the sequence is empty")
    require(at_least(units, 1) and at_least(hidden[1], 1), "the state is empty")
    require_shape(hidden, (gates[1], hidden[1]), "the state")
    require_shape(gates, (*gates[:2], gate_count * units), "the gates")
    require_shape(weight, (gate_count * units, hidden[1]), "the weight")
    require_shape(lengths, (gates[1],), "the lengths")
    return [(*gates[:2], hidden[1]), (gates[1], hidden[1])]


def _lstm_shape(
    attrs: Attrs, gates: Shape, weight: Shape, hidden: Shape, cell: Shape, *rest: Shape | None
) -> list[Shape]:
    projection, lengths = rest
    require(len(cell) == 2, "the cell state is a matrix")
    y, last = _shapes(4, gates, weight, hidden, cell[1], lengths)
    require_shape(cell, (gates[1], cell[1] if projection else hidden[1]), "the cell state")
    require_shape(projection, (hidden[1], cell[1]), "the projection")
    return [y, last, (gates[1], cell[1])]


def _gru_shape(attrs: Attrs, gates: Shape, weight: Shape, hidden: Shape, *rest: Any) -> list[Shape]:
    bias, lengths = rest
    require(hidden, "the state is a matrix")
    require_shape(bias, hidden[-1:], "the bias")
    return _shapes(3, gates, weight, hidden, hidden[-1], lengths)


def _rnn_shape(attrs: Attrs, gates: Shape, weight: Shape, hidden: Shape, lengths: Any) -> Any:
    require(hidden, "the state is a matrix")
    return _shapes(1, gates, weight, hidden, hidden[-1], lengths)


def _lstm_macs(out: Shape, gates: Shape, weight: Shape, *rest: Any) -> Dim:
    projection = rest[2]
    return count(out[:2]) * (count(weight) + (count(projection) if projection else 0))


def _product(node: Node, name: str, x: Array, weight: Array) -> Array:
    """`x @ weight.T`, as a linear layer with per-token scales computes it."""
    quant = node[name].quant
    if not isinstance(quant, ChannelQuantParams):
        return np.asarray(x @ weight.T)
    codes, scales, zero_points = quantize_rows(node, {}, x, None, None)
    sums = (codes - zero_points[:, None]).astype(np.float64) @ weight.T.astype(np.float64)
    return np.asarray(sums.astype(np.float32) * quant.scales * scales[:, None])


def _run(node: Node, gates: Array, states: list[Array], lengths: Any, step: Step) -> list[Array]:
    steps, batch = gates.shape[:2]
    lengths = np.full(batch, steps) if lengths is None else lengths
    if ((lengths < 0) | (lengths > steps)).any():
        raise index_error(node.name)
    states = [state.copy() for state in states]
    y = np.zeros((steps, *states[0].shape), np.float32)
    for time in reversed(range(steps)) if node.attrs["reverse"] else range(steps):
        running = time < lengths
        renewed = step(gates[time, running], *(state[running] for state in states))
        for state, rows in zip(states, renewed, strict=True):
            state[running] = rows
        y[time, running] = renewed[0]
    return [y, *states]


_RECURRENT: dict[str, Any] = {
    "kind": Kind.RECURRENT,
    "axes": Axes.OTHER,
    "scales": Scales.NONE,
    "exact": False,
}
_ONE_STATE: dict[str, Any] = {
    "dtypes": ("float32",) * 2,
    "macs": lambda out, gates, weight, *rest: count(out[:2]) * count(weight),
    **_RECURRENT,
}


@operator(
    "lstm",
    "gates weight:weight hidden cell projection?:weight lengths?:int64",
    _lstm_shape,
    attrs={"reverse": FLAG(False)},
    dtypes=("float32",) * 3,
    macs=_lstm_macs,
    **_RECURRENT,
)
def lstm(node: Node, attrs: Attrs, gates: Array, weight: Array, *rest: Any) -> list[Array]:
    """An LSTM with input, forget, cell and output gates: every output, then the last states."""
    *states, projection, lengths = rest

    def step(given: Array, hidden: Array, cell: Array) -> list[Array]:
        i, f, g, o = np.split(_product(node, "weight", hidden, weight) + given, 4, 1)
        cell = sigmoid(f) * cell + sigmoid(i) * tanh(g)
        hidden = sigmoid(o) * tanh(cell)
        if projection is not None:
            hidden = _product(node, "projection", hidden, projection)
        return [hidden, cell]

    return _run(node, gates, states, lengths, step)


@operator(
    "gru",
    "gates weight:weight hidden bias? lengths?:int64",
    _gru_shape,
    attrs={"reverse": FLAG(False), "linear_before_reset": FLAG(True)},
    **_ONE_STATE,
)
def gru(node: Node, attrs: Attrs, gates: Array, weight: Array, *rest: Any) -> list[Array]:
    """A GRU with reset, update and new gates. `bias` joins the new gate's product."""
    state, bias, lengths = rest
    first = len(weight) // 3 * 2

    def step(given: Array, hidden: Array) -> list[Array]:
        sums = _product(node, "weight", hidden, weight)
        reset, update = np.split(sigmoid(sums[:, :first] + given[:, :first]), 2, 1)
        if not attrs["linear_before_reset"]:
            sums = _product(node, "weight", reset * hidden, weight)
        new = sums[:, first:] if bias is None else sums[:, first:] + bias
        new = tanh((reset * new if attrs["linear_before_reset"] else new) + given[:, first:])
        return [new + update * (hidden - new)]

    return _run(node, gates, [state], lengths, step)


@operator(
    "rnn",
    "gates weight:weight hidden lengths?:int64",
    _rnn_shape,
    attrs={"reverse": FLAG(False), "nonlinearity": one_of(("tanh", "relu"))("tanh")},
    **_ONE_STATE,
)
def rnn(node: Node, attrs: Attrs, gates: Array, weight: Array, *rest: Any) -> list[Array]:
    """An Elman RNN: every output, then the last state."""
    state, lengths = rest

    def step(given: Array, hidden: Array) -> list[Array]:
        sums = _product(node, "weight", hidden, weight) + given
        return [tanh(sums) if attrs["nonlinearity"] == "tanh" else np.maximum(sums, np.float32(0))]

    return _run(node, gates, [state], lengths, step)
