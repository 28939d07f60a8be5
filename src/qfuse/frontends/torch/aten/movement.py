"""Operators that keep, rearrange, join or pad their elements."""

from typing import Any

from qfuse.frontends.torch.aten.ordering import repeated_positions
from qfuse.frontends.torch.builder import Builder, axis_of, number, translates
from qfuse.frontends.torch.errors import need
from qfuse.frontends.torch.tensors import narrow
from qfuse.ir import Dim, Value
from qfuse.ir.sizes import call, count
from qfuse.ops import composites

_PAD_MODES = {"reflection": "reflect", "replication": "replicate"}


@translates("alias clone contiguous detach lift_fresh lift_fresh_copy positive resolve_conj")
@translates("resolve_neg to _to_copy type_as alias_copy detach_copy")
def same(b: Builder, x: Value, *args: Any, **kwargs: Any) -> Value:
    return b.cast(x, b.dtype)


@translates("dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout")
def dropout(b: Builder, x: Value, probability: float, train: bool) -> Value:
    need(train is False or probability == 0, "it drops elements at random, also in evaluation")
    return x


@translates("view reshape _unsafe_view view_copy view_as reshape_as flatten unflatten ravel")
@translates("squeeze squeeze_copy unsqueeze unsqueeze_copy _reshape_alias")
def reshape(b: Builder, x: Value, *args: Any) -> Value:
    need(x.dtype == b.dtype, "it reads its bytes as another dtype")
    return b.reshape(x, b.shape)


@translates("expand expand_as expand_copy broadcast_to")
def expand(b: Builder, x: Value, *args: Any, **kwargs: Any) -> Value:
    return b.expand(x, b.shape)


@translates("broadcast_tensors")
def broadcast_tensors(b: Builder, tensors: list[Value]) -> list[Value]:
    return [b.expand(x, b.shape) for x in tensors]


@translates("permute permute_copy")
def permute(b: Builder, x: Value, dims: list[int]) -> Value:
    return b.permute(x, [dim % x.rank for dim in dims])


@translates("transpose transpose_copy swapaxes swapdims mT")
def transpose(b: Builder, x: Value, first: int = -1, second: int = -2) -> Value:
    return b.swap(x, first, second)


@translates("t t_copy numpy_T")
def reverse_axes(b: Builder, x: Value) -> Value:
    return b.permute(x, range(x.rank)[::-1])


@translates("cat concat concatenate")
def cat(b: Builder, tensors: list[Value], dim: int) -> Value:
    # PyTorch skips an empty vector, whatever the rank of the rest.
    parts = [b.cast(x, b.dtype) for x in tensors if x.rank == len(b.shape)]
    return b.cat(parts, dim % len(b.shape))


@translates("stack")
def stack(b: Builder, tensors: list[Value], dim: int) -> Value:
    return cat(b, [b.unsqueeze(x, dim % len(b.shape)) for x in tensors], dim)


@translates("flip")
def flip(b: Builder, x: Value, dims: list[int]) -> Value:
    for axis in (axis_of(x, dim) for dim in dims):
        x = b.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@translates("roll")
def roll(b: Builder, x: Value, shifts: list[Dim], dims: list[int]) -> Value:
    if not dims:
        return b.reshape(roll(b, composites.flatten(b, x), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, (axis_of(x, dim) for dim in dims), strict=True):
        size = x.shape[axis]
        need(size != 0, "its operand is empty")
        tail = shift % size
        x = b.cat([b.slice(x, axis, size - tail, tail), b.slice(x, axis, 0, size - tail)], axis)
    return x


@translates("repeat tile")
def repeat(b: Builder, x: Value, repeats: list[Dim]) -> Value:
    rank = len(b.shape)
    sizes, times = ((*[1] * rank, *listed)[-rank:] for listed in (x.shape, repeats))
    # Only an axis that is both long and repeated needs a second one.
    narrow_shape: list[Dim] = []
    wide_shape: list[Dim] = []
    for size, copies in zip(sizes, times, strict=True):
        both = size != 1 and copies != 1
        narrow_shape += [1, size] if both else [size]
        wide_shape += [copies, size] if both else [copies * size]
    return b.reshape(b.expand(b.reshape(x, narrow_shape), wide_shape), b.shape)


@translates("repeat_interleave")
def repeat_interleave(b: Builder, x: Value, *args: Any, output_size: Any = None) -> Value:
    if not args:
        return b.cast(repeated_positions(b, x), b.dtype)
    repeats, dim = args
    x = composites.flatten(b, x) if dim is None else x
    after = axis_of(x, dim or 0) + 1
    if isinstance(repeats, Value):
        positions = repeated_positions(b, b.expand(repeats, x.shape[after - 1 : after]))
        return b.op("index", x, positions, axis=after - 1)
    repeated = b.expand(b.unsqueeze(x, after), (*x.shape[:after], repeats, *x.shape[after:]))
    return b.reshape(repeated, b.shape)


@translates("pixel_shuffle")
def pixel_shuffle(b: Builder, x: Value, factor: int) -> Value:
    blocks = b.reshape(x, (count(x.shape[:-3]), b.shape[-3], factor, factor, *x.shape[-2:]))
    return b.reshape(b.permute(blocks, (0, 1, 4, 2, 5, 3)), b.shape)


@translates("pixel_unshuffle")
def pixel_unshuffle(b: Builder, x: Value, factor: int) -> Value:
    height, width = b.shape[-2:]
    blocks = b.reshape(x, (count(x.shape[:-3]), x.shape[-3], height, factor, width, factor))
    return b.reshape(b.permute(blocks, (0, 1, 3, 5, 2, 4)), b.shape)


@translates("channel_shuffle native_channel_shuffle")
def channel_shuffle(b: Builder, x: Value, groups: Dim) -> Value:
    grouped = b.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return b.reshape(b.swap(grouped, 1, 2), x.shape)


@translates("pad")
def pad(b: Builder, x: Value, sides: list[Dim], mode: str, value: Any = None) -> Value:
    """PyTorch lists the last axis first, and crops where a side is negative."""
    pairs: list[tuple[Dim, Dim]] = [(0, 0)] * (x.rank - len(sides) // 2)
    pairs += reversed(list(zip(sides[::2], sides[1::2], strict=True)))
    padding = tuple((_added(b, before), _added(b, after)) for before, after in pairs)
    need(mode == "constant" or list(padding) == pairs, "it crops and pads at once")
    if any(side != 0 for pair in padding for side in pair):
        fill = narrow(number(value or 0, "fill value"), x.dtype).item()
        x = b.op("pad", x, padding=padding, mode=mode, value=fill)
    for axis, (given, added) in enumerate(zip(pairs, padding, strict=True)):
        if given != added:
            x = b.slice(x, axis, added[0] - given[0], b.shape[axis])
    return x


def _added(b: Builder, side: Dim) -> Dim:
    """What a side adds. One that pads the example stays a plain pad, which refuses to crop."""
    example = b.symbols.at_example(side)
    return call("max", side, 0) if example is None or example < 0 else side


@translates("constant_pad_nd")
def constant_pad(b: Builder, x: Value, sides: list[Dim], value: Any) -> Value:
    return pad(b, x, sides, "constant", value)


@translates("reflection_pad1d reflection_pad2d reflection_pad3d")
@translates("replication_pad1d replication_pad2d replication_pad3d")
def edge_pad(b: Builder, x: Value, sides: list[Dim]) -> Value:
    return pad(b, x, sides, _PAD_MODES[b.name.partition("_")[0]])
