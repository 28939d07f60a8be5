"""The pipeline from a front end's graph to the graph that the runtime runs. It needs no framework.

A float graph is fused, calibrated, given quantize and dequantize nodes, and lowered.
"""

import mmap
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from qfuse import passes, quantization
from qfuse.errors import QfuseError
from qfuse.ir import Array, Graph
from qfuse.ops import bind_inputs
from qfuse.passes import journal
from qfuse.quantization.calibration.plan import CalibrationPlan
from qfuse.quantization.calibrator import Calibrator, Conversion
from qfuse.quantization.diagnosis import warn_of_shortcomings
from qfuse.quantization.language import LanguageCalibrator, is_language_model
from qfuse.quantization.regions import mask_inputs
from qfuse.quantization.weights import note_ungroupable
from qfuse.recipe import Recipe
from qfuse.runtime.input_ranges import RangeObserver
from qfuse.runtime.stream import Stream
from qfuse.spill import forget_spilled, spill

# The graph at each of the early stages, and under "lowered".
StageGraphs: TypeAlias = dict[str, Graph]
EARLY_STAGES = ("captured", "fused", "qdq")

NO_CALIBRATION = (
    "The prepared model has seen no calibration data. Call it on some batches of real inputs, "
    "then convert it."
)


class Compilation:
    """Fuses a graph, observes it batch by batch, and converts it, as often as asked.

    With `user_inputs`, the result warns of an input that is far outside the calibrated range.
    """

    def __init__(
        self, captured: Graph, recipe: Recipe, threads: int | None = None, user_inputs: bool = False
    ) -> None:
        self.captured, self.recipe = captured, recipe
        self.fused = passes.fuse(captured, recipe)
        plan = CalibrationPlan(self.fused, recipe)
        kind = LanguageCalibrator if is_language_model(plan) else Calibrator
        self.calibrator = kind(plan, threads=threads)
        self.sizes: dict[str, int] = {}
        self.batches = 0
        self.on_stage: Callable[[str], None] = lambda title: None
        self.conversion: Conversion | None = None
        self.stream = Stream(captured, self.calibrator.run)
        self._names = [param.name for param in captured.body.params]
        self._masks = {self._names[index] for index in mask_inputs(self.fused)}
        self._ranges = RangeObserver(self._masks) if user_inputs else None

    def observe(self, arrays: Sequence[Array]) -> list[Array]:
        """The float graph's flat outputs. Its state carries over from batch to batch."""
        outputs = self.stream.run(arrays)
        self._count(arrays)
        return outputs

    def _count(self, arrays: Sequence[Array]) -> None:
        if not arrays or any(array.size for array in arrays):
            self.sizes = self.sizes or bind_inputs(self.captured, self.stream.arguments(arrays))
            self.batches += 1
        if self._ranges:
            self._ranges.observe(zip(self._names, arrays, strict=False))

    def convert(self) -> StageGraphs:
        conversion = self.conversion = self.calibrator.convert(self.on_stage)
        self.calibrator.compact_caches(conversion.qdq)
        lowered = quantization.lower(conversion.qdq)
        lowered.metadata["qfuse.recipe"] = self.recipe.to_dict()
        journal.record_sizes(lowered, self.sizes)
        note_ungroupable(lowered, self.recipe)
        if self._ranges and any(map(quantization.is_int8, lowered.walk())):
            lowered.metadata |= self._ranges.metadata()
        names = lowered.signature.output_names()
        for index, snr_db in enumerate(conversion.snrs_db[: len(lowered.outputs)]):
            journal.record_error(lowered, names.get(index, f"output_{index}"), snr_db)
        for block in list(lowered.body.blocks())[1:]:
            skipped = [node for node in block.nodes if node.reason == quantization.NEVER_REACHED]
            if skipped:
                journal.record_uncalibrated(lowered, skipped[0].name)
        stages = {"captured": self.captured, "fused": self.fused, "qdq": conversion.qdq}
        return stages | {"lowered": lowered}


class ModelCompilation(Compilation):
    """The compilation of a whole model, which checks the user's batches and warns of the result.

    `notes` are sentences for the report. If it `borrows`, the graph's constants are arrays of the
    user's, which the result must not hold.
    """

    def __init__(
        self, captured: Graph, recipe: Recipe, threads: int | None = None, borrows: bool = False
    ) -> None:
        recipe.check_matches(captured.walk())
        super().__init__(captured, recipe, threads, user_inputs=True)
        self.notes: list[str] = []
        self.calls, self._borrows = 0, borrows
        self._output_ranges: dict[int, tuple[float, float]] = {}

    def observe(self, arrays: Sequence[Array]) -> list[Array]:
        with self._next_batch(arrays):
            outputs = super().observe(arrays)
        for index, output in enumerate(outputs):
            if output.dtype == np.float32:
                (low, high), finite = self._output_ranges.get(index, (0, 0)), np.isfinite(output)
                self._output_ranges[index] = (
                    float(output.min(initial=low, where=finite)),
                    float(output.max(initial=high, where=finite)),
                )
        return outputs

    def feed(self, arrays: Sequence[Array]) -> None:
        """Observes a batch whose result nobody needs, which spares a large model the run."""
        if self.calibrator.must_run:
            self.observe(arrays)
            return
        with self._next_batch(arrays):
            self.calibrator.add(arrays)
            self._count(arrays)

    @contextmanager
    def _next_batch(self, arrays: Sequence[Array]) -> Iterator[None]:
        batch, self.calls = self.calls, self.calls + 1
        refuse_non_finite(zip(self._names, arrays, strict=False), batch, self._masks)
        with in_batch(batch):
            yield

    def convert(self) -> StageGraphs:
        if not self.batches:
            raise QfuseError(NO_CALIBRATION)
        stages = super().convert()
        journal.record_output_ranges(stages["lowered"], self._output_ranges)
        for text in self.notes:
            journal.note(stages["lowered"], text)
        warn_of_shortcomings([stages["lowered"]])
        stages = _spill_early_stages(stages)
        if self._borrows:
            _own_floats(stages.values())
        forget_spilled()
        return stages


def quantize_graph(
    captured: Graph,
    batches: Iterable[Sequence[Array]],
    recipe: Recipe | None = None,
    threads: int | None = None,
) -> StageGraphs:
    """The whole job. Each batch has one array for each of the graph's inputs."""
    compilation = ModelCompilation(captured, recipe or Recipe(), threads)
    for arrays in batches:
        compilation.feed(arrays)
    return compilation.convert()


def lower_imported(captured: Graph, example: Sequence[Array]) -> StageGraphs:
    """For a graph with quantize and dequantize nodes of its own. Nothing is calibrated."""
    stages = _lower_as_it_is(captured, passes.fuse(captured), example)
    journal.note(stages["lowered"], "The scales and weights are those of the imported model.")
    warn_of_shortcomings([stages["lowered"]])
    return _spill_early_stages(stages)


def lower_in_float(captured: Graph, example: Sequence[Array], reason: str) -> StageGraphs:
    """For a graph that is to run natively in float. The report gives `reason` for each node."""
    fused = passes.fuse(captured)
    for node in fused.walk():
        node.reason = node.reason or reason
    stages = _lower_as_it_is(captured, fused, example)
    stages["lowered"].metadata.pop("qfuse.refusals", None)
    return stages


def _lower_as_it_is(captured: Graph, fused: Graph, example: Sequence[Array]) -> StageGraphs:
    lowered = quantization.lower(fused)
    journal.record_sizes(lowered, bind_inputs(lowered, example))
    return {"captured": captured, "fused": fused, "qdq": fused, "lowered": lowered}


def _spill_early_stages(stages: StageGraphs) -> StageGraphs:
    """They hold the float weights, which a quantized model does not need."""
    kept = spill(stages[name] for name in EARLY_STAGES)
    return {name: kept.get(graph, graph) for name, graph in stages.items()}


def _own_floats(graphs: Iterable[Graph]) -> None:
    """Copies the float constants that are views of memory which is not NumPy's own."""
    copies: dict[int, tuple[Array, Array]] = {}
    for value in {value for graph in graphs for node in graph.walk() for value in node.operands}:
        data = value.data
        if data is not None and value.is_float and not isinstance(data.base, mmap.mmap | None):
            if id(data) not in copies:
                copies[id(data)] = data, data.copy()
            value.data = copies[id(data)][1]


@contextmanager
def in_batch(batch: int) -> Iterator[None]:
    """Makes an error name the calibration batch that caused it."""
    try:
        yield
    except QfuseError as error:
        message = f"In calibration batch {batch} (counting from 0): {error}"
        raise QfuseError(message) from error.__cause__


def refuse_non_finite(
    inputs: Iterable[tuple[str, Array]], batch: int, masks: Collection[str] | None = None
) -> None:
    """Only a mask may hold -inf: an input in `masks` (`None`: any), or one that is 0 elsewhere."""
    for name, array in inputs:
        if array.dtype.kind != "f" or np.isfinite(array).all():
            continue
        rest = array[~np.isneginf(array)]
        if np.isfinite(rest).all() and (masks is None or name in masks or not rest.any()):
            continue
        raise QfuseError(
            f"Calibration batch {batch} (counting from 0) has "
            f"{'NaN' if np.isnan(array).any() else 'an infinity'} in the input {name!r}. "
            "Remove that sample, or fix the preprocessing that made it."
        )
