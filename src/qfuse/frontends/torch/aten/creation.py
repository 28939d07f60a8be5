"""Tensors made from sizes and numbers. Those of fixed size are folded before they get here."""

from typing import Any

from qfuse.frontends.torch.builder import Builder, Operand, translates
from qfuse.ir import Value


@translates("zeros zeros_like new_zeros empty empty_like new_empty empty_strided zero")
@translates("ones ones_like new_ones")
def zeros(b: Builder, *args: Any, **options: Any) -> Value:
    return full(b, int("ones" in b.name))


@translates("full full_like new_full fill scalar_tensor")
def full(b: Builder, *args: Operand, **options: Any) -> Value:
    return b.expand(b.cast(args[-1], b.dtype), b.shape)


@translates("copy")
def copy(b: Builder, old: Value, new: Value, non_blocking: bool = False) -> Value:
    return full(b, new)


@translates("arange")
def arange(b: Builder, *bounds: Operand, **options: Any) -> Value:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    dtype = "float32" if b.dtype == "float32" else "int64"
    y = b.cast(b.op("arange", length=b.shape[0]), dtype)
    y = y if step == 1 else b.op("mul", y, b.cast(step, dtype))
    y = y if start == 0 else b.op("add", y, b.cast(start, dtype))
    return b.cast(y, b.dtype)


@translates("eye")
def eye(b: Builder, *sizes: Any, **options: Any) -> Value:
    return b.cast(b.op("eq", b.positions(b.shape, 0), b.positions(b.shape, 1)), b.dtype)
