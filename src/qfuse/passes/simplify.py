"""Computes what is known when compiling, and computes nothing twice."""

from collections.abc import Hashable

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Block, Node, Value, constant
from qfuse.ir.sizes import count, symbols_in
from qfuse.ops import compute

# Up to this many elements, a constant costs the file nothing worth a step.
SMALL = 1024


def simplify(body: Block) -> None:
    """Constant folding and common subexpression elimination, in every block."""
    for block in body.blocks():
        seen: dict[Hashable, Node] = {}
        for node in list(block.nodes):
            if node.operator.is_control:
                continue
            if results := _folded(node):
                for output, result in zip(node.outputs, results, strict=True):
                    output.replace_with(result)
            elif (earlier := seen.setdefault(_key(node), node)) is not node:
                for output, result in zip(node.outputs, earlier.outputs, strict=True):
                    output.replace_with(result)
    body.prune()


def _folded(node: Node) -> list[Value] | None:
    """The results, unless they would be larger than the constants that they are made from."""
    if any(value.data is None or value.quant is not None for value in node.operands):
        return None
    if symbols_in((*node.attrs.values(), *(value.shape for value in node.outputs))):
        return None
    size = count(node.output.shape)
    known = sum(value.data.size for value in node.operands if value.data is not None)
    if not isinstance(size, int) or size > max(known, SMALL):
        return None
    try:
        arrays = compute(node, [value and value.data for value in node.inputs])
    except QfuseError:
        return None  # It may stand in a branch that never runs.
    name = next((value.name for value in node.operands if value.name), "")
    return [
        constant(np.require(array, requirements="C"), output.quant, name)
        for array, output in zip(arrays, node.outputs, strict=True)
    ]


def _key(node: Node) -> Hashable:
    operands = tuple(
        (value.dtype, value.shape, value.quant, value.data.tobytes())
        if value is not None and value.data is not None and value.data.size == 1
        else value
        for value in node.inputs
    )
    return node.op, operands, tuple(node.attrs.items()), node.output.quant
