"""Norms and softmax. Every norm that measures its input becomes a layer norm of a view."""

from typing import Any

import numpy as np
import torch

from qfuse.frontends.torch.builder import Builder, axis_of, data, floats, translates
from qfuse.frontends.torch.errors import need
from qfuse.ir import Shape, Value, constant
from qfuse.ir.sizes import count


def _standardize(b: Builder, x: Value, kept: Shape, eps: float) -> Value:
    """Zero mean and unit variance over all but the leading sizes `kept`."""
    rows = b.reshape(x, (*kept, count(x.shape) // (count(kept) or 1)))
    return b.reshape(b.op("layer_norm", rows, eps=float(eps)), x.shape)


def _affine(b: Builder, x: Value, weight: Value | None, bias: Value | None) -> Value:
    """Scales and shifts the channels."""
    given = [value for value in (weight, bias) if value is not None]
    if given and all(value.data is not None for value in given):
        zeros = np.zeros_like(data(given[0], "weight"))
        return b.op("batch_norm", x, weight or constant(zeros + 1), bias or constant(zeros))
    shape = (x.shape[1], *[1] * (x.rank - 2))
    x = x if weight is None else b.op("mul", x, b.reshape(weight, shape))
    return x if bias is None else b.op("add", x, b.reshape(bias, shape))


@translates("batch_norm native_batch_norm _native_batch_norm_legit_functional")
def batch_norm(b: Builder, x: Value, weight: Any, bias: Any, *rest: Any) -> Value:
    mean, variance, training, _, eps = rest[:5]
    b.name = "batch_norm"
    floats(x)
    need(x.rank > 1, "its input has no channels")
    if training:
        by_channel = _standardize(b, b.swap(x, 0, 1), x.shape[1:2], eps)
        return _affine(b, b.swap(by_channel, 0, 1), weight, bias)
    scale = 1 / np.sqrt(data(variance, "variance").astype(np.float64) + eps)
    shift = -data(mean, "mean") * scale
    if all(value is None or value.data is not None for value in (weight, bias)):
        factor, offset = 1 if weight is None else weight.data, 0 if bias is None else bias.data
        scale, shift, weight, bias = scale * factor, shift * factor + offset, None, None
    y = b.op("batch_norm", x, constant(np.float32(scale)), constant(np.float32(shift)))
    return _affine(b, y, weight, bias)


@translates("_native_batch_norm_legit_no_training _batch_norm_no_update")
def batch_norm_in_evaluation(b: Builder, *args: Any) -> Value:
    return batch_norm(b, *args[:5], False, *args[5:])


@translates("_native_batch_norm_legit")
def batch_norm_without_statistics(b: Builder, *args: Any) -> Value:
    absent: tuple[Any, ...] = (None,) * (8 - len(args))
    return batch_norm(b, *args[:3], *absent, *args[3:])


@translates("instance_norm")
def instance_norm(b: Builder, x: Value, weight: Any, bias: Any, *rest: Any) -> Value:
    _, _, measures, _, eps, _ = rest
    if not measures:
        return batch_norm(b, x, weight, bias, *rest)
    return _affine(b, _standardize(b, x, x.shape[:2], eps), weight, bias)


@translates("group_norm")
def group_norm(b: Builder, x: Value, groups: int, weight: Any, bias: Any, *rest: Any) -> Value:
    return _affine(b, _standardize(b, x, (x.shape[0], groups), rest[0]), weight, bias)


@translates("native_group_norm")
def native_group_norm(b: Builder, x: Value, weight: Any, bias: Any, *rest: Any) -> Value:
    *_, groups, eps = rest
    return group_norm(b, x, groups, weight, bias, eps)


def _row_norm(b: Builder, x: Value, axes: int, weight: Any, bias: Any, **attrs: Any) -> Value:
    size = count(x.shape[-axes:])
    rows = b.reshape(x, (*x.shape[:-axes], size))
    if all(value is None or value.data is not None for value in (weight, bias)):
        terms = [value and b.reshape(value, (size,)) for value in (weight, bias)]
        return b.reshape(b.op("layer_norm", rows, *terms, **attrs), x.shape)
    y = b.reshape(b.op("layer_norm", rows, **attrs), x.shape)
    y = y if weight is None else b.op("mul", y, weight)
    return y if bias is None else b.op("add", y, bias)


@translates("layer_norm native_layer_norm")
def layer_norm(b: Builder, x: Value, shape: Shape, weight: Any, bias: Any, *rest: Any) -> Value:
    return _row_norm(b, x, len(shape), weight, bias, eps=float(rest[0]))


@translates("rms_norm _fused_rms_norm")
def rms_norm(b: Builder, x: Value, shape: Shape, weight: Any, eps: float | None) -> Value:
    if eps is None:
        eps = torch.finfo(torch.promote_types(b.traced.dtype, torch.float32)).eps
    return _row_norm(b, x, len(shape), weight, None, eps=float(eps), rms=True)


@translates("softmax _softmax log_softmax _log_softmax special_softmax special_log_softmax")
def softmax(b: Builder, x: Value, dim: int, *dtype: Any, **named_dtype: Any) -> Value:
    need(b.dtype == "float32", "it is native only for floats")
    return b.op("softmax", b.cast(x, "float32"), axis=axis_of(x, dim), log="log" in b.name)
