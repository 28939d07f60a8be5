"""The float model with observers, for a calibration loop of the user's own."""

from typing import Any

from qfuse.api.module import CpuModule, QuantizedModule
from qfuse.api.tensors import flat_inputs, structured_outputs
from qfuse.compiler import Compilation, ModelCompilation, in_batch
from qfuse.errors import QfuseError
from qfuse.ir import Array, Graph
from qfuse.recipe import Recipe


class PreparedModule(CpuModule):
    """Gives the float result, and observes. `notes` are sentences for the report."""

    def __init__(
        self,
        captured: Graph,
        recipe: Recipe,
        threads: int | None = None,
        config: Any = None,
        borrows: bool = False,
    ) -> None:
        super().__init__(config)
        self.compilation = ModelCompilation(captured, recipe, threads, borrows)
        self.notes = self.compilation.notes

    @property
    def graph(self) -> Graph:
        """The fused graph with its `observe` nodes."""
        return self.compilation.calibrator.graph

    @property
    def compilations(self) -> list[Compilation]:
        return [self.compilation]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self.compilation.observe(self._arrays(args, kwargs))
        return structured_outputs(self.compilation.captured, outputs)

    def feed(self, *args: Any, **kwargs: Any) -> None:
        """Observes, and gives no result."""
        self.compilation.feed(self._arrays(args, kwargs))

    def _arrays(self, args: Any, kwargs: Any) -> list[Array]:
        with in_batch(self.compilation.calls):
            return flat_inputs(self.compilation.captured, args, kwargs)

    def reset(self) -> None:
        """Starts a new stream, as between two recordings. What was observed is kept."""
        self.compilation.stream.reset()

    def __getstate__(self) -> Any:
        raise QfuseError(
            "A prepared model cannot be copied or saved. Convert it, which leaves it free to "
            "observe more, and copy or save the result."
        )

    def convert(self, threads: int | None = None) -> QuantizedModule:
        stages, config = self.compilation.convert(), getattr(self, "config", None)
        return QuantizedModule(stages["lowered"], stages=stages, threads=threads, config=config)
