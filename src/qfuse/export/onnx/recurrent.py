"""Recurrent layers as a `Scan` over time.

ONNX's own `LSTM` and `GRU` multiply their input themselves, in float, and have no projection.
"""

from collections.abc import Callable

import numpy as np

from qfuse.export.onnx.blocks import subgraph
from qfuse.export.onnx.registry import translates
from qfuse.export.onnx.scope import Scope, Tensor
from qfuse.ir import Node


def _scan(
    scope: Scope,
    node: Node,
    gates: Tensor,
    states: list[Tensor],
    lengths: Tensor | None,
    step: Callable[..., list[Tensor]],
) -> list[Tensor]:
    """`step` takes one time step's gates and the states, and gives the new states."""
    scanned = [gates]
    if lengths is not None:
        times = scope.arange(node["gates"].shape[0]).unsqueeze(1, 2)
        scanned.append(times.compare("lt", lengths.unsqueeze(1)))
    with Scope(scope.writer, scope) as inner:
        before, given = ([inner.tensor(t.dtype) for t in tensors] for tensors in (states, scanned))
        after = step(given[0], *before)
        y = after[0]
        if lengths is not None:
            y = y.where(given[1], 0)
            after = [new.where(given[1], old) for new, old in zip(after, before, strict=True)]
        body = subgraph(inner, [(t, 2) for t in before + given], [(t, 2) for t in (*after, y)])
    outputs, direction = [scope.tensor("float32") for _ in node.outputs], int(node.attrs["reverse"])
    scope.add(
        "Scan",
        states + scanned,
        outputs[1:] + outputs[:1],
        body=body,
        num_scan_inputs=len(scanned),
        scan_input_directions=[direction] * len(scanned),
        scan_output_directions=[direction],
    )
    return outputs


def _split(x: Tensor, count: int) -> list[Tensor]:
    scope = x.writer.scope
    parts = [scope.tensor(x.dtype) for _ in range(count)]
    scope.add("Split", [x], parts, axis=1, num_outputs=count)
    return parts


def _product(x: Tensor, weight: Tensor) -> Tensor:
    return x.apply("Gemm", weight, transB=1)


@translates("lstm")
def lstm(scope: Scope, node: Node, gates: Tensor, weight: Tensor, *rest: Tensor) -> list[Tensor]:
    *states, projection, lengths = rest

    def step(given: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        i, f, g, o = _split(_product(hidden, weight) + given, 4)
        cell = f.apply("Sigmoid") * cell + i.apply("Sigmoid") * g.apply("Tanh")
        hidden = o.apply("Sigmoid") * cell.apply("Tanh")
        return [_product(hidden, projection) if node.operand("projection") else hidden, cell]

    return _scan(scope, node, gates, states, lengths, step)


@translates("gru")
def gru(scope: Scope, node: Node, gates: Tensor, weight: Tensor, *rest: Tensor) -> list[Tensor]:
    state, bias, lengths = rest
    linear_first, rows = node.attrs["linear_before_reset"], node["weight"].shape[0]
    first = weight.apply("Slice", np.array([0]), np.array([rows // 3 * 2]))
    last = weight.apply("Slice", np.array([rows // 3 * 2]), np.array([rows]))

    def step(given: Tensor, hidden: Tensor) -> list[Tensor]:
        *added, new = _split(given, 3)
        pairs = zip(_split(_product(hidden, first), 2), added, strict=True)
        reset, update = ((sums + term).apply("Sigmoid") for sums, term in pairs)
        sums = _product(hidden if linear_first else reset * hidden, last)
        sums = sums + bias if node.operand("bias") else sums
        new = ((reset * sums if linear_first else sums) + new).apply("Tanh")
        return [new + update * (hidden - new)]

    return _scan(scope, node, gates, [state], lengths, step)


@translates("rnn")
def rnn(scope: Scope, node: Node, gates: Tensor, weight: Tensor, *rest: Tensor) -> list[Tensor]:
    state, lengths = rest

    def step(given: Tensor, hidden: Tensor) -> list[Tensor]:
        return [(_product(hidden, weight) + given).apply(node.attrs["nonlinearity"].title())]

    return _scan(scope, node, gates, [state], lengths, step)
