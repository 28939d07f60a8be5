"""Gives each channel of a raw input its own scale and offset.

The step that quantizes the input centres and scales its channels, and the weights and biases of
the layers that read it undo that. The float result stays the same.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from qfuse.ir import Array, Graph, Node, Value, constant
from qfuse.ops import build
from qfuse.passes.equalize import by_input_channel
from qfuse.quantization.accuracy.factors import column_energy
from qfuse.quantization.calibration import ranges
from qfuse.quantization.calibration.observers import Observer
from qfuse.quantization.calibration.plan import CalibrationPlan
from qfuse.quantization.calibration.statistics import Key

# It must promise to cut the rounding noise to this share.
WORTHWHILE = 0.25


def condition_inputs(
    plan: CalibrationPlan, observers: Mapping[Key, Observer]
) -> tuple[CalibrationPlan, Mapping[Key, Observer]]:
    """The plan for a graph with conditioned inputs, and what its observers would have seen."""
    found = {x: _centres_and_radii(readers, observers[x]) for x, readers in plan.raw.items()}
    chosen = {x: spans for x, spans in found.items() if spans is not None}
    if not chosen:
        return plan, observers
    copies: dict[Value, Value] = {}
    graph = plan.graph.copy(copies)

    def mapped(node: Node) -> Node:
        copy = copies[node.output].producer
        assert copy is not None
        return copy

    seen = {copies[k] if isinstance(k, Value) else mapped(k): o for k, o in observers.items()}
    for x, (centres, radii) in chosen.items():
        observer = observers[x]
        layers = list(map(mapped, plan.raw[x]))
        conditioned = _condition(graph, layers, observer.axis, centres, radii)
        # A side that no channel reaches, as below the zero of a padded image, needs no codes.
        reached = [(observer.lows < centres).any(), (observer.highs > centres).any()]
        ones = np.ones(len(centres), np.float32)
        seen[conditioned] = observer.spanning(-ones * reached[0], ones * reached[1])
    return CalibrationPlan(graph, plan.recipe), seen


def _centres_and_radii(layers: Sequence[Node], observer: Observer) -> tuple[Array, Array] | None:
    """The span of each channel, if scales of their own would pay."""
    if not observer.samples or ranges.objection([observer]):
        return None
    lows, highs = observer.lows.astype(np.float64), observer.highs.astype(np.float64)
    centres = np.zeros_like(lows) if any(map(_reads_zeros, layers)) else (lows + highs) / 2
    # The fewer elements a channel has shown, the further the next may lie outside them.
    radii = np.maximum(highs - centres, centres - lows) * (1 + 5 / np.sqrt(observer.elements))
    importance = np.sqrt(sum(column_energy(layer).astype(np.float64) for layer in layers))
    typical = np.sqrt(np.mean(np.square(radii * importance)))
    if not typical > 0 or observer.elements < 8:
        return None
    # A channel that was quiet may not stay so, and room for it adds little noise.
    with np.errstate(divide="ignore"):
        radii = np.maximum(radii, np.where(importance > 0, typical / 2 / importance, radii.max()))
    shared = (max(observer.high, 0) - min(observer.low, 0)) / 2
    noise = np.sum(np.square(radii * importance)) / np.sum(np.square(shared * importance))
    return (
        (centres, radii)
        if noise < WORTHWHILE and 1e-30 < radii.min() <= radii.max() < 1e30
        else None
    )


def _reads_zeros(layer: Node) -> bool:
    """Whether the layer pads its input, which an offset would then not reach."""
    return "output_padding" in layer.attrs or any(map(any, layer.attrs.get("padding", ())))


def _condition(
    graph: Graph, layers: Sequence[Node], axis: int | None, centres: Array, radii: Array
) -> Value:
    """Makes the layers read `(x - centres) / radii`, and returns that value."""
    x = layers[0]["x"]
    terms = [constant(term.astype(np.float32)) for term in (1 / radii, -centres / radii)]
    step = build("batch_norm", x, *terms, axis=axis)
    step.output.name = x.name
    block = next(block for block in graph.body.blocks() if layers[0] in block.nodes)
    block.insert_before(layers[0], step)
    for layer in layers:
        weight, old, bias = by_input_channel(layer), layer["weight"], layer.operand("bias")
        by_channel = (len(weight), 1, -1, 1)
        scaled = (weight * radii.reshape(by_channel)).astype(np.float32)
        assert old.data is not None
        layer["x"] = step.output
        layer["weight"] = constant(scaled.reshape(old.data.shape), name=old.name)
        if centres.any():
            offset = (weight * centres.reshape(by_channel)).sum((2, 3)).ravel()
            total = offset if bias is None else offset + bias.data
            layer["bias"] = constant(total.astype(np.float32))
    return step.output
