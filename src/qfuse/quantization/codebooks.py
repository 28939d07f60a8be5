"""The codebooks of a 4-bit weight: fitting them, and finding which suit each group.

Everything here is in steps of a row's int8 scale. A group is known by its histogram over the 255
codes, so that the errors of all codebooks on all groups are one matrix product.
"""

import numpy as np

from qfuse.ir import Array
from qfuse.ir.quant import LEVELS, MAX_CODEBOOKS, WEIGHT_TYPE

_TOP = WEIGHT_TYPE.max
_CODES = np.arange(-_TOP, _TOP + 1, dtype=np.float32)
# A codebook takes 16 bytes, so it must serve enough groups to pay for them.
GROUPS_PER_CODEBOOK = 32
FITTED_GROUPS, ITERATIONS = 8192, 3


class Codebooks:
    """Up to 256 rows of 16 ascending int8 `levels`, which reach to zero or past it."""

    def __init__(self, levels: Array) -> None:
        self.levels = levels.astype(np.int8)
        self._errors = _errors(levels)
        # Two levels meet at a multiple of one half, so each half step has one nearest level.
        self._nearest = _nearest(levels, np.arange(-256, 256, dtype=np.float32) / 2 + 0.25).ravel()

    def choose(self, groups: Array, importance: Array) -> Array:
        """For each row of `groups`, the codebook with the least weighted squared error."""
        return np.asarray((_histograms(groups, importance) @ self._errors).argmin(1))

    def nearest(self, steps: Array, selectors: Array) -> Array:
        """For each number, the nearest level of the codebook that is selected for it."""
        halves = np.clip(2 * steps + 256, 0, 511).astype(np.intp)
        return np.asarray(self._nearest.take(halves + 512 * selectors.astype(np.intp)))

    def within(self, steps: Array, selectors: Array, low: Array, high: Array) -> Array:
        """The nearest levels between bounds that include zero, for a few numbers."""
        levels = self.levels[selectors].astype(np.float32)
        allowed = (levels >= low[:, None]) & (levels <= high[:, None])
        distances = np.where(allowed, np.abs(levels - steps[:, None]), np.inf)
        return np.asarray(levels[np.arange(len(levels)), distances.argmin(1)])


def fit_codebooks(
    steps: Array, group: int, importance: Array, start: Array | None = None
) -> Codebooks:
    """Lloyd's algorithm, in which groups choose codebooks as well as their weights levels.

    It goes on from the levels `start` if they suit, so that the rounds of many layers add up.
    """
    across = -(-steps.shape[1] // group)
    total = len(steps) * across
    picked = np.random.default_rng(0).permutation(total)[:FITTED_GROUPS]
    columns = (picked % across * group)[:, None] + np.arange(min(group, steps.shape[1]))
    columns = np.minimum(columns, steps.shape[1] - 1)
    groups = steps[(picked // across)[:, None], columns]
    counts = _histograms(groups, importance[columns])
    levels = _first_levels(groups, min(max(total // GROUPS_PER_CODEBOOK, 16), total, MAX_CODEBOOKS))
    if start is not None and start.shape == levels.shape:
        options = levels, start.astype(np.float32)
        levels = min(options, key=lambda option: (counts @ _errors(option)).min(1).sum())
    for _ in range(ITERATIONS):
        chosen = (counts @ _errors(levels)).argmin(1)
        pooled = (chosen == np.arange(len(levels))[:, None]).astype(np.float32) @ counts
        for _ in range(2):
            levels = _centroids(levels, pooled)
    levels[:, 0], levels[:, -1] = np.minimum(levels[:, 0], 0), np.maximum(levels[:, -1], 0)
    return Codebooks(np.rint(levels))


def _first_levels(groups: Array, count: int) -> Array:
    """Levels that span the groups of evenly ranked widths, and lie closer in the middle.

    They lean towards their group's own quantiles, so that they differ in shape as groups do.
    """
    low, high = groups.min(1, initial=0), groups.max(1, initial=0)
    ranks = np.argsort(high - low, kind="stable")
    taken = ranks[np.linspace(len(ranks) - 1, 0, count).astype(int)]
    even = np.linspace(-1, 1, LEVELS, dtype=np.float32)
    curve = 0.7 * even + 0.3 * even**3
    spanning = np.abs(curve) * np.where(curve < 0, low[taken, None], high[taken, None])
    return np.asarray(0.8 * spanning + 0.2 * np.quantile(groups[taken], (even + 1) / 2, axis=1).T)


def _centroids(levels: Array, counts: Array) -> Array:
    """Each level moves to the mean of what is nearest to it, if anything is."""
    cells = (_cells(levels, _CODES) + LEVELS * np.arange(len(levels))[:, None]).ravel()
    mass = np.bincount(cells, counts.ravel(), levels.size).reshape(levels.shape)
    moment = np.bincount(cells, (counts * _CODES).ravel(), levels.size).reshape(levels.shape)
    return np.sort(np.divide(moment, mass, out=levels.astype(np.float64), where=mass > 0))


def _cells(levels: Array, points: Array) -> Array:
    """`[codebook, point]`: the position of the nearest level."""
    middles = ((levels[:, 1:] + levels[:, :-1]) / 2).astype(np.float32)
    return np.asarray((points > middles.T[..., None]).sum(0, dtype=np.uint8), np.intp)


def _nearest(levels: Array, points: Array) -> Array:
    return np.take_along_axis(levels, _cells(levels, points), 1).astype(np.float32)


def _errors(levels: Array) -> Array:
    return np.square(_nearest(levels, _CODES) - _CODES).T


def _histograms(groups: Array, importance: Array) -> Array:
    """Each number's importance, shared between the two codes around it."""
    places = np.clip(groups + _TOP, 0, 2 * _TOP - 1e-3)
    below = places.astype(np.intp)
    upper = ((places - below) * importance).astype(np.float32)
    bins = (below + len(_CODES) * np.arange(len(groups))[:, None]).ravel()
    counts = np.zeros(len(groups) * len(_CODES), np.float32)
    np.add.at(counts, bins, (importance - upper).astype(np.float32).ravel())
    np.add.at(counts[1:], bins, upper.ravel())
    return counts.reshape(len(groups), -1)
