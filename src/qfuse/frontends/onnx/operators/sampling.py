"""Resizing, and sampling at computed positions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qfuse.frontends.onnx.builder import Builder, translates
from qfuse.frontends.onnx.operators.indexing import select
from qfuse.frontends.onnx.operators.movement import axes_in
from qfuse.frontends.onnx.operators.windows import NATIVE_AXES
from qfuse.ir import Dim, Value
from qfuse.ops import composites
from qfuse.ops.graph_builder import need
from qfuse.ops.registry import require
from qfuse.ops.resize import nearest_sources

_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
# Nearest-neighbour resizing in opset 10: it rounds up where it shrinks, and down elsewhere.
OLD_ROUNDING = "simple"


class _Axis(NamedTuple):
    """A resized axis. `scale` is a float scalar, and `given` says that it set `length`."""

    axis: int
    size: Dim
    length: Dim
    scale: Value
    given: bool
    region: Sequence[Value]

    @property
    def factor(self) -> float | None:
        if self.scale.data is not None:
            return float(self.scale.data.item())
        times = self.length // self.size
        return float(times) if isinstance(times, int) else None


@translates("Resize")
def resize(
    b: Builder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    mapping, chosen = coordinate_transformation_mode, axes_in(b, axes or range(x.rank), x.rank)
    crop = roi if mapping == "tf_crop_and_resize" else None
    changed = _axes(b, x, chosen, crop, scales, sizes, keep_aspect_ratio_policy)
    y = x if mode == "nearest" else b.cast(x, "float32")
    softened = antialias and any((axis.factor or 0) < 1 for axis in changed)
    if changed and not softened and (plain := _native(b, y, changed, mode, mapping, nearest_mode)):
        y, changed = plain, []
    for axis in changed:
        positions = _positions(b, axis, mapping)
        if mode == "nearest":
            y = b.op("index", y, _nearest(b, axis, positions, nearest_mode), axis=axis.axis)
        else:
            cubic = {"linear": None, "cubic": cubic_coeff_a}[mode]
            stretch = (
                b.apply("maximum", b.apply("div", 1, axis.scale), 1)
                if antialias
                else b.cast(1, "float32")
            )
            (reach,) = b.sizes(
                b.cast(b.op("ceil", b.mul(stretch, 1 if cubic is None else 2)), "int64")
            )
            options: Any = {"cubic": cubic, "stretch": stretch, "exclude_outside": exclude_outside}
            y = composites.resample(b, y, axis.axis, positions, reach, **options)
    for axis in changed if crop else ():
        positions = b.reshape(
            _positions(b, axis, mapping), (axis.length, *[1] * (y.rank - 1 - axis.axis))
        )
        inside = b.apply(
            "and", b.apply("le", 0, positions), b.apply("le", positions, axis.size - 1)
        )
        y = b.where(inside, y, extrapolation_value)
    return y if y.dtype == x.dtype else b.cast(y, x.dtype)


def _axes(
    b: Builder,
    x: Value,
    chosen: list[int],
    crop: Value | None,
    scales: Value | None,
    sizes: Value | None,
    policy: str,
) -> list[_Axis]:
    own = [x.shape[axis] for axis in chosen]
    given = sizes is None or sizes.shape == (0,)
    if sizes is None or given:
        require(scales and scales.shape == (len(own),), "it has neither scales nor sizes")
        assert scales is not None
        factors = [select(b, scales, 0, at) for at in range(len(own))]
        lengths = [_whole(b, b.mul(n, factor)) for n, factor in zip(own, factors, strict=True)]
    else:
        lengths = b.sizes(sizes)
        factors = [
            b.apply("div", b.cast(m, "float32"), n) for m, n in zip(lengths, own, strict=True)
        ]
        if given := policy != "stretch":
            common = b.total({"not_larger": "minimum", "not_smaller": "maximum"}[policy], factors)
            factors = [common] * len(own)
            lengths = [_whole(b, b.add(b.mul(n, common), 0.5)) for n in own]
    axes = []
    for at, axis in enumerate(chosen):
        region = [select(b, crop, 0, at + side) for side in (0, len(own))] if crop else []
        unchanged = factors[at].data == 1 if given else lengths[at] == own[at]
        if not unchanged or [end.data for end in region] not in ([], [0, 1]):
            axes.append(_Axis(axis, own[at], lengths[at], factors[at], given, region))
    return axes


def _whole(b: Builder, x: Value) -> Dim:
    return b.sizes(b.cast(x, "int64"))[0]


def _positions(b: Builder, axis: _Axis, mapping: str) -> Value:
    """Where in the input each output lies."""
    outputs, scale = b.cast(b.op("arange", length=axis.length), "float32"), axis.scale
    size, length = b.cast(axis.size, "float32"), b.cast(axis.length, "float32")
    several = b.apply("lt", 1, length)
    if mapping == "asymmetric":
        return b.apply("div", outputs, scale)
    if mapping == "tf_half_pixel_for_nn":
        return b.apply("div", b.add(outputs, 0.5), scale)
    if mapping in _CENTRED:
        positions = b.sub(b.apply("div", b.add(outputs, 0.5), scale), 0.5)
        if mapping == "half_pixel_symmetric":
            spare = b.sub(1, b.apply("div", length, b.mul(size, scale)))
            return b.add(positions, b.mul(b.mul(size, 0.5), spare))
        return positions if mapping == "half_pixel" else b.where(several, positions, 0)
    last, steps = b.sub(size, 1), b.where(several, b.sub(length, 1), 1)
    if mapping == "align_corners":
        return b.apply("div", b.mul(outputs, last), steps)
    need(mapping == "tf_crop_and_resize" and axis.region, f"its coordinates are {mapping}")
    start, end = axis.region
    across = b.apply("div", b.mul(b.mul(outputs, b.sub(end, start)), last), steps)
    middle = b.mul(b.mul(b.add(start, end), 0.5), last)
    return b.where(several, b.add(b.mul(start, last), across), middle)


def _nearest(b: Builder, axis: _Axis, positions: Value, rounding: str) -> Value:
    if rounding == OLD_ROUNDING:
        up, down = (_nearest(b, axis, positions, way) for way in ("ceil", "floor"))
        return b.where(b.apply("lt", axis.scale, 1), up, down)
    function, offset = {
        "floor": ("floor", 0), "ceil": ("ceil", 0),
        "round_prefer_floor": ("ceil", -0.5), "round_prefer_ceil": ("floor", 0.5),
    }[rounding]  # fmt: skip
    picks = b.cast(b.op(function, b.add(positions, offset)), "int64")
    return b.apply("minimum", b.apply("maximum", picks, 0), axis.size - 1)


def _native(
    b: Builder, x: Value, changed: list[_Axis], mode: str, mapping: str, rounding: str
) -> Value | None:
    """The graph's own resizing, which reads and writes codes, wherever it samples alike."""
    by_axis = {axis.axis: axis for axis in changed}
    order = list(range(x.rank)) if 1 not in by_axis else [0, x.rank - 1, *range(1, x.rank - 1)]
    if not 0 < x.rank - 2 <= NATIVE_AXES or by_axis.keys() & order[:2] or changed[0].region:
        return None
    spatial = [by_axis.get(axis) for axis in order[2:]]
    size = tuple(by_axis[a].length if a in by_axis else x.shape[a] for a in order[2:])
    factors = tuple(axis.factor if axis else 1.0 for axis in spatial) if changed[0].given else None
    if None in (factors or ()):
        return None
    attrs: dict[str, Any] = {"size": size, "factors": factors}
    if mode == "nearest":
        attrs["exact"] = mapping not in ("asymmetric", "align_corners")
        fits = all(
            _picks_alike(b, axis, at, attrs, mapping, rounding)
            for at, axis in enumerate(spatial)
            if axis
        )
    else:
        attrs["align_corners"] = mapping == "align_corners"
        fits = mode == "linear" and all(_blends_alike(b, axis, mapping) for axis in changed)
    if not fits:
        return None
    y = b.op(f"resize_{mode}", b.permute(x, order), **attrs)
    return b.permute(y, np.argsort(order).tolist())


def _picks_alike(b: Builder, axis: _Axis, at: int, attrs: Any, mapping: str, rounding: str) -> bool:
    if isinstance(axis.size, int) and all(isinstance(size, int) for size in attrs["size"]):
        picks = _nearest(b, axis, _positions(b, axis, mapping), rounding).data
        return picks is not None and np.array_equal(picks, nearest_sources(attrs, at, axis.size))
    if mapping in ("asymmetric", "tf_half_pixel_for_nn"):
        floors = rounding == "floor" or (rounding == OLD_ROUNDING and (axis.factor or 0) >= 1)
        return floors and not (_may_round_to(axis, 1) or _may_round_to(axis, 2))
    # A whole factor puts no output halfway between two inputs.
    return mapping in _CENTRED and rounding.startswith("round") and _is_whole(axis.factor)


def _blends_alike(b: Builder, axis: _Axis, mapping: str) -> bool:
    filled = not axis.given or (axis.factor is not None and _fills(axis.size, axis.factor))
    scaled = filled or not _may_round_to(axis, 1)
    if mapping == "pytorch_half_pixel":
        return scaled and b.symbols.assume("eq", axis.length, 1) == 0
    if mapping == "half_pixel":
        return scaled
    return mapping == "align_corners" or (filled and mapping == "half_pixel_symmetric")


def _may_round_to(axis: _Axis, times: int) -> bool:
    """Whether another factor may give `times` the size, where the graph's resizing ignores it."""
    if not axis.given or axis.factor is None or axis.factor == times:
        return False
    if isinstance(axis.size, int):
        return axis.length == times * axis.size
    # From a half on, only a single pixel rounds so, and every output copies that.
    return times < axis.factor < times + 0.5


def _fills(size: Dim, factor: float) -> bool:
    return _is_whole(size * factor if isinstance(size, int) else factor)


def _is_whole(number: float | None) -> bool:
    return number is not None and number == math.floor(number)


@translates("GridSample")
def grid_sample(
    b: Builder,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    need(x.rank in (4, 5), f"it samples {x.rank - 2} axes")
    attrs = {"mode": mode.removeprefix("bi"), "padding": padding_mode}
    return b.op("grid_sample", x, grid, align_corners=bool(align_corners), **attrs)


@translates("RoiAlign")
def roi_align(
    b: Builder,
    x: Value,
    boxes: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    need(mode == "avg", "it takes the largest sample")
    return b.op(
        "roi_align",
        x,
        b.cat([b.unsqueeze(b.cast(images, "float32"), 1), boxes], 1),
        size=(output_height, output_width),
        scale=spatial_scale,
        samples=sampling_ratio,
        aligned=b.opset >= 16 and coordinate_transformation_mode == "half_pixel",
    )
