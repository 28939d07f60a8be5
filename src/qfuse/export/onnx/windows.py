"""Pooling and resizing: ONNX's own operators where they mean the same, else gathered windows."""

from typing import Any

import numpy as np

from qfuse.export.onnx.movement import padded
from qfuse.export.onnx.registry import translates
from qfuse.export.onnx.scope import Scope, Tensor
from qfuse.ir import Dim, Node, Shape
from qfuse.ir.sizes import call, symbols_in
from qfuse.ops import Attrs, quant_of


@translates("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")
def pool(scope: Scope, node: Node, x: Tensor) -> Tensor:
    kind = "Max" if "max" in node.op else "Average"
    sizes, outputs = node.operands[0].shape[2:], node.output.shape[2:]
    if "size" in node.attrs and set(outputs) == {1}:
        return x.apply(f"Global{kind}Pool")
    if (attrs := _pool_attributes(node.attrs, sizes)) is not None:
        quant = quant_of(node.operands[0])
        if quant and quant.zero_point and attrs.get("count_include_pad") and any(attrs["pads"]):
            # OpenVINO would count the padding as code 0.
            sides = [(side, side) for side in (0, 0, *node.attrs["padding"])]
            x, attrs["pads"] = padded(scope, node.operands[0], tuple(sides)), [0] * len(sizes) * 2
        return x.apply(f"{kind}Pool", **attrs)
    for axis in range(len(sizes)):
        x = _pool_axis(scope, node, x, axis)
    return x


def _pool_attributes(attrs: Attrs, sizes: Shape) -> dict[str, Any] | None:
    """Those of ONNX's pooling, if it can do the same."""
    if "size" in attrs:
        pairs = list(zip(sizes, attrs["size"], strict=True))
        if any(not isinstance(n // m, int) or n % m != 0 for n, m in pairs):
            return None
        return {key: [n // m for n, m in pairs] for key in ("kernel_shape", "strides")}
    kernel, stride, padding = window = attrs["kernel"], attrs["stride"], attrs["padding"]
    if symbols_in(window) or attrs.get("divisor") is not None:
        return None
    # Runtimes disagree on a last window that starts in the padding, and on its divisor.
    may_overhang = any(s + p > k for k, s, p in zip(*window, strict=True))
    if attrs["ceil_mode"] and (may_overhang or attrs.get("count_padding")):
        return None
    own = {"dilations": attrs["dilation"]} if "dilation" in attrs else {}
    own = own or {"count_include_pad": int(attrs["count_padding"])}
    ceil = int(attrs["ceil_mode"])
    return {"kernel_shape": kernel, "strides": stride, "pads": padding * 2, "ceil_mode": ceil} | own


def _pool_axis(scope: Scope, node: Node, x: Tensor, axis: int) -> Tensor:
    attrs, size, outputs = node.attrs, node.operands[0].shape[axis + 2], node.output.shape[axis + 2]
    index, length = scope.arange(outputs).unsqueeze(1), scope.size(size)
    if "size" in attrs:
        count = scope.size(outputs)
        start, stop = index * length // count, ((index + 1) * length + count - 1) // count
        taps = start + scope.arange(call("floordiv", size, outputs) + 2)
    else:
        kernel, stride, padding = (attrs[key][axis] for key in ("kernel", "stride", "padding"))
        start, stop = index * scope.size(stride) - scope.size(padding), length
        taps = start + scope.arange(kernel) * (
            attrs["dilation"][axis] if "dilation" in attrs else 1
        )
    inside = taps.like(0).compare("le", taps).combine("And", taps.compare("lt", stop))
    trailing = range(2, node.output.rank - axis - 1)
    # A tap outside its window repeats the last one inside, which leaves the maximum as it is.
    last = taps.where(inside, 0).reduce("ReduceMax", [1], keep=True)
    windows = x.apply("Gather", taps.where(inside, last), axis=axis + 2)
    if "max" in node.op:
        return windows.reduce("ReduceMax", [axis + 3])
    sums = windows.where(inside.unsqueeze(*trailing), 0).reduce("ReduceSum", [axis + 3])
    if attrs.get("divisor") is not None:
        return sums / attrs["divisor"] if axis == 0 else sums
    if attrs.get("count_padding"):
        inside = taps.compare("lt", scope.size(size + attrs["padding"][axis]))
    return sums / inside.cast("float32").unsqueeze(*trailing).reduce("ReduceSum", [1])


def _whole_factors(node: Node) -> list[Dim] | None:
    """The factors, if the node enlarges each axis a whole number of times."""
    pairs = list(zip(node.output.shape[2:], node.operands[0].shape[2:], strict=True))
    factors = [new // old for new, old in pairs]
    whole = all(isinstance(new // old, int) and new % old == 0 for new, old in pairs)
    return factors if whole and list(node.attrs["factors"] or factors) == factors else None


def _positions(scope: Scope, node: Node, axis: int, offset: float) -> Tensor:
    """Where along the input each output, moved by `offset`, lies."""
    old, new = (value.shape[axis] for value in (node.operands[0], node.output))
    positions = scope.arange(new).cast("float32") + offset
    if node.attrs["factors"]:
        return positions * (1 / float(node.attrs["factors"][axis - 2]))
    return positions * (scope.size(old).cast("float32") / scope.size(new).cast("float32"))


def _pick(scope: Scope, node: Node, x: Tensor, axis: int, positions: Tensor) -> Tensor:
    last = scope.size(node.operands[0].shape[axis] - 1)
    return x.apply("Gather", positions.cast("int64").combine("Min", last), axis=axis)


@translates("resize_nearest")
def resize_nearest(scope: Scope, node: Node, x: Tensor) -> Tensor:
    if factors := _whole_factors(node):
        mode = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return scope.emit("Resize", x, None, np.array([1, 1, *factors], np.float32), **mode)
    for axis in range(2, node.output.rank):
        positions = _positions(scope, node, axis, 0.5 * node.attrs["exact"])
        if node.output.rank == 4 and not node.attrs["exact"]:
            # On a small map that it keeps or doubles, PyTorch ignores the factor.
            old, new = node.operands[0].shape[axis], node.output.shape[axis]
            small = call("le", sum(node.output.shape[2:]), 128)
            ignored = small * (call("eq", new, old) + call("eq", new, 2 * old))
            plain = scope.arange(new) // scope.size(call("max", new // old, 1))
            positions = plain.cast("float32").where(scope.size(ignored).cast("bool"), positions)
        x = _pick(scope, node, x, axis, positions)
    return x


@translates("resize_linear")
def resize_linear(scope: Scope, node: Node, x: Tensor) -> Tensor:
    corners = node.attrs["align_corners"]
    # OpenVINO resizes a volume of codes wrongly.
    plain = node.output.rank < 5 and (not node.attrs["factors"] or _whole_factors(node))
    if corners or plain:
        mode = "align_corners" if corners else "half_pixel"
        shape = scope.sizes(node.output.shape)
        return x.apply(
            "Resize", None, None, shape, mode="linear", coordinate_transformation_mode=mode
        )
    for axis in range(2, node.output.rank):
        old, new = (value.shape[axis] for value in (node.operands[0], node.output))
        positions = (_positions(scope, node, axis, 0.5) - 0.5).combine("Max", 0)
        changes = scope.size(old).compare("ne", scope.size(new))
        positions = positions.where(changes, scope.arange(new).cast("float32"))
        first = positions.apply("Floor")
        weight = (positions - first).unsqueeze(*range(1, node.output.rank - axis))
        left, right = (_pick(scope, node, x, axis, taps) for taps in (first, first + 1))
        x = left + (right - left) * weight
    return x
