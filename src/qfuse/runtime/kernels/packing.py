"""Weights and per-channel terms in the order in which kernels read them."""

from typing import Any

import numpy as np

from qfuse import _native
from qfuse.ir import Array
from qfuse.runtime.machine import Isa
from qfuse.runtime.planning.arena import round_up

# The extra cost of int16 accumulation, in widenings: for each step of K, and for each tile.
_GROUP_STEP_COST, _GROUP_TILE_COST = 0.2, 8


def padded(array: Array, axis: int, multiple: int) -> Array:
    missing = round_up(array.shape[axis], multiple) - array.shape[axis]
    if not missing:
        return array
    return np.pad(array, [(0, missing if other == axis else 0) for other in range(array.ndim)])


def panels(rows: Array, groups: int, panel: int) -> Array:
    """One row per output channel, as [group, panel, four bytes of K, column]."""
    words = np.ascontiguousarray(padded(rows, 1, 4 // rows.itemsize)).view(np.int32)
    columns = padded(words.reshape(groups, -1, words.shape[1]), 1, panel)
    return columns.reshape(groups, -1, panel, words.shape[1]).swapaxes(2, 3)


def unpacked(
    packed: Array, dtype: Any, shape: tuple[int, int], order: Array | None = None
) -> Array:
    """The rows of this shape that `panels` packed, and that `int16_groups` may have reordered."""
    groups, count, k, panel = packed.shape
    if order is not None:
        steps = order.view(np.uint16)[:, -k:].argsort(1).reshape(groups, count, k, 1)
        packed = np.take_along_axis(packed, steps, 2)
    words = packed.swapaxes(2, 3).reshape(groups, count * panel, k)[:, : shape[0] // groups]
    rows: Array = np.ascontiguousarray(words).view(dtype).reshape(shape[0], -1)
    return rows[:, : shape[1]]


def paired_steps(packed: Array, *, undo: bool = False) -> Array:
    """Panels of int8 in which a column's words of each two steps lie together, or the reverse."""
    *outer, k, panel = packed.shape
    even, paired = k - k % 2, packed.copy()
    turns = packed[:, :, :even].reshape(*outer, k // 2, *((panel, 2) if undo else (2, panel)))
    paired[:, :, :even] = turns.swapaxes(3, 4).reshape(*outer, even, panel)
    return paired


def weight_limits(packed: Array, *, centred: bool) -> Array:
    """For dense panels of int8, the norms of inputs up to which sums fit in 16 bits."""
    flat = packed.reshape(-1, *packed.shape[2:])
    steps, bounds = (_native.CONSTANTS[f"SEGMENT_{name}"] for name in ("STEPS", "BOUNDS"))
    segments = len(flat) * round_up(flat.shape[1], steps) // steps
    limits = np.zeros((segments + 3, bounds), np.uint16)  # The kernel reads four at a time.
    _native.find_weight_limits(flat, centred, limits[:segments])
    return limits.view(np.uint8)


def term_peaks(rows: Array) -> Array:
    """For each term, half the magnitude of its largest weight, rounded up."""
    peaks = np.maximum(rows.max(0), -rows.min(0).astype(np.int16))
    halves: Array = (peaks + 1) // 2
    return halves.astype(np.uint8)


def split_groups(weight: Array, groups: int, joined: int) -> Array:
    """The inverse of `join_groups`."""
    blocks = weight.reshape(
        groups, joined, -1, joined, weight.shape[1] // joined, *weight.shape[2:]
    )
    parts = np.stack([blocks[:, index, :, index] for index in range(joined)], 1)
    return parts.reshape(len(weight), *parts.shape[3:])


def join_groups(weight: Array, groups: int, joined: int) -> Array:
    """The weight for `groups` groups, each made of `joined` of the original ones."""
    if joined == 1:
        return weight
    parts = weight.reshape(groups, joined, -1, *weight.shape[1:])
    blocks = np.zeros((*parts.shape[:3], joined, *weight.shape[1:]), weight.dtype)
    for index in range(joined):
        blocks[:, index, :, index] = parts[:, index]
    return blocks.reshape(len(weight), -1, *weight.shape[2:])


def int16_groups(packed: Array) -> tuple[Array, Array] | None:
    """Panels of int8 grouped for int16 accumulation, and their orders, if the groups pay."""
    longest, k = _native.CONSTANTS["INT16_STEPS"], packed.shape[2]
    if not 2 * _GROUP_TILE_COST < k < 2**16:
        return None
    plain = np.ascontiguousarray(packed).reshape(-1, *packed.shape[2:])
    reordered, orders = np.empty_like(plain), np.empty((len(plain), longest + k), np.uint16)
    _native.find_int16_groups(plain, reordered, orders)
    saved = k - orders[:, :longest].sum() / len(plain)
    return (
        (reordered.reshape(packed.shape), orders)
        if saved > _GROUP_STEP_COST * k + _GROUP_TILE_COST
        else None
    )


def depthwise_panels(weight: Array, panel: int, taps: int, phases: int) -> Array:
    """Each line of a kernel is whole lanes of `taps` weights. Each lane is followed by its like for
    the other phases, in which the line starts later."""
    lines = padded(weight if taps != 2 else weight.astype(np.int16), 3, taps)
    moved = [np.roll(lines, phase, 3).reshape(len(weight), -1, taps) for phase in range(phases)]
    return panels(np.stack(moved, 2).reshape(len(weight), -1), 1, panel)


def depthwise_weight(packed: Array, taps: int, phases: int, shape: tuple[int, ...]) -> Array:
    """The weight that `depthwise_panels` packed."""
    channels, _, height, width = shape
    stored, line = {1: np.float32, 2: np.int16, 4: np.int8}[taps], round_up(width, taps)
    lines = unpacked(packed[:, :, ::phases], stored, (channels, height * line))
    weight = lines.reshape(channels, 1, height, line)[..., :width]
    return weight.astype(np.float32 if taps == 1 else np.int8)


def _transform_taps(taps: Array) -> Array:
    """Winograd's weight transform along axis 1, times 24 but the last row times 6."""
    a, b, c = taps[:, 0], taps[:, 1], taps[:, 2]
    outer, weighted = a + c, a + 4 * c
    rows = [6 * a, -4 * (outer + b), -4 * (outer - b), weighted + 2 * b, weighted - 2 * b, 6 * c]
    return np.stack(rows, 1)


def winograd_panels(weight: Array, isa: Isa) -> Array:
    """For each tile, a row of int16 [36 positions, panel, pair of input channels, column, 2]."""
    width = isa.gemm["S16"].nr
    shape = (-1, width // isa.panel, isa.panel, weight.shape[1], 9)
    outputs = padded(weight, 0, width).reshape(shape)
    packed = np.empty((len(outputs), 36 * weight.shape[1] * width), np.int16)
    for block, place in zip(outputs, packed, strict=True):
        pairs = block.transpose(3, 0, 1, 2).astype(np.int16, order="C").view(np.int32)
        taps = np.ascontiguousarray(pairs.swapaxes(2, 3)).view(np.int16).reshape(1, 3, -1)
        place[...] = _transform_taps(_transform_taps(taps).reshape(6, 3, -1)).reshape(place.shape)
    return packed


def column_terms(packed: Array, inputs: int, panel: int) -> Array:
    """For each panel of `winograd_panels`, minus the sum of the products of its pairs of steps."""
    terms = []
    for block in packed:
        steps = block.reshape(-1, inputs // 4, 2, 2 * panel)
        halves = np.multiply(steps[:, :, 0], steps[:, :, 1], dtype=np.int32).sum(1, np.int32)
        terms.append(-halves[:, ::2] - halves[:, 1::2])
    return np.stack(terms)


def _original_taps(rows: Array) -> Array:
    """The inverse of `_transform_taps`."""
    return np.stack([rows[:, 0] // 6, (rows[:, 2] - rows[:, 1]) // 8, rows[:, 5] // 6], 1)


def winograd_weight(packed: Array, isa: Isa, shape: tuple[int, ...]) -> Array:
    """The weight that `winograd_panels` packed."""
    rows = _original_taps(packed.reshape(len(packed), 6, -1)).reshape(3 * len(packed), 6, -1)
    taps = _original_taps(rows).reshape(len(packed), 9, -1, shape[1] // 2, isa.panel, 2)
    return taps.transpose(0, 2, 4, 3, 5, 1).reshape(-1, *shape[1:])[: shape[0]].astype(np.int8)


def channel_panels(terms: list[Array], groups: int, panel: int) -> Array:
    """Four 32-bit terms for each output channel, as [group, panel, term, column]."""
    return panels(np.stack([term.view(np.int32) for term in terms], 1), groups, panel)
