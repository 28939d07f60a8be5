"""Pooling, linear resizing and reductions."""

from collections.abc import Sequence
from typing import Any

from qfuse.ir import Dim, Kind, Shape
from qfuse.ir.assumptions import at_least
from qfuse.ir.sizes import call, count
from qfuse.ops.registry import require
from qfuse.runtime.kernels.rows import along_rows
from qfuse.runtime.planning.planner import Planner, is_real, plans, reals, single, tensor, written
from qfuse.runtime.planning.steps import Fields, code
from qfuse.runtime.planning.views import Ints, View, last

_SINGLE = {"size": 1, "outputs": 1, "kernel": 1, "stride": 1, "dilation": 1}
_MOST_POSITIONS = 2**24 - 1
# So many bytes add up within an int32. Each byte of 16-bit codes is summed apart.
_EXACT_IN_INT = 2**31 // 255
_EXACT_IN_FLOAT = 2**24


def _three_axes(axes: Sequence[Fields], single: Fields) -> Fields:
    """The axes by their names in the kernels. The missing ones come first, and are `single`."""
    return dict(zip(("deep", "down", "across"), [single, single, *axes][-3:], strict=True))


def _pool(
    p: Planner, x: View, pitch: Dim, y: View, sizes: Shape, axes: Sequence[Fields], largest: bool
) -> None:
    """`sizes` are the images and the channels, and `axes` the windows along up to three axes."""
    if x.quant and not largest:
        taps = count(
            call("min", a.get("kernel", a["size"] // a["outputs"] + 2), a["size"]) for a in axes
        )
        require(at_least(_EXACT_IN_INT, taps), "its sum would overflow: keep it float")
    fields = {
        "x": reals(x, pitch),
        "y": written(y, sizes[1]),
        **dict(zip(("images", "channels"), sizes, strict=True)),
        **_three_axes(axes, _SINGLE),
        "operation": code("amax" if largest else "sum"),
        "precise": p.attrs.get("precise"),
    }
    p.emit("pool", fields)


def _as_map(p: Planner, x: View) -> tuple[View, Dim, View]:
    """The input as pixels, their pitch, and a like output."""
    lengths = (*x.shape[2:], *p.shapes[0][2:])
    require(all(at_least(_MOST_POSITIONS, n) for n in lengths), "an axis is too long")
    order = last(1, len(x.shape))
    return *p.rows(x, order), p.output(order)


def _windows(p: Planner, x: View, axis: int) -> Fields:
    fields = {"size": x.shape[axis], "outputs": p.shapes[0][axis], "dilation": 1}
    for name in ("kernel", "stride", "padding", "dilation"):
        if name in p.attrs:
            fields[name] = p.attrs[name][axis - 2]
            require(at_least(_MOST_POSITIONS, fields[name]), "the window is too large")
    if (divisor := p.attrs.get("divisor")) is not None:
        fields["divisor"] = divisor if axis == 2 else 1
    return {**fields, "count_padding": p.attrs.get("count_padding")}


@plans("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")
def pool(p: Planner, x: View) -> View:
    x, pitch, y = _as_map(p, x)
    axes = [_windows(p, x, axis) for axis in range(2, len(x.shape))]
    _pool(p, x, pitch, y, x.shape[:2], axes, p.node.operator.kind is Kind.EXTREME)
    return y


def sampling(p: Planner, x: View, axis: int) -> dict[str, Any]:
    """Where a resizing operator takes its outputs from, along one spatial axis."""
    factors = p.attrs["factors"]
    step = {"has_step": True, "step": single(1 / factors[axis - 2])} if factors else {}
    sizes = {"size": x.shape[axis], "outputs": p.shapes[0][axis]}
    return {**sizes, **step, "align_corners": p.attrs.get("align_corners")}


@plans("resize_linear")
def resize_linear(p: Planner, x: View) -> View:
    x, pitch, y = _as_map(p, x)
    axes = [sampling(p, x, axis) for axis in range(2, len(x.shape))]
    fields = {
        "x": reals(x, pitch),
        "y": written(y, x.shape[1]),
        **_three_axes(axes, {"size": 1, "outputs": 1}),
    }
    p.emit("resize", {**fields, "images": x.shape[0], "channels": x.shape[1]})
    return y


def around(p: Planner, x: View, axes: Ints) -> tuple[View, Ints, Shape]:
    """The tensor dense as [outer, the axes, inner], its order, and those three sizes."""
    order = [axis for axis in x.order if x.shape[axis] != 1 or axis in axes]
    start = next(
        (i for i, axis in enumerate(order) if axis in axes and x.shape[axis] != 1), len(order)
    )
    inner = [axis for axis in order[start:] if axis not in axes]
    outer = [axis for axis in x.order if axis not in axes and axis not in inner]
    parts = (outer, [axis for axis in order if axis in axes], inner)
    full = tuple(axis for part in parts for axis in part)
    return p.dense(x, full), full, tuple(count(x.shape[a] for a in part) for part in parts)


def _scan(p: Planner, x: View, y: View, sizes: Shape) -> View:
    fields = {"x": tensor(x), "y": tensor(y), "operation": code(p.node.op)}
    fields["precise"] = p.attrs.get("precise", True)
    p.emit("scan", fields | dict(zip(("outer", "length", "inner"), sizes, strict=True)))
    return y


@plans("cumsum", "cumprod")
def running(p: Planner, x: View) -> View:
    x, order, sizes = around(p, x, (p.attrs["axis"],))
    return _scan(p, x, p.output(order), sizes)


@plans("mean", "sum", "prod", "amax", "amin", "argmax")
def reduce(p: Planner, x: View) -> View:
    op, axes = p.node.op, p.attrs["axes"]
    x, order, (outer, length, inner) = around(p, x, axes)
    kept = [axis for axis in range(len(order)) if p.attrs["keepdim"] or axis not in axes]
    y = p.output(tuple(kept.index(axis) for axis in order if axis in kept))
    sums = op == "mean" or (op == "sum" and is_real(x))
    divisor = length if op == "mean" else 1
    # The two kernels add floats in different orders, so each size must always get the same one.
    if (
        sums
        and p.choose("eq", inner, 1)
        and (not x.quant or p.choose("le", length, _EXACT_IN_FLOAT // x.quant.type.steps))
    ):
        rows = x.restride((outer, length), (length, 1))
        along_rows(p, rows, None, "sum", y=written(y, 1), divisor=divisor)
    elif sums or (op == "amax" and is_real(x) and inner != 1):
        whole = {**_SINGLE, "size": length, "kernel": length, "divisor": divisor}
        _pool(p, x, inner, y, (outer, inner), [whole], not sums)
    else:
        _scan(p, x, y, (outer, length, inner))
    return y
