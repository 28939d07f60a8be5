"""LSTMs, GRUs and RNNs: whole layers on padded or packed sequences, and single cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from qfuse.frontends.recurrent import Weights, input_gates, recurrence, recurrent_layer
from qfuse.frontends.torch.builder import Builder, translates
from qfuse.ir import Dim, Value
from qfuse.ops.graph_builder import data, floats, need


@dataclass(frozen=True)
class _Layout:
    """The ways from a layer's rows to `[time, batch, features]`, and back."""

    to_steps: Callable[[Value], Value]
    from_steps: Callable[[Value], Value]
    lengths: Value | None = None


def _kind(b: Builder) -> tuple[str, dict[str, Any]]:
    kind, _, nonlinearity = b.name.removesuffix("_cell").partition("_")
    return kind, {"nonlinearity": nonlinearity} if nonlinearity else {}


def _weights(parameters: Sequence[Value | None], biased: bool = True) -> Weights:
    floats(*parameters)
    arrays: Any = [None if value is None else data(value, "weight") for value in parameters]
    return Weights(*arrays[:2], *([] if biased else [None, None]), *arrays[2:])


def _listed(states: Value | Sequence[Value]) -> list[Value]:
    return [states] if isinstance(states, Value) else list(states)


@translates("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def cell(b: Builder, x: Value, states: Any, *parameters: Value | None) -> Value | list[Value]:
    (kind, attrs), step = _kind(b), b.unsqueeze(x, 0)
    last = recurrent_layer(b, kind, step, _weights(parameters), _listed(states), **attrs)[1:]
    return last if kind == "lstm" else last[0]


@translates("lstm gru rnn_tanh rnn_relu")
def layers(b: Builder, x: Value, *args: Any) -> list[Value]:
    if x.rank == 2:
        batch_sizes, states, *options = args
        layout = _packed(b, batch_sizes, x.shape[0], _listed(states)[0].shape[1])
    else:
        states, *options, batch_first = args
        layout = _Layout(*[lambda rows: b.swap(rows, 0, int(batch_first))] * 2)  # type: ignore[arg-type]
    parameters, biased, depth, dropout, training, bidirectional = options
    need(not (training and dropout and depth > 1), "its dropout is random")
    (kind, attrs), directions = _kind(b), 2 if bidirectional else 1
    each, lasts = len(parameters) // (depth * directions), []
    for layer in range(depth):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            weights = _weights(parameters[index * each : (index + 1) * each], biased)
            first = [b.reshape(b.slice(s, 0, index, 1), s.shape[1:]) for s in _listed(states)]
            gates = layout.to_steps(input_gates(b, kind, x, weights))
            reverse = index % directions == 1
            y, *last = recurrence(
                b, kind, gates, weights, first, layout.lengths, reverse=reverse, **attrs
            )
            outputs.append(layout.from_steps(y))
            lasts.append([b.unsqueeze(state, 0) for state in last])
        x = b.cat(outputs, x.rank - 1)
    return [x, *(b.cat(parts, 0) for parts in zip(*lasts, strict=True))]


def _packed(b: Builder, batch_sizes: Value, rows: Dim, batch: Dim) -> _Layout:
    """Packed rows hold each time step of the sequences that are still running, longest first."""
    ends = b.op("cumsum", batch_sizes, axis=0)
    starts = b.op("add", ends, batch_sizes, weights=(1, -1))
    members, positions = b.op("arange", length=batch), b.op("arange", length=rows)
    running = b.cast(b.op("lt", members, b.unsqueeze(batch_sizes, 1)), "int64")
    sources = b.op("mul", b.op("add", b.unsqueeze(starts, 1), members), running)
    step = b.op("search_sorted", ends, positions, right=True)
    member = b.op("add", positions, b.op("index", starts, step), weights=(1, -1))
    return _Layout(
        lambda packed: b.op("index", packed, sources),
        lambda padded: b.op("index", padded, step, member),
        b.op("sum", running, axes=(0,)),
    )
