"""One layer of an LSTM, a GRU or an RNN in one direction, as every front end builds it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qfuse.ir import Array, Value, constant
from qfuse.ops.graph_builder import GraphBuilder


class Weights(NamedTuple):
    """A layer's parameters, with the gates in the order that its operator takes."""

    input: Array
    hidden: Array
    input_bias: Array | None = None
    hidden_bias: Array | None = None
    projection: Array | None = None


def recurrent_layer(
    b: GraphBuilder,
    kind: str,
    x: Value,
    weights: Weights,
    states: Sequence[Value],
    lengths: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    """The outputs and the last states for `x` of `[time, batch, features]`."""
    gates = input_gates(b, kind, x, weights, attrs.get("linear_before_reset", True))
    return recurrence(b, kind, gates, weights, states, lengths, **attrs)


def input_gates(
    b: GraphBuilder, kind: str, x: Value, weights: Weights, linear_before_reset: bool = True
) -> Value:
    """What the input and the biases add to the gates, for all time steps in one product."""
    hidden_bias = weights.hidden_bias
    if kind == "gru" and linear_before_reset and hidden_bias is not None:
        hidden_bias = hidden_bias.copy()
        hidden_bias[len(hidden_bias) // 3 * 2 :] = 0  # The reset gate multiplies this part.
    biases = [bias for bias in (weights.input_bias, hidden_bias) if bias is not None]
    bias = constant(np.sum(biases, 0)) if biases else None
    return b.op("linear", x, constant(weights.input), bias)


def recurrence(
    b: GraphBuilder,
    kind: str,
    gates: Value,
    weights: Weights,
    states: Sequence[Value],
    lengths: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    """The part of a layer that runs step by step, on the result of `input_gates`."""
    extra: list[Array | None] = [weights.projection] if kind == "lstm" else []
    if kind == "gru":
        bias = weights.hidden_bias if attrs.get("linear_before_reset", True) else None
        extra = [None if bias is None else bias[len(bias) // 3 * 2 :].copy()]
    rest = [None if array is None else constant(array) for array in extra]
    return b.outputs(kind, gates, constant(weights.hidden), *states, *rest, lengths, **attrs)
