"""Checks a file's attributes against their declared types."""

from qfuse.format.rules import Damaged, brief, check
from qfuse.ir import Node
from qfuse.ops.attributes import DIM
from qfuse.ops.registry import REQUIRED

is_dim = DIM.accepts


def check_attributes(node: Node) -> None:
    for name, item in node.attrs.items():
        declared = node.operator.attributes[name]
        if not declared.accepts(item):
            shown = "missing" if item is REQUIRED else brief(item)
            raise Damaged(f"the {name} of a {node.op} node is {shown}")
        if declared.per_spatial_axis and item is not None:
            fits = node.operands and len(item) == node.operands[0].rank - 2
            check(fits, f"the {name} of a {node.op} node does not fit its input's axes")
