"""Linear layers that ONNX Runtime quantized dynamically.

They keep their weights' codes and scales. Their inputs get a scale for each row, which is what
qfuse's kernels have, in place of one for the whole tensor.
"""

from collections.abc import Mapping

import numpy as np

from qfuse.frontends.quantized.weights import Weights
from qfuse.ir import Block, Const, Match, Op, Rule, Value, constant, rewrite
from qfuse.ops import build
from qfuse.passes.rules.common import data, unless

_STEPS = Op("add", Op("cast", "codes"), Op("cast", "zero_point"))
_SUMS = Op("cast", Op("cast", Op("linear", _STEPS, Const("steps"), name="layer")))
_SCALED = Op("mul", _SUMS, Op("mul", "scale", Const("weight_scale")))
_BIASED = Op("add", _SCALED, Const("bias"))


def restore_dynamic_layers(
    body: Block, inputs: Mapping[tuple[Value, ...], Value], weights: Weights
) -> None:
    """`inputs` has the input of each `DynamicQuantizeLinear`, by its three results."""

    def input_of(match: Match) -> Value | None:
        return inputs.get((match["codes"], match["scale"], match["zero_point"]))

    def refuse(match: Match) -> str | None:
        columns, biased = match["steps"].shape[:1], "bias" in match.named
        if biased and (match["bias"].shape != columns or match.root.attrs["weights"] != (1, 1)):
            return "what is added is no bias"
        fits = match["weight_scale"].shape in ((), (1,), columns) and input_of(match)
        return unless(fits, "its sums are scaled in another way")

    def replace(match: Match) -> Value:
        steps, scales = data(match["steps"], 0), data(match["weight_scale"], 1)
        weight = constant(weights.floats(steps, scales, np.zeros(1)), name=match["steps"].name)
        x = input_of(match)
        if steps.min() >= -128 and steps.max() <= 127:
            x = build("dequantize_rows", *build("quantize_rows", x).outputs).output
        bias = match["bias"] if "bias" in match.named else None
        return build("linear", x, weight, bias, sources=match.node("layer").sources).output

    for pattern in (_BIASED, _SCALED) if inputs else ():
        rewrite(body, [Rule("dynamic quantization", pattern, replace, refuse, shared=True)])
