"""The quantized form of a model whose Python still runs."""

from __future__ import annotations

import copy
import dataclasses
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from qfuse import format as file
from qfuse import passes, quantization
from qfuse.api.batches import Feeder
from qfuse.api.define_by_run.calling import Caller, Graphs
from qfuse.api.define_by_run.library import Entry, Library, Visit
from qfuse.api.module import CpuModule, Path, QuantizedModule, float_seconds
from qfuse.errors import QfuseError, warn
from qfuse.frontends.torch.lazy import Host, Template, capture_tape
from qfuse.frontends.torch.models import as_module
from qfuse.ir import Graph
from qfuse.ops import Interpreter
from qfuse.passes import journal
from qfuse.quantization.lint import Finding, lint
from qfuse.runtime import Model
from qfuse.runtime.executor import run_fallback

if TYPE_CHECKING:
    from qfuse.report import Comparison, Report

_WARNING = threading.Lock()


class StretchedModule(QuantizedModule):
    """Runs a private copy of the model, and each calibrated stretch of it on int8 kernels."""

    graph: Graphs  # type: ignore[assignment]
    graphs: dict[str, Graphs]  # type: ignore[assignment]

    def __init__(
        self,
        host: Host,
        entries: Sequence[Entry],
        metadata: dict[str, Any],
        *,
        stages: Mapping[str, Graphs] | None = None,
        threads: int | None = None,
        code: str | None = None,
    ) -> None:
        CpuModule.__init__(self, getattr(host.module, "config", None))
        self.graph = Graphs(entry.graph for entry in entries if entry.graph is not None)
        self.graphs = {**(stages or {}), "lowered": self.graph}
        self.threads = threads
        self._caller, self._entries, self._metadata = Caller(host), list(entries), metadata
        self._code = code or host.code_digest()
        self._by_place = self._code == host.code_digest()
        self._models = {
            graph: Model(graph, threads=threads, beside_torch=True) for graph in self.graph
        }
        self._native = Library(entries, lambda g: self._models[g].executor.run, self._by_place)
        self._strays: set[str] = set()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(Visit(self._native), args, kwargs)

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """The result from the plain reference operators: slow and obviously right."""
        library = Library(self._entries, lambda g: Interpreter(g, run_fallback).run, self._by_place)
        return self._call(Visit(library), args, kwargs)

    def _call(self, visit: Visit, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        args, kwargs = self._caller.arguments(args, kwargs)
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, torch.Tensor) and leaf.isnan().any():
                raise QfuseError("An input holds NaN. Replace or remove it.")
        result = self._caller.call(args, kwargs, visit).result
        if visit.strays:
            with _WARNING:
                fresh = [name for name in visit.strays if name not in self._strays]
                self._strays.update(fresh)
            if fresh:
                warn(
                    f"The stretch at {', '.join(fresh)} runs in float. {visit.strays[fresh[0]]}. "
                    "To quantize it, calibrate on batches like this one too."
                )
        return result

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self._caller.host.float_type
        return dtype

    @property
    def metadata(self) -> dict[str, Any]:
        return self._metadata

    def save(self, path: Path) -> None:
        """Writes the graphs as a `.qf` file. The model's Python is not in it."""
        file.write(path, list(self.graph), self._extra())
        warn(
            "Part of this model runs as Python, which a file cannot hold. Load it with "
            "qfuse.load(path, model=...), giving the float model with the same weights."
        )

    def _extra(self) -> dict[str, Any]:
        host = self._caller.host
        return {
            "stretches": [
                {**dataclasses.asdict(template), "has_graph": graph is not None}
                for template, graph in self._entries
            ],
            "weights": host.weight_digests(),
            "state": sorted(host.state),
            "code": self._code,
            "compiles": host.compiles,
            "metadata": self._metadata,
        }

    def lint(self) -> list[Finding]:
        """What could be faster or more accurate. Paths met since calibration are among it."""
        findings = [finding for graph in self.graph for finding in lint(graph)]
        for graph in self.graph[:1]:
            since = dataclasses.replace(graph, metadata={})
            for name in sorted(self._strays):
                journal.record_uncalibrated(since, name)
            findings += lint(since)
        return list(dict.fromkeys(findings))

    def report(self, *, model: Any = None, data: Any = None, inputs: Any = None) -> Report:
        """Each step's precision. With the float model and batches, also its error and time."""
        from qfuse.report import build_report

        if (model is None) != (data is None):
            raise QfuseError("To measure each layer, the report needs both model= and data=.")
        comparisons, seconds = ([], None) if model is None else self._compare(model, data, inputs)
        report = build_report(self.graph, comparisons, self.metadata["qfuse.notes"], seconds)
        report.findings = self.lint()
        return report

    def _compare(self, model: Any, data: Any, inputs: Any) -> tuple[list[Comparison], float]:
        from qfuse.report import Comparison

        own = self._caller.host
        _check_weights(_host_of(model, own.state), own.weight_digests())
        comparisons: dict[Graph, Comparison] = {}
        seconds: list[float] = []
        for args, kwargs in Feeder(model, inputs).calls(data):
            visit = Visit(self._native, served=[])
            self._call(visit, args, kwargs)
            for (template, graph), tape in visit.served or ():
                assert graph is not None
                if graph not in comparisons:
                    fused = passes.fuse(capture_tape(tape, template), self.recipe)
                    comparisons[graph] = Comparison(fused, self._models[graph])
                comparisons[graph].add(template.arrays(tape))
            seconds.append(float_seconds(model, args, kwargs))
        if not seconds:
            raise QfuseError("`data` holds no batches. Pass at least one.")
        for comparison in comparisons.values():
            # A loop runs its stretch many times in one batch, and a branch not at all.
            comparison.batches = len(seconds)
        return list(comparisons.values()), sum(seconds) / len(seconds)

    def export_onnx(self, path: Path) -> None:
        _refuse_export("ONNX")

    def export_c(self, folder: Path, *, name: str = "model", example: Any = None) -> Any:
        _refuse_export("C")

    def extra_repr(self) -> str:
        int8_steps = sum(map(quantization.is_int8, self.graph.walk()))
        return f"stretches={len(self.graph)}, int8_steps={int8_steps}"

    def __deepcopy__(self, memo: dict[int, Any]) -> StretchedModule:
        host, metadata = self._caller.host.clone(), copy.deepcopy(self._metadata, memo)
        return StretchedModule(
            host, self._entries, metadata, stages=self.graphs, threads=self.threads, code=self._code
        )

    def get_extra_state(self) -> torch.Tensor:
        data = file.to_bytes(list(self.graph), self._extra())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    def set_extra_state(self, state: Any) -> None:
        """Takes the stretches of another quantization of the same float model."""
        saved = _Saved(*file.from_bytes(state.numpy().tobytes(), custom_operators=True))
        _check_weights(self._caller.host, saved.weights)
        loaded = saved.module(self._caller.host, threads=self.threads)
        vars(self).update({k: v for k, v in vars(loaded).items() if k not in vars(nn.Module())})

    def __reduce__(self) -> tuple[Any, ...]:
        data = file.to_bytes(list(self.graph), self._extra())
        return _unpickle, (data, self._caller.host, self.threads)


def _refuse_export(form: str) -> NoReturn:
    raise QfuseError(
        f"This model's Python decides what runs, so it cannot be exported as {form}. Write its "
        "branches and loops with torch.cond and torch.while_loop, or script it."
    )


def restore(
    graphs: Sequence[Graph], extra: Mapping[str, Any], model: Any, threads: int | None
) -> StretchedModule:
    """The module that `save` wrote, around a copy of the float model."""
    if model is None:
        raise QfuseError(
            "Part of this model runs as Python, which the file does not hold. Pass the float "
            "model too: qfuse.load(path, model=...)."
        )
    saved = _Saved(graphs, extra)
    host = _host_of(model, saved.state)
    _check_weights(host, saved.weights)
    host.compiles = bool(extra.get("compiles"))
    return saved.module(host, threads=threads)


def _unpickle(data: bytes, host: Host, threads: int | None) -> StretchedModule:
    return _Saved(*file.from_bytes(data, custom_operators=True)).module(host, threads=threads)


class _Saved:
    def __init__(self, graphs: Sequence[Graph], extra: Mapping[str, Any]) -> None:
        remaining = list(graphs)
        try:
            entries = [
                Entry(Template.from_dict(item), remaining.pop(0) if item["has_graph"] else None)
                for item in extra["stretches"]
            ]
            self.state = set(map(str, extra["state"]))
            self.weights = {str(name): str(digest) for name, digest in extra["weights"].items()}
            metadata = dict(extra["metadata"])
            metadata["qfuse.notes"] = list(map(str, metadata["qfuse.notes"]))
            code = str(extra["code"])
        except (AttributeError, LookupError, TypeError, ValueError):
            raise QfuseError("The file's list of stretches is damaged. Save it again.") from None
        self.module = functools.partial(
            StretchedModule, entries=entries, metadata=metadata, code=code
        )


def _host_of(model: Any, state: set[str]) -> Host:
    if not isinstance(model, nn.Module) or isinstance(model, CpuModule):
        raise QfuseError(f"`model` is a {type(model).__name__}. Pass the float nn.Module.")
    return Host(as_module(model), state)


def _check_weights(host: Host, expected: Mapping[str, str]) -> None:
    actual = host.weight_digests()
    for name in {**expected, **actual}:
        if actual.get(name) != expected.get(name):
            cause = "has other values in" if name in expected else "has an extra tensor,"
            raise QfuseError(
                f"`model` is not the model that was quantized: it "
                f"{cause if name in actual else 'lacks'} {name!r}. Pass the same model with the "
                "same weights, or quantize this one."
            )
