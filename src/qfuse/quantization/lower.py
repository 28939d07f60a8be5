"""Turns dequantize, operator, quantize into the operator on codes."""

import numpy as np

from qfuse.ir import Block, Graph, Node, QuantParams, Value, constant
from qfuse.ops import OPERATORS, WEIGHTED, Scales, build, operand, quant_of
from qfuse.ops.codes import dequantize, quantize
from qfuse.passes.kinds import MOVES, VIEWS, is_light
from qfuse.quantization.lookup import tabulate_chains

CONVERSIONS = frozenset(
    {"quantize", "dequantize", "requantize", "quantize_rows", "dequantize_rows"}
)
_FLOAT_BY_DESIGN = {
    "attention": "attention runs in float: its weights are too small for 8 bits",
    "softmax": "softmax runs in float: its results are too small for 8 bits",
    "layer_norm": "norms run in float: they rescale each row by its own statistics",
    "layer_norm_rows": "norms run in float: they rescale each row by its own statistics",
    "div": "division runs in float: it would magnify the divisor's rounding",
    "cumsum": "a running sum runs in float: rounding would build up",
    "if": "control flow, whose blocks' steps are listed on their own",
    "while": "control flow, whose blocks' steps are listed on their own",
    "torch": "qfuse has no kernel for this operator",
}


def lower(graph: Graph) -> Graph:
    """A copy without Q/DQ pairs, in which every step that is not int8 has a reason."""
    lowered = graph.copy()
    for block in lowered.body.blocks():
        tabulate_chains(block)
        for node in list(block.nodes):
            # A node that an earlier one absorbed has lost its outputs to it.
            if node.outputs and node.output.producer is node:
                _lower_node(block, node)
    lowered.body.prune()
    for node in lowered.walk():
        node.reason = _reason(node)
    return lowered


def _lower_node(block: Block, node: Node) -> None:
    if node.op in ("quantize", "requantize"):
        _cancel(block, node)
    elif node.op == "quantize_rows":
        _join_norm(block, node)
    elif node.op in MOVES:
        _move_codes(block, node)
    elif node.op != "dequantize":
        _read_codes(node)
        if OPERATORS[node.op].scales is not Scales.NONE:
            _write_codes(block, node)


def _codes_of(value: Value | None) -> Value | None:
    """The codes that a float value was dequantized from."""
    if value is None or value.producer is None or value.producer.op != "dequantize":
        return None
    return value.producer.operands[0]


def _read_codes(node: Node) -> None:
    declared, inputs = OPERATORS[node.op], list(node.inputs)
    codes = [_codes_of(value) for value in inputs]
    wanted = [declared.takes_codes(i) and quant_of(c) is not None for i, c in enumerate(codes)]
    if node.op == "matmul":
        wanted = [all(wanted)] * 2
    elif node.op == "embedding":
        wanted[0] = codes[0] is not None and codes[0].dtype == "int8"
    elif node.op in WEIGHTED:
        source = node.operands[0].producer
        int8 = codes[1] is not None and codes[1].dtype == "int8"
        if int8 and node.op == "linear" and source and source.op == "dequantize_rows":
            inputs[0], inputs[5], inputs[6] = source.operands
            wanted[1] = True
        else:
            wanted[:2] = [int8 and wanted[0]] * 2
    for index, held in enumerate(codes):
        if wanted[index]:
            inputs[index] = held
        elif held is not None and held.data is not None and held.quant is not None:
            inputs[index] = constant(dequantize(held.data, held.quant), name=held.name)
    node.inputs = inputs


def _sole_quantizer(value: Value) -> Node | None:
    """The `quantize` that is the value's one user. Readers that lowering left unread are none."""
    users = [u for u in value.users if not u.outputs or any(v.users for v in u.outputs)]
    return users[0] if len(users) == 1 and users[0].op == "quantize" else None


def _write_codes(block: Block, node: Node) -> None:
    quantizer = _sole_quantizer(node.output)
    if quantizer is None or (quant := quant_of(quantizer.output)) is None:
        return
    codes = quantizer.output
    codes.name = codes.name or node.output.name
    block.remove(quantizer)
    node.outputs, codes.producer = (codes,), node
    if node.op == "lookup":
        table = np.asarray(node.operands[1].data)
        node.inputs = [node.operands[0], constant(quantize(table, quant))]
    elif node.op != "clamp" and node.attrs.get("clamp") and _range_implies_clamp(node, quant):
        node.attrs["clamp"] = None


def _range_implies_clamp(node: Node, quant: QuantParams) -> bool:
    """Whether saturation alone gives the same codes, as for a ReLU when the zero point is 0."""
    gain = operand(node, "gain")
    factors = np.ones(1, np.float32) if gain is None else gain.data
    if factors is None or (factors <= 0).any():
        return False
    low, high = node.attrs["clamp"]
    with np.errstate(over="ignore"):
        ends = [quantize(np.float32(bound) * factors, quant) for bound in (low, high)]
    return bool((ends[0] == 0).all() and (ends[1] == 255).all())


def _move_codes(block: Block, node: Node) -> None:
    """Moves codes, and dequantizes afterwards: a `quantize` that follows then cancels."""
    codes = _codes_of(node.operands[0])
    if codes is None or (quant := quant_of(codes)) is None or not _pads_alike(node, quant):
        return
    real = node.output
    result = Value("uint8", real.shape, quant, real.name, producer=node)
    node.inputs, node.outputs = [codes, *node.inputs[1:]], (result,)
    block.insert_after(result, Node("dequantize", [result], [real]))


def _pads_alike(node: Node, quant: QuantParams) -> bool:
    """Whether padding the codes loses nothing that padding the floats would keep."""
    if node.op != "pad" or node.attrs["mode"] != "constant" or node.attrs["value"] == 0:
        return True
    quantizer = _sole_quantizer(node.output)
    return quantizer is not None and quantizer.output.quant == quant


def _cancel(block: Block, node: Node) -> None:
    """Quantizing what was just dequantized changes the scale, or nothing."""
    codes = _codes_of(node.operands[0]) if node.op == "quantize" else node.operands[0]
    if codes is None or quant_of(codes) is None:
        return
    if codes.quant == node.output.quant:
        node.output.replace_with(codes)
        block.remove(node)
    else:
        node.op, node.inputs = "requantize", [codes]


def _join_norm(block: Block, rows: Node) -> None:
    norm = rows.operands[0].producer
    if norm is None or norm.op != "layer_norm":
        return
    if any(value.data is None for value in rows.operands[1:]):
        return
    joined = build("layer_norm_rows", *norm.inputs, *rows.inputs[1:], **norm.attrs)
    joined.sources, joined.outputs = norm.sources, (norm.output, *rows.outputs)
    for output in joined.outputs:
        output.producer = joined
    block.insert_before(norm, joined)
    block.remove(rows)
    block.remove(norm)


def is_int8(node: Node) -> bool:
    """Whether a lowered node computes on codes."""
    if node.op in (*WEIGHTED, "embedding"):
        return any(value.dtype == "int8" for value in node.operands)
    on_codes = any(quant_of(value) for value in node.operands)
    return on_codes and (is_light(node) or node.op not in _FLOAT_BY_DESIGN)


def _reason(node: Node) -> str:
    if node.op in CONVERSIONS or node.op in VIEWS or is_int8(node):
        return ""
    if node.reason or node.op in _FLOAT_BY_DESIGN:
        return node.reason or _FLOAT_BY_DESIGN[node.op]
    if not any(value.is_float for value in node.outputs):
        return "it gives indices or booleans, which are exact as they are"
    if node.op in (*WEIGHTED, "embedding", "matmul"):
        return "its operands are not both quantized"
    return "its operands are floats, and quantizing them would only add a step and error"
