"""Operators that the interpreter runs itself, between native partitions.

Their output types are given, not inferred. A size of theirs, or of a block's parameter, that is
a bare symbol is bound to the size that turns up.
"""

import math
from collections.abc import Sequence
from typing import Any

from qfuse.ir import Axes, Kind, Node, Value
from qfuse.ops.attributes import ANYTHING, INTEGER, TEXT, each, pair
from qfuse.ops.registry import DTYPES, Scales, declare, require, same_shape

CONTROL_TRAITS: dict[str, Any] = {
    "kind": Kind.CONTROL,
    "axes": Axes.OTHER,
    "scales": Scales.NONE,
    "exact": False,
}
_NESTS: dict[str, Any] = {
    "blocks": 2,
    "why_float": "control flow, whose blocks' steps are listed on their own",
}


def same_types(left: Sequence[Value], right: Sequence[Value]) -> bool:
    return [(v.dtype, v.rank, v.quant) for v in left] == [(v.dtype, v.rank, v.quant) for v in right]


def _check_if(node: Node) -> None:
    for block in node.blocks:
        require(same_types(block.params, node.operands[1:]), "a block takes other types")
        require(same_types(block.results, node.outputs), "a block gives other types")


def _check_while(node: Node) -> None:
    for block in node.blocks:
        require(same_types(block.params, node.operands), "a block takes other types")
    carried, (test, body) = node.operands[: node.attrs["carried"]], node.blocks
    require(len(carried) == node.attrs["carried"], "it carries operands that it lacks")
    require(len(test.results) == 1, "the condition is not one value")
    require(same_types(body.results, carried), "the body gives other types")
    require(same_types(node.outputs, carried), "the outputs have other types")


def _check_torch(node: Node) -> None:
    require(all(v.quant is None for v in (*node.operands, *node.outputs)), "it has codes")


def _check_bind(node: Node) -> None:
    require(node["x"].dtype in DTYPES[1:] and not node.outputs, "it takes an integer")


def _check_observe(node: Node) -> None:
    require(same_types(node.operands, node.outputs), "its output has another type")


declare(
    "if",
    "condition:any operands*:any",
    "Runs its first or its second block on the operands.",
    check=_check_if,
    **_NESTS,
    **CONTROL_TRAITS,
)
declare(
    "while",
    "operands*:any",
    "While its first block gives true, its second renews the first `carried` operands.",
    attrs={"carried": INTEGER},
    check=_check_while,
    **_NESTS,
    **CONTROL_TRAITS,
)
declare(
    "torch",
    "operands*:any",
    "Calls a PyTorch operator that qfuse does not know, in float.",
    attrs={
        "target": TEXT,
        "args": each(ANYTHING, math.inf)(()),
        "kwargs": each(pair(TEXT, ANYTHING), math.inf)(()),
    },
    why_float="qfuse has no kernel for this operator",
    check=_check_torch,
    **CONTROL_TRAITS,
)
declare(
    "bind",
    "x:bool|integer",
    "Gives a symbol the value of a one-element integer tensor.",
    attrs={"symbol": TEXT},
    dtypes=(),
    check=_check_bind,
    **CONTROL_TRAITS,
)
declare(
    "observe",
    "x:any",
    "Passes its operand on, and shows it to calibration.",
    same_shape,
    attrs={"site": ANYTHING},
    check=_check_observe,
    **CONTROL_TRAITS,
)
