"""Pooling and resizing over one to three axes."""

from typing import Any

from qfuse.frontends.torch.aten.indexing import largest_places
from qfuse.frontends.torch.builder import Builder, floats, number, per_axis, translates
from qfuse.frontends.torch.errors import need
from qfuse.ir import Value


def _rank(b: Builder) -> int:
    return next(rank for rank in (1, 2, 3) if f"{rank}d" in b.name)


def _spatial(b: Builder, op: str, x: Value, **attrs: Any) -> Value:
    """PyTorch lets the batch axis be absent."""
    floats(x)
    if x.rank == _rank(b) + 2:
        return b.op(op, x, **attrs)
    y = b.op(op, b.unsqueeze(x, 0), **attrs)
    return b.reshape(y, y.shape[1:])


def _window(b: Builder, op: str, x: Value, *window: Any, **attrs: Any) -> Value:
    kernel, stride, padding = window
    rank = _rank(b)
    whole = tuple(kernel) == x.shape[-rank:] and not any(padding)
    plain = attrs.get("divisor") is None and set(attrs.get("dilation", [1])) == {1}
    if whole and plain:
        return _spatial(b, f"adaptive_{op}", x, size=(1,) * rank)
    attrs["kernel"] = per_axis(kernel, rank, "kernel size")
    attrs["stride"] = per_axis(stride or kernel, rank, "stride")
    return _spatial(b, op, x, padding=per_axis(padding, rank, "padding"), **attrs)


@translates("max_pool1d max_pool2d max_pool3d")
@translates("max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices")
def max_pool(b: Builder, x: Value, *args: Any) -> Value | list[Value]:
    kernel, stride, padding, dilation, ceil_mode = args
    dilation = per_axis(dilation, _rank(b), "dilation")
    y = _window(b, "max_pool", x, *args[:3], dilation=dilation, ceil_mode=bool(ceil_mode))
    if "indices" not in b.name:
        return y
    window = (per_axis(sizes, _rank(b), "window") for sizes in (kernel, stride or kernel, padding))
    return [y, largest_places(b, x, *window, dilation)]


@translates("avg_pool1d avg_pool2d avg_pool3d")
def avg_pool(b: Builder, x: Value, *args: Any) -> Value:
    ceil_mode, count_padding, divisor = (*args, None)[3:6]
    need(divisor is None or number(divisor, "divisor") > 0, "its divisor is negative")
    attrs = {"ceil_mode": bool(ceil_mode), "count_padding": bool(count_padding), "divisor": divisor}
    return _window(b, "avg_pool", x, *args[:3], **attrs)


@translates("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d")
@translates("_adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_pool(b: Builder, x: Value, size: Any) -> Value:
    op = "adaptive_max_pool" if "max" in b.name else "adaptive_avg_pool"
    return x if x.shape == b.shape else _spatial(b, op, x, size=b.shape[-_rank(b) :])


def _resize(b: Builder, op: str, x: Value, scales: tuple[Any, ...], **attrs: Any) -> Value:
    """`scales` is one list, or one number for each axis. They set the sampling if given."""
    factors = scales[0] if isinstance(scales[0], list) else scales
    need(len({factor is None for factor in factors}) == 1, "only one axis has a scale factor")
    if factors[0] is not None:
        attrs["factors"] = tuple(float(number(factor, "scale factor")) for factor in factors)
    return _spatial(b, op, x, size=b.shape[2:], **attrs)


@translates("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
@translates("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d")
def upsample_nearest(b: Builder, x: Value, size: Any, *scales: Any) -> Value:
    return _resize(b, "resize_nearest", x, scales, exact="exact" in b.name)


@translates("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")
def upsample_linear(b: Builder, x: Value, size: Any, align_corners: bool, *scales: Any) -> Value:
    return _resize(b, "resize_linear", x, scales, align_corners=bool(align_corners))
