"""The graphs behind the entry points on integers, which take codes and may give them."""

from qfuse import ops
from qfuse.errors import QfuseError
from qfuse.ir import Block, Graph, QuantParams, Value
from qfuse.passes import journal
from qfuse.quantization.calibration.ranges import quant_for

# An output may pass its calibrated range so many times before its codes saturate.
_HEADROOM = 4


def input_quant(value: Value) -> QuantParams | None:
    """The scale that the model first quantizes an input by, if it does so before any arithmetic."""
    for user in value.users:
        if user.op == "quantize":
            return ops.quant_of(user.output)
        if user.operator.is_view and (quant := input_quant(user.output)):
            return quant
    return None


def taking_codes(graph: Graph) -> Graph:
    """A copy that gives, for codes, just what `graph` gives for the floats that they stand for."""
    graph = graph.copy()
    body = graph.body
    for index, param in enumerate(graph.inputs):
        if quant := input_quant(param):
            codes = body.params[index] = Value(quant.type.dtype, param.shape, quant, param.name)
            floats = ops.build("dequantize", codes)
            body.insert_after(codes, floats)
            param.replace_with(floats.output)
            _skip_round_trips(body, floats.output, codes)
    body.prune()
    return graph


def giving_codes(graph: Graph) -> Graph:
    """A copy whose float outputs are codes: the model's own if it ends in some, else 16 bits."""
    graph = graph.copy()
    body, ranges = graph.body, {n: ends for n, *ends in journal.read(graph, "output_ranges")}
    results = list(body.results)
    for index, output in enumerate(graph.outputs):
        if not output.is_float:
            continue
        if not (quant := _own_quant(output)):
            if index not in ranges:
                raise QfuseError(
                    f"Output {index} has no calibrated range, so it cannot be given as integers. "
                    "Quantize the float model again, or export without integer outputs."
                )
            low, high = ranges[index]
            quant = quant_for(_HEADROOM * low, _HEADROOM * high, bits=16)
        codes = ops.build("quantize", output, quant=quant)
        body.insert_before(body.end, codes)
        results[index] = codes.output
    body.results = results
    return graph


def _own_quant(floats: Value) -> QuantParams | None:
    if not (node := floats.producer):
        return None
    if node.operator.is_view:
        return _own_quant(node["x"])
    return ops.quant_of(node["x"]) if node.op == "dequantize" and node["x"].data is None else None


def _skip_round_trips(body: Block, floats: Value, codes: Value) -> None:
    for user in list(floats.users):
        if user.op == "quantize" and user.output.quant == codes.quant:
            user.output.replace_with(codes)
        elif user.operator.is_view:
            view = ops.rebuild(user, x=codes)
            body.insert_before(user, view)
            _skip_round_trips(body, user.output, view.output)
