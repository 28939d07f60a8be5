"""The main job, in one step or in two."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from qfuse.api.arguments import check_recipe
from qfuse.api.batches import Call, Feeder, batches_of, refuse_non_finite, refuse_other_arguments
from qfuse.api.module import CpuModule, QuantizedModule
from qfuse.api.prepared import PreparedModule
from qfuse.api.progress import Stages, stages
from qfuse.api.standing_in import config_of, record_attributes
from qfuse.api.tensors import flat_inputs
from qfuse.errors import QfuseError, warn
from qfuse.frontends.torch import NotExportable, as_module, capture, capture_borrowing
from qfuse.frontends.torch.errors import HiddenState
from qfuse.ir import Graph
from qfuse.ops import bind_inputs
from qfuse.recipe import Recipe
from qfuse.runtime.machine import check_threads

_NO_DATA = (
    "The calibration data is empty. Pass at least one batch of real inputs; a generator can be "
    "used only once."
)


@contextlib.contextmanager
def _on_cpu() -> Iterator[None]:
    """Tensors that the model makes must join its copy, also after `torch.set_default_device`."""
    elsewhere = torch.get_default_device().type != "cpu"
    with torch.device("cpu") if elsewhere else contextlib.nullcontext():
        yield


def quantize(
    model: Any,
    calibration: Any,
    *,
    recipe: Recipe | None = None,
    inputs: Callable[[Any], Any] | None = None,
    call: Callable[[Any, Any], Any] | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> QuantizedModule:
    with stages(progress) as shown:
        prepared = calibrate(model, calibration, recipe, inputs, threads, shown, call)
        for compilation in prepared.compilations:
            compilation.on_stage = shown.begin
        return convert(prepared, threads=threads)


@_on_cpu()
def prepare(model: Any, example: Any, *, recipe: Recipe | None = None) -> Any:
    """A module that gives the float result and observes. `example` is one batch, not observed."""
    _check_arguments(model, recipe, None)
    model = as_module(model)
    feeder = Feeder(model)
    call = next(feeder.calls([example]), None)
    if call is None:
        raise QfuseError("The example is empty. Pass one batch of real inputs.")
    prepared = _prepare(model, call, recipe or Recipe(), None)
    prepared.notes += feeder.notes
    return prepared


def convert(prepared: Any, *, threads: int | None = None) -> QuantizedModule:
    """The int8 model for what a prepared module has observed so far."""
    if not (isinstance(prepared, CpuModule) and hasattr(prepared, "convert")):
        raise QfuseError(
            f"convert takes the result of qfuse.prepare, not a {type(prepared).__name__}. "
            "For the whole job in one call, use qfuse.quantize."
        )
    check_threads(threads)
    converter: Any = prepared
    quantized: QuantizedModule = converter.convert(threads)
    return quantized


@_on_cpu()
def calibrate(
    model: Any,
    calibration: Any,
    recipe: Recipe | None,
    inputs: Callable[[Any], Any] | None,
    threads: int | None,
    shown: Stages,
    call: Callable[[Any, Any], Any] | None = None,
) -> Any:
    """A prepared module that has seen every batch."""
    _check_arguments(model, recipe, threads)
    model = as_module(model)
    if call is not None:
        return _calibrate_parts(model, calibration, recipe, inputs, threads, shown, call)
    feeder, batches = Feeder(model, inputs), batches_of(calibration)
    calls = feeder.calls(batches)
    first = feeder.look_ahead(calls)
    if not first:
        raise QfuseError(_NO_DATA)
    refuse_non_finite(feeder.named_tensors(first[0]), 0)
    shown.begin("Capturing")
    prepared = _prepare(model, feeder.fullest(first), recipe or Recipe(), threads, first)
    shown.begin("Calibrating", _length(batches))
    feed = prepared.feed if isinstance(prepared, PreparedModule) else prepared
    for args, kwargs in itertools.chain(first, calls):
        feed(*args, **kwargs)
        shown.advance()
    prepared.notes += feeder.notes
    return prepared


def _calibrate_parts(
    model: Any,
    calibration: Any,
    recipe: Recipe | None,
    inputs: Callable[[Any], Any] | None,
    threads: int | None,
    shown: Stages,
    call: Callable[[Any, Any], Any],
) -> Any:
    from qfuse.api.methods import PreparedParts

    if not callable(call) or inputs is not None:
        raise QfuseError(
            "`call` must be a function of the model and a batch, such as lambda model, batch: "
            "model.encode(batch). It gets each batch as it is, so leave out inputs=."
        )
    batches = batches_of(calibration)
    prepared = PreparedParts(model, call, recipe or Recipe(), threads)
    shown.begin("Calibrating", _length(batches))
    for batch in batches:
        prepared(batch)
        shown.advance()
    if not prepared.calls:
        raise QfuseError(_NO_DATA)
    return prepared


def _prepare(
    model: Any, call: Call, recipe: Recipe, threads: int | None, others: Sequence[Call] = ()
) -> Any:
    try:
        # Only a job of one call can count on the weights staying as they are.
        borrowed = _borrowed(model, call, others) if others else None
        captured = borrowed or capture(model, *call)
        for other in others:
            refuse_other_arguments(captured, call, other)
    except NotExportable as error:
        from qfuse.api.define_by_run import LazyPreparedModule

        if isinstance(error, HiddenState):
            warn(f"The model's Python goes on running. {error}")
        return LazyPreparedModule(model, call, recipe, threads, error)
    record_attributes(captured, model)
    return PreparedModule(captured, recipe, threads, config_of(model), borrowed is not None)


def _borrowed(model: Any, call: Call, calls: Sequence[Call]) -> Graph | None:
    """A graph from a few tokens, if that serves the whole batches too."""
    graph = capture_borrowing(model, *call)
    if graph is None or graph.state:
        return None
    try:
        for args, kwargs in calls:
            bind_inputs(graph, flat_inputs(graph, args, kwargs))
    except QfuseError:
        return None
    return graph


def _length(batches: Any) -> int | None:
    try:
        return len(batches)
    except TypeError:
        return None


def _check_arguments(model: Any, recipe: Any, threads: Any) -> None:
    if isinstance(model, CpuModule):
        raise QfuseError("This model came from qfuse already. Pass the float model.")
    check_recipe(recipe)
    check_threads(threads)
