"""A layer's input as the matrix that its weight is multiplied with (im2col), a few rows of it."""

import math

import numpy as np

from qfuse.ir import Array, Node
from qfuse.ops import Attrs


class Rows:
    """For an input of one shape. There is a row for each of the output's `positions`."""

    def __init__(self, layer: Node, attrs: Attrs, shape: tuple[int, ...]) -> None:
        weight = layer["weight"].data
        assert weight is not None
        self.spatial, self.groups = layer.operator.is_spatial, attrs.get("groups", 1)
        self.taps, self.positions = math.prod(weight.shape[2:]), shape[:-1]
        if self.spatial:
            axes = enumerate(zip(shape[2:], weight.shape[2:], strict=True))
            self._sources = [_sources(attrs, axis, *sizes) for axis, sizes in axes]
            self.positions = (shape[0], *map(len, self._sources))
        self.count = math.prod(self.positions)

    def some(self, most: int, random: np.random.Generator) -> Array:
        """The indices of at most `most` rows."""
        if self.count <= most:
            return np.arange(self.count)
        return np.sort(random.choice(self.count, most, replace=False))

    def take(self, x: Array, chosen: Array) -> Array:
        """The chosen rows as [group, row, column], with the columns of `ops.weights.as_rows`."""
        rows = self._patches(x, chosen) if self.spatial else x.reshape(-1, x.shape[-1])[chosen]
        grouped = rows.reshape(len(rows), self.taps, self.groups, -1).transpose(2, 0, 1, 3)
        return grouped.reshape(self.groups, len(rows), -1)

    def take_outputs(self, y: Array, chosen: Array) -> Array:
        """Of an array that is shaped like the output, the chosen rows as [group, row, channel]."""
        if self.spatial:
            rows = np.moveaxis(y, 1, -1)[np.unravel_index(chosen, self.positions)]
        else:
            rows = y.reshape(-1, y.shape[-1])[chosen]
        return rows.reshape(len(rows), self.groups, -1).transpose(1, 0, 2)

    def _patches(self, x: Array, chosen: Array) -> Array:
        """What the kernel covers at the chosen positions: [row, *kernel, channel]."""
        sample, *places = np.unravel_index(chosen, self.positions)
        taps = [source[place] for source, place in zip(self._sources, places, strict=True)]
        axes = range(1, len(taps) + 1)
        taps = [np.expand_dims(t, [a for a in axes if a != own]) for own, t in enumerate(taps, 1)]
        patches: Array = np.moveaxis(x, 1, -1)[(sample.reshape(-1, *[1] * len(taps)), *taps)]
        patches[np.min(np.broadcast_arrays(*taps), 0) < 0] = 0
        return patches


def _sources(attrs: Attrs, axis: int, size: int, kernel: int) -> Array:
    """Along one axis, the input that each output's each tap reads, or -1 if it reads none."""
    stride, (before, after) = attrs["stride"][axis], attrs["padding"][axis]
    taps = np.arange(kernel) * attrs["dilation"][axis]
    if "output_padding" in attrs:
        end = (size - 1) * stride + taps[-1] + 1 - after + attrs["output_padding"][axis]
        spread = np.arange(before, end)[:, None] - taps
        sources = np.where(spread % stride, -1, spread // stride)
    else:
        sources = np.arange(-before, size + after - taps[-1], stride)[:, None] + taps
    return np.where((sources >= 0) & (sources < size), sources, -1)
