"""Operators that the interpreter runs itself, between native stretches.

Their output types are given, not inferred. A size of theirs, or of a block's parameter, that is
a bare symbol is bound to the size that turns up.
"""

from qfuse.ops.registry import REQUIRED, declare, same_shape

declare("if", "condition operands*", "Runs its first or its second block on the operands.")
declare(
    "while",
    "operands*",
    "While its first block gives true, its second renews the first `carried` operands.",
    attrs={"carried": REQUIRED},
)
declare(
    "torch",
    "operands*",
    "Calls a PyTorch operator that qfuse does not know, in float.",
    attrs={"target": REQUIRED, "args": (), "kwargs": ()},
)
declare(
    "bind",
    "x",
    "Gives a symbol the value of a one-element integer tensor.",
    attrs={"symbol": REQUIRED},
    dtypes=(),
)
declare(
    "observe",
    "x",
    "Passes its operand on, and shows it to calibration.",
    same_shape,
    attrs={"site": REQUIRED},
)

CONTROL = frozenset({"if", "while", "torch", "bind", "observe"})
