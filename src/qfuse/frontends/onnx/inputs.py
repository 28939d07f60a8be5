"""A model's inputs as the graph's parameters, with a symbol for each dynamic size."""

import keyword
from collections.abc import Mapping
from dataclasses import dataclass, field

from onnx import GraphProto, TensorShapeProto, ValueInfoProto

from qfuse.errors import QfuseError
from qfuse.frontends.onnx.symbols import Symbols
from qfuse.frontends.onnx.tensors import HELD_AS, type_name
from qfuse.ir import Array, Dim, Size, Value, symbol
from qfuse.ops.graph_builder import Unsupported, need

# What exporters call a size that has no name.
_NAMELESS = ("", "?", "-1", "None", "none", "unk")


@dataclass
class Fixings:
    """What earlier attempts at a translation found: inputs to fix, and symbols to replace."""

    inputs: set[str] = field(default_factory=set)
    sizes: dict[str, Dim] = field(default_factory=dict)

    def resolved(self, size: Dim) -> Dim:
        while isinstance(size, Size) and size.symbol in self.sizes:
            size = self.sizes[size.symbol]
        return size


def inputs_of(graph: GraphProto) -> list[ValueInfoProto]:
    """Older files list their weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [info for info in graph.input if info.name not in weights]


def declared_type(info: ValueInfoProto) -> str:
    try:
        need(info.type.HasField("tensor_type"), "it is not a tensor")
        return type_name(info.type.tensor_type.elem_type)
    except (Unsupported, KeyError) as error:
        reason = error if isinstance(error, Unsupported) else "its element type is unknown"
        raise QfuseError(
            f"qfuse cannot take the model's input {info.name!r}: {reason}. Export the model with "
            "tensors of floats, integers or booleans."
        ) from None


def declare(
    graph: GraphProto, example: Mapping[str, Array], fixings: Fixings, symbols: Symbols
) -> list[Value]:
    """A value for each input. Sizes share a symbol if they have one name and one example."""
    named: dict[tuple[str, int], Size] = {}

    def free(info: ValueInfoProto, axis: int, name: str) -> Dim:
        array = example[info.name]
        key = (name, array.shape[axis])
        if name in _NAMELESS or key not in named:
            stem = symbols.fresh(name if _is_usable(name) else _axis_name(array, axis))
            symbols.examples[stem], named[key] = array.shape[axis], symbol(stem)
        return fixings.resolved(named[key])

    values = []
    for info in inputs_of(graph):
        array = example[info.name]
        shape = [
            size
            if dim.HasField("dim_value") and dim.dim_value == size
            else free(info, axis, dim.dim_param)
            for axis, (dim, size) in enumerate(
                zip(_dimensions(info, array), array.shape, strict=True)
            )
        ]
        values.append(Value(HELD_AS[declared_type(info)], tuple(shape), name=info.name))
    return values


def _dimensions(info: ValueInfoProto, array: Array) -> list[TensorShapeProto.Dimension]:
    if not info.type.tensor_type.HasField("shape"):
        return [TensorShapeProto.Dimension()] * array.ndim
    dims = list(info.type.tensor_type.shape.dim)
    sizes = zip(dims, array.shape, strict=False)
    if len(dims) != array.ndim or any(0 < dim.dim_value != size for dim, size in sizes):
        shape = ", ".join(str(d.dim_value) if d.dim_value > 0 else "any" for d in dims)
        raise QfuseError(
            f"The input {info.name!r} has shape {list(array.shape)} in the first batch, but the "
            f"model takes [{shape}]. Give batches of that shape."
        )
    return dims


def _is_usable(name: str) -> bool:
    """A saved model spells its sizes as Python expressions."""
    spelled = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return spelled and len(name) <= 40 and name not in _NAMELESS and not name.startswith("unk__")


def _axis_name(array: Array, axis: int) -> str:
    if array.ndim == 4 and axis and array.dtype.kind == "f":
        channels_last = array.shape[3] <= 4 < array.shape[1]
        return ("channel_count", "height", "width")[(axis - 1 + channels_last) % 3]
    return "length" if axis else "batch"
