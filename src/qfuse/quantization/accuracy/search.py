"""Starts from the usual methods, and changes one at a time if held-out samples speak for it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from qfuse.quantization.accuracy.converter import Candidate, Converter, Methods, Observers
from qfuse.quantization.accuracy.cost import CostModel
from qfuse.quantization.accuracy.evaluator import Evaluator, Score, decibels
from qfuse.quantization.accuracy.precision import GOOD_DB, Allocator, Upgrade, allowance, is_poor
from qfuse.quantization.accuracy.refit import refit

# Below this, linear layers get a scale for each row if that costs little.
ROWS_DB = 35


class Search:
    """`everything` has seen the held-out samples too. `log` tells how each trial went."""

    def __init__(
        self,
        converter: Converter,
        evaluator: Evaluator,
        everything: Observers,
        progress: Callable[[str], None],
    ) -> None:
        self.converter, self.evaluator, self.progress = converter, evaluator, progress
        self.everything = everything
        self.costs = CostModel(converter.plan.graph, evaluator.pieces[0])
        self.log: list[dict[str, Any]] = []
        self._scores: dict[tuple[Any, ...], Score] = {}

    def start(self) -> Methods:
        """No input saturates the scale of its own row, which an anomaly detector needs."""
        return Methods(per_token=self.converter.plan.placement.wide and self._rows_are_cheap())

    def choose(self) -> Methods:
        """Equalisation and ranges risk clipping, so theirs are fitted without the held-out samples.

        The other trials take ranges from all, so that clipping does not drown what they measure.
        """
        fit = self.converter.fit.observers
        # Error feedback is slow, so what changes the weights is settled without it.
        best = replace(self.start(), error_feedback=False)
        best = self._better(best, {"equalize": False}, fit, fit)
        if self.converter.plan.per_token and not best.per_token:
            static = self.score(self._candidate(best, fit, fit))
            if self._rows_are_cheap() and (decibels(static.shares) < ROWS_DB).any():
                best = self._better(replace(best, per_token=True), {"per_token": False}, fit, fit)
            elif is_poor(static, self.evaluator):
                best = self._better(best, {"per_token": True})
        best = self._better(best, {"smooth": False})
        best = self._better(best, {"bias_correction": False})
        # Either keeps a row of zeros from giving exactly the bias, which a model may rely on.
        if best.bias_correction and self._candidate(best).smoothing and self._is_poor(best):
            best = self._better(best, {"smooth": False, "bias_correction": False})
        best = self._better(replace(best, error_feedback=True), {"error_feedback": False})
        for method in ("mse", "percentile"):
            best = self._better(best, {"range": method}, fit, self.everything)
        return best

    def allocate(self, candidate: Candidate) -> tuple[list[Upgrade], float]:
        """The upgrades of precision, and the cycles that the candidate takes without them."""
        self.progress("Choosing precisions")
        allocator = Allocator(candidate, self.evaluator, self.costs, self.score)
        return allocator.allocate(), allocator.cycles

    def refit(self, candidate: Candidate, methods: Methods) -> Candidate:
        """It runs both models again layer by layer, which a good model can do without."""
        plan, old = self.converter.plan, self.score(candidate)
        needs = ("error_feedback", "bias_correction")
        layers = [
            node
            for node in plan.layers
            if node not in plan.shared
            and node not in candidate.tied.values()
            and all(methods.resolve(name, plan.settings[node]) for name in needs)
        ]
        if not layers or (decibels(old.shares) >= GOOD_DB).all():
            return candidate
        self.progress("Fitting the layers to their quantized inputs")
        rival = refit(candidate, layers, self.converter.pieces, self.converter.threads)
        if rival is candidate:
            return candidate
        new, promise = self.score(rival), candidate.recipe.min_snr_db or 0
        kept = (decibels(new.shares) >= np.minimum(decibels(old.shares) - 1, promise)).all()
        # It is the better estimate to begin with, so any gain will do.
        won = self._judge({"refit": True}, old, new, bool(kept) and new.total < old.total)
        return rival if won else candidate

    def score(self, candidate: Candidate) -> Score:
        identity = candidate.identity
        if identity not in self._scores:
            self._scores[identity] = self.evaluator.score(candidate.qdq())
        return self._scores[identity]

    def _candidate(self, methods: Methods, *observers: Observers) -> Candidate:
        return self.converter.candidate(methods, *(observers or (self.everything, self.everything)))

    def _is_poor(self, methods: Methods) -> bool:
        return is_poor(self.score(self._candidate(methods)), self.evaluator)

    def _rows_are_cheap(self) -> bool:
        static, *by_rows = map(self.costs.cycles, self.converter.plan.placements)
        return any(cycles - static <= allowance(static) for cycles in by_rows)

    def _better(self, best: Methods, change: dict[str, Any], *observers: Observers) -> Methods:
        self.progress(f"Judging {' and '.join(change).replace('_', ' ')}")
        rival = replace(best, **change)
        candidates = [self._candidate(methods, *observers) for methods in (best, rival)]
        if candidates[0].identity == candidates[1].identity:
            return best
        old, new = map(self.score, candidates)
        return rival if self._judge(change, old, new, new.beats(old)) else best

    def _judge(self, change: dict[str, Any], old: Score, new: Score, won: bool) -> bool:
        gain = float(10 * np.log10((old.total + 1e-20) / (new.total + 1e-20)))
        self.log.append({"change": change, "gain_db": round(gain, 2), "taken": won})
        return won
