"""Removes what only tracing put into a graph."""

from qfuse.ir import Block, Node
from qfuse.passes.masks import narrow_masks


def simplify(body: Block) -> None:
    body.prune()
    for block in body.blocks():
        for node in block.nodes:
            if node.op == "if":
                _drop_unread_outputs(node)
    narrow_masks(body)


def _drop_unread_outputs(node: Node) -> None:
    # An output with a size of its own binds a symbol, which may be read though it is not.
    given = {size for value in node.operands for size in value.shape}
    needed = [
        bool(output.users) or any(not isinstance(n, int) and n not in given for n in output.shape)
        for output in node.outputs
    ]
    for block in node.blocks:
        block.results = [value for value, keep in zip(block.results, needed, strict=True) if keep]
    node.outputs = tuple(value for value, keep in zip(node.outputs, needed, strict=True) if keep)
