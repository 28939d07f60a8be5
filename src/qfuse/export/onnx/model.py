"""The whole ONNX model: its inputs, outputs, guards and metadata."""

import json
import os
from collections.abc import Iterable, Iterator

import numpy as np
import onnx
from onnx import helper

from qfuse.errors import QfuseError
from qfuse.export.onnx import (  # noqa: F401
    elementary,
    elementwise,
    movement,
    ragged,
    recurrent,
    sampling,
    selection,
    transformer,
    weighted,
    windows,
)
from qfuse.export.onnx.blocks import describe, write_block
from qfuse.export.onnx.registry import TRANSLATIONS
from qfuse.export.onnx.scope import Scope, Tensor, Writer
from qfuse.format.atomic import write_atomically
from qfuse.ir import Graph, Guard, Node, Value
from qfuse.ir.constants import distinct_constants
from qfuse.ir.sizes import symbols_in

OPSET, IR_VERSION = 21, 10
LARGEST_FILE = 2**31 - 2**24  # Protobuf's limit, less room for the nodes.
_LISTED = 8


def export_onnx(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Writes the file whole or not at all, once ONNX's full checker has passed it."""
    data = to_onnx(graph).SerializeToString()
    try:
        onnx.checker.check_model(data, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise QfuseError(
            f"ONNX's checker refuses the exported model: {str(error).strip()} "
            "Save it as a .qf file instead."
        ) from None
    write_atomically(path, data)


def to_onnx(graph: Graph) -> onnx.ModelProto:
    _check_exportable(graph)
    writer, body = Writer(), graph.body
    scope, taken = writer.scope, set[str]()
    inputs = [
        Tensor(writer, _unique(value.name or "input", taken), value.dtype) for value in body.params
    ]
    results = write_block(scope, body, inputs)
    for guard in graph.guards:
        results[0] = _guarded(scope, results[0], guard)
    names, outputs = graph.signature.output_names(), []
    names |= {i: f"next_{slot.name}" for i, slot in enumerate(graph.state, len(graph.outputs))}
    for index, result in enumerate(results):
        outputs.append(Tensor(writer, _unique(names.get(index, "output"), taken), result.dtype))
        scope.add("Identity", [result], outputs[-1:])
    takes, gives = _described(inputs, body.params), _described(outputs, body.results)
    model = helper.make_model(
        helper.make_graph(scope.nodes, "model", takes, gives, scope.initializers),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="qfuse",
    )
    own = {str(k): v for k, v in graph.metadata.items() if not str(k).startswith("qfuse.")}
    if graph.state:
        own["qfuse.state"] = _described_state(graph, takes, gives)
    helper.set_model_props(model, {k: json.dumps(v, default=_listed) for k, v in own.items()})
    return model


def _described_state(
    graph: Graph, takes: list[onnx.ValueInfoProto], gives: list[onnx.ValueInfoProto]
) -> list[dict[str, object]]:
    """Which output the caller feeds to which input, and what to feed first."""
    ends = zip(graph.state, takes[len(graph.inputs) :], gives[len(graph.outputs) :], strict=True)
    return [
        {
            "input": before.name,
            "output": after.name,
            "dtype": slot.initial.dtype.name,
            "shape": slot.initial.shape,
            "initial": slot.initial.ravel() if slot.initial.any() else 0,
        }
        for slot, before, after in ends
    ]


def _check_exportable(graph: Graph) -> None:
    obstacles = list(dict.fromkeys(text for node in graph.walk() for text in _obstacles(node)))
    if obstacles:
        more = f", and {len(obstacles) - _LISTED} more" if len(obstacles) > _LISTED else ""
        raise QfuseError(
            f"ONNX export cannot express {', '.join(obstacles[:_LISTED])}{more}. Export a part "
            "of the model that is without them, or save it as a .qf file."
        )
    if not graph.body.results:
        raise QfuseError("The model returns no tensor, so there is nothing to export.")
    if sum(array.nbytes for _, array in distinct_constants([graph])) > LARGEST_FILE:
        raise QfuseError("An ONNX file holds at most 2 GB of weights. Save it as a .qf file.")


def _obstacles(node: Node) -> Iterator[str]:
    fused = filter(None, [node.attrs.get("activation")])
    if node.op == "torch":
        yield f"{node.name} ({node.attrs['target']}, which runs in PyTorch)"
    elif missing := [op for op in (node.op, *fused) if op not in TRANSLATIONS]:
        yield f"{node.name} ({missing[0]}, which has no translation)"
    elif node.op == "conv_transpose" and symbols_in(tuple(node.attrs.values())):
        yield f"{node.name} (a transposed convolution whose padding depends on the input's size)"


def _guarded(scope: Scope, output: Tensor, guard: Guard) -> Tensor:
    """ONNX has no assertion, so the output is made to need a reshape that fails with the guard."""
    scope.writer.layer = f"input sizes must meet {guard.text}"
    holds = scope.size(guard.condition).compare("ne", 0).cast("int64").unsqueeze(0)
    one = scope.emit("Reshape", np.ones(1, np.int64), holds, dtype="int64", allowzero=1)
    return output.apply("Reshape", output.apply("Shape", dtype="int64") * one, allowzero=1)


def _described(tensors: Iterable[Tensor], values: Iterable[Value]) -> list[onnx.ValueInfoProto]:
    return [
        describe(tensor, [size if isinstance(size, int) else str(size) for size in value.shape])
        for tensor, value in zip(tensors, values, strict=True)
    ]


def _listed(array: object) -> object:
    return np.asarray(array).tolist()


def _unique(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name
