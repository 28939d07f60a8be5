"""Each operator once: its attributes, its shape rule, how its scales relate, its reference."""

from qfuse.ops import elementwise, movement, pooling, quantization, resize, transformer
from qfuse.ops.builder import build, macs, rebuild, verify
from qfuse.ops.codes import quant_of
from qfuse.ops.control import CONTROL
from qfuse.ops.dtypes import DTYPES, real_dtype
from qfuse.ops.functions import FUNCTIONS
from qfuse.ops.interpreter import Interpreter, bind_inputs, compute
from qfuse.ops.matrix import WEIGHTED
from qfuse.ops.registry import OPERATORS, Attrs, Scales, operand

__all__ = [
    "CONTROL", "DTYPES", "FUNCTIONS", "OPERATORS", "WEIGHTED", "Attrs", "Interpreter", "Scales",
    "bind_inputs", "build", "compute", "elementwise", "macs", "movement", "operand", "pooling",
    "quant_of", "quantization", "real_dtype", "rebuild", "resize", "transformer", "verify",
]  # fmt: skip
