"""The graph behind the entry point on integers: it takes inputs that are already quantized."""

from qfuse import ops
from qfuse.ir import Block, Graph, QuantParams, Value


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


def _skip_round_trips(body: Block, floats: Value, codes: Value) -> None:
    for user in list(floats.users):
        if user.op == "quantize" and user.output.quant == codes.quant:
            user.output.replace_with(codes)
        elif user.operator.is_view:
            view = ops.rebuild(user, x=codes)
            body.insert_before(user, view)
            _skip_round_trips(body, user.output, view.output)
