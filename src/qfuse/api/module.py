"""The quantized model as a `torch.nn.Module`."""

from __future__ import annotations

import copy
import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from qfuse import format as file
from qfuse import passes, quantization
from qfuse.api.batches import Feeder
from qfuse.api.standing_in import (
    as_model_output,
    record_config,
    recorded_attribute,
    recorded_config,
    reset_methods,
    without_flags,
)
from qfuse.api.tensors import flat_inputs, structured_outputs
from qfuse.errors import QfuseError, held_warnings, warn
from qfuse.extras import require
from qfuse.format.pure_operators import is_allowed
from qfuse.frontends.torch import as_module, capture
from qfuse.frontends.torch.copying import evaluation_copy
from qfuse.ir import Graph, Record
from qfuse.quantization.lint import Finding, lint
from qfuse.recipe import Recipe
from qfuse.runtime import Model
from qfuse.runtime.generation import GENERATION
from qfuse.runtime.stream import Stream, reference_run

if TYPE_CHECKING:
    from qfuse.report import Report

Path = str | os.PathLike[str]


class CpuModule(nn.Module):
    """Has no parameters, but answers what code around a model commonly asks of it."""

    def __init__(self, config: Any = None) -> None:
        super().__init__()
        self.training = False
        if config is not None:
            self.config = config

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def to(self, *args: Any, **kwargs: Any) -> Self:
        device = _device(args, kwargs)
        if device.type != "cpu":
            raise QfuseError(
                f"A quantized model runs on the CPU, not on {device}. Leave it there: its inputs "
                "may be on any device."
            )
        return self

    def cuda(self, device: Any = None) -> Self:
        return self.to("cuda")


def _device(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> torch.device:
    """Where a call of `to` would move a module."""
    target = kwargs.get("device", args[0] if args else None)
    if isinstance(target, int):
        return torch.device("cuda", target)
    if isinstance(target, torch.Tensor):
        return target.device
    return torch.device(target if isinstance(target, str | torch.device) else "cpu")


class QuantizedModule(CpuModule):
    """Takes the float model's arguments, and gives its result from int8 kernels."""

    def __init__(
        self,
        graph: Graph,
        *,
        stages: Mapping[str, Graph] | None = None,
        threads: int | None = None,
        config: Any = None,
    ) -> None:
        if hasattr(config, "to_json_string"):
            record_config(graph, config)
        super().__init__(recorded_config(graph) if config is None else config)
        self.threads = threads
        self._adopt({**(stages or {}), "lowered": graph})

    def _adopt(self, graphs: dict[str, Graph]) -> None:
        self._start_runtime(graphs["lowered"])
        self.graph, self.graphs = graphs["lowered"], graphs

    def _start_runtime(self, graph: Graph) -> None:
        self._model = Model(graph, threads=self.threads)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._model.stream, args, kwargs)

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """The result from the plain reference operators: slow and obviously right.

        It starts from the present state, and leaves that as it is.
        """
        stream = Stream(self.graph, reference_run(self.graph), self._model.stream.state)
        return self._call(stream, args, kwargs)

    def _call(self, stream: Stream, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kwargs, as_tuple = without_flags(self.graph, kwargs) if kwargs else (kwargs, False)
        result = structured_outputs(self.graph, stream.run(flat_inputs(self.graph, args, kwargs)))
        if as_tuple:
            return tuple(result.values())
        return as_model_output(self.graph, result) if type(result) is Record else result

    def reset(self) -> None:
        """Goes back to the state that the model had when it was quantized."""
        self._model.reset()

    def session(self) -> Self:
        """A module that shares these weights, and starts a stream of its own."""
        session = self._shallow_copy()
        session._model = self._model.session()
        return session

    def _shallow_copy(self) -> Self:
        """It has none of this module's hooks."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self) | vars(CpuModule()))
        return twin

    def __getattr__(self, name: str) -> Any:
        """The float model's plain attributes, its own names for `reset`, and its `generate`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "graph" not in vars(self):
                raise
        if name in reset_methods(self.graph):
            return self.reset
        if GENERATION in self.metadata and name in (
            "generate",
            "generation_config",
            "can_generate",
        ):
            return getattr(self, f"_{name}")
        return recorded_attribute(self.graph, name)

    def _can_generate(self) -> bool:
        return True

    @functools.cached_property
    def _generation_config(self) -> Any:
        return require("qfuse.api.generation").generation_config(self.metadata[GENERATION])

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        """Hugging Face's `generate`, with its arguments and results."""
        generate = require("qfuse.api.generation").generate
        decoder = self._model.decoder(beside_torch=True)
        return generate(decoder, self._described, self.generation_config, *args, **kwargs)

    @functools.cached_property
    def _described(self) -> Any:
        return require("qfuse.api.generation").describe(self.graph)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the floats that go in and come out."""
        dtype: torch.dtype = getattr(torch, self.graph.signature.float_type)
        return dtype

    @property
    def metadata(self) -> dict[str, Any]:
        """Plain data that is saved with the model. Keys that start with `qfuse.` are taken."""
        return self.graph.metadata

    @property
    def recipe(self) -> Recipe:
        settings = self.metadata.get("qfuse.recipe", {})
        try:
            return Recipe(**settings)
        except TypeError:
            raise QfuseError("The model's recipe is damaged. Quantize and save it again.") from None

    def save(self, path: Path) -> None:
        """Writes a `.qf` file, whole or not at all."""
        file.write(path, [self.graph])
        if custom := self._custom_operators():
            warn(
                f"The model calls {', '.join(custom)}, which a file may not name on its own. "
                "Load it with qfuse.load(path, model=...), giving the float model."
            )

    def _to_bytes(self) -> bytes:
        return file.to_bytes([self.graph])

    def _custom_operators(self) -> list[str]:
        targets = {node.attrs["target"] for node in self.graph.walk() if node.op == "torch"}
        return sorted(target for target in targets if not is_allowed(target))

    def get_extra_state(self) -> torch.Tensor:
        """The saved file's bytes. Without them, `state_dict()` would silently be empty."""
        return torch.frombuffer(bytearray(self._to_bytes()), dtype=torch.uint8)

    def set_extra_state(self, state: torch.Tensor) -> None:
        custom = bool(self._custom_operators())
        graph = file.from_bytes(state.cpu().numpy().tobytes(), custom_operators=custom)[0][0]
        if graph.signature == self.graph.signature:
            graph.signature = self.graph.signature  # It knows the classes of the outputs.
        self._adopt({"lowered": graph})

    def lint(self) -> list[Finding]:
        """What could be faster or more accurate, each with a remedy."""
        return list(lint(self.graph))

    def report(self, *, model: Any = None, data: Any = None, inputs: Any = None) -> Report:
        """Each step's precision. With the float model and batches, also its error and time."""
        from qfuse.report import Comparison, build_report

        if model is None and data is None:
            return build_report([self.graph])
        if model is None or data is None:
            raise QfuseError("To measure each layer, the report needs both model= and data=.")
        model, comparison, seconds = as_module(model), None, 0.0
        stream = self._model.session().stream
        feeder, float_seconds = Feeder(model, inputs), float_timer(model)
        calls = feeder.calls(data)
        first = feeder.look_ahead(calls)
        for args, kwargs in itertools.chain(first, calls):
            if comparison is None:
                fused = passes.fuse(capture(model, *feeder.fullest(first)), self.recipe)
                comparison = Comparison(fused, self._model)
            arrays = flat_inputs(self.graph, args, kwargs)
            comparison.add(stream.arguments(arrays))
            if self.graph.state:
                stream.run(arrays)
            seconds += float_seconds(args, kwargs)
        if comparison is None:
            raise QfuseError("`data` holds no batches. Pass at least one.")
        return build_report([self.graph], [comparison], float_seconds=seconds / comparison.batches)

    def export_onnx(self, path: Path) -> None:
        """Writes the model as ONNX, in quantize/dequantize form."""
        require("qfuse.export.onnx").export_onnx(self.graph, path)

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
        arrays = None
        if isinstance(example, Mapping):
            arrays = flat_inputs(self.graph, (), example)
        elif example is not None:
            args = example if isinstance(example, tuple | list) else (example,)
            arrays = flat_inputs(self.graph, args, {})
        return require("qfuse.export.c").export_c(
            self.graph, folder, name, arrays, max_ram=max_ram, integer_outputs=integer_outputs
        )

    def extra_repr(self) -> str:
        names = ", ".join(param.name for param in self.graph.inputs)
        return f"inputs=({names}), int8_steps={sum(map(quantization.is_int8, self.graph.walk()))}"

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedModule:
        graph = self.graph.copy()
        graph.metadata = copy.deepcopy(graph.metadata, memo)
        config = copy.deepcopy(getattr(self, "config", None), memo)
        twin = QuantizedModule(graph, stages=self.graphs, threads=self.threads, config=config)
        twin._model.stream.state = self._model.stream.state
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        # The signature goes beside the bytes, since it knows the classes of the outputs.
        config, state = getattr(self, "config", None), self._model.stream.state
        return _unpickle, (self._to_bytes(), self.graph.signature, self.threads, config, state)


def _unpickle(
    data: bytes, signature: Any, threads: int | None, config: Any, state: Any = None
) -> QuantizedModule:
    (graph,), _ = file.from_bytes(data, custom_operators=True)
    graph.signature = signature
    module = QuantizedModule(graph, threads=threads, config=config)
    module._model.stream.state = state
    return module


def float_timer(model: Any) -> Callable[[Any, Any], float]:
    """Tells how long a copy of the float model takes for a call, whose arguments it leaves."""
    from qfuse.report.timing import median_seconds

    with held_warnings():
        module = evaluation_copy(as_module(model))

    def seconds(args: Any, kwargs: Any) -> float:
        with held_warnings(), torch.no_grad():
            return median_seconds(
                lambda args, kwargs: module(*args, **kwargs), lambda: copy.deepcopy((args, kwargs))
            )

    return seconds
