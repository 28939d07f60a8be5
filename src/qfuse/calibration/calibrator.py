"""Observes one graph batch by batch, then converts it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qfuse import passes
from qfuse.calibration.observers import Observer
from qfuse.calibration.ranges import choose_quant
from qfuse.ir import Array, Graph
from qfuse.passes.weights import quantize_weight
from qfuse.recipe import Recipe
from qfuse.runtime.executor import Executor


@dataclass(frozen=True)
class Conversion:
    qdq: Graph
    snr_db: float | None
    notes: dict[str, Any]


class Calibrator:
    def __init__(self, fused: Graph, recipe: Recipe, *, threads: int | None = None) -> None:
        self.fused, self.recipe, self.count = fused, recipe, 0
        self.assignment = passes.assign(fused, recipe, lambda node: node.operands[0].rank > 2)
        values = [value for group in self.assignment.groups for value in group]
        self.observers = {value: Observer() for value in values}
        self.graph = passes.insert_observers(fused, values)
        self.executor = Executor(
            self.graph,
            threads=threads,
            observer=lambda node, array: self.observers[values[node.attrs["site"]]].update(array),
        )

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        outputs = self.executor.run(arrays)
        self.count += 1
        return outputs

    def convert(self) -> Conversion:
        symmetric = self.recipe.symmetric_activations
        quants = [
            choose_quant([self.observers[value] for value in group], "minmax", symmetric=symmetric)
            for group in self.assignment.groups
        ]
        weights = {node: quantize_weight(node) for node in self.assignment.int8}
        return Conversion(passes.insert_qdq(self.fused, self.assignment, quants, weights), None, {})
