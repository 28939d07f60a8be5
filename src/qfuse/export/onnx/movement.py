"""Operators that rearrange, join, pick or reduce elements."""

from typing import TypeAlias

import numpy as np

from qfuse.export.onnx.elementwise import widened
from qfuse.export.onnx.registry import translates
from qfuse.export.onnx.scope import Scope, Tensor
from qfuse.ir import ChannelQuantParams, Dim, Node, Shape, Size, Value
from qfuse.ir.sizes import call
from qfuse.ops import quant_of
from qfuse.ops.attributes import MAX_SIZE
from qfuse.ops.codes import quantize
from qfuse.ops.movement import PAD_MODES

Padding: TypeAlias = tuple[tuple[Dim, Dim], ...]

_REDUCTIONS = {"mean": "Mean", "sum": "Sum", "prod": "Prod", "amax": "Max", "amin": "Min"}
_BEFORE_FIRST = -(2**31) + 1


@translates("reshape")
def reshape(scope: Scope, node: Node, x: Tensor) -> Tensor:
    return reshaped(scope, x, node.attrs["shape"])


def reshaped(scope: Scope, x: Tensor, shape: Shape) -> Tensor:
    if sum(isinstance(size, Size) for size in shape) <= 1 and 0 not in shape:
        return x.apply("Reshape", scope.sizes([-1 if isinstance(n, Size) else n for n in shape]))
    return x.apply("Reshape", scope.sizes(shape), allowzero=1)


@translates("permute")
def permute(scope: Scope, node: Node, x: Tensor) -> Tensor:
    return x.apply("Transpose", perm=list(node.attrs["axes"])) if node.attrs["axes"] else x


@translates("expand")
def expand(scope: Scope, node: Node, x: Tensor) -> Tensor:
    old, new = node.operands[0].shape, node.attrs["shape"]
    pairs = list(zip(old, new, strict=False))
    if 0 < len(old) == len(new) and all(m in (1, n) for m, n in pairs):
        # OpenVINO 2026.5 can get one of two Expands wrong, but not Tiles.
        return x.apply("Tile", scope.sizes([1 if m == n else n for m, n in pairs]))
    return x.apply("Expand", scope.sizes(new))


@translates("slice")
def slice_(scope: Scope, node: Node, x: Tensor) -> Tensor:
    axis, start, length, step = (node.attrs[key] for key in ("axis", "start", "length", "step"))
    stop = scope.sizes([start + length * step])
    if isinstance(step, Size) or step < 0:  # A negative stop would count from the end.
        stop = stop.like([_BEFORE_FIRST]).where(stop.compare("lt", 0), stop)
    return x.apply("Slice", scope.sizes([start]), stop, scope.sizes([axis]), scope.sizes([step]))


def _slice(scope: Scope, x: Tensor, axis: int, start: Dim, stop: Dim) -> Tensor:
    return x.apply("Slice", *[scope.sizes([size]) for size in (start, stop, axis)])


@translates("cat")
def cat(scope: Scope, node: Node, first: Tensor, *rest: Tensor) -> Tensor:
    return first.apply("Concat", *rest, axis=node.attrs["axis"])


def pad_sizes(padding: Padding) -> list[Dim]:
    """ONNX's order: every axis's padding before, then every axis's after."""
    return [sides[end] for end in (0, 1) for sides in padding]


def padded(scope: Scope, x: Value, padding: Padding, fill: float = 0) -> Tensor:
    """8-bit codes are padded as such: between a DQ and a Q, OpenVINO ignores their zero point.

    ONNX Runtime cannot pad 16-bit codes.
    """
    sizes, quant = scope.sizes(pad_sizes(padding)), quant_of(x)
    if quant is None or quant.bits > 8:
        held = widened(scope.real(x))
        return held.apply("Pad", sizes, held.like(fill))
    codes = scope.stored(x).apply("Pad", sizes, quantize(np.asarray(fill), quant))
    return scope.dequantize(codes, quant)


@translates("pad", operands=False)
def pad(scope: Scope, node: Node) -> Tensor:
    mode, padding = node.attrs["mode"], node.attrs["padding"]
    if mode == "constant":
        return padded(scope, node.operands[0], padding, node.attrs["value"])
    x = widened(scope.real(node.operands[0]))
    if mode != "circular":
        return x.apply("Pad", scope.sizes(pad_sizes(padding)), mode=PAD_MODES[mode])
    # Not every runtime has ONNX's wrapping mode.
    for axis, (size, (before, after)) in enumerate(
        zip(node.operands[0].shape, padding, strict=True)
    ):
        if (before, after) != (0, 0):
            ends = [_slice(scope, x, axis, *span) for span in ((size - before, size), (0, after))]
            x = ends[0].apply("Concat", x, ends[1], axis=axis)
    return x


@translates("index")
def index(scope: Scope, node: Node, x: Tensor, *indices: Tensor) -> Tensor:
    axis, rank = node.attrs["axis"], node.operands[0].rank
    if len(indices) == 1:
        return x.apply("Gather", indices[0], axis=axis)
    # GatherND indexes the leading axes, so the others step aside and come back.
    stop, picked = axis + len(indices), node.output.rank - rank + len(indices)
    shape = scope.sizes(node.output.shape[axis : axis + picked])
    columns = [i.apply("Expand", shape).unsqueeze(-1) for i in indices]
    x = x.apply("Transpose", perm=[*range(axis, stop), *range(axis), *range(stop, rank)])
    x = x.apply("GatherND", columns[0].apply("Concat", *columns[1:], axis=-1))
    order = [*range(picked, picked + axis), *range(picked), *range(picked + axis, node.output.rank)]
    return x.apply("Transpose", perm=order) if axis else x


@translates("embedding", operands=False)
def embedding(scope: Scope, node: Node) -> Tensor:
    """Rows are picked before they are dequantized, so that the table stays in int8."""
    table, ids = node.operands[0], scope.stored(node.operands[1])
    rows = scope.stored(table).apply("Gather", ids).cast("float32")
    if isinstance(table.quant, ChannelQuantParams):
        return rows * scope.emit("Gather", table.quant.scales[:, None], ids)
    return rows


@translates("arange")
def arange(scope: Scope, node: Node) -> Tensor:
    return scope.arange(node.attrs["length"])


@translates("size")
def size(scope: Scope, node: Node) -> Tensor:
    return scope.size(node.attrs["value"])


@translates(*_REDUCTIONS)
def reduce(scope: Scope, node: Node, x: Tensor) -> Tensor:
    axes, keep = node.attrs["axes"], node.attrs["keepdim"]
    if node.op == "mean" and axes == (2, 3) and node.operands[0].rank == 4 and keep:
        return x.apply("GlobalAveragePool")  # Unlike ReduceMean, it has integer kernels.
    if 1 in axes and node.operands[0].quant:
        # OpenVINO 2026.5 reduces codes wrongly over channels. This no-op keeps them in float.
        x = x.combine("Max", np.finfo(np.float32).min)
    return widened(x).reduce(f"Reduce{_REDUCTIONS[node.op]}", axes, keep)


@translates("argmax")
def argmax(scope: Scope, node: Node, x: Tensor) -> Tensor:
    axis, keep = node.attrs["axes"][0], int(node.attrs["keepdim"])
    return widened(x).apply("ArgMax", dtype="int64", axis=axis, keepdims=keep)


@translates("cumsum")
def cumsum(scope: Scope, node: Node, x: Tensor) -> Tensor:
    return x.apply("CumSum", scope.size(node.attrs["axis"]))


@translates("cumprod")
def cumprod(scope: Scope, node: Node, x: Tensor) -> Tensor:
    """ONNX has none. Each round doubles the number of factors that every element has gathered."""
    axis = node.attrs["axis"]
    length = node.output.shape[axis]
    rounds = (length - 1).bit_length() if isinstance(length, int) else MAX_SIZE.bit_length()
    for shift in (2**i for i in range(rounds)):
        ones = call("min", shift, length)
        padding = tuple((ones * (a == axis), 0) for a in range(node.output.rank))
        earlier = _slice(scope, x, axis, 0, length - ones)
        x = x * earlier.apply("Pad", scope.sizes(pad_sizes(padding)), x.like(1))
    return x
