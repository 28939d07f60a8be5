"""What a graph must take and give to generate, and the sizes that a step adds to it."""

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Graph, Value, symbol

NEW, SCORED, CAPACITY = symbol("new_tokens"), symbol("scored_tokens"), symbol("cache_capacity")


def cannot_generate(reason: str) -> QfuseError:
    return QfuseError(
        f"This model cannot generate: {reason}. It can still be called on a whole sequence."
    )


def token_input(graph: Graph) -> Value:
    """The input that holds the ids of the tokens that are generated."""
    inputs = {param.name: param for param in graph.inputs}
    only = graph.inputs[0] if len(graph.inputs) == 1 else None
    ids = inputs.get("decoder_input_ids") or inputs.get("input_ids") or only
    if ids is None or ids.rank != 2 or np.dtype(ids.dtype).kind != "i":
        raise cannot_generate("it does not take token ids of shape [batch, length]")
    return ids


def source_inputs(graph: Graph) -> list[Value]:
    """The inputs of the encoder, if there is one."""
    has_encoder = token_input(graph).name.startswith("decoder_")
    return [v for v in graph.inputs if has_encoder and not v.name.startswith("decoder_")]


def logits_output(graph: Graph) -> Value:
    names = graph.signature.output_names()
    named = [graph.outputs[index] for index, name in names.items() if name == "logits"]
    logits = next(iter(named or graph.outputs), None)
    if logits is None or logits.rank != 3 or not logits.is_float:
        raise cannot_generate("it does not give logits of shape [batch, length, vocabulary]")
    return logits
