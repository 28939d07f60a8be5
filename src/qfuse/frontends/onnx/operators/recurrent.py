"""LSTM, GRU and RNN. Forms that the graph's own operators lack become a loop over time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qfuse.frontends.onnx.builder import Builder, translates
from qfuse.frontends.onnx.operators import arithmetic
from qfuse.frontends.onnx.operators.control import scan_rows
from qfuse.frontends.onnx.operators.indexing import reverse_sequence, select
from qfuse.frontends.onnx.operators.movement import cut
from qfuse.frontends.recurrent import Weights, recurrent_layer
from qfuse.ir import Array, Value
from qfuse.ops import expansions
from qfuse.ops.graph_builder import need

Activation: TypeAlias = Callable[[Value], Value]

_DEFAULTS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
# For each of the graph's gates, ONNX's.
_GATE_ORDER = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
# Each activation's default parameters, and its translation.
_ACTIVATIONS: dict[str, tuple[tuple[float, ...], Callable[..., Value]]] = {
    "sigmoid": ((), lambda b, x: b.op("sigmoid", x)),
    "tanh": ((), lambda b, x: b.op("tanh", x)),
    "softplus": ((), lambda b, x: b.op("softplus", x)),
    "relu": ((), arithmetic.relu),
    "softsign": ((), arithmetic.softsign),
    "elu": ((1.0,), lambda b, x, a: arithmetic.elu(b, x, alpha=a)),
    "leakyrelu": ((0.01,), lambda b, x, a: arithmetic.leaky_relu(b, x, alpha=a)),
    "thresholdedrelu": ((1.0,), lambda b, x, a: arithmetic.thresholded_relu(b, x, alpha=a)),
    "affine": ((1.0, 0.0), lambda b, x, a, c: b.add(b.mul(x, a), c)),
    "scaledtanh": ((1.0, 1.0), lambda b, x, a, c: b.mul(b.op("tanh", b.mul(x, c)), a)),
    "hardsigmoid": ((0.2, 0.5), lambda b, x, a, c: arithmetic.hard_sigmoid(b, x, alpha=a, beta=c)),
}


class _Direction(NamedTuple):
    """The parameters of one direction, with the gates in ONNX's order."""

    input: Value
    hidden: Value
    input_bias: Value
    hidden_bias: Value
    peepholes: Value | None


@translates("LSTM GRU RNN")
def recurrent(
    b: Builder,
    x: Value,
    weight: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float = math.inf,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Value, ...]:
    kind, parameters = b.kind, (iter(activation_alpha), iter(activation_beta))
    backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    x, width, gates = b.swap(x, 0, layout), recurrence.shape[2], weight.shape[1]
    given = [hidden, cell] if kind == "LSTM" else [hidden]
    zeros = b.full((len(backward), x.shape[1], width), 0)
    states = [zeros if state is None else b.swap(state, 0, layout) for state in given]
    bias = bias or b.full((len(backward), 2 * gates), 0)
    lengths = lengths and b.cast(lengths, "int64")
    names = [name.lower() for name in activations] or _DEFAULTS[kind] * len(backward)
    results, each = [], len(_DEFAULTS[kind])
    for at, reverse in enumerate(backward):
        matrices = select(b, weight, 0, at), select(b, recurrence, 0, at)
        first, second = cut(b, select(b, bias, 0, at), 0, [gates, gates])
        own = _Direction(*matrices, first, second, peepholes and select(b, peepholes, 0, at))
        initial, used = [select(b, state, 0, at) for state in states], names[at * each :][:each]
        usual = used == _DEFAULTS[kind] or used == ["relu"]
        weights = _native_weights(kind, own)
        if weights and usual and clip == math.inf and not input_forget:
            options: dict[str, Any] = {
                "GRU": {"linear_before_reset": bool(linear_before_reset)},
                "RNN": {"nonlinearity": used[0]},
            }
            attrs = {"reverse": reverse, **options.get(kind, {})}
            results.append(recurrent_layer(b, kind.lower(), x, weights, initial, lengths, **attrs))
        else:
            functions = [_activation(b, name, *parameters) for name in used]
            step = _Cell(b, own, functions, clip, input_forget or linear_before_reset)
            results.append(
                _looped(b, x, own, getattr(step, kind.lower()), initial, lengths, reverse)
            )
    outputs, *finals = zip(*results, strict=True)
    y = b.cat([b.unsqueeze(output, 1) for output in outputs], 1)
    ends = [b.swap(b.cat([b.unsqueeze(end, 0) for end in both], 0), 0, layout) for both in finals]
    return b.permute(y, (2, 0, 1, 3)) if layout else y, *ends


def _native_weights(kind: str, own: _Direction) -> Weights | None:
    arrays = [value.data for value in own[:4] if value and value.data is not None]
    if len(arrays) < 4 or (own.peepholes and np.any(own.peepholes.data != 0)):
        return None

    def reordered(array: Array) -> Array:
        parts = np.split(array, len(_GATE_ORDER[kind]))
        return np.concatenate([parts[gate] for gate in _GATE_ORDER[kind]])

    return Weights(*map(reordered, arrays))


def _activation(b: Builder, name: str, *given: Iterator[float]) -> Activation:
    need(name in _ACTIVATIONS, f"its activation is {name}")
    defaults, function = _ACTIVATIONS[name]
    parameters = [next(values, default) for values, default in zip(given, defaults, strict=False)]
    return lambda x: function(b, x, *parameters)


class _Cell(NamedTuple):
    """One time step. `variant` is an LSTM's `input_forget`, or a GRU's `linear_before_reset`."""

    b: Builder
    own: _Direction
    functions: list[Activation]
    clip: float
    variant: int

    def _gate(self, function: int, *terms: Value) -> Value:
        total = self.b.total("add", terms)
        if self.clip < math.inf:
            total = arithmetic.clip(self.b, total, -self.clip, self.clip)
        return self.functions[function](total)

    def _from_state(self, hidden: Value) -> Value:
        return expansions.linear(self.b, hidden, self.own.hidden, self.own.hidden_bias)

    def _parts(self, gates: Value, parts: int, axis: int = 1) -> list[Value]:
        return cut(self.b, gates, axis, [self.own.hidden.shape[1]] * parts)

    def rnn(self, gates: Value, hidden: Value) -> list[Value]:
        return [self._gate(0, gates, self._from_state(hidden))]

    def gru(self, gates: Value, hidden: Value) -> list[Value]:
        b, given, own = self.b, self._parts(gates, 3), self._parts(self._from_state(hidden), 3)
        update, reset = (self._gate(0, given[at], own[at]) for at in (0, 1))
        if self.variant:
            memory = b.mul(reset, own[2])
        else:
            memory = self._parts(self._from_state(b.mul(reset, hidden)), 3)[2]
        new = self._gate(1, given[2], memory)
        return [b.add(new, b.mul(update, b.sub(hidden, new)))]

    def lstm(self, gates: Value, hidden: Value, cell: Value) -> list[Value]:
        b = self.b
        sums = self._parts(b.add(gates, self._from_state(hidden)), 4)
        peepholes = self._parts(self.own.peepholes, 3, 0) if self.own.peepholes else None

        def gate(at: int, cell: Value) -> Value:
            return self._gate(0, sums[at], *([b.mul(cell, peepholes[at])] if peepholes else []))

        admit = gate(0, cell)
        keep = b.sub(1, admit) if self.variant else gate(2, cell)
        cell = b.add(b.mul(keep, cell), b.mul(admit, self._gate(1, sums[3])))
        return [b.mul(gate(1, cell), self.functions[2](cell)), cell]


def _looped(
    b: Builder,
    x: Value,
    own: _Direction,
    cell: Callable[..., list[Value]],
    initial: list[Value],
    lengths: Value | None,
    reverse: bool,
) -> list[Value]:
    """Past a sample's length, its state stays and its output is zero."""
    ends = lengths or b.expand(b.cast(x.shape[0], "int64"), x.shape[1:2])
    gates = expansions.linear(b, x, own.input, own.input_bias)
    active = b.apply("lt", b.positions(x.shape, 0), b.unsqueeze(ends, 1))

    def step(*inputs: Value) -> list[Value]:
        *state, gates, active = inputs
        new = cell(gates, *state)
        kept = [b.where(active, *pair) for pair in zip(new, state, strict=True)]
        return [*kept, b.where(active, new[0], 0)]

    series = [reverse_sequence(b, gates, ends) if reverse else gates, active]
    *finals, y = scan_rows(b, initial, series, step)
    return [reverse_sequence(b, y, ends) if reverse else y, *finals]
