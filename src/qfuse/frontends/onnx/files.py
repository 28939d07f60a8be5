"""Reads an ONNX model, and refuses one that is damaged, too large or reaches outside its folder."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, external_data_helper

from qfuse.errors import QfuseError
from qfuse.format.rules import MAX_BLOCK_DEPTH, MAX_FILE_BYTES, MAX_NODES, MAX_RANK, MAX_SIZE

# Protocol buffers' own limit. Larger models keep their weights in external data.
MAX_PROTO_BYTES = 2**31 - 1


def damaged(problem: object) -> QfuseError:
    return QfuseError(f"The ONNX model is damaged: {problem}. Download or export it again.")


def past_limit(amount: int, most: int, what: str) -> None:
    if amount > most:
        raise QfuseError(
            f"The ONNX model has {amount:,} {what}, and qfuse takes at most {most:,}. "
            "Export a smaller model, or split it."
        )


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def walk(graph: GraphProto | onnx.FunctionProto, depth: int = 0) -> Iterator[NodeProto]:
    """Every node, each followed by those nested in it."""
    past_limit(depth, MAX_BLOCK_DEPTH, "levels of nested graphs")
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from walk(inner, depth + 1)


def read(source: str | os.PathLike[str] | ModelProto) -> ModelProto:
    """The model with all its data. One that is passed in is never changed."""
    model = source if isinstance(source, ModelProto) else _parse(Path(source))
    if not (model.ir_version and model.graph.output and model.opset_import):
        raise damaged("it lacks a version, or a graph with outputs")
    past_limit(sum(1 for _ in walk(model.graph)), MAX_NODES, "nodes")
    _check_text(model)
    tensors = list(_tensors(model))
    for tensor in tensors:
        past_limit(len(tensor.dims), MAX_RANK, f"axes in the tensor {tensor.name!r}")
        past_limit(math.prod(tensor.dims), MAX_SIZE, f"elements in the tensor {tensor.name!r}")
    if external := [t for t in tensors if external_data_helper.uses_external_data(t)]:
        if isinstance(source, ModelProto):
            raise QfuseError(
                "The ModelProto's weights are in external files that were not loaded. "
                "Pass the model's path instead."
            )
        _load_external(external, Path(source))
    return model


def _parse(path: Path) -> ModelProto:
    try:
        if path.exists() and not path.is_file():
            raise QfuseError(f"{path} is not a file. Give the path of an .onnx file.")
        past_limit(path.stat().st_size, MAX_PROTO_BYTES, "bytes in its main file")
        return onnx.load_model(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise QfuseError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except DecodeError:
        raise QfuseError(
            f"{path} is not an ONNX model, or is damaged or cut short. Download or export it again."
        ) from None


def _check_text(message: Message) -> None:
    """Protocol buffers give bytes for a string that is not UTF-8."""
    for field in message.DESCRIPTOR.fields:
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name != "doc_string":
            content = getattr(message, field.name)
            if isinstance(content, Message) and not message.HasField(field.name):
                continue
            for item in [content] if isinstance(content, str | bytes | Message) else content:
                if isinstance(item, bytes):
                    raise damaged(f"a {field.name} is not text")
                if isinstance(item, Message):
                    _check_text(item)


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    yield from model.graph.initializer
    yield from (a.t for f in model.functions for a in f.attribute_proto if a.HasField("t"))
    for node in (n for graph in (model.graph, *model.functions) for n in walk(graph)):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        yield from (tensor for graph in subgraphs(node) for tensor in graph.initializer)


def _load_external(tensors: list[TensorProto], model: Path) -> None:
    total = 0
    for tensor in tensors:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        try:
            path = _inside_folder(location, model)
            size, offset = path.stat().st_size, int(entries.get("offset", 0))
            length = int(entries.get("length", size - offset))
            if not (path.is_file() and 0 <= offset <= offset + length <= size):
                raise damaged(f"{location} does not hold all the data of {tensor.name!r}")
            past_limit(length, MAX_PROTO_BYTES, f"bytes in the tensor {tensor.name!r}")
            past_limit(total := total + length, MAX_FILE_BYTES, "bytes of external data")
            with path.open("rb") as file:
                file.seek(offset)
                tensor.raw_data = file.read(length)
        except OSError as error:
            raise QfuseError(
                f"Cannot read the model's external data {location!r}: {error.strerror}. "
                "Put that file in the model's folder."
            ) from None
        except (ValueError, RuntimeError):
            raise damaged(f"the external data of {tensor.name!r} has no valid place") from None
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]


def _inside_folder(location: str, model: Path) -> Path:
    """A hub's cache links both the model and its data into one other folder, which counts too."""
    path = (model.parent / location).resolve()
    folders = (model.parent.resolve(), model.resolve().parent)
    plain = not Path(location).is_absolute() and ".." not in Path(location).parts
    if not (plain and any(map(path.is_relative_to, folders))):
        raise QfuseError(
            f"The model's external data {location!r} lies outside the model's folder, so it is "
            "not read. Save the model again with its data beside it."
        )
    return path
