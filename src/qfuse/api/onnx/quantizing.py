"""Quantizes an ONNX model, or imports one that another tool quantized."""

import itertools
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

from qfuse import compiler
from qfuse.api.arguments import check_recipe
from qfuse.api.onnx.feeding import Feeder, as_array, batches_of
from qfuse.api.onnx.interface import INTERFACE, Interface
from qfuse.api.onnx.model import QuantizedModel
from qfuse.api.progress import Stages, stages
from qfuse.errors import QfuseError
from qfuse.extras import require
from qfuse.frontends.quantized.pairs import arrange
from qfuse.ir import Array
from qfuse.quantization.accuracy import tuning
from qfuse.recipe import Recipe
from qfuse.runtime.machine import check_threads


class Imported:
    """A model's graph, captured on the first of its batches."""

    def __init__(self, model: Any, data: Any, inputs: Callable[[Any], Any] | None = None) -> None:
        source = require("qfuse.frontends.onnx").OnnxModel(model)
        self.feeder, batches = Feeder(source.input_types, inputs), batches_of(data)
        self.length = len(batches) if isinstance(batches, Sized) else None
        feeds = self.feeder.feeds(batches)
        if (first := next(feeds, None)) is None:
            raise QfuseError(
                "The data is empty. Pass at least one batch of real inputs; a generator can be "
                "used only once."
            )
        example = {
            name: as_array(first[name], name, kind, kind)
            for name, kind in source.input_types.items()
        }
        self.graph, self.weights, output_types = source.capture(example)
        self.graph.metadata[INTERFACE] = {
            "inputs": [list(pair) for pair in source.input_types.items()],
            "outputs": [list(pair) for pair in output_types],
        }
        self.has_rounding = source.is_quantized
        self._feeds = itertools.chain([first], feeds)

    @property
    def is_quantized(self) -> bool:
        return any(node.operator.is_conversion for node in self.graph.walk())

    def batches(self) -> Iterator[Sequence[Array]]:
        """The graph's flat inputs for each batch. They can be read once."""
        interface = Interface(self.graph)
        for index, feed in enumerate(self._feeds):
            with compiler.in_batch(index):
                arrays = interface.arrays((), feed)
            yield arrays


def quantize(
    model: Any,
    calibration: Any,
    *,
    recipe: Recipe | None = None,
    inputs: Callable[[Any], Any] | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> QuantizedModel:
    with stages(progress) as shown:
        compilation = _calibrate(model, calibration, recipe, inputs, threads, shown)
        return _model(compilation.convert(), threads)


def tune(
    model: Any,
    calibration: Any,
    *,
    metric: Callable[[Any], float],
    max_drop: float,
    max_seconds: float | None,
    recipe: Recipe | None,
    inputs: Callable[[Any], Any] | None,
    threads: int | None,
    progress: bool | None,
) -> QuantizedModel:
    """The metric's float model is the file on qfuse's own float kernels."""
    tuning.check_goal(metric, max_drop, max_seconds)
    if isinstance(batches := batches_of(calibration), Iterator):
        batches = list(batches)
    with stages(progress) as shown:

        def attempt(recipe: Recipe, on_stage: tuning.Progress) -> tuple[QuantizedModel, list[Any]]:
            compilation = _calibrate(model, batches, recipe, inputs, threads, shown)
            compilation.on_stage = on_stage
            return _model(compilation.convert(), threads), [compilation.conversion]

        tuned: QuantizedModel = tuning.tune(
            attempt,
            metric,
            lambda: metric(_in_float(Imported(model, batches, inputs), threads)),
            max_drop=max_drop,
            max_seconds=max_seconds,
            recipe=Recipe() if recipe is None else recipe,
            progress=shown.begin,
        )
        return tuned


def _model(graphs: compiler.StageGraphs, threads: int | None) -> QuantizedModel:
    return QuantizedModel(graphs["lowered"], stages=graphs, threads=threads)


def _calibrate(
    model: Any,
    calibration: Any,
    recipe: Recipe | None,
    inputs: Callable[[Any], Any] | None,
    threads: int | None,
    shown: Stages,
) -> compiler.ModelCompilation:
    """A compilation that has seen every batch."""
    check_recipe(recipe)
    check_threads(threads)
    shown.begin("Importing")
    imported = Imported(model, calibration, inputs)
    if imported.is_quantized:
        raise QfuseError(
            "The model is quantized already. Pass it to qfuse.from_quantized, which keeps its "
            "scales, or quantize the float model that it came from."
        )
    compilation = compiler.ModelCompilation(imported.graph, recipe or Recipe(), threads)
    shown.begin("Calibrating", imported.length)
    for arrays in imported.batches():
        compilation.observe(arrays)
        shown.advance()
    compilation.notes += imported.feeder.notes
    compilation.on_stage = shown.begin
    return compilation


def from_quantized(model: Any, example: Any, *, threads: int | None = None) -> QuantizedModel:
    check_threads(threads)
    imported = Imported(model, [example])
    if not (imported.is_quantized or imported.has_rounding) and imported.weights.is_empty:
        raise QfuseError(
            "The model has no 8-bit weights or activations to import. For a float model, use "
            "qfuse.quantize."
        )
    arrange(imported.graph)
    imported.weights.restore(imported.graph)
    return _model(compiler.lower_imported(imported.graph, next(imported.batches())), threads)


def float_model(model: Any, example: Any) -> QuantizedModel:
    """The model as it is, on the native float kernels."""
    return _in_float(Imported(model, [example]), None)


def _in_float(imported: Imported, threads: int | None) -> QuantizedModel:
    example = next(imported.batches())
    return _model(compiler.lower_in_float(imported.graph, example, "it is not quantized"), threads)
