"""The public functions that take a model in any form. They import PyTorch only for its own."""

import os
import sys
from collections.abc import Callable
from typing import Any

from qfuse import format as file
from qfuse.api import onnx
from qfuse.errors import QfuseError
from qfuse.extras import require
from qfuse.recipe import Recipe
from qfuse.runtime.machine import check_threads


def quantize(
    model: Any,
    calibration: Any,
    *,
    recipe: Recipe | None = None,
    inputs: Callable[[Any], Any] | None = None,
    call: Callable[[Any, Any], Any] | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> Any:
    """The model in int8, with ranges from the calibration batches. `model` is left as it was.

    It is a PyTorch model, or an ONNX model's path or `ModelProto`. `call(model, batch)` is for a
    PyTorch model that is used through its own methods. The result then has those methods, with
    the submodules that `call` reached quantized.
    """
    options: Any = {"recipe": recipe, "inputs": inputs, "threads": threads, "progress": progress}
    if _is_onnx(model, call):
        return onnx.quantize(model, calibration, **options)
    return require("qfuse.api.quantize").quantize(model, calibration, call=call, **options)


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
    """Quantizes, then moves layers to float until `metric` is within `max_drop` of the model's.

    A higher metric is better. The result's `recipe` makes `quantize` give the same model. If no
    choice of layers meets the goal, or after `max_seconds` or Ctrl-C, this returns the best model
    that it tried, with a warning if that misses the goal.
    """
    options: Any = {"recipe": recipe, "inputs": inputs, "threads": threads, "progress": progress}
    options |= {"metric": metric, "max_drop": max_drop, "max_seconds": max_seconds}
    if _is_onnx(model, call):
        return onnx.tune(model, calibration, **options)
    return require("qfuse.api.tune").tune(model, calibration, call=call, **options)


def from_quantized(model: Any, example: Any, *, threads: int | None = None) -> Any:
    """Fuses and lowers a model that another tool quantized, with the scales that it has.

    It is torchao's converted graph, a model with `quantized::` operators, or an ONNX model in QDQ
    or QOperator form. `example` is one batch, for the inputs' types and shapes.
    """
    home = onnx if _is_onnx(model) else require("qfuse.api.imported")
    return home.from_quantized(model, example, threads=threads)


def load(path: str | os.PathLike[str], *, model: Any = None, threads: int | None = None) -> Any:
    """The saved model. `model` is needed if part of it runs as Python or is a custom operator."""
    check_threads(threads)
    graphs, extra = file.read(path, custom_operators=model is not None)
    if len(graphs) == 1 and not extra and onnx.INTERFACE in graphs[0].metadata:
        return onnx.QuantizedModel(graphs[0], threads=threads)
    return require("qfuse.api.loading").restore(path, graphs, extra, model, threads)


def _is_onnx(model: Any, call: Any = None) -> bool:
    """A `ModelProto` cannot exist before its package is imported."""
    proto = getattr(sys.modules.get("onnx"), "ModelProto", ())
    if isinstance(model, onnx.QuantizedModel):
        raise QfuseError("This model came from qfuse already. Pass the float model.")
    if (found := isinstance(model, (str, os.PathLike, proto))) and call is not None:
        raise QfuseError("An ONNX model has no methods for `call` to use. Leave `call` out.")
    return found
