"""Which nodes of a lowered graph run at every call, and why some are not int8."""

from collections.abc import Iterator

from qfuse.ir import Block, Node, Value
from qfuse.ir.quant import TOKEN_TYPE
from qfuse.ops import quant_of
from qfuse.ops.quantization import token_codes
from qfuse.passes.kinds import behind_views
from qfuse.quantization.lower import is_int8


def steps(block: Block) -> Iterator[Node]:
    """The nodes that compute at run time, nested ones too: not views, nor a plan's constants."""
    varying = set(block.params)
    for node in block.nodes:
        if node.op == "torch" or node.blocks or not varying.isdisjoint(node.operands):
            varying.update(node.outputs)
            if node.op == "torch" or not (node.operator.is_view or node.operator.is_control):
                yield node
        for inner in node.blocks:
            yield from steps(inner)


def maker_of(value: Value) -> Node | None:
    """The node that computed a value, seen through views."""
    return behind_views(value).producer


def readers_of(value: Value) -> Iterator[Node]:
    for user in value.users:
        yield from readers_of(user.output) if user.operator.is_view else [user]


def step_name(node: Node) -> str:
    """A conversion belongs to no module, so it is named after the int8 layer that it serves."""
    if node.operator.is_conversion and not node.module:
        side, near = "input", list(readers_of(node.output))
        if node.op.startswith("dequantize"):
            side, near = "output", list(filter(None, [maker_of(node.operands[0])]))
        if modules := [other.module for other in near if other.module]:
            return f"{side} of {modules[0]}"
    return node.name


def source_ops(node: Node) -> list[str]:
    """The model's operators that the node stands for, or else its own."""
    return [source.op for source in node.sources] or [node.op]


def reason(node: Node) -> str | None:
    """Why a step is not native int8. A conversion to or from codes counts as int8."""
    if node.operator.is_conversion or is_int8(node):
        return None
    return node.reason or "it was not quantized"


def activation_bits(node: Node) -> int | None:
    """The bits of the codes that a step computes on; for a `quantize`, of those that it writes."""
    if token_codes(node):
        return TOKEN_TYPE.bits
    if node.op == "attention" and node.attrs["bits"]:
        return int(node.attrs["bits"])
    values = [node["x"]] if node.operator.is_layer else node.operands
    if node.operator.is_conversion and not quant_of(node["x"]):
        values = [node.output]
    return max((quant.bits for value in values if (quant := quant_of(value))), default=None)
