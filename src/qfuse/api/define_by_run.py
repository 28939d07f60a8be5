"""The prepared and the quantized module of a model whose Python decides what runs."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import nn

from qfuse import format as file
from qfuse import passes, quantization
from qfuse.api.batches import Call, Feeder, refuse_non_finite
from qfuse.api.module import CpuModule, float_timer
from qfuse.api.python_module import PythonModule, float_model
from qfuse.compiler import Compilation
from qfuse.errors import QfuseError
from qfuse.frontends.torch import as_module
from qfuse.frontends.torch.lazy import Graphs, Host, LazyCompilation, LazyProgram
from qfuse.frontends.torch.lazy.saved import Saved
from qfuse.frontends.torch.lazy.template import capture_tape
from qfuse.frontends.torch.tensors import dtype_name
from qfuse.ir import Graph
from qfuse.quantization.lint import Finding
from qfuse.recipe import Recipe
from qfuse.runtime.generation import cannot_generate
from qfuse.runtime.input_ranges import RangeCheck, RangeObserver

if TYPE_CHECKING:
    from qfuse.report import Comparison, Report

# Pickles of the first release look for `_unpickle` there.
sys.modules[f"{__name__}.module"] = sys.modules[__name__]


class LazyPreparedModule(CpuModule):
    """Gives the float result, and observes. `cause` tells why the model is not one graph."""

    def __init__(
        self, model: Any, example: Call, recipe: Recipe, threads: int | None, cause: QfuseError
    ) -> None:
        if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
            raise QfuseError(
                f"{cause} Pass the nn.Module that it was made from, whose Python can run."
            ) from cause
        compilation = LazyCompilation(as_module(model), example, recipe, threads)
        super().__init__(getattr(compilation.caller.host.module, "config", None))
        self.compilation, self.notes = compilation, compilation.notes
        self.notes.append(
            f"The model was captured as it ran. {str(cause)[:1].upper()}{str(cause)[1:]}"
        )
        self._feeder, self._ranges = Feeder(model), RangeObserver()
        self._inputs = [
            [name, dtype_name(tensor.dtype), list(tensor.shape)]
            for name, tensor in self._feeder.named_tensors(example)
        ]

    @property
    def compilations(self) -> list[Compilation]:
        return self.compilation.compilations

    @property
    def graph(self) -> Graphs:
        """The fused graphs with their `observe` nodes."""
        return self.compilation.graph

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(*self.compilation.caller.arguments(args, kwargs))
        refuse_non_finite(self._feeder.named_tensors(call), self.compilation.calls, masks=())
        result = self.compilation.observe(call)
        self._ranges.observe(self._feeder.float_arrays(call))
        return result

    def reset(self) -> None:
        """Starts a new stream, as between two recordings. What was observed is kept."""
        self.compilation.reset()

    def convert(self, threads: int | None = None) -> LazyQuantizedModule:
        program, stages = self.compilation.convert(threads)
        program.graphs.metadata["qfuse.inputs"] = self._inputs
        if program.graphs:
            program.graphs.metadata |= self._ranges.metadata()
        return LazyQuantizedModule(program, stages)


class LazyQuantizedModule(PythonModule):
    """Runs a private copy of the model, and each calibrated segment of it on int8 kernels."""

    def __init__(self, program: LazyProgram, stages: Mapping[str, Any] | None = None) -> None:
        self._program = program
        graphs, config = cast(Graph, program.graphs), getattr(program.host.module, "config", None)
        super().__init__(graphs, stages=stages, threads=program.threads, config=config)
        self._ranges = RangeCheck(program.graphs.metadata)
        self._named_floats = Feeder(program.host.module).float_arrays

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = self._program.run(args, kwargs)
        if self._ranges.limits:
            self._ranges.scan(self._named_floats(Call(args, kwargs)))
        return result

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """The result from the plain reference operators: slow and obviously right."""
        return self._program.reference(args, kwargs)

    def reset(self) -> None:
        self._program.reset()

    def session(self) -> Self:
        session = self._shallow_copy()
        session._program = self._program.session()
        return session

    def __getattr__(self, name: str) -> Any:
        """The attributes and methods of the model whose Python runs."""
        program = vars(self).get("_program")
        if program is None or name.startswith("_") or not hasattr(program.host.module, name):
            return super().__getattr__(name)
        # The model's own `generate` would run in float.
        is_generate = name == "generate" and hasattr(program.host.module, "generation_config")
        return self._generate if is_generate else getattr(program.host.module, name)

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        raise cannot_generate("its Python decides what runs, as its report's notes explain")

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self._program.host.float_type
        return dtype

    def _to_bytes(self) -> bytes:
        return file.to_bytes(self._program.graphs, self._program.saved().extra())

    def set_extra_state(self, state: torch.Tensor) -> None:
        """Takes the segments of another quantization of the same float model."""
        self._program = _program(state.cpu().numpy().tobytes(), self._program.host, self.threads)
        self._adopt({"lowered": cast(Graph, self._program.graphs)})
        self._ranges = RangeCheck(self.metadata)

    def lint(self) -> list[Finding]:
        """What could be faster or more accurate. Paths met since calibration are among it."""
        return self._program.lint()

    def report(self, *, model: Any = None, data: Any = None, inputs: Any = None) -> Report:
        """Each step's precision. With the float model and batches, also its error and time."""
        from qfuse.report.report import build_report, saturation_findings

        if (model is None) != (data is None):
            raise QfuseError("To measure each layer, the report needs both model= and data=.")
        comparisons, seconds = ([], None) if model is None else self._compare(model, data, inputs)
        notes = self.metadata["qfuse.notes"]
        report = build_report(self._program.graphs, comparisons, notes, seconds)
        report.findings = self.lint() + saturation_findings(report.layers)
        return report

    def _compare(self, model: Any, data: Any, inputs: Any) -> tuple[list[Comparison], float]:
        from qfuse.report import Comparison

        self._program.check_model(float_model(model))
        program = self._program.session()
        comparisons: dict[Graph, Comparison] = {}
        seconds: list[float] = []
        float_seconds = float_timer(model)
        for args, kwargs in Feeder(model, inputs).calls(data):
            for (template, graph), tape in program.served(args, kwargs):
                assert graph is not None
                if graph not in comparisons:
                    fused = passes.fuse(capture_tape(tape, template), self.recipe)
                    # At other sizes than calibration's it may fuse otherwise, and is left out.
                    with contextlib.suppress(QfuseError):
                        comparisons[graph] = Comparison(fused, self._program.models[graph])
                if graph in comparisons:
                    comparisons[graph].add(template.arrays(tape))
            seconds.append(float_seconds(args, kwargs))
        if not seconds:
            raise QfuseError("`data` holds no batches. Pass at least one.")
        for comparison in comparisons.values():
            # A loop runs its segment many times in one batch, and a branch not at all.
            comparison.batches = len(seconds)
        return list(comparisons.values()), sum(seconds) / len(seconds)

    def extra_repr(self) -> str:
        int8_steps = sum(map(quantization.is_int8, self.graph.walk()))
        return f"segments={len(self._program.graphs)}, int8_steps={int8_steps}"

    def __deepcopy__(self, memo: dict[int, Any]) -> LazyQuantizedModule:
        return LazyQuantizedModule(copy.deepcopy(self._program, memo), self.graphs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._to_bytes(), self._program.host, self.threads)


def restore(
    graphs: Sequence[Graph], extra: Mapping[str, Any], model: Any, threads: int | None
) -> LazyQuantizedModule:
    """The module that `save` wrote, around a copy of the float model."""
    module, saved = float_model(model), Saved.read(graphs, extra)
    host = Host(module, saved.state)
    return LazyQuantizedModule(LazyProgram.restore(saved, host, threads))


def _unpickle(data: bytes, host: Host, threads: int | None) -> LazyQuantizedModule:
    return LazyQuantizedModule(_program(data, host, threads))


def _program(data: bytes, host: Host, threads: int | None) -> LazyProgram:
    saved = Saved.read(*file.from_bytes(data, custom_operators=True))
    return LazyProgram.restore(saved, host, threads)
