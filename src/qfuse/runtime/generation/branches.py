"""Settles the branches that go the same way for every length that the model's context allows.

A model may, for example, grow its table of positions for a longer sequence.
"""

from qfuse.ir import Block, Node, Value
from qfuse.ir.sizes import holds, symbols_in


def settle_branches(body: Block, ids: Value, context: int) -> None:
    """Replaces each such `if` with the block that it takes."""
    for node in list(body.nodes):
        if node.op == "if" and (block := _taken(node, symbols_in(ids.shape[1]), context)):
            settle_branches(block, ids, context)
            pairs = [*zip(block.params, node.operands[1:], strict=True)]
            results = zip(node.outputs, block.results, strict=True)
            if all(old.shape == new.shape for old, new in (*pairs, *results)):
                for param, operand in pairs:
                    param.replace_with(operand)
                for output, result in zip(node.outputs, block.results, strict=True):
                    output.replace_with(result)
                body.insert_before(node, *block.nodes)
                block.nodes = []
                body.remove(node)


def _taken(node: Node, length: set[str], context: int) -> Block | None:
    test = node.operands[0].producer
    test = test["x"].producer if test and test.op == "cast" else test
    if test is None or test.op != "size" or symbols_in(test.attrs["value"]) != length:
        return None
    sides = {holds(test.attrs["value"], dict.fromkeys(length, n)) for n in range(1, context + 1)}
    return node.blocks[0 if sides.pop() else 1] if len(sides) == 1 else None
