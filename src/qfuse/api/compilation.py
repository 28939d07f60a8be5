"""One captured graph on its way to int8."""

from collections.abc import Callable, Sequence

from qfuse import passes, quantization
from qfuse.ir import Array, Graph
from qfuse.ops import bind_inputs
from qfuse.passes import journal
from qfuse.quantization.calibrator import Calibrator, Conversion
from qfuse.recipe import Recipe


class Compilation:
    """Fuses a graph, observes it batch by batch, and converts it, as often as asked."""

    def __init__(self, captured: Graph, recipe: Recipe, threads: int | None = None) -> None:
        self.captured, self.recipe = captured, recipe
        self.fused = passes.fuse(captured, recipe)
        self.calibrator = Calibrator(self.fused, recipe, threads=threads)
        self.sizes: dict[str, int] = {}
        self.batches = 0
        self.on_stage: Callable[[str], None] = lambda title: None
        self.conversion: Conversion | None = None

    def observe(self, arrays: Sequence[Array]) -> list[Array]:
        """The float graph's flat outputs."""
        outputs = self.calibrator.run(arrays)
        if not arrays or any(array.size for array in arrays):
            self.sizes = self.sizes or bind_inputs(self.captured, arrays)
            self.batches += 1
        return outputs

    def convert(self) -> dict[str, Graph]:
        """The graph at each stage: captured, fused, qdq and lowered."""
        conversion = self.conversion = self.calibrator.convert(self.on_stage)
        lowered = quantization.lower(conversion.qdq)
        lowered.metadata["qfuse.recipe"] = self.recipe.to_dict()
        journal.record_sizes(lowered, self.sizes)
        names = lowered.signature.output_names()
        for index, snr_db in enumerate(conversion.snrs_db):
            journal.record_error(lowered, names.get(index, f"output_{index}"), snr_db)
        for block in list(lowered.body.blocks())[1:]:
            skipped = [node for node in block.nodes if node.reason == quantization.NEVER_REACHED]
            if skipped:
                journal.record_uncalibrated(lowered, skipped[0].name)
        stages = {"captured": self.captured, "fused": self.fused, "qdq": conversion.qdq}
        return stages | {"lowered": lowered}
