"""Each operator once: its operands, attributes, traits, shape rule and reference."""

from qfuse.ops import (
    control,
    elementary,
    elementwise,
    fourier,
    matrix,
    movement,
    pooling,
    quantization,
    ragged,
    recurrent,
    resize,
    sampling,
    selection,
    transformer,
)
from qfuse.ops.builder import build, macs, rebuild, verify
from qfuse.ops.codes import quant_of
from qfuse.ops.dtypes import DTYPES, real_dtype
from qfuse.ops.functions import FUNCTIONS
from qfuse.ops.interpreter import Interpreter, bind_inputs, compute
from qfuse.ops.registry import OPERATORS, Attrs, Scales, operand

# The first release had these. New code asks `node.operator`.
CONTROL = frozenset(name for name, operator in OPERATORS.items() if operator.is_control)
WEIGHTED = tuple(name for name, operator in OPERATORS.items() if operator.is_layer)

__all__ = [
    "CONTROL", "DTYPES", "FUNCTIONS", "OPERATORS", "WEIGHTED", "Attrs", "Interpreter", "Scales",
    "bind_inputs", "build", "compute", "control", "elementary", "elementwise", "fourier", "macs",
    "matrix", "movement", "operand", "pooling", "quant_of", "quantization", "ragged", "real_dtype",
    "rebuild", "recurrent", "resize", "sampling", "selection", "transformer", "verify",
]  # fmt: skip
