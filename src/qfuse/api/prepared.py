"""The float model with observers, for a calibration loop of the user's own."""

from typing import Any

from qfuse.api.batches import refuse_non_finite
from qfuse.api.compilation import Compilation
from qfuse.api.diagnosis import warn_of_shortcomings
from qfuse.api.module import CpuModule, QuantizedModule
from qfuse.api.tensors import flat_inputs, structured_outputs
from qfuse.errors import QfuseError
from qfuse.ir import Graph
from qfuse.passes import journal
from qfuse.quantization.regions import mask_inputs
from qfuse.recipe import Recipe


class PreparedModule(CpuModule):
    """Gives the float result, and observes. `notes` are sentences for the report."""

    def __init__(
        self, captured: Graph, recipe: Recipe, threads: int | None = None, config: Any = None
    ) -> None:
        super().__init__(config)
        recipe.check_matches(captured.walk())
        self.compilation = Compilation(captured, recipe, threads)
        self.notes: list[str] = []
        self._names = [param.name for param in captured.body.params]
        self._masks = {self._names[index] for index in mask_inputs(self.compilation.fused)}
        self._calls = 0

    @property
    def graph(self) -> Graph:
        """The fused graph with its `observe` nodes."""
        return self.compilation.calibrator.graph

    @property
    def compilations(self) -> list[Compilation]:
        return [self.compilation]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        captured, batch = self.compilation.captured, self._calls
        self._calls += 1
        try:
            arrays = flat_inputs(captured, args, kwargs)
        except QfuseError as error:
            raise _in_batch(batch, error) from None
        refuse_non_finite(zip(self._names, arrays, strict=True), batch, self._masks)
        try:
            outputs = self.compilation.observe(arrays)
        except QfuseError as error:
            raise _in_batch(batch, error) from None
        return structured_outputs(captured, outputs)

    def __getstate__(self) -> Any:
        raise QfuseError(
            "A prepared model cannot be copied or saved. Convert it, which leaves it free to "
            "observe more, and copy or save the result."
        )

    def convert(self, threads: int | None = None) -> QuantizedModule:
        if not self.compilation.batches:
            raise QfuseError(
                "The prepared model has seen no calibration data. Call it on some batches of "
                "real inputs, then convert it."
            )
        stages = self.compilation.convert()
        lowered = stages["lowered"]
        for text in self.notes:
            journal.note(lowered, text)
        warn_of_shortcomings([lowered])
        config = getattr(self, "config", None)
        return QuantizedModule(lowered, stages=stages, threads=threads, config=config)


def _in_batch(batch: int, error: QfuseError) -> QfuseError:
    return QfuseError(f"In calibration batch {batch} (counting from 0): {error}")
