"""Starts from the usual methods, and changes one at a time if held-out samples speak for it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from qfuse.calibration.converter import Attempt, Converter, Methods, Observers
from qfuse.calibration.judge import Judge, Score

# Per-token scales cost a little time, so they spread to more layers only below this.
POOR_DB = 25


class Trials:
    """`everything` has seen the held-out samples too. `log` tells how each trial went."""

    def __init__(
        self,
        converter: Converter,
        judge: Judge,
        everything: Observers,
        progress: Callable[[str], None],
    ) -> None:
        self.converter, self.judge, self.progress = converter, judge, progress
        self.everything = everything
        self.log: list[dict[str, Any]] = []
        self._scores: dict[tuple[Any, ...], Score] = {}

    def choose(self) -> Methods:
        """Equalisation and ranges risk clipping, so theirs are fitted without the held-out samples.

        The other trials take ranges from all, so that clipping does not drown what they measure.
        """
        fit, everything = self.converter.fit.observers, self.everything
        # Error feedback is slow, so what changes the weights is settled without it.
        best = self._better(Methods(error_feedback=False), "equalize", False, fit, fit)
        if self.converter.survey.per_token:
            score = self.score(self.converter.attempt(best, everything, everything))
            if min(score.snrs_db, default=POOR_DB) < POOR_DB:
                best = self._better(best, "per_token", True, everything, everything)
        for name in ("smooth", "bias_correction", "error_feedback"):
            best = replace(best, error_feedback=name == "error_feedback")
            best = self._better(best, name, False, everything, everything)
        for method in ("mse", "percentile"):
            best = self._better(best, "range", method, fit, everything)
        return best

    def score(self, attempt: Attempt) -> Score:
        identity = attempt.identity
        if identity not in self._scores:
            self._scores[identity] = self.judge.score(attempt.qdq())
        return self._scores[identity]

    def _better(self, best: Methods, name: str, value: Any, *observers: Observers) -> Methods:
        self.progress(f"Judging {name.replace('_', ' ')}")
        rival = replace(best, **{name: value})
        attempts = [self.converter.attempt(methods, *observers) for methods in (best, rival)]
        if attempts[0].identity == attempts[1].identity:
            return best
        old, new = map(self.score, attempts)
        won = new.beats(old)
        gain = float(10 * np.log10((old.total + 1e-20) / (new.total + 1e-20)))
        self.log.append({"setting": name, "value": value, "gain_db": round(gain, 2), "taken": won})
        return rival if won else best
