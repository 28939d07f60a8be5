"""Starts from the usual methods, and changes one at a time if held-out samples speak for it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from qfuse.quantization.accuracy.converter import Candidate, Converter, Methods, Observers
from qfuse.quantization.accuracy.evaluator import Evaluator, Score

# Only below this are the trials made that cost time, when the model runs or before.
POOR_DB = 25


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
        self.log: list[dict[str, Any]] = []
        self._scores: dict[tuple[Any, ...], Score] = {}

    def choose(self) -> Methods:
        """Equalisation and ranges risk clipping, so theirs are fitted without the held-out samples.

        The other trials take ranges from all, so that clipping does not drown what they measure.
        """
        fit = self.converter.fit.observers
        # Error feedback is slow, so what changes the weights is settled without it.
        best = self._better(Methods(error_feedback=False), {"equalize": False}, fit, fit)
        if self.converter.plan.per_token and self._is_poor(best):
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

    def score(self, candidate: Candidate) -> Score:
        identity = candidate.identity
        if identity not in self._scores:
            self._scores[identity] = self.evaluator.score(candidate.qdq())
        return self._scores[identity]

    def _candidate(self, methods: Methods, *observers: Observers) -> Candidate:
        return self.converter.candidate(methods, *(observers or (self.everything, self.everything)))

    def _is_poor(self, methods: Methods) -> bool:
        return any(snr < POOR_DB for snr in self.score(self._candidate(methods)).snrs_db)

    def _better(self, best: Methods, change: dict[str, Any], *observers: Observers) -> Methods:
        self.progress(f"Judging {' and '.join(change).replace('_', ' ')}")
        rival = replace(best, **change)
        candidates = [self._candidate(methods, *observers) for methods in (best, rival)]
        if candidates[0].identity == candidates[1].identity:
            return best
        old, new = map(self.score, candidates)
        won = new.beats(old)
        gain = float(10 * np.log10((old.total + 1e-20) / (new.total + 1e-20)))
        self.log.append({"change": change, "gain_db": round(gain, 2), "taken": won})
        return rival if won else best
