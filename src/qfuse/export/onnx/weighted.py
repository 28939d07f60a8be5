"""Convolutions and linear layers, in the forms that runtimes fuse into integer kernels.

A runtime fuses DQ -> Conv -> Q and nothing longer, so whatever else our kernels do to the sums is
folded into the weights' scales where that is exact, and otherwise follows one more Q/DQ pair.
"""

from dataclasses import dataclass, replace

import numpy as np

from qfuse.export.onnx import epilogue
from qfuse.export.onnx.elementwise import ROW_CODES
from qfuse.export.onnx.movement import pad_sizes, padded, reshaped
from qfuse.export.onnx.registry import translates
from qfuse.export.onnx.scope import Scope, Tensor
from qfuse.ir import Array, ChannelQuantParams, GroupQuantParams, Node, QuantParams, Value
from qfuse.ir.quant import ACTIVATION_TYPES
from qfuse.ir.sizes import count, symbols_in
from qfuse.ops import quant_of
from qfuse.ops.codes import dequantize, quantize
from qfuse.ops.epilogue import activate
from qfuse.ops.quantization import TokenCodes, token_codes
from qfuse.ops.weights import PAIR_LIMIT, as_rows, pair_peaks

LARGEST_BIAS = 2.0**30


@dataclass(frozen=True)
class Weights:
    codes: Array
    scales: Array
    bias: Array | None
    groups: GroupQuantParams | None = None

    def times(self, gain: Array) -> "Weights":
        bias = None if self.bias is None else self.bias * gain
        return replace(self, scales=self.scales * gain, bias=bias)

    def with_room_for_bias(self, quant: QuantParams) -> "Weights":
        """Coarser codes in those nearly dead channels whose bias would overflow an int32."""
        if self.bias is None:
            return self
        needed = np.maximum(np.abs(self.bias) / LARGEST_BIAS, 1e-37) / quant.scale
        scales = np.maximum(self.scales, needed).astype(np.float32)
        shrink = (self.scales / scales).reshape(-1, *[1] * (self.codes.ndim - 1))
        if (shrink == 1).all():
            return self
        return Weights(np.rint(self.codes * shrink).astype(np.int8), scales, self.bias)

    def write(self, scope: Scope, transposed: bool = False) -> Tensor:
        """Without VNNI, runtimes add neighbouring u8 * s8 products in a saturating int16.
        Weights that could overflow it go as uint8, for which they have exact kernels."""
        codes = self.codes
        zero: Array = np.zeros(len(codes), np.int8)
        if codes.shape[1] > 1 and _largest_pair(codes) > PAIR_LIMIT:
            codes, zero = (array.view(np.uint8) ^ np.uint8(128) for array in (codes, zero))
        if self.groups and codes is self.codes:
            stored = scope.expanded(codes, self.groups, transposed)
        else:
            stored = scope.constant(codes.swapaxes(0, 1) if transposed else codes)
        return scope.emit("DequantizeLinear", stored, self.scales, zero, axis=int(transposed))

    def write_bias(self, scope: Scope, quant: QuantParams) -> Tensor | None:
        if self.bias is None:
            return None
        scales = self.scales * np.float32(quant.scale)
        codes = np.rint(self.bias / scales).astype(np.int32)
        return scope.emit("DequantizeLinear", codes, scales, np.zeros_like(codes), axis=0)


def _largest_pair(codes: Array) -> int:
    """With an odd number of input channels, runtimes differ in whether pairs start anew per tap."""
    rows = as_rows(codes)
    return int(max(pair_peaks(order).max() for order in (rows, rows.reshape(-1, codes.shape[1]))))


def _data(node: Node, name: str) -> Array | None:
    value = node.operand(name)
    return None if value is None else value.data


def _read(scope: Scope, node: Node, name: str) -> Tensor | None:
    value = node.operand(name)
    return None if value is None else scope.real(value)


def _is_wide(value: Value) -> bool:
    """Runtimes fuse no layer that reads or writes 16 bits: they compute it in float."""
    return (quant := quant_of(value)) is not None and quant.bits > 8


def _per_channel(node: Node, array: Array) -> Array:
    return array.reshape(-1, *[1] * (node.output.rank - 2)) if node.operator.is_spatial else array


@translates("conv", "conv_transpose", "linear", operands=False)
def weighted(scope: Scope, node: Node) -> Tensor:
    weight, gain = node["weight"], _data(node, "gain")
    weights = None
    if isinstance(weight.quant, ChannelQuantParams):
        assert weight.data is not None
        groups = weight.quant if isinstance(weight.quant, GroupQuantParams) else None
        weights = Weights(weight.data, weight.quant.scales, _data(node, "bias"), groups)
    residual = _read(scope, node, "residual")
    is_plain = residual is None and node.attrs["activation"] is None
    if (
        weights
        and gain is not None
        and is_plain
        and (gain > 0).all()
        and node.op != "conv_transpose"
    ):
        return _clamp_gained(scope, node, _sums(scope, node, weights.times(gain)), gain)
    result = _sums(scope, node, weights)
    if weights and node.op == "conv" and not is_plain and (inner := _inner_quant(node)):
        result = scope.rounded(result, inner)
    if residual is not None:
        result = result + residual
    if (slope := _data(node, "slope")) is not None:
        result = result.apply("PRelu", _per_channel(node, slope))
    elif gain is None:
        return epilogue.finish(scope, node, result)
    else:
        result = epilogue.activate(node, result)
    if node.attrs["clamp"]:
        result = epilogue.clamp(result, *node.attrs["clamp"])
    return result if gain is None else result * _per_channel(node, gain)


def _clamp_gained(scope: Scope, node: Node, x: Tensor, gain: Array) -> Tensor:
    """`clamp(y) * gain` for `x = y * gain`: each channel has its own bounds."""
    low, high = (_per_channel(node, gain) * b for b in node.attrs["clamp"] or (-np.inf, np.inf))
    quant = quant_of(node.output)
    if node.attrs["clamp"] is None or (quant and epilogue.is_implied(quant, low, high)):
        return x
    return (scope.rounded(x, quant) if quant else x).clip(low, high)


def _inner_quant(node: Node) -> QuantParams | None:
    """A scale for a convolution's own result, if there is one that costs little accuracy."""
    if any(map(_is_wide, (node["x"], node.output))):
        return None
    low, high = _telling_span(node)
    if node.attrs["inner_quant"] is not None:
        seen = QuantParams(*node.attrs["inner_quant"]).range
        low, high = max(low, seen[0]), min(high, seen[1])
    elif node.operand("residual"):
        return None
    if not 0 < high - low < np.inf:
        return None
    top = ACTIVATION_TYPES[8].max
    scale = (high - low) / (top - 1)
    return QuantParams(scale, min(np.ceil(-low / scale), top))


def _telling_span(node: Node) -> tuple[float, float]:
    """The span of a convolution's own result beyond which the step's codes no longer change."""
    quant, residual = quant_of(node.output), node.operand("residual")
    added = quant_of(residual)
    if quant is None or node.operand("gain") or node.operand("slope") or (residual and not added):
        return -np.inf, np.inf
    magnitudes = np.geomspace(1e-12, 1e12, 4800, dtype=np.float32)
    inputs = np.concatenate([-magnitudes[::-1], magnitudes])
    with np.errstate(all="ignore"):
        changes = np.flatnonzero(np.diff(quantize(activate(node.attrs, inputs), quant)))
    if not len(changes):
        return -np.inf, np.inf
    least, most = added.range if added else (0, 0)
    return min(inputs[changes[0]] - most, 0), max(inputs[changes[-1] + 1] - least, 0)


def _sums(scope: Scope, node: Node, weights: Weights | None) -> Tensor:
    """The products' sums with the bias, as real numbers."""
    x, quant = scope.real(node["x"]), quant_of(node["x"])
    if weights is not None and weights.bias is not None and _is_wide(node["x"]):
        # In steps of so fine a scale, the bias could overflow the int32 that runtimes make of it.
        return _sums(scope, node, replace(weights, bias=None)) + _per_channel(node, weights.bias)
    if node.op == "conv_transpose":
        weight = _inputs_first(scope, node, weights)
        bias = _read(scope, node, "bias") if weights is None or weights.bias is not None else None
    elif weights is None:
        weight, bias = scope.real(node["weight"]), _read(scope, node, "bias")
    elif tokens := token_codes(node):
        return _per_token(scope, tokens, weights)
    else:
        assert quant is not None
        weights = weights.with_room_for_bias(quant)
        weight, bias = weights.write(scope), weights.write_bias(scope, quant)
    if node.operator.is_spatial:
        return _convolve(scope, node, x, weight, bias)
    if node.output.rank == 2:
        return x.apply("Gemm", weight, bias, transB=1)
    rows = x.apply("Reshape", scope.sizes([-1, node["weight"].shape[1]]))
    rows = scope.rounded(rows, quant) if quant else rows
    return reshaped(scope, rows.apply("Gemm", weight, bias, transB=1), node.output.shape)


def _inputs_first(scope: Scope, node: Node, weights: Weights | None) -> Tensor:
    """A transposed convolution's weight as ONNX has it. With groups no axis holds the scales."""
    groups, (outputs, inputs, *kernel) = node.attrs["groups"], node["weight"].shape
    if weights is None:
        weight = scope.real(node["weight"])
    elif groups == 1:
        return weights.write(scope, transposed=True)
    else:
        weight = scope.constant(dequantize(weights.codes, ChannelQuantParams(weights.scales)))
    weight = reshaped(scope, weight, (groups, outputs // groups, inputs, count(kernel)))
    weight = weight.apply("Transpose", perm=[0, 2, 1, 3])
    return reshaped(scope, weight, (groups * inputs, outputs // groups, *kernel))


def _per_token(scope: Scope, tokens: TokenCodes, weights: Weights) -> Tensor:
    """`(codes - zero) * scale @ w` is `(codes @ w - zero * sum(w)) * scale`: an integer product."""
    codes, scale, zero = map(scope.stored, tokens)
    sums = scope.dequantize(codes, ROW_CODES) @ weights.write(scope, transposed=True)
    totals = np.asarray(weights.codes.sum(axis=1) * weights.scales)
    sums = (sums - zero.cast("float32").unsqueeze(-1) * totals) * scale.unsqueeze(-1)
    return sums if weights.bias is None else sums + weights.bias


def _convolve(scope: Scope, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    attrs, kernel = node.attrs, node["weight"].shape[2:]
    groups, pads = attrs["groups"], pad_sizes(attrs["padding"])
    window = {"strides": attrs["stride"], "dilations": attrs["dilation"], "kernel_shape": kernel}
    if node.op == "conv_transpose":
        window["output_padding"] = attrs["output_padding"]
        return x.apply("ConvTranspose", weight, bias, group=groups, pads=pads, **window)
    if symbols_in(attrs["padding"]):
        x = padded(scope, node["x"], ((0, 0), (0, 0), *attrs["padding"]))
        pads = [0] * len(pads)
    return x.apply("Conv", weight, bias, group=groups, pads=pads, **window)
