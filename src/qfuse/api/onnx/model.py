"""A quantized ONNX model: a callable on NumPy arrays, with the ways to inspect and ship it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from qfuse import format as file
from qfuse import passes
from qfuse.api.onnx.feeding import Feeder
from qfuse.api.onnx.interface import Interface
from qfuse.errors import QfuseError
from qfuse.extras import require
from qfuse.ir import Array, Branch, Graph, Leaf
from qfuse.ops import Interpreter
from qfuse.quantization.lint import Finding, lint
from qfuse.recipe import Recipe
from qfuse.runtime import Model

if TYPE_CHECKING:
    from qfuse.report import Report

Path = str | os.PathLike[str]


class QuantizedModel(Model):
    """Takes the file's inputs by position or by name, and gives its output or a tuple of them."""

    def __init__(
        self, graph: Graph, *, stages: Mapping[str, Graph] | None = None, threads: int | None = None
    ) -> None:
        self._interface = Interface(graph)
        super().__init__(graph, threads=threads)
        self.graphs = {**(stages or {}), "lowered": graph}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        interface = self._interface
        return interface.result(self.executor.run(interface.arrays(args, kwargs)))

    def _arrays(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Array]:
        return list(self._interface.arrays(args, kwargs))

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """The result from the plain reference operators: slow and obviously right."""
        results = Interpreter(self.graph).run(self._arrays(args, kwargs))
        return self._interface.result([np.array(result) for result in results])

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self._interface.outputs)

    @property
    def recipe(self) -> Recipe:
        return Recipe(**self.metadata.get("qfuse.recipe", {}))

    def save(self, path: Path) -> None:
        """Writes a `.qf` file, whole or not at all."""
        file.write_atomically(path, file.to_bytes([self.graph]))

    def lint(self) -> list[Finding]:
        """What could be faster or more accurate, each with a remedy."""
        return list(lint(self.graph))

    def report(self, *, model: Any = None, data: Any = None, inputs: Any = None) -> Report:
        """Each step's precision. With the float model and batches, also its error and time."""
        from qfuse.api.onnx.quantizing import Imported
        from qfuse.report import Comparison, build_report

        if model is None and data is None:
            return build_report([self.graph])
        if model is None or data is None:
            raise QfuseError("To measure each layer, the report needs both model= and data=.")
        original = Imported(model, data, inputs)
        comparison = Comparison(passes.fuse(original.graph, self.recipe), self)
        for arrays in original.batches():
            comparison.add(arrays)
        return build_report([self.graph], [comparison])

    def export_onnx(self, path: Path) -> None:
        """Writes the model as ONNX, in quantize/dequantize form, with the names that it had."""
        names = self.output_names
        result = Branch("dict", tuple(map(Leaf, range(len(names)))), names)
        named = replace(self.graph, signature=replace(self.graph.signature, result=result))
        require("qfuse.export.onnx").export_onnx(named, path)

    def export_c(
        self,
        folder: Path,
        *,
        name: str = "model",
        example: Any = None,
        max_ram: int | None = None,
        integer_outputs: bool = False,
    ) -> Any:
        """Writes freestanding C for the shapes of one batch: by default, those of calibration."""
        feed = None if example is None else Feeder(self._interface.inputs).feed(example)
        arrays = feed and self._arrays((), feed)
        return require("qfuse.export.c").export_c(
            self.graph, folder, name, arrays, max_ram=max_ram, integer_outputs=integer_outputs
        )

    def __repr__(self) -> str:
        return (
            f"QuantizedModel({', '.join(self._interface.inputs)} -> {', '.join(self.output_names)})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (file.to_bytes([self.graph]), self._threads)


def _restore(data: bytes, threads: int | None) -> QuantizedModel:
    (graph,), _ = file.from_bytes(data)
    return QuantizedModel(graph, threads=threads)
