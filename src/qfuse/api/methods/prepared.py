"""Calibration through `call`, which finds the submodules to quantize as it runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from qfuse.api.methods.calls import Override, arrays_for, run_call
from qfuse.api.methods.module import Part, PartsModule
from qfuse.api.module import CpuModule
from qfuse.api.tensors import structured_outputs
from qfuse.compiler import EARLY_STAGES, Compilation, in_batch, refuse_non_finite
from qfuse.errors import QfuseError
from qfuse.frontends.torch import NotExportable
from qfuse.frontends.torch.copying import sharing_copy
from qfuse.frontends.torch.lazy import Graphs
from qfuse.frontends.torch.models import runnable_copy
from qfuse.frontends.torch.parts import capture_part
from qfuse.ir import Node, Source
from qfuse.quantization.diagnosis import warn_of_shortcomings
from qfuse.recipe import Recipe

# The most graphs for one submodule, which may be called in several ways.
MAX_VARIANTS = 4


class PreparedParts(CpuModule):
    """Takes a batch of the user's data, and observes the largest submodules that are one graph."""

    def __init__(
        self, model: nn.Module, call: Callable[[Any, Any], Any], recipe: Recipe, threads: int | None
    ) -> None:
        super().__init__()
        pristine = runnable_copy(model)
        # In a tuple, they do not become submodules.
        self._models = pristine, sharing_copy(pristine)
        self._call, self.recipe, self.threads = call, recipe, threads
        self.calls = 0
        self.notes: list[str] = []
        modules = dict(self._models[1].named_modules())
        self._stand_ins = [Node("", (), (), sources=[Source("", name)]) for name in modules]
        self._observers = [_Observer(n, m, self) for n, m in modules.items() if _has_weights(m)]
        for observer in self._observers:
            observer.start_watching()

    @property
    def compilations(self) -> list[Compilation]:
        return [c for observer in self._observers for c in observer.compilations]

    def forward(self, batch: Any) -> Any:
        with in_batch(self.calls):
            result = run_call(self._call, self._models[1], batch)
        self.calls += 1
        return result

    def capture(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Compilation:
        with contextlib.ExitStack() as stack:
            for observer in self._observers:
                stack.enter_context(observer.lifted())
            graph = capture_part(self._models[1], name, args, kwargs)
        return Compilation(graph, self.recipe, self.threads, user_inputs=True)

    def convert(self, threads: int | None = None) -> PartsModule:
        if not any(observer.was_called for observer in self._observers):
            raise QfuseError(
                "`call` ran no submodule with weights. It must use the model that it is given, as "
                "in call=lambda model, batch: model.encode(batch), and TorchScript only through "
                "its forward."
            )
        seen = [(o, c) for o in self._observers for c in o.compilations if c.batches]
        nodes = [node for _, compilation in seen for node in compilation.captured.walk()]
        self.recipe.check_matches([*nodes, *self._stand_ins])
        stages = [compilation.convert() for _, compilation in seen]
        parts = [
            Part(observer.name, graphs["lowered"], bool(observer.problem))
            for (observer, _), graphs in zip(seen, stages, strict=True)
        ]
        warn_of_shortcomings([part.graph for part in parts])
        metadata = {"qfuse.recipe": self.recipe.to_dict(), "qfuse.notes": list(self._notes())}
        earlier = {s: Graphs(g[s] for g in stages) for s in EARLY_STAGES}
        return PartsModule(
            self._models[0], parts, metadata, stages=earlier, threads=threads, call=self._call
        )

    def _notes(self) -> Iterator[str]:
        quantized = [o.name for o in self._observers if o.compilations]
        yield (
            "The model's own Python runs, in float, around these submodules: "
            f"{_listed(quantized)}. The multiply-adds count each of their graphs once."
        )
        for observer in self._observers:
            if observer.problem and _has_weights(observer.module, recurse=False):
                yield f"The weights of {_listed([observer.name])} stay in float. {observer.problem}"
        whole = [o.name for o in self._observers if o.was_called and o.problem]
        unreached = [
            observer.name
            for observer in self._observers
            if not observer.was_called and _has_weights(observer.module, recurse=False)
            if not any(f"{observer.name}.".startswith(f"{n}.".lstrip(".")) for n in quantized)
        ]
        if whole:
            first = next(observer for observer in self._observers if observer.problem)
            yield f"{_listed([first.name])} is quantized in parts. {first.problem}"
        if unreached:
            yield f"Calibration never called these, which stay in float: {_listed(unreached)}."
        yield from self.notes


class _Observer(Override):
    """Once there is a `problem`, the module's own Python runs, and so reaches its children."""

    def __init__(self, name: str, module: nn.Module, prepared: PreparedParts) -> None:
        super().__init__(name, module)
        self.prepared = prepared
        self.compilations: list[Compilation] = []
        self.problem, self.was_called = "", False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.was_called = True
        change = self.change(compilation.captured for compilation in self.compilations)
        self.problem = self.problem or change
        for compilation in () if change else self.compilations:
            try:
                arrays = arrays_for(compilation.captured, args, kwargs)
            except QfuseError:
                continue
            names = (f"{param.name} of {self.name}" for param in compilation.captured.inputs)
            refuse_non_finite(zip(names, arrays, strict=True), self.prepared.calls)
            with torch.inference_mode(False):
                outputs = compilation.observe(arrays)
                self.publish(compilation.stream)
                return structured_outputs(compilation.captured, outputs)
        if not self.problem and self._add_variant(args, kwargs):
            return self(*args, **kwargs)
        return self.run_float(args, kwargs, change)

    def _add_variant(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if any(compilation.captured.state for compilation in self.compilations):
            raise QfuseError(
                f"{_listed([self.name])} keeps state, and is called in more than one way. Give it "
                "the same kind of arguments in every batch."
            )
        try:
            if len(self.compilations) == MAX_VARIANTS:
                raise NotExportable(f"It is called in more than {MAX_VARIANTS} ways.")
            compilation = self.prepared.capture(self.name, args, kwargs)
            arrays_for(compilation.captured, args, kwargs)
        except NotExportable as error:
            self.problem = str(error)[:1].upper() + str(error)[1:]
            return False
        self.compilations.append(compilation)
        self.follow_resets(compilation.stream)
        self.start_watching()
        return True


def _has_weights(module: nn.Module, *, recurse: bool = True) -> bool:
    """An interpreted script holds its weights as buffers."""
    tensors = [*module.parameters(recurse), *module.buffers(recurse)]
    return any(tensor.dim() > 1 and tensor.is_floating_point() for tensor in tensors)


def _listed(names: Sequence[str], limit: int = 8) -> str:
    more = f", and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(name or "forward" for name in names[:limit]) + more if names else "none"
