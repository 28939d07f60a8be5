"""Activation functions and clamps."""

import math
from collections.abc import Callable

import numpy as np

from qfuse import ops
from qfuse.export.onnx.scope import Scope, Tensor
from qfuse.ir import Node, QuantParams
from qfuse.ops import quant_of
from qfuse.ops.codes import dequantize, quantize

SLACK = np.array([-0.25, 0.25])

FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "abs": lambda x, p: x.apply("Abs"),
    "cos": lambda x, p: x.apply("Cos"),
    "elu": lambda x, p: x.apply("Elu", alpha=p),
    "erf": lambda x, p: x.apply("Erf"),
    "exp": lambda x, p: x.apply("Exp"),
    "gelu": lambda x, p: x.apply("Gelu"),
    "gelu_tanh": lambda x, p: x.apply("Gelu", approximate="tanh"),
    "hardsigmoid": lambda x, p: x.apply("HardSigmoid", alpha=1 / 6, beta=0.5),
    "hardswish": lambda x, p: x.apply("HardSwish"),
    "leaky_relu": lambda x, p: x.apply("LeakyRelu", alpha=p),
    "log": lambda x, p: x.apply("Log"),
    "mish": lambda x, p: x.apply("Mish"),
    "rsqrt": lambda x, p: x.like(1) / x.apply("Sqrt"),
    "sigmoid": lambda x, p: x.apply("Sigmoid"),
    "silu": lambda x, p: x * (x * p).apply("Sigmoid"),
    "sin": lambda x, p: x.apply("Sin"),
    "softplus": lambda x, p: x.apply("Softplus"),
    "sqrt": lambda x, p: x.apply("Sqrt"),
    "tanh": lambda x, p: x.apply("Tanh"),
}
FUNCTIONS["erfc_gelu"] = FUNCTIONS["gelu"]
FUNCTIONS |= {name: FUNCTIONS[name.removeprefix("coarse_")] for name in ops.FUNCTIONS}


def activate(node: Node, x: Tensor) -> Tensor:
    name = node.attrs.get("activation")
    return x if name is None else FUNCTIONS[name](x, float(node.attrs["parameter"]))


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    if (low, high) == (0, math.inf):
        return x.apply("Relu")
    bounds = [x.like(bound) if math.isfinite(bound) else None for bound in (low, high)]
    return x.apply("Clip", *bounds)


def is_implied(quant: QuantParams, low: object, high: object) -> bool:
    """Whether saturation clamps at least as tightly as these bounds, or arrays of them."""
    lowest, highest = (quantize(np.asarray(bound), quant) for bound in (low, high))
    return bool((lowest == quant.type.min).all() and (highest == quant.type.max).all())


def finish(scope: Scope, node: Node, x: Tensor) -> Tensor:
    """The node's activation and clamp."""
    x, bounds, quant = activate(node, x), node.attrs.get("clamp"), quant_of(node.output)
    if bounds is None or (quant and is_implied(quant, *bounds)):
        return x
    if quant is None:
        return clamp(x, *bounds)
    # Rounding first changes nothing, and leaves the operator between a DQ and a Q to be fused.
    # The bounds lie just outside their codes, whichever way a runtime then rounds them.
    low, high = dequantize(quantize(np.array(bounds), quant), quant) + SLACK * quant.scale
    return clamp(scope.rounded(x, quant), low, high)
