"""Turns dequantize, operator, quantize into the operator on codes."""

import numpy as np

from qfuse.ir import Block, ChannelQuantParams, Graph, Kind, Node, QuantParams, Value, constant
from qfuse.ops import Scales, build, quant_of
from qfuse.ops.codes import dequantize, quantize
from qfuse.ops.quantization import token_codes
from qfuse.passes.kinds import is_light
from qfuse.quantization.lookup import tabulate_chains
from qfuse.quantization.placement import WIDE_PRODUCT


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
    elif node.operator.shares_scale:
        _move_codes(block, node)
    elif node.op != "dequantize":
        _read_codes(node)
        if node.operator.scales is not Scales.NONE:
            _write_codes(block, node)


def _codes_of(value: Value | None) -> Value | None:
    """The codes that a float value was dequantized from."""
    if value is None or value.producer is None or value.producer.op != "dequantize":
        return None
    return value.producer.operands[0]


def _is_weight(value: Value | None) -> bool:
    return value is not None and isinstance(value.quant, ChannelQuantParams)


def _read_codes(node: Node) -> None:
    declared = node.operator
    codes = [_codes_of(value) for value in node.inputs]
    wanted = [declared.takes_codes(i) and quant_of(c) is not None for i, c in enumerate(codes)]
    if declared.kind is Kind.PRODUCT:
        wanted = [all((quant := quant_of(c)) and quant.bits == 8 for c in codes)] * len(codes)
    elif declared.has_weight:
        weight = declared.positions["weight"]
        for index, operand in enumerate(declared.operands):
            wanted[index] |= "weight" in operand.accepts and _is_weight(codes[index])
        if declared.is_layer and not (wanted[weight] and _read_tokens(node)):
            x = declared.positions["x"]
            wanted[x] = wanted[weight] = wanted[x] and wanted[weight]
    inputs = list(node.inputs)
    for index, held in enumerate(codes):
        if wanted[index]:
            inputs[index] = held
        elif held is not None and held.data is not None and held.quant is not None:
            inputs[index] = constant(dequantize(held.data, held.quant), name=held.name)
    node.inputs = inputs


def _read_tokens(layer: Node) -> bool:
    """Gives the layer the per-token codes behind its input, if there are any and it takes them."""
    source = layer["x"].producer
    tokens = token_codes(source) if source and source.operator.is_conversion else None
    if tokens is None or "row_scale" not in layer.operator.positions:
        return False
    layer["x"], layer["row_scale"], layer["row_zero_point"] = tokens
    return True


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
        node["table"] = constant(quantize(np.asarray(node["table"].data), quant))
    elif node.op != "clamp" and node.attrs.get("clamp") and _range_implies_clamp(node, quant):
        node.attrs["clamp"] = None


def _range_implies_clamp(node: Node, quant: QuantParams) -> bool:
    """Whether saturation alone gives the same codes, as for a ReLU when the zero point is 0."""
    gain = node.operand("gain")
    factors = np.ones(1, np.float32) if gain is None else gain.data
    if factors is None or (factors <= 0).any():
        return False
    low, high = node.attrs["clamp"]
    with np.errstate(over="ignore"):
        ends = [quantize(np.float32(bound) * factors, quant) for bound in (low, high)]
    return bool((ends[0] == quant.type.min).all() and (ends[1] == quant.type.max).all())


def _move_codes(block: Block, node: Node) -> None:
    """Moves codes, and dequantizes afterwards: a `quantize` that follows then cancels."""
    codes = _codes_of(node.operands[0])
    if codes is None or (quant := quant_of(codes)) is None or not _pads_alike(node, quant):
        return
    real = node.output
    result = Value(codes.dtype, real.shape, quant, real.name, producer=node)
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
    joined = build("layer_norm_rows", *norm.inputs, *rows.inputs[1:], **norm.attrs, **rows.attrs)
    joined.sources, joined.outputs = norm.sources, (norm.output, *rows.outputs)
    for output in joined.outputs:
        output.producer = joined
    block.insert_before(norm, joined)
    block.remove(rows)
    block.remove(norm)


def is_int8(node: Node) -> bool:
    """Whether a lowered node computes on codes."""
    if node.operator.has_weight:
        return _is_weight(node["weight"])
    if node.op == "attention":
        return node.attrs["bits"] is not None
    on_codes = any(quant_of(value) for value in node.operands)
    in_float = node.operator.scales is Scales.FLOAT or node.operator.why_float
    return on_codes and (is_light(node) or not in_float)


def _reason(node: Node) -> str:
    if node.operator.is_conversion or node.operator.is_view or is_int8(node):
        return ""
    if node.reason or node.operator.why_float:
        return node.reason or node.operator.why_float
    if not any(value.is_float for value in node.outputs):
        return "it gives indices or booleans, which are exact as they are"
    if node.operator.kind is Kind.PRODUCT and all(map(_codes_of, node.operands)):
        return WIDE_PRODUCT
    if node.operator.has_weight or node.operator.kind is Kind.PRODUCT:
        return "its operands are not both quantized"
    return "its operands are floats, and quantizing them would only add a step and error"
