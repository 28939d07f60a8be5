"""The structural rules of a graph. `qfuse.ops.verify` adds those of each operator."""

from collections import Counter

from qfuse.errors import QfuseError
from qfuse.ir.graph import Block, Node, Value
from qfuse.ir.quant import ACTIVATION_TYPES, ChannelQuantParams, GroupQuantParams, QuantParams


class InvalidGraph(QfuseError):
    """A graph breaks a rule: a fault in a pass, or a damaged file."""


def verify_structure(block: Block) -> None:
    """Each value is defined once, before its uses and in their block, and knows its users."""
    _verify_block(block, set(), {})


def _verify_block(block: Block, defined: set[Value], users: dict[Value, Counter[Node]]) -> None:
    visible: set[Value] = set()
    # Counted once, so that a value with very many users does not take quadratic time.
    reads = {node: Counter(node.operands) for node in (*block.nodes, block.end)}

    def define(value: Value, producer: Node | None) -> None:
        if value in defined or value.data is not None or value.producer is not producer:
            raise InvalidGraph(f"{value} is not defined exactly once.")
        if any(value not in reads.get(user, ()) for user in value.users):
            raise InvalidGraph(f"{value} lists a user that does not read it in its block.")
        _verify_type(value)
        defined.add(value)
        visible.add(value)

    for param in block.params:
        define(param, None)
    for node in (*block.nodes, block.end):
        for value, times in reads[node].items():
            if value.data is not None:
                _verify_type(value)
            elif value not in visible:
                raise InvalidGraph(f"{node} reads {value} before its block defines it.")
            if value not in users:
                users[value] = Counter(value.users)
            if users[value][node] != times:
                raise InvalidGraph(f"{value} does not list its user {node}.")
        for inner in node.blocks:
            _verify_block(inner, defined, users)
        for output in node.outputs:
            define(output, node)


def _verify_type(value: Value) -> None:
    data, quant = value.data, value.quant
    if data is not None and (data.dtype.name, data.shape) != (value.dtype, value.shape):
        raise InvalidGraph(f"{value} holds data of another type.")
    if isinstance(quant, QuantParams):
        valid = quant.bits in ACTIVATION_TYPES and value.dtype == quant.type.dtype
        valid = valid and quant.type.min <= quant.zero_point <= quant.type.max
        if not (valid and 1e-37 < quant.scale < 1e37):
            raise InvalidGraph(f"{value} cannot have {quant}.")
    if isinstance(quant, ChannelQuantParams):
        scales = quant.scales
        valid = value.dtype == quant.type.dtype and value.rank > 0
        valid = valid and scales.shape == value.shape[:1]
        if not (valid and scales.dtype == "float32" and data is not None):
            raise InvalidGraph(f"{value} cannot have these per-channel scales.")
        if not ((scales > 0) & (scales < 1e37)).all():
            raise InvalidGraph(f"{value} has a scale that is not positive and finite.")
    if isinstance(quant, GroupQuantParams) and not quant.fits(value.shape):
        raise InvalidGraph(f"{value} cannot have these groups.")
