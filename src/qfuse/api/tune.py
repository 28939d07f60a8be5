"""Tuning a PyTorch model."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from qfuse.api.progress import stages
from qfuse.api.quantize import calibrate, convert
from qfuse.frontends.torch.copying import copy_with_caller
from qfuse.quantization.accuracy import tuning
from qfuse.quantization.calibrator import Conversion
from qfuse.recipe import Recipe


def tune(
    model: Any,
    calibration: Any,
    *,
    metric: Callable[[Any], float],
    max_drop: float,
    max_seconds: float | None = None,
    recipe: Recipe | None = None,
    inputs: Callable[[Any], Any] | None = None,
    call: Callable[[Any, Any], Any] | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> Any:
    tuning.check_goal(metric, max_drop, max_seconds)
    if isinstance(calibration, Iterator):
        calibration = list(calibration)
    with stages(progress) as shown:

        def quantize(recipe: Recipe, on_stage: tuning.Progress) -> tuple[Any, list[Conversion]]:
            prepared = calibrate(model, calibration, recipe, inputs, threads, shown, call)
            for compilation in prepared.compilations:
                compilation.on_stage = on_stage
            module = convert(prepared, threads=threads)
            return module, [c.conversion for c in prepared.compilations if c.conversion]

        def measure(module: Any) -> float:
            with torch.no_grad():
                score = metric(module)
            module.reset()
            return score

        return tuning.tune(
            quantize,
            measure,
            lambda: _float_metric(metric, model),
            max_drop=max_drop,
            max_seconds=max_seconds,
            recipe=Recipe() if recipe is None else recipe,
            progress=shown.begin,
        )


def _float_metric(metric: Callable[[Any], float], model: Any) -> float:
    """The metric of the model in evaluation mode, which is left as it was."""
    module: Any
    if isinstance(model, torch.export.ExportedProgram):
        module = copy.deepcopy(model.module())
    elif all(parameter.is_cpu for parameter in model.parameters()):
        module, metric = copy_with_caller(model, metric)
        module.eval()
    else:
        module = copy.deepcopy(model).eval()
    with torch.no_grad():
        return metric(module)
