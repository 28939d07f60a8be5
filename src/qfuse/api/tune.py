"""Keeps as few layers in float as a goal for accuracy needs."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from qfuse.api.module import QuantizedModule
from qfuse.api.progress import stages
from qfuse.api.quantize import calibrate, convert
from qfuse.errors import QfuseError, held_warnings, warn
from qfuse.frontends.torch.copying import copy_with_caller
from qfuse.quantization.accuracy.sensitivity import Layer, keeping_float, rank_layers
from qfuse.recipe import Recipe

# Trying each kept layer in int8 again costs a quantization. It stops after so many refusals.
PATIENCE = 4


@dataclass(frozen=True)
class _Trial:
    module: QuantizedModule
    score: float
    warnings: list[str]


def tune(
    model: Any,
    calibration: Any,
    *,
    metric: Callable[[Any], float],
    max_drop: float,
    recipe: Recipe | None = None,
    inputs: Callable[[Any], Any] | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> QuantizedModule:
    """Quantizes, then moves layers to float until `metric` is within `max_drop` of the model's.

    A higher metric is better. The result's `recipe` makes `quantize` give the same model. If no
    choice of layers meets the goal, this warns and returns the best that it tried.
    """
    if not callable(metric):
        raise QfuseError("`metric` must be a function from a module to a number, higher if better.")
    if isinstance(max_drop, bool) or not isinstance(max_drop, Real) or not max_drop >= 0:
        raise QfuseError(f"max_drop cannot be {max_drop!r}. Pass a number from 0, such as 0.01.")
    if isinstance(calibration, Iterator):
        calibration = list(calibration)
    with stages(progress) as shown:

        def attempt(recipe: Recipe | None) -> tuple[_Trial, Any]:
            with held_warnings() as caught:
                prepared = calibrate(model, calibration, recipe, inputs, threads, shown)
                for compilation in prepared.compilations:
                    compilation.on_stage = shown.begin
                module = convert(prepared, threads=threads)
            shown.begin("Measuring the metric")
            return _Trial(module, _measure(metric, module), caught), prepared

        best, prepared = attempt(recipe)
        goal = _float_score(metric, model) - max_drop
        if best.score < goal:
            shown.begin("Ranking the layers")
            conversions = [c.conversion for c in prepared.compilations if c.conversion]
            nodes = [node for conversion in conversions for node in conversion.layers]
            ranked = rank_layers(conversions)
            del prepared, conversions

            def meets_goal(layers: Sequence[Layer]) -> bool:
                nonlocal best
                trial = attempt(keeping_float(recipe or Recipe(), layers, nodes))[0]
                # Once the goal is met, the search only ever tries fewer layers.
                if trial.score >= goal or trial.score > best.score:
                    best = trial
                return trial.score >= goal

            _search(ranked, meets_goal)
    for message in best.warnings:
        warn(message)
    if best.score < goal:
        warn(
            f"The goal cannot be met: the metric must reach {goal:.6g}, but the best model scores "
            f"{best.score:.6g}, though even all layers were tried in float. Allow a larger "
            "max_drop, and check that the metric gives the same number each time."
        )
    return best.module


def _search(ranked: list[Layer], meets_goal: Callable[[Sequence[Layer]], bool]) -> None:
    """Finds the shortest start of the ranking that is enough, then drops what that can spare."""
    too_few, enough = 0, min(1, len(ranked))
    while not ranked or not meets_goal(ranked[:enough]):
        if enough == len(ranked):
            return
        too_few, enough = enough, min(2 * enough, len(ranked))
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if meets_goal(ranked[:middle]) else (middle, enough)
    kept, refusals = ranked[:enough], 0
    for layer in reversed(kept[:-1]):
        fewer = [other for other in kept if other != layer]
        if meets_goal(fewer):
            kept = fewer
        elif (refusals := refusals + 1) == PATIENCE:
            return


def _measure(metric: Callable[[Any], float], module: Any) -> float:
    with torch.no_grad():
        result = metric(module)
    try:
        score = float(result)
    except (TypeError, ValueError, RuntimeError):
        raise QfuseError(
            f"The metric returned a {type(result).__name__}. Make it return one number."
        ) from None
    return -math.inf if math.isnan(score) else score


def _float_score(metric: Callable[[Any], float], model: Any) -> float:
    """The metric of the model in evaluation mode, which is left as it was."""
    with held_warnings():
        if isinstance(model, torch.export.ExportedProgram):
            module = copy.deepcopy(model.module())
        elif all(parameter.is_cpu for parameter in model.parameters()):
            module, metric = copy_with_caller(model, metric)
            module.eval()
        else:
            module = copy.deepcopy(model).eval()
        score = _measure(metric, module)
    if not math.isfinite(score):
        raise QfuseError(
            "The metric of the float model is NaN or infinite, so no drop can be measured from it. "
            "Use one that stays finite, such as an accuracy or a negated error."
        )
    return score
