"""Weights and per-channel terms in the order in which kernels read them."""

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
    return (reordered, orders) if saved > _GROUP_STEP_COST * k + _GROUP_TILE_COST else None


def depthwise_panels(weight: Array, panel: int) -> Array:
    """Each line of a kernel is floats, or whole pairs of int16."""
    taps = weight if weight.dtype == np.float32 else padded(weight.astype(np.int16), 3, 2)
    return panels(taps.reshape(len(weight), -1), 1, panel)


def _transform_taps(taps: Array) -> Array:
    """Winograd's weight transform along axis 1, times 24 but the last row times 6."""
    a, b, c = taps[:, 0], taps[:, 1], taps[:, 2]
    outer, weighted = a + c, a + 4 * c
    rows = [6 * a, -4 * (outer + b), -4 * (outer - b), weighted + 2 * b, weighted - 2 * b, 6 * c]
    return np.stack(rows, 1)


def winograd_panels(weight: Array, isa: Isa, packed: Array) -> None:
    """Fills int16 [tile, 36 positions, panel, pair of input channels, column, 2], by tiles."""
    width = isa.gemm["S16"].nr
    shape = (-1, width // isa.panel, isa.panel, weight.shape[1], 9)
    outputs = padded(weight, 0, width).reshape(shape)
    for block, place in zip(outputs, packed, strict=True):
        pairs = block.transpose(3, 0, 1, 2).astype(np.int16, order="C").view(np.int32)
        taps = np.ascontiguousarray(pairs.swapaxes(2, 3)).view(np.int16).reshape(1, 3, -1)
        place[...] = _transform_taps(_transform_taps(taps).reshape(6, 3, -1)).reshape(place.shape)


def channel_panels(terms: list[Array], groups: int, panel: int) -> Array:
    """Four 32-bit terms for each output channel, as [group, panel, term, column]."""
    return panels(np.stack([term.view(np.int32) for term in terms], 1), groups, panel)
