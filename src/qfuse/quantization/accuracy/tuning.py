"""Keeps as few layers in float as a goal in the user's own metric needs."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Generic, TypeAlias, TypeVar

from qfuse.errors import QfuseError, held_warnings, warn
from qfuse.quantization.accuracy.prefixes import fewest
from qfuse.quantization.accuracy.sensitivity import Layer, keeping_float, rank_layers
from qfuse.quantization.calibrator import Conversion
from qfuse.recipe import Recipe

Model = TypeVar("Model")
Progress: TypeAlias = Callable[[str], None]
# Quantizes with a recipe, and tells each stage of the conversion to the function that it is given.
Quantizer: TypeAlias = Callable[[Recipe, Progress], tuple[Model, Sequence[Conversion]]]


@dataclass(frozen=True)
class _Trial(Generic[Model]):
    model: Model
    score: float
    warnings: list[str]


class _OutOfTime(BaseException):
    """Like Ctrl-C, it passes whatever handles errors on its way."""


def check_goal(metric: Any, max_drop: Any, max_seconds: Any) -> None:
    if not callable(metric):
        raise QfuseError("`metric` must be a function from a module to a number, higher if better.")
    if not _is_amount(max_drop):
        raise QfuseError(f"max_drop cannot be {max_drop!r}. Pass a number from 0, such as 0.01.")
    if max_seconds is not None and not _is_amount(max_seconds):
        raise QfuseError(f"max_seconds cannot be {max_seconds!r}. Pass a number from 0, or None.")


def tune(
    quantize: Quantizer[Model],
    metric: Callable[[Model], Any],
    float_metric: Callable[[], Any],
    *,
    max_drop: float,
    max_seconds: float | None,
    recipe: Recipe,
    progress: Progress,
) -> Model:
    """The best model that the search reaches. Only the first is made whatever the time."""
    deadline = time.monotonic() + (math.inf if max_seconds is None else max_seconds)

    def in_time(stage: str) -> None:
        if time.monotonic() >= deadline:
            raise _OutOfTime
        progress(stage)

    def attempt(recipe: Recipe, on_stage: Progress) -> tuple[_Trial[Model], Sequence[Conversion]]:
        with held_warnings() as caught:
            model, conversions = quantize(recipe, on_stage)
        progress("Measuring the metric")
        return _Trial(model, _number(metric(model)), caught), conversions

    best, conversions = attempt(recipe, progress)
    goal = _float_score(float_metric) - max_drop

    def meets_goal(layers: Sequence[Layer]) -> bool:
        nonlocal best
        in_time("Trying layers in float")
        trial = attempt(keeping_float(recipe, layers, nodes), in_time)[0]
        # Once the goal is met, the search only ever tries fewer layers.
        if trial.score >= goal or trial.score > best.score:
            best = trial
        return trial.score >= goal

    shortfall = (
        "The goal cannot be met: {}, though even all layers were tried in float. Allow a larger "
        "max_drop, and check that the metric gives the same number each time."
    )
    try:
        if best.score < goal:
            nodes = [node for conversion in conversions for node in conversion.layers]
            ranked = rank_layers(conversions, lambda: in_time("Ranking the layers"))
            del conversions
            fewest(ranked, meets_goal)
    except _OutOfTime:
        shortfall = "Time ran out before the goal was met: {}. Allow more with max_seconds."
    except KeyboardInterrupt:
        shortfall = "Tuning was interrupted before the goal was met: {}."
    for message in best.warnings:
        warn(message)
    if best.score < goal:
        gap = f"the metric must reach {goal:.6g}, but the best model scores {best.score:.6g}"
        warn(shortfall.format(gap))
    return best.model


def _is_amount(number: Any) -> bool:
    return isinstance(number, Real) and not isinstance(number, bool) and float(number) >= 0


def _number(result: Any) -> float:
    try:
        score = float(result)
    except (TypeError, ValueError, RuntimeError):
        raise QfuseError(
            f"The metric returned a {type(result).__name__}. Make it return one number."
        ) from None
    return -math.inf if math.isnan(score) else score


def _float_score(float_metric: Callable[[], Any]) -> float:
    with held_warnings():
        score = _number(float_metric())
    if not math.isfinite(score):
        raise QfuseError(
            "The metric of the float model is NaN or infinite, so no drop can be measured from it. "
            "Use one that stays finite, such as an accuracy or a negated error."
        )
    return score
