"""The mean and the covariance of what a layer's weights are multiplied with."""

import math

import numpy as np

from qfuse.ir import Array, Node

# The covariance is kept only within blocks of so many columns, which bounds memory and time.
BLOCK = 768
# Rows are multiplied in lots of this many, which is faster than batch by batch.
LOT = 512


class Moments:
    """Statistics of a layer's input rows. Columns are those of `ops.weights.as_rows`.

    Every array has the layer's groups as its first axis. `nonzero` counts each column's elements
    that are not zero.
    """

    def __init__(self, node: Node, covariance: bool) -> None:
        weight = node.operands[1].data
        assert weight is not None
        self.groups: int = node.attrs.get("groups", 1)
        self.taps = math.prod(weight.shape[2:])
        self.blocks = _blocks(weight.shape[1], self.taps) if covariance else []
        self.count = 0
        self._waiting: list[Array] = []
        # Sums are taken about the first lot's mean, so that a large mean cancels nothing.
        self._origin = np.zeros((self.groups, weight[0].size), np.float32)
        self._sums = np.zeros(self._origin.shape)
        self._squares = np.zeros(self._origin.shape)
        self.nonzero = np.zeros(self._origin.shape, np.int64)
        self._products = [np.zeros((self.groups, len(b), len(b)), np.float32) for b in self.blocks]

    def update(self, rows: Array) -> None:
        """Takes in `rows[group, row, column]`."""
        self._waiting.append(rows)
        if sum(lot.shape[1] for lot in self._waiting) >= LOT:
            self._add_waiting()

    def finish(self) -> bool:
        """Ends the updates, and tells whether the statistics can be used."""
        if self._waiting:
            self._add_waiting()
        return self.count > 0 and bool((self._squares < 1e37).all())

    @property
    def mean(self) -> Array:
        return np.asarray(self._origin + self._sums / self.count)

    @property
    def variance(self) -> Array:
        return np.maximum(self._squares / self.count - (self._sums / self.count) ** 2, 0)

    def covariance(self, block: int) -> Array:
        offset = self._sums[:, self.blocks[block]] / self.count
        return np.asarray(self._products[block] / self.count - offset[..., None] * offset[:, None])

    def by_column(self, channels: Array) -> Array:
        """One number per input channel, repeated for each column that reads the channel."""
        return np.tile(channels.reshape(self.groups, -1), self.taps)

    @np.errstate(all="ignore")
    def _add_waiting(self) -> None:
        rows = np.concatenate(self._waiting, 1)
        self._waiting = []
        self.nonzero += np.count_nonzero(rows, axis=1)
        if self.count == 0:
            self._origin = rows.mean(1)
        rows -= self._origin[:, None]
        self.count += rows.shape[1]
        self._sums += rows.sum(1)
        self._squares += np.einsum("grc,grc->gc", rows, rows)
        for columns, products in zip(self.blocks, self._products, strict=True):
            part = rows if len(self.blocks) == 1 else rows.take(columns, 2)
            products += part.transpose(0, 2, 1) @ part


def _blocks(channels: int, taps: int) -> list[Array]:
    """Sets of columns that split no pair and, since neighbouring pixels are alike, no kernel."""
    columns = np.arange(taps * channels)
    if channels % 2 or 2 * taps > BLOCK:
        return np.split(columns, range(BLOCK, len(columns), BLOCK))
    pairs = columns.reshape(taps, -1, 2)
    return [part.ravel() for part in np.array_split(pairs, -(-len(columns) // BLOCK), 1)]
