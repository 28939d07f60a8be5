"""Convolutions: on the depthwise kernel, by Winograd's method, or as a matrix product."""

import functools
import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qfuse.ir import Array, Dim
from qfuse.ir.assumptions import at_least
from qfuse.ir.sizes import ceil_div, count
from qfuse.ops.registry import require
from qfuse.ops.weights import largest_sum
from qfuse.runtime import machine
from qfuse.runtime.kernels import gemm, packing
from qfuse.runtime.kernels.gemm import Packed, PackedWeight, Unpack
from qfuse.runtime.kernels.volumes import Axis, planes, stack_planes, unstacker
from qfuse.runtime.planning.arena import round_up
from qfuse.runtime.planning.planner import BATCH, Planner, plans, reals
from qfuse.runtime.planning.views import (
    Ints,
    View,
    dense,
    last,
    number,
    numbers,
)

_CHANNELS_LAST = last(1, 4)
_WINDOW_FIELDS = (
    "channels", "height", "width", "out_height", "out_width", "kernel_height", "kernel_width",
    "stride_y", "stride_x", "dilation_y", "dilation_x", "top", "left",
)  # fmt: skip
_GAPS = ("stride_y", "stride_x", "dilation_y", "dilation_x")
_LARGEST_SETTING = 2**20
# Winograd's result is 64 times the sum, in an int32.
_WINOGRAD_LIMIT = 2**25
# The largest transformed input is 68 times 255, and S16_PAIRED adds a weight to it in an int16.
_PAIRED_LIMIT = 2**15 - 68 * 255
_BYTES_PER_CYCLE = 4  # From the last cache or from memory, for one core.
_JOINING_CYCLES = 8  # For a vector of sums.
_WIDEST_DEPTHWISE_GAP = 64


@dataclass(frozen=True)
class Convolution:
    """One two-dimensional convolution. `key` tells the phases of a transposed one apart."""

    x: View
    weight: Array
    y: View
    residual: View | None
    slope: View | None
    window: dict[str, Dim]
    key: Hashable = None

    def epilogue(self, p: Planner, packed: Packed) -> dict[str, Any]:
        fields = gemm.epilogue(p, packed, self.y, self.residual, _CHANNELS_LAST)
        return {**fields, "slopes": p.floats(self.slope)}

    def fields(self, p: Planner, packed: Packed) -> dict[str, Any]:
        """What the kernels that read raw codes share."""
        x = reals(*p.rows(self.x, _CHANNELS_LAST))
        finish = self.epilogue(p, packed)
        return {
            "x": x,
            "weights": packed.weights,
            "epilogue": {**finish, "code_bias": -gemm.byte_zero_point(x)},
            "window": self.window,
            "images": self.y.shape[0],
        }

    @property
    def macs(self) -> Dim:
        return self.y.elements * math.prod(self.weight.shape[1:])


def _axes(p: Planner) -> list[Axis]:
    before = [sides[0] for sides in p.attrs["padding"]]
    return list(map(Axis, p.attrs["stride"], p.attrs["dilation"], before))


def _as_2d(p: Planner, view: View) -> View:
    """A line gets a height of 1, and a volume becomes a batch of planes."""
    rank = len(view.shape)
    return planes(p, view) if rank == 5 else view.unsqueeze(2, 4 - rank)


def _convolve(
    p: Planner,
    x: View,
    weight: Array,
    y: View,
    residual: View | None,
    slope: View | None,
    axes: list[Axis],
    key: Hashable = None,
) -> Unpack:
    """Plans a convolution over any number of axes as one over two."""
    shape = weight.shape
    restore = unstacker(p, shape, axes) if len(axes) == 3 else lambda flat: flat.reshape(shape)
    if len(axes) == 3:
        x, weight, axes = stack_planes(p, x, weight, axes, y.shape[2])
    elif len(axes) == 1:
        x, weight, axes = _as_2d(p, x), weight[:, :, None], [Axis(1, 1, 0), *axes]
    y, residual = _as_2d(p, y), residual and _as_2d(p, residual)
    settings = [setting for pair in zip(*axes, strict=True) for setting in pair]
    extents = (*settings, *(-axis.before for axis in axes))
    require(all(at_least(_LARGEST_SETTING - 1, n) for n in extents), "its window is too large")
    sizes = (*x.shape[1:], *y.shape[2:], *weight.shape[2:], *settings)
    window = dict(zip(_WINDOW_FIELDS, sizes, strict=True))
    unpack = _choose_kernel(p, Convolution(x, weight, y, residual, slope, window, key)).unpack
    return lambda: restore(unpack())


@plans("conv")
def conv(p: Planner, x: View, _: View, bias: Any, residual: View | None, *rest: Any) -> View:
    y = p.place_in_cat() or p.output(last(1, len(x.shape)))
    p.release("weight", _convolve(p, x, gemm.weight_of(p, x), y, residual, rest[-1], _axes(p)))
    return y


@plans("conv_transpose")
def conv_transpose(p: Planner, x: View, _: View, bias: Any, residual: Any, *rest: Any) -> View:
    """The outputs at each position modulo the stride are a plain convolution with some taps."""
    weight, (stride, dilation, before) = gemm.weight_of(p, x), zip(*_axes(p), strict=True)
    order, padding = last(1, len(x.shape)), numbers(before)
    y = p.place_in_cat() or p.output(order)
    if residual is None and rest[-1] is None and _phases_share_a_panel(p, weight):
        p.release("weight", _tile(p, x, weight, y))
        return y
    counts = [s if at_least(n, s) else number(n) for s, n in zip(stride, y.shape[2:], strict=True)]
    require(math.prod(counts) <= 4096, "its stride is too large")
    phases: list[tuple[list[list[int]], Unpack]] = []
    for phase in itertools.product(*map(range, counts)):
        taps, place, addend, axes, taken = weight, y, residual, [], []
        for axis, (first, s, d, pad) in enumerate(
            zip(phase, stride, dilation, padding, strict=True), 2
        ):
            used = [
                k for k in reversed(range(weight.shape[axis])) if (first + pad - k * d) % s == 0
            ]
            taps = taps.take(used, axis) if used else np.zeros_like(taps.take([0], axis))
            taken.append(used)
            corner = (used[0] * d - first - pad) // s if used else 0
            axes.append(Axis(1, d // math.gcd(s, d), corner))
            positions = (axis, first, ceil_div(y.shape[axis] - first, s), s)
            place, addend = place.slice(*positions), addend and addend.slice(*positions)
        part = dense(y.dtype, place.shape, order, y.quant)
        unpack = _convolve(p, x, taps, part, addend, rest[-1], axes, (phase, padding))
        if all(taken):
            phases.append((taken, unpack))
        p.copy(part, place)
    if counts == list(stride):  # Only then does every tap belong to a phase.
        p.release("weight", functools.partial(_join_phases, phases, weight.shape, weight.dtype))
    return y


def _phases_share_a_panel(p: Planner, weight: Array) -> bool:
    """Whether each input makes a tile of its own, in too few channels to fill a panel."""
    margins = (*itertools.chain(*p.attrs["padding"]), *p.attrs["output_padding"])
    tiles = weight.shape[2:] == tuple(p.attrs["stride"]) and set(p.attrs["dilation"]) == {1}
    narrow = p.isa.lanes > 1 and 0 < len(weight) <= p.isa.panel // 2 and p.attrs["groups"] == 1
    return tiles and narrow and all(n == 0 for n in margins) and weight[0, :1].size <= 64


def _tile(p: Planner, x: View, weight: Array, y: View) -> Unpack:
    """One pointwise product gives all of a tile's pixels, which are then put in their places."""
    (outputs, inputs), kernel = weight.shape[:2], weight.shape[2:]
    by_phase = np.moveaxis(weight.reshape(outputs, inputs, -1), 2, 0)
    stacked = by_phase.reshape(-1, inputs, *[1] * len(kernel))
    tiles = dense(y.dtype, (x.shape[0], len(stacked), *x.shape[2:]), last(1, weight.ndim), y.quant)
    unpack = _convolve(p, x, stacked, tiles, None, None, [Axis(1, 1, 0)] * len(kernel), "tiles")
    for index, phase in enumerate(np.ndindex(kernel)):
        place = y
        for axis, (first, step) in enumerate(zip(phase, kernel, strict=True), 2):
            place = place.slice(axis, first, x.shape[axis], step)
        p.copy(tiles.slice(1, index * outputs, outputs), place)
    shape = weight.shape
    return lambda: np.moveaxis(unpack().reshape(-1, outputs, inputs), 0, 2).reshape(shape)


def _join_phases(phases: list[tuple[list[list[int]], Unpack]], shape: Ints, dtype: Any) -> Array:
    weight = np.empty(shape, dtype)
    for taps, unpack in phases:
        weight[np.ix_(range(shape[0]), range(shape[1]), *taps)] = unpack()
    return weight


def _choose_kernel(p: Planner, c: Convolution) -> PackedWeight:
    groups = p.attrs["groups"]
    # The depthwise kernel's scratch holds the gaps between taps and between windows too.
    close = max(number(c.window[name]) for name in _GAPS) <= _WIDEST_DEPTHWISE_GAP
    if groups > 1 and c.weight.shape[:2] == (groups, 1) and close and _sums_whole_codes(p, c):
        return _depthwise(p, c)
    if _winograd_pays(p, c) and p.cached(("bound", c.key), lambda: _winograd_is_exact(c.weight)):
        return _winograd(p, c)
    return _as_product(p, c, groups)


def _as_product(p: Planner, c: Convolution, groups: int) -> PackedWeight:
    w, (outputs, inputs) = c.window, c.weight.shape[:2]
    # Groups narrower than a panel share one, with zeros for each other's inputs. Floats do not,
    # since an infinity times such a zero would spread.
    fitting = p.isa.panel * groups // outputs if c.x.quant and p.isa.lanes > 1 else 1
    joined = max(n for n in range(1, max(fitting, 1) + 1) if groups % n == 0)
    groups, inputs = groups // joined, inputs * joined

    wide = c.x.dtype == "uint16" and p.isa.lanes > 1
    whole_codes = (
        wide and _whole_codes_pay(p, inputs * count(c.weight.shape[2:])) and _sums_whole_codes(p, c)
    )

    def pack() -> PackedWeight:
        weight = packing.join_groups(c.weight, groups, joined)
        whole = gemm.pack_rows(p, weight, groups, widened=whole_codes)
        return replace(whole, unpack=lambda: packing.split_groups(whole.unpack(), groups, joined))

    packed = p.cached(("gemm", c.key), pack)
    in_place = (w["stride_y"], w["stride_x"], w["top"], w["left"]) == (1, 1, 0, 0)
    gemm.multiply(
        p,
        reals(*p.rows(c.x, _CHANNELS_LAST)),
        packed,
        c.epilogue(p, packed),
        {**w, "channels": inputs},
        (groups, c.y.shape[0] * count(c.y.shape[2:]), outputs // groups),
        direct=in_place and c.weight.shape[2:] == (1, 1) and c.x.shape[2:] == c.y.shape[2:],
        macs=c.macs,
        whole_codes=whole_codes,
        group_inputs=inputs,
        group_columns=outputs // groups,
    )
    return packed


def _whole_codes_pay(p: Planner, terms: Any) -> bool:
    """Joining the sums of two bytes costs more than a few terms do, even where int16 is slow."""
    joining = _JOINING_CYCLES / p.isa.lanes
    return p.isa.cycles("S16", terms) < 2 * p.isa.cycles("U8S8", terms) + joining


def _sums_whole_codes(p: Planner, c: Convolution) -> bool:
    """Whether one int32 holds any sum, even of 16-bit codes. The depthwise kernel needs that."""
    if (quant := c.x.quant) is None:
        return True
    return p.cached(("fits", c.key), lambda: largest_sum(c.weight, quant.type) < 2**31)


def _depthwise(p: Planner, c: Convolution) -> PackedWeight:
    w, vectors = c.window, p.isa.lanes > 1
    # Depthwise weights need not keep the pair limit.
    quads = c.x.dtype == "uint8" and vectors and not p.isa.gemm["U8S8"].pair_limited
    gemm_type = "U8S8" if quads else "S16" if c.x.quant else "F32"
    taps = p.isa.gemm[gemm_type].kr
    # Where a line's last lane has room for one more tap, two neighbours can share their lanes.
    shares = vectors and (w["stride_x"], w["dilation_x"]) == (1, 1) and c.weight.shape[3] % taps
    phases = 2 if shares else 1

    def pack() -> PackedWeight:
        channels = gemm.channel_terms(p, c.weight)
        weights = p.keep(packing.depthwise_panels(c.weight, p.isa.panel, taps, phases))
        layout = (weights.array(), taps, phases, c.weight.shape)
        unpack = functools.partial(packing.depthwise_weight, *layout)
        return PackedWeight(weights, channels, gemm_type, unpack=unpack)

    packed = p.cached(("depthwise", c.key), pack)
    fields = c.fields(p, packed)
    if c.x.dtype == "uint16":
        fields["epilogue"]["code_bias"] = gemm.signed_code_bias(fields["x"])
    elif quads:
        fields["epilogue"]["code_bias"] += p.isa.code_offset
    p.emit("depthwise", {**fields, "phases": phases}, macs=c.macs)
    return packed


def _winograd_pays(p: Planner, c: Convolution) -> bool:
    w, (outputs, inputs) = c.window, c.weight.shape[:2]
    plain = (w["stride_y"], w["stride_x"], w["dilation_y"], w["dilation_x"]) == (1, 1, 1, 1)
    fits = plain and c.weight.shape[2:] == (3, 3) and p.attrs["groups"] == 1
    able = "winograd" in p.isa.kernels and inputs >= 2 * p.isa.lanes and inputs % 2 == 0
    if not (c.x.quant and fits and able):
        return False
    lines, pixels = map(p.typical, c.y.shape[2:])
    weights = 36 * inputs * round_up(outputs, p.isa.panel)

    def pays_for(images: int) -> bool:
        tiles = images * round_up(lines, 4) * round_up(pixels, 4) // 16
        streaming = 2 * weights / _BYTES_PER_CYCLE
        transforms = tiles * (56 * inputs + 100 * outputs) / p.isa.lanes
        cost = max(p.isa.cycles("S16", tiles * weights), streaming) + transforms
        # The weights grow eightfold, which a narrow gain does not justify.
        return bool(1.5 * cost < p.isa.cycles("U8S8", images * lines * pixels * c.weight.size))

    # On a small map only a batch uses each of the larger weights often enough.
    return pays_for(1) or (pays_for(BATCH) and p.choose("le", BATCH, c.y.shape[0]))


def _pairing_pays(p: Planner, c: Convolution) -> bool:
    """It trades multiplications for additions, and has work of its own for each row."""
    outputs, inputs = c.weight.shape[:2]
    able = "S16_PAIRED" in p.isa.gemm and inputs % 4 == 0
    return machine.ZEN and able and min(inputs, outputs) >= 64


def _winograd_is_exact(weight: Array) -> bool:
    """Bytes run from 0 to 255, so the positive weights, or the negative, bound a sum."""
    rows = weight.reshape(len(weight), -1)
    positive = np.maximum(rows, 0).sum(1, dtype=np.int64)
    return bool(
        255 * np.maximum(positive, positive - rows.sum(1, np.int64)).max() < _WINOGRAD_LIMIT
    )


def _winograd(p: Planner, c: Convolution) -> PackedWeight:
    def pack() -> PackedWeight:
        channels = gemm.channel_terms(p, c.weight)
        words = p.keep(packing.winograd_panels(c.weight, p.isa).view(np.int32))
        pairs = words.array().view(np.int16)
        unpack = functools.partial(packing.winograd_weight, pairs, p.isa, c.weight.shape)
        if _pairing_pays(p, c) and max(pairs.max(), -pairs.min()) < _PAIRED_LIMIT:
            terms = p.keep(packing.column_terms(pairs, c.weight.shape[1], p.isa.panel))
            return PackedWeight(words, channels, "S16_PAIRED", column_terms=terms, unpack=unpack)
        return PackedWeight(words, channels, "S16", unpack=unpack)

    packed = p.cached(("winograd", c.key), pack)
    fields = {"out_channels": len(c.weight), "column_terms": packed.column_terms}
    p.emit("winograd", {**c.fields(p, packed), **fields}, macs=c.macs)
    return packed
