"""Operators that rearrange, cut, join or pad."""

import itertools
from collections.abc import Sequence
from typing import Any

from qfuse.format.rules import MAX_SIZE
from qfuse.frontends.onnx.builder import Builder, Numbers, axis_in, translates
from qfuse.ir import Dim, Value
from qfuse.ir.sizes import count
from qfuse.ops.graph_builder import Operand
from qfuse.ops.registry import require
from qfuse.passes.kinds import scalar

_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def axes_in(b: Builder, axes: Numbers, rank: int) -> list[int]:
    return [axis_in(axis, rank) for axis in b.integers(axes, "list of axes")]


@translates("Reshape", moves=True)
def reshape(b: Builder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = b.known_sizes(shape)
    if sizes is None or any(_is_open(b, size) for size in sizes):
        return b.reshape(x, b.sizes(_resolved_shape(b, x, shape, allowzero)))
    sizes = [x.shape[at] if n == 0 and not allowzero else n for at, n in enumerate(sizes)]
    if -1 in sizes:
        rest = [size for size in sizes if size != -1]
        sizes[sizes.index(-1)] = _quotient(list(x.shape), rest)
    return b.reshape(x, sizes)


def _is_open(b: Builder, size: Dim) -> bool:
    """Whether a computed size may be -1."""
    return not isinstance(size, int) and b.symbols.assume("lt", size, 0) != 0


def _quotient(sizes: list[Dim], divisors: Sequence[Dim]) -> Dim:
    """Equal factors cancel first, since a sum of terms would not divide."""
    rest = []
    for divisor in divisors:
        if divisor in sizes:
            sizes.remove(divisor)
        else:
            rest.append(divisor)
    require(count(rest) != 0, "the size -1 stands beside a size of 0")
    return count(sizes) // count(rest)


def _resolved_shape(b: Builder, x: Value, shape: Value, allowzero: int) -> Value:
    """The shape with its zeros and its -1 replaced at run time."""
    rank = b.fixed(shape.shape[0], "rank")
    if not allowzero:
        own = b.vector([*x.shape, *[0] * rank][:rank])
        shape = b.where(b.apply("eq", shape, 0), own, shape)
    free = b.apply("lt", shape, 0)
    known = b.apply("maximum", b.op("prod", b.where(free, 1, shape), axes=(0,)), 1)
    return b.where(free, b.apply("floor_divide", count(x.shape), known), shape)


@translates("Flatten", moves=True)
def flatten(b: Builder, x: Value, *, axis: int = 1) -> Value:
    return b.reshape(x, (count(x.shape[:axis]), count(x.shape[axis:])))


@translates("Squeeze", moves=True)
def squeeze(b: Builder, x: Value, axes: Numbers | None = None) -> Value:
    if axes is None or not (chosen := axes_in(b, axes, x.rank)):
        ones = [b.fixed(b.symbols.assume("eq", size, 1), "rank") for size in x.shape]
        chosen = [axis for axis, is_one in enumerate(ones) if is_one]
    return b.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in chosen])


@translates("Unsqueeze", moves=True)
def unsqueeze(b: Builder, x: Value, axes: Numbers) -> Value:
    shape = list(x.shape)
    for axis in sorted(axes_in(b, axes, x.rank + len(b.integers(axes, "list of axes")))):
        shape.insert(axis, 1)
    return b.reshape(x, shape)


@translates("Transpose", moves=True)
def transpose(b: Builder, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    require(perm is None or sorted(perm) == list(range(x.rank)), "the axes are not a permutation")
    return b.permute(x, list(reversed(range(x.rank))) if perm is None else perm)


@translates("Expand", moves=True)
def expand(b: Builder, x: Value, shape: Value) -> Value:
    """Either side may be the one that is 1."""
    given = b.sizes(shape)
    x = b.reshape(x, (*[1] * (len(given) - x.rank), *x.shape))
    sizes = [*[1] * (x.rank - len(given)), *given]
    for axis, (own, size) in enumerate(zip(x.shape, sizes, strict=True)):
        if own in (1, size):
            continue
        if isinstance(own, int) or size == 1:
            sizes[axis] = own
        elif (same := b.symbols.assume("eq", own, size)) == 0:
            x = b.with_one(x, axis)
            sizes[axis] = size if x.shape[axis] == 1 else own
        elif same != 1:
            sizes[axis] = size + b.symbols.compare("eq", size, 1) * (own - size)
    return b.expand(x, sizes)


@translates("Tile", moves=True)
def tile(b: Builder, x: Value, repeats: Value) -> Value:
    for axis, times in zip(range(x.rank), b.sizes(repeats), strict=True):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if times != 1:
            copies = b.expand(b.unsqueeze(x, axis), (*before, times, size, *after))
            x = b.reshape(copies, (*before, times * size, *after))
    return x


@translates("Concat")
def concat(b: Builder, *parts: Value, axis: int) -> Value:
    parts = tuple(part for part in parts if part.shape != (0,)) or parts
    return b.cat(parts, axis_in(axis, parts[0].rank))


@translates("Split", moves=True)
def split(
    b: Builder, x: Value, split: Numbers | None = None, *, axis: int = 0, num_outputs: int = 0
) -> tuple[Value, ...]:
    axis = axis_in(axis, x.rank)
    if split is None:
        parts, size = num_outputs or len(b.wanted), x.shape[axis]
        each = (size + parts - 1) // parts if num_outputs else size // parts
        lengths = [*[each] * (parts - 1), size - each * (parts - 1)]
    else:
        lengths = b.sizes(split)
    return tuple(cut(b, x, axis, lengths))


def cut(b: Builder, x: Value, axis: int, lengths: Sequence[Dim]) -> list[Value]:
    if x.shape[axis] == 0:
        return [x] * len(lengths)
    starts: Any = itertools.accumulate(lengths, initial=0)
    return [b.slice(x, axis, start, n) for start, n in zip(starts, lengths, strict=False)]


@translates("Slice", moves=True)
def slice_(
    b: Builder,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    bounds = list(zip(b.sizes(starts, signed=True), b.sizes(ends, signed=True), strict=True))
    chosen = range(len(bounds)) if axes is None else axes_in(b, axes, x.rank)
    strides = [1] * len(bounds) if steps is None else b.integers(steps, "step")
    for axis, (start, end), step in zip(chosen, bounds, strides, strict=True):
        size, backward = x.shape[axis], int(step < 0)
        step = max(min(step, MAX_SIZE), -MAX_SIZE)
        first = _position(b, start, size, 0, size - backward)
        reach = _position(b, end, size, -backward, size - backward) - first
        length = ((-reach if backward else reach) + abs(step) - 1) // abs(step)
        x = b.slice(x, axis, first, b.symbols.maximum(length, 0), step)
    return x


def _position(b: Builder, bound: Dim, size: Dim, low: int, high: Dim) -> Dim:
    """A slice's bound, which counts from the end if it is negative, and is kept within the axis."""
    symbols = b.symbols
    if isinstance(bound, int) and abs(bound) >= MAX_SIZE:
        return high if bound > 0 else low
    position = bound + size * symbols.assume("lt", bound, 0)
    return symbols.minimum(symbols.maximum(position, low), high)


@translates("Pad")
def pad(
    b: Builder,
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    amounts = b.sizes(pads, signed=True)
    chosen = range(x.rank) if axes is None else axes_in(b, axes, x.rank)
    require(len(amounts) == 2 * len(chosen), "the padding does not fit the axes")
    sides = dict(zip(chosen, zip(amounts, amounts[len(chosen) :], strict=False), strict=True))
    padding = [tuple(_positive_part(b, n) for n in sides.get(a, (0, 0))) for a in range(x.rank)]

    def cropped(y: Value) -> Value:
        """Negative padding takes elements away."""
        for axis, (before, after) in sides.items():
            start, end = padding[axis][0] - before, padding[axis][1] - after
            y = b.slice(y, axis, start, y.shape[axis] - start - end)
        return y

    if mode == "constant":
        return cropped(
            padded(b, x, padding, value=0 if value is None or 0 in value.shape else value)
        )
    return padded(b, cropped(x), padding, _PAD_MODES[mode])


def _positive_part(b: Builder, amount: Dim) -> Dim:
    return amount if b.symbols.assume("le", 0, amount) == 1 else b.symbols.maximum(amount, 0)


def padded(
    b: Builder, x: Value, padding: Sequence[Any], mode: str = "constant", value: Operand = 0
) -> Value:
    if all(sides == (0, 0) for sides in padding):
        return x
    if mode != "constant":
        return b.op("pad", x, padding=tuple(padding), mode=mode)
    if (number := scalar(value) if isinstance(value, Value) else value) is not None:
        return b.op("pad", x, padding=tuple(padding), value=number)
    assert isinstance(value, Value)
    inside = padded(b, b.full(x.shape, True, "bool"), padding)
    return b.where(inside, padded(b, x, padding), b.reshape(value, ()))


@translates("DepthToSpace", moves=True)
def depth_to_space(b: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    n, depth = blocksize, channels // blocksize**2
    groups, axes = {
        "DCR": ((n, n, depth), (3, 4, 1, 5, 2)),
        "CRD": ((depth, n, n), (1, 4, 2, 5, 3)),
    }[mode]
    blocks = b.permute(b.reshape(x, (batch, *groups, height, width)), (0, *axes))
    return b.reshape(blocks, (batch, depth, height * n, width * n))


@translates("SpaceToDepth", moves=True)
def space_to_depth(b: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    n, axes = blocksize, {"DCR": (3, 5, 1), "CRD": (1, 3, 5)}[mode]
    blocks = b.reshape(x, (batch, channels, height // n, n, width // n, n))
    shape = (batch, channels * n * n, height // n, width // n)
    return b.reshape(b.permute(blocks, (0, *axes, 2, 4)), shape)
