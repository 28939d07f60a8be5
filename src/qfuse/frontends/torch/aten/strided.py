"""`as_strided` addresses the memory behind a tensor, and a graph's values have no memory.

So the call is first restated on the tensor that owns that memory, flattened in its order.
"""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from qfuse.frontends.torch.builder import Builder, translates
from qfuse.frontends.torch.errors import need
from qfuse.frontends.torch.mutation import is_operator
from qfuse.ir import Dim, Value
from qfuse.ops.composites import flatten
from qfuse.torch_internals import assert_scalar, schema


def addresses_memory(name: str) -> bool:
    return name in ("as_strided", "as_strided_copy", "as_strided_scatter")


def checks_of_offsets(graph: fx.Graph) -> set[fx.Node]:
    """Export checks where in memory a slice starts if data decides it. A graph has no need to."""
    checks: set[fx.Node] = set()
    for offset in graph.nodes:
        if offset.target is torch.ops.aten.sym_storage_offset.default:
            reached = [offset]
            for node in reached:
                reached += [user for user in node.users if user not in reached]
            if not any(map(_gives_tensors, reached)):
                checks.update(reached)
    return checks


def _gives_tensors(node: fx.Node) -> bool:
    is_check = node.target is assert_scalar
    return not (is_check or isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool))


def restated(b: Builder, node: fx.Node, known: Mapping[fx.Node, Any]) -> tuple[Any, ...]:
    """The call's arguments, with an operand that is row-major and starts at its memory's start."""
    names = [argument.name for argument in schema(node.target).arguments]
    given: dict[str, Any] = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    view, owner = given["self"], _owner(given["self"])
    order = _memory_order(owner.meta["val"])
    arguments = {name: fx.node.map_arg(given.get(name), known.__getitem__) for name in names}
    if arguments["storage_offset"] is None:
        arguments["storage_offset"] = b.symbols.dim(view.meta["val"].storage_offset())
    if "src" in arguments:
        need(view is owner and order == sorted(order), "it writes through the strides of a view")
    else:
        arguments["self"] = flatten(b, b.permute(known[owner], order))
    return tuple(arguments.values())


def _owner(node: Any) -> Any:
    while True:
        parent = node.args[0] if node.target is operator.getitem else node
        if not is_operator(parent.target) or schema(parent.target).is_mutable:
            return node
        source = parent.args[0] if parent.args else None
        traced = source.meta.get("val") if isinstance(source, fx.Node) else None
        storage = node.meta["val"].untyped_storage()
        if not torch.is_tensor(traced) or traced.untyped_storage() is not storage:
            return node
        node = source


def _memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes from the slowest, of a tensor that fills its memory."""
    sizes, strides = ([_example(n) for n in ns] for ns in (tensor.shape, tensor.stride()))
    long = [axis for axis, size in enumerate(sizes) if size != 1]
    by_stride = sorted(long, key=strides.__getitem__)
    step, fills = 1, _example(tensor.storage_offset()) == 0
    for axis in by_stride:
        fills &= strides[axis] == step
        step *= sizes[axis]
    need(fills, "it takes strides through memory that the graph does not hold")
    return [by_stride.pop() if axis in long else axis for axis in range(tensor.dim())]


def _example(size: Any) -> int:
    example: Any = size.node.hint if isinstance(size, torch.SymInt) else size
    need(example is not None, "it takes strides that depend on the data")
    return int(example)


def _addresses(b: Builder, sizes: list[Dim], strides: list[Dim], offset: Dim) -> Value:
    addresses = b.cast(offset, "int64")
    for axis, stride in enumerate(strides):
        along = b.op("mul", b.positions(tuple(sizes), axis), b.cast(stride, "int64"))
        addresses = b.op("add", addresses, along)
    return addresses


@translates("as_strided as_strided_copy")
def as_strided(b: Builder, memory: Value, *layout: Any) -> Value:
    return b.op("index", memory, _addresses(b, *layout))


@translates("as_strided_scatter")
def as_strided_scatter(b: Builder, x: Value, part: Value, *layout: Any) -> Value:
    y = b.op("scatter", flatten(b, x), b.cast(part, x.dtype), _addresses(b, *layout))
    return b.reshape(y, x.shape)
