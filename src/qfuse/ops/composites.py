"""Gathers, scatters, sorts, masks and resizing, expanded into operators for any front end."""

import math
from collections.abc import Sequence

from qfuse.ir import Dim, Node, Value, symbol
from qfuse.ir.sizes import count
from qfuse.ops.graph_builder import GraphBuilder, Operand


def flatten(b: GraphBuilder, x: Value) -> Value:
    return b.reshape(x, (count(x.shape),))


def xor(b: GraphBuilder, x: Value, y: Value) -> Value:
    if x.dtype == "bool":
        return b.op("ne", x, y)
    return b.op("add", b.op("or", x, y), b.op("and", x, y), weights=(1, -1))


def indices_along(b: GraphBuilder, picks: Value, axis: int) -> list[Value]:
    """An index for every axis: `picks` for one, and an element's own position for the rest."""
    picks = b.cast(picks, "int64")
    return [picks if a == axis else b.positions(picks.shape, a) for a in range(picks.rank)]


def gather_along(b: GraphBuilder, x: Value, axis: int, picks: Value) -> Value:
    """`y[i, j] = x[i, picks[i, j]]`, for any rank and axis."""
    return b.op("index", x, *indices_along(b, picks, axis))


def scatter_along(
    b: GraphBuilder, x: Value, axis: int, picks: Value, updates: Value, reduce: str = "none"
) -> Value:
    """`x[i, picks[i, j]] = updates[i, j]`, for any rank and axis."""
    updates = b.expand(b.cast(updates, x.dtype), picks.shape)
    return b.op("scatter", x, updates, *indices_along(b, picks, axis), reduce=reduce)


def top_k(b: GraphBuilder, x: Value, axis: int, k: Dim, largest: bool = True) -> list[Value]:
    """Values and indices in order. Of equal values, the earlier comes first."""
    order = b.op("argsort", x, axis=axis, length=k, descending=bool(largest))
    return [gather_along(b, x, axis, order), order]


def bind(b: GraphBuilder, number: Value, name: str) -> Dim:
    """An integer scalar as a size. `name` must be a symbol that the graph does not have yet."""
    if number.data is not None:
        return int(number.data.item())
    b.nodes.append(Node("bind", [number], (), {"symbol": name}))
    return symbol(name)


def true_positions(b: GraphBuilder, mask: Value, name: str) -> Value:
    """Where the flattened mask is not zero. The new symbol `name` tells how often."""
    flat = flatten(b, b.cast(mask, "bool"))
    length = bind(b, b.op("sum", b.cast(flat, "int64"), axes=(0,)), name)
    return b.op("nonzero", flat, length=length)


def unravel(b: GraphBuilder, positions: Value, shape: Sequence[Dim]) -> list[Value]:
    """Positions in a flattened tensor as an index for each axis."""
    indices = []
    for size in reversed(shape[1:]):
        divisor = b.op("maximum", b.cast(size, "int64"), b.cast(1, "int64"))
        indices.append(b.op("remainder", positions, divisor))
        positions = b.op("floor_divide", positions, divisor)
    return [positions, *reversed(indices)][: len(shape)]


def nonzero(b: GraphBuilder, x: Value, name: str) -> Value:
    """The indices of what is not zero, as [axis, element]. The symbol `name` counts them."""
    positions = true_positions(b, x, name)
    rows = [b.unsqueeze(index, 0) for index in unravel(b, positions, x.shape)]
    return b.cat(rows, 0) if rows else b.expand(b.cast(0, "int64"), (0, *positions.shape))


def non_max_suppression(
    b: GraphBuilder, boxes: Value, scores: Value, threshold: float, floor: Value | None = None
) -> list[Value]:
    """The indices of `scores[..., n]` from the best down, and which of those boxes are kept.

    `boxes[..., n, 4]` broadcast to the scores, and hold the low corner and then the high one.
    With `floor`, only scores above it are candidates.
    """
    axis = scores.rank - 1
    ranked, order = top_k(b, scores, axis, scores.shape[axis])
    boxes = b.op("index", b.expand(boxes, (*scores.shape, 4)), *indices_along(b, order, axis))
    allowed = b.cast(True, "bool") if floor is None else b.op("lt", floor, ranked)
    kept = b.op("nms", boxes, b.expand(allowed, scores.shape), threshold=float(threshold))
    return [order, kept]


def resample(
    b: GraphBuilder,
    x: Value,
    axis: int,
    positions: Value,
    reach: Dim,
    *,
    cubic: float | None = None,
    stretch: Operand = 1.0,
    exclude_outside: bool = False,
) -> Value:
    """Interpolates an axis at float `positions`, from `reach` inputs on either side of each.

    The filter is linear, or Keys' with the coefficient `cubic`. Antialiasing widens it by
    `stretch`. Inputs past the ends repeat the edge or, with `exclude_outside`, do not count.
    """
    positions = b.unsqueeze(positions, 1)
    offsets = b.add(b.op("arange", length=2 * reach), 1 - reach)
    places = b.add(b.op("floor", positions), offsets)
    distance = b.op("abs", b.op("add", places, positions, weights=(1, -1)))
    weights = _filter(b, b.op("div", distance, b.cast(stretch, "float32")), cubic)
    last = b.cast(x.shape[axis] - 1, "float32")
    taps = b.op("minimum", b.op("clamp", places, clamp=(0.0, math.inf)), last)
    if exclude_outside:
        weights = b.op("where", weights, b.cast(0, "float32"), b.op("eq", taps, places))
    total = b.op("sum", weights, axes=(1,), keepdim=True)
    weights = b.op("div", weights, b.op("clamp", total, clamp=(1e-30, math.inf)))
    return b.op("resample", x, b.cast(taps, "int64"), weights, axis=axis)


def _filter(b: GraphBuilder, distance: Value, a: float | None) -> Value:
    if a is None:
        return b.op("clamp", b.add(b.mul(distance, -1), 1), clamp=(0.0, 1.0))
    distance = b.op("clamp", distance, clamp=(0.0, 2.0))
    below_one, below_two = b.add(distance, -1), b.add(distance, -2)
    # In factors, so that the filter is exactly zero at whole distances.
    near = b.add(b.mul(b.add(b.mul(distance, a + 2), -1), distance), -1)
    far = b.mul(b.mul(below_two, below_two), a)
    is_far = b.op("lt", b.cast(1, "float32"), distance)
    return b.mul(below_one, b.op("where", far, near, is_far))
