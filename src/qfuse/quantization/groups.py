"""Rounds a matrix to 4 bits: each group of a row gets a codebook, and each weight a level of it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from qfuse.ir import Array, GroupQuantParams
from qfuse.ops.weights import PAIR_LIMIT, pair_peaks
from qfuse.quantization.codebooks import Codebooks, fit_codebooks

_GROUPS_AT_ONCE = 2048
# No row's root mean square is more steps than this. Rows of one width all have a use for every
# codebook. At this one, nearly all bell-shaped weights allow the longest sums in int16.
_WIDTH = 19


class Feedback(NamedTuple):
    """Some neighbouring `columns`, in the order in which they are rounded.

    `shares[j, i]` is the part of column `i`'s error that the later `j` takes on, and `costs` says
    how much the squared error that then remains in each column counts.
    """

    columns: Array
    shares: Array
    costs: Array


def rounding_order(columns: Array, energy: Array, group: int) -> Array:
    """Positions in `columns`, group by group. The loudest go first, while others can make up."""
    groups = columns // group - columns[0] // group
    return np.lexsort((-energy, groups, -np.bincount(groups, energy)[groups]))


class GroupRounder:
    """Holds a weight's `steps` of its `scales`, and the codebooks that were fitted to them."""

    def __init__(
        self,
        rows: Array,
        scales: Array,
        group: int,
        energy: Array | None = None,
        fit: Callable[[Array, int, Array], Codebooks] = fit_codebooks,
    ) -> None:
        """`scales` are those of int8. `energy` is the mean square of each column's input."""
        # Finer steps gain little at 4 bits, so no pair need be past the limit.
        scales = np.maximum(scales, pair_peaks(rows) / PAIR_LIMIT)
        widths = np.sqrt(np.einsum("rc,rc->r", rows, rows, dtype=np.float64) / rows.shape[1])
        self.scales = np.maximum(scales, widths / _WIDTH).astype(np.float32)
        self.steps = np.asarray(rows / self.scales[:, None], np.float32)
        energy = np.ones(rows.shape[1]) if energy is None else energy
        self.importance = (energy / (energy.mean() or 1) + 0.1).astype(np.float32)
        self.group = group
        self.books = fit(self.steps, group, self.importance)
        self.selectors = np.zeros((len(rows), -(-rows.shape[1] // group)), np.uint8)

    @property
    def quant(self) -> GroupQuantParams:
        return GroupQuantParams(self.scales, self.books.levels, self.selectors, self.group)

    def round_nearest(self) -> Array:
        """The int8 of the codebook with the least error, in each group."""
        codes = np.empty(self.steps.shape, np.int8)
        for index in range(self.selectors.shape[1]):
            columns = self._columns(index)
            for start in range(0, len(codes), _GROUPS_AT_ONCE):
                rows = slice(start, start + _GROUPS_AT_ONCE)
                steps = self.steps[rows, columns]
                chosen = self.books.choose(steps, self.importance[columns])
                levels = self.books.nearest(steps, chosen[:, None])
                self._limit_pairs(levels, steps, chosen)
                codes[rows, columns], self.selectors[rows, index] = levels, chosen
        return codes

    def round_with_feedback(self, blocks: Iterator[Feedback]) -> Array:
        """Each column makes up for the errors of those before it in its block."""
        codes = np.empty(self.steps.shape, np.int8)
        for columns, shares, costs in blocks:
            steps = np.ascontiguousarray(self.steps[:, columns].T)
            errors = np.empty_like(steps)
            starts = np.flatnonzero(np.diff(columns // self.group, prepend=-1))
            for start, stop in zip(starts, [*starts[1:], len(columns)], strict=True):
                part = slice(start, stop)
                passed = shares[part, :start] @ errors[:start]
                own = Feedback(columns[part], np.tril(shares[part, part], -1), costs[part])
                levels = self._round_group(own, steps[part], passed)
                codes[:, own.columns], errors[part] = levels.T, steps[part] - levels
        return codes

    def _columns(self, index: int) -> slice:
        return slice(index * self.group, (index + 1) * self.group)

    def _round_group(self, own: Feedback, steps: Array, passed: Array) -> Array:
        """The levels for `steps[column, row]`, given the errors `passed` on by earlier groups."""
        index, width = own.columns[0] // self.group, len(steps)
        whole = self.steps[:, self._columns(index)]
        # What the columns would become if this group's own rounding made no error.
        targets = steps + np.linalg.inv(np.eye(width, dtype=np.float32) + own.shares) @ passed
        if width == whole.shape[1]:
            chosen = self.books.choose(targets.T, own.costs)
        else:  # The group reaches into another block, and both must choose alike.
            chosen = self.books.choose(whole, self.importance[self._columns(index)])
        self.selectors[:, index] = chosen
        levels, errors = np.empty_like(steps), np.empty_like(steps)
        for j, wanted in enumerate(steps + passed):
            levels[j] = self.books.nearest(wanted + own.shares[j, :j] @ errors[:j], chosen)
            errors[j] = steps[j] - levels[j]
        order = own.columns.argsort()
        in_place = levels[order].T
        self._limit_pairs(in_place, targets[order].T, chosen)
        return np.asarray(in_place.T[order.argsort()])

    def _limit_pairs(self, levels: Array, steps: Array, selectors: Array) -> None:
        """Where `levels[row, column]` has a pair past the limit, moves the one that minds less."""
        sums = levels[:, 0 : levels.shape[1] - 1 : 2] + levels[:, 1::2]
        row, pair = np.nonzero(np.abs(sums) > PAIR_LIMIT)
        if not len(row):
            return
        columns = np.stack([2 * pair, 2 * pair + 1])
        moved = np.stack(
            [
                self.books.within(steps[row, own], selectors[row], -PAIR_LIMIT - x, PAIR_LIMIT - x)
                for own, x in zip(columns, levels[row, columns[::-1]], strict=True)
            ]
        )
        wanted = steps[row, columns]
        harm = np.square(moved - wanted) - np.square(levels[row, columns] - wanted)
        which = harm.argmin(0), np.arange(len(row))
        levels[row, columns[which]] = moved[which]
