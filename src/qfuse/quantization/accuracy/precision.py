"""Automatic precision: 16 bits or float where they remove the most error for their time."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qfuse.ir import Array, GroupQuantParams, Node
from qfuse.quantization import ObserverGroup
from qfuse.quantization.accuracy.converter import Candidate, Source
from qfuse.quantization.accuracy.cost import FLOAT_WEIGHT_CYCLES, CostModel
from qfuse.quantization.accuracy.evaluator import Evaluator, Score, decibels
from qfuse.quantization.accuracy.prefixes import fewest

# The default spends nothing on a good model, much on a poor one, and what it takes on a bad one.
GOOD_DB, POOR_DB, BAD_DB = 30, 25, 18
# What it may add short of good, and on a poor model: a share of the time or, if that is more, so
# many cycles a sample.
SMALL_ALLOWANCE, LARGE_ALLOWANCE = (0.01, 150_000), (0.4, 30_000_000)
# The shares of the multiply-adds and of the weights that it may leave in float: on a model that is
# not poor, and on any.
LITTLE_FLOAT, MOST_FLOAT = 0.05, 0.5
# Less than this share of a model's error is not worth any time.
NOTABLE = 0.05
# A float layer also has weights four times the size, so its time counts so many times over.
FLOAT_PENALTY = 4
# Sources are measured in at most so many batches, and so many of them again one by one.
MEASUREMENTS = 32
# One measurement runs samples for about so many cycles, and at least two.
MEASUREMENT_CYCLES = 2e8


class Upgrade(NamedTuple):
    """`error` is the source's part of each output's error, and `cycles` what removing it costs."""

    source: Source
    error: Array
    cycles: float


def allowance(cycles: float, limits: tuple[float, int] = SMALL_ALLOWANCE) -> float:
    """What the default may add to a model that takes so many cycles."""
    return max(limits[0] * cycles, limits[1])


def is_poor(score: Score, evaluator: Evaluator) -> bool:
    return bool((decibels(_faults(score))[evaluator.floats] < POOR_DB).any())


def _faults(score: Score) -> Array:
    """Logits are good enough if their probabilities are."""
    return np.minimum(score.shares, score.softmax)


class Allocator:
    """Chooses the upgrades for one candidate. `cycles` is what that takes without any."""

    def __init__(
        self,
        candidate: Candidate,
        evaluator: Evaluator,
        costs: CostModel,
        score: Callable[[Candidate], Score],
    ) -> None:
        self.candidate, self.evaluator, self.costs = candidate, evaluator, costs
        self._score = score
        self.cycles = costs.cycles(candidate.placement)

    def allocate(self) -> list[Upgrade]:
        start, promise = self.score([]), self.candidate.recipe.min_snr_db
        sources = self._sources(promise is not None)
        if promise is not None:
            goal = np.full(len(start.shares), 10 ** (-promise / 10))
            failing = start.shares > goal
            ranked = _ranked(self._measure(sources), failing) if failing.any() else []
            return self._reach(ranked, goal, lambda score: score.shares)
        floats = self.evaluator.floats
        wanting = floats & (decibels(start.shares) < GOOD_DB)
        if not wanting.any():
            return []
        if not is_poor(start, self.evaluator):
            cheap = [s for s in sources if self._cycles([s]) <= allowance(self.cycles)]
            return self._afford([], self._measure(cheap, start))
        upgrades = self._measure(sources)
        goal = np.where(floats, 10 ** (-POOR_DB / 10), np.inf)
        ranked = self._mostly_integer(_ranked(upgrades, _faults(start) > goal), MOST_FLOAT)
        affordable = _within(ranked, allowance(self.cycles, LARGE_ALLOWANCE))
        least = np.where(floats, 10 ** (-BAD_DB / 10), np.inf)
        if len(affordable) < len(ranked) and (_faults(self.score(affordable)) > least).any():
            rest = [upgrade for upgrade in ranked if not any(upgrade is a for a in affordable)]
            return self._reach([*affordable, *rest], least, _faults)
        return self._afford(self._reach(affordable, goal, _faults), upgrades)

    def score(self, upgrades: Sequence[Upgrade]) -> Score:
        return self._score(self.candidate.upgraded([upgrade.source for upgrade in upgrades]))

    def _sources(self, promised: bool) -> list[Source]:
        """In the order of execution. Only a promise overrules a layer's explicit bits."""
        recipe, order = self.candidate.recipe, {n: i for i, n in enumerate(self.costs.macs)}
        layers = [
            node
            for node, weight in self.candidate.weights.items()
            if promised or recipe.settings(node).activation_bits == "auto"
            if promised or not isinstance(weight.quant, GroupQuantParams)
        ]
        sources: list[Source] = [*layers, *self.candidate.wide]
        return sorted(sources, key=lambda s: order.get(s if isinstance(s, Node) else s.node, 0))

    def _cycles(self, sources: Sequence[Source]) -> float:
        """What upgrading them adds."""
        wide = {v for group in sources if isinstance(group, ObserverGroup) for v in group.values}
        floats = {source for source in sources if isinstance(source, Node)}
        return max(self.costs.cycles(self.candidate.placement, wide, floats) - self.cycles, 1)

    def _measure(self, sources: Sequence[Source], unless: Score | None = None) -> list[Upgrade]:
        """The error that each source causes alone, in a model that is otherwise in float.

        Against the other sources' error, a small one could not be told from chance. Nothing more is
        measured if all together cause no notable part of the error in `unless`.
        """
        size = self.evaluator.pieces[0].size
        pieces = max(int(MEASUREMENT_CYCLES / (self.cycles * size)), math.ceil(2 / size))

        def measure(batch: Sequence[Source]) -> Array:
            return self.evaluator.score(self.candidate.qdq(only=batch), pieces).shares

        if not sources or (
            unless is not None and (measure(sources) < NOTABLE * unless.shares).all()
        ):
            return []
        step = math.ceil(len(sources) / MEASUREMENTS)
        batches = [sources[start : start + step] for start in range(0, len(sources), step)]
        measured = sorted(((measure(b), b) for b in batches), key=lambda pair: -pair[0].sum())
        errors: dict[Source, Array] = {}
        for rank, (error, batch) in enumerate(measured):
            apart = len(batch) > 1 and rank * step < MEASUREMENTS
            errors |= {s: measure([s]) if apart else error / len(batch) for s in batch}
        return [Upgrade(source, errors[source], self._cycles([source])) for source in sources]

    def _mostly_integer(self, ranked: Sequence[Upgrade], share: float) -> list[Upgrade]:
        """Without the layers that would put over `share` of the work or the weights in float."""
        tables = (self.costs.macs, self.costs.weights)
        spare, kept = share * np.array([sum(table.values()) for table in tables]), []
        for upgrade in ranked:
            source = upgrade.source
            size = np.array([table[source] if isinstance(source, Node) else 0 for table in tables])
            if (size <= spare).all():
                spare -= size
                kept.append(upgrade)
        return kept

    def _reach(
        self, ranked: Sequence[Upgrade], goal: Array, errors: Callable[[Score], Array]
    ) -> list[Upgrade]:
        """Few upgrades that meet the goal. If all together do not, few that come near to them."""
        best = errors(self.score(ranked))
        goal = np.where(best > goal, (1 + 2 * NOTABLE) * best, goal)

        def suffice(upgrades: Sequence[Upgrade]) -> bool:
            return bool((errors(self.score(upgrades)) <= goal).all())

        return [] if suffice([]) else fewest(ranked, suffice) or []

    def _afford(self, chosen: list[Upgrade], upgrades: Sequence[Upgrade]) -> list[Upgrade]:
        """Adds those that matter, while the allowance lasts and the model is not yet good."""
        before, extended = self.score(chosen), list(chosen)
        errors, good = np.where(self.evaluator.floats, before.shares, 0), 10 ** (-GOOD_DB / 10)
        taken = {upgrade.source for upgrade in chosen}
        spare = allowance(self.cycles) - self._cycles(list(taken))
        others = [upgrade for upgrade in upgrades if upgrade.source not in taken]
        for upgrade in self._mostly_integer(_ranked(others, errors > good), LITTLE_FLOAT):
            if upgrade.cycles <= spare and (upgrade.error > NOTABLE * errors)[errors > good].any():
                extended.append(upgrade)
                spare -= upgrade.cycles
                errors = np.maximum(errors - upgrade.error, errors / 10)
        return extended if self.score(extended).total < before.total else chosen


def _within(ranked: Sequence[Upgrade], cycles: float) -> list[Upgrade]:
    kept = []
    for upgrade in ranked:
        if upgrade.cycles <= cycles:
            cycles -= upgrade.cycles
            kept.append(upgrade)
    return kept


def _ranked(upgrades: Sequence[Upgrade], parts: Array) -> list[Upgrade]:
    """By the error that they take from these parts of the outputs, for their time."""

    def worth(upgrade: Upgrade) -> float:
        source, cost = upgrade.source, upgrade.cycles
        if isinstance(source, Node):
            # A table in float takes no more time, so its bytes must count as if they were read.
            weights = np.asarray(source["weight"].data).size
            cost = FLOAT_PENALTY * max(cost, FLOAT_WEIGHT_CYCLES * weights)
        return float(upgrade.error[parts].sum() / cost)

    return sorted(upgrades, key=worth, reverse=True)
