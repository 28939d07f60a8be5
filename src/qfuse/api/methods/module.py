"""The quantized form of a model that is used through its own methods."""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias, cast

import torch
from torch import nn

from qfuse import format as file
from qfuse import passes
from qfuse.api.batches import batches_of
from qfuse.api.methods.calls import Override, arrays_for, run_call
from qfuse.api.python_module import PythonModule, float_model
from qfuse.api.tensors import structured_outputs
from qfuse.errors import QfuseError, warn
from qfuse.frontends.torch import trees
from qfuse.frontends.torch.copying import sharing_copy
from qfuse.frontends.torch.lazy import Graphs
from qfuse.frontends.torch.models import runnable_copy
from qfuse.frontends.torch.parts import capture_part
from qfuse.frontends.torch.snapshots import Snapshot
from qfuse.frontends.torch.tensors import check_weights, digests, float_type
from qfuse.ir import Array, Branch, Graph
from qfuse.quantization.lint import Finding, lint
from qfuse.runtime import Model
from qfuse.runtime.stream import Run, Stream, reference_run

if TYPE_CHECKING:
    from qfuse.report import Comparison, Report

PARTS = "parts"
Driver: TypeAlias = Callable[[Any, Any], Any]


class Part(NamedTuple):
    """One way to call a submodule. If it `is_open`, calibration saw its Python run too."""

    name: str
    graph: Graph
    is_open: bool


class PartsModule(PythonModule):
    """Has the methods and attributes of a private copy of the model, whose parts run in int8."""

    def __init__(
        self,
        pristine: nn.Module,
        parts: Sequence[Part],
        metadata: dict[str, Any],
        *,
        stages: Mapping[str, Any] | None = None,
        threads: int | None = None,
        call: Driver | None = None,
    ) -> None:
        graphs = cast(Graph, Graphs((part.graph for part in parts), metadata))
        super().__init__(graphs, stages=stages, threads=threads)
        models = {p.graph: Model(p.graph, threads=threads, beside_torch=True) for p in parts}
        vars(self).update(_pristine=pristine, _parts=parts, _models=models, _driver=call)
        self._begin({})

    _pristine: nn.Module
    _parts: Sequence[Part]
    _models: dict[Graph, Model]
    _driver: Driver | None
    _host: _Host

    def _begin(self, settings: dict[str, Any]) -> None:
        vars(self)["_host"] = self._new_host(self._native, settings)

    def _native(self, graph: Graph) -> Run:
        return self._models[graph].executor.run

    def _new_host(self, engine: Callable[[Graph], Run], settings: dict[str, Any]) -> _Host:
        return _Host(sharing_copy(self._pristine), self._parts, engine, settings)

    def __getattr__(self, name: str) -> Any:
        if "_host" not in vars(self):
            return super().__getattr__(name)
        return getattr(self._host.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting such as `max_seq_length` must reach the methods that read it."""
        if "_host" in vars(self) and name not in vars(self):
            self._host.settings[name] = value
            setattr(self._host.model, name, value)
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self._host.model)})  # type: ignore[no-untyped-call]

    def __getitem__(self, key: Any) -> Any:
        return cast(Any, self._host.model)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(cast(Iterable[Any], self._host.model))

    def __len__(self) -> int:
        return len(cast(Any, self._host.model))

    def __bool__(self) -> bool:
        return True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._host.model(*args, **kwargs)

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """The result of a first call from the plain reference operators."""
        return self._new_host(reference_run, self._host.settings).model(*args, **kwargs)

    def reset(self) -> None:
        self._host.reset()

    def session(self) -> PartsModule:
        session = self._shallow_copy()
        session._begin(self._host.settings)
        return session

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, float_type(list(self._pristine.parameters())))
        return dtype

    def _to_bytes(self) -> bytes:
        extra = {
            PARTS: [{"module": part.name, "open": part.is_open} for part in self._parts],
            "weights": _digests(self._pristine),
            "metadata": self.metadata,
        }
        return file.to_bytes([part.graph for part in self._parts], extra)

    def set_extra_state(self, state: torch.Tensor) -> None:
        """Takes the parts of another quantization of the same float model."""
        loaded = _unpickle(state.cpu().numpy().tobytes(), self._pristine, self.threads)
        vars(self).update({k: v for k, v in vars(loaded).items() if k not in vars(nn.Module())})

    def lint(self) -> list[Finding]:
        return list(dict.fromkeys(finding for part in self._parts for finding in lint(part.graph)))

    def report(
        self, *, model: Any = None, data: Any = None, inputs: Any = None, call: Driver | None = None
    ) -> Report:
        """With the float model and batches, also errors and times. After `load` it needs `call`."""
        from qfuse.report import build_report

        if (model is None) != (data is None):
            raise QfuseError("To measure each layer, the report needs both model= and data=.")
        comparisons: list[Comparison] = []
        seconds = None
        if model is not None:
            batches = [b if inputs is None else inputs(b) for b in batches_of(data)]
            comparisons, seconds = self._compare(model, batches, call or self._driver)
        graphs = [part.graph for part in self._parts]
        return build_report(graphs, comparisons, self.metadata["qfuse.notes"], seconds)

    def _compare(
        self, model: Any, batches: list[Any], call: Driver | None
    ) -> tuple[list[Comparison], float]:
        from qfuse.report import Comparison
        from qfuse.report.timing import median_seconds

        if call is None:
            raise QfuseError("A file does not hold `call`. Pass it again: report(call=...).")
        if not batches:
            raise QfuseError("`data` holds no batches. Pass at least one.")
        plain = runnable_copy(float_model(model))
        check_weights(_digests(plain), _digests(self._pristine))
        comparisons: dict[Graph, Comparison] = {}

        def compare(part: Part, args: Any, kwargs: Any, arrays: list[Array]) -> None:
            if part.graph not in comparisons:
                fused = passes.fuse(capture_part(plain, part.name, args, kwargs), self.recipe)
                comparisons[part.graph] = Comparison(fused, self._models[part.graph])
            comparisons[part.graph].add(arrays)

        host = self._new_host(self._native, self._host.settings)
        for dispatcher in host.dispatchers:
            dispatcher.watch = compare
        for batch in batches:
            run_call(call, host.model, batch)
        for comparison in comparisons.values():
            comparison.batches = len(batches)
        seconds = [median_seconds(functools.partial(run_call, call, plain, b)) for b in batches]
        return list(comparisons.values()), sum(seconds) / len(batches)

    def _refuse_export(self, form: str) -> NoReturn:
        raise QfuseError(
            f"A model that was quantized with call= runs its own Python, so it cannot be exported "
            f"as {form}. Quantize the submodule that you need on its own, and export that."
        )

    def extra_repr(self) -> str:
        names = ", ".join(dict.fromkeys(part.name or "forward" for part in self._parts))
        return f"{type(self._pristine).__name__}, parts=({names})"

    def __deepcopy__(self, memo: dict[int, Any]) -> PartsModule:
        twin = self.session()
        graphs = Graphs(cast(Graphs, self.graph), copy.deepcopy(self.metadata, memo))
        vars(twin).update(graph=graphs, graphs={**self.graphs, "lowered": graphs})
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._to_bytes(), self._pristine, self.threads, self._host.settings)


class _Host:
    """One stream: a copy of the model with state of its own, and graphs for its parts."""

    def __init__(
        self,
        model: nn.Module,
        parts: Sequence[Part],
        engine: Callable[[Graph], Run],
        settings: Mapping[str, Any],
    ) -> None:
        self.model, self.settings = model, dict(settings)
        variants = defaultdict(list)
        for part in parts:
            variants[part.name].append((part, Stream(part.graph, engine(part.graph))))
        self.dispatchers = [
            _Dispatcher(name, model.get_submodule(name), found) for name, found in variants.items()
        ]
        self._start = Snapshot(model)
        self.reset()

    def reset(self) -> None:
        self._start.restore()
        for dispatcher in self.dispatchers:
            dispatcher.start_watching()
        for name, value in self.settings.items():
            setattr(self.model, name, value)
        for dispatcher in self.dispatchers:
            for _, stream in dispatcher.variants:
                stream.reset()


class _Dispatcher(Override):
    """Runs the graph that was captured for such a call, or else the float module."""

    def __init__(self, name: str, module: nn.Module, variants: list[tuple[Part, Stream]]) -> None:
        super().__init__(name, module)
        self.variants = variants
        self.watch: Callable[[Part, Any, Any, list[Array]], None] | None = None
        self._warned = variants[0][0].is_open
        for _, stream in variants:
            self.follow_resets(stream)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        problem = change = self.change(part.graph for part, _ in self.variants)
        for part, stream in () if change else self.variants:
            try:
                arrays = arrays_for(part.graph, args, kwargs)
            except QfuseError as error:
                if part.graph.state:
                    raise
                problem = f"{error} To quantize it, make `call` reach it in this way too."
                continue
            if self.watch is not None:
                self.watch(part, args, kwargs, stream.arguments(arrays))
            if _lacks_classes(part.graph.signature.result) and not part.graph.state:
                self._learn_classes(part.graph, args, kwargs)
            outputs = stream.run(arrays)
            self.publish(stream)
            return structured_outputs(part.graph, outputs)
        if not self._warned:
            self._warned = True
            warn(f"{self.name or 'The model'} runs in float for this call. {problem}")
        return self.run_float(args, kwargs, change)

    def _learn_classes(self, graph: Graph, args: Any, kwargs: Any) -> None:
        """A file holds no classes, but the code around the part expects its own."""
        with torch.no_grad():
            result = trees.describe(self.run_float(args, kwargs), [])
        if result != graph.signature.result:
            raise QfuseError(
                f"{self.name or 'The model'} gives a result of another form than when it was "
                "quantized. Pass the same model, or quantize this one."
            )
        graph.signature = replace(graph.signature, result=result)


def _lacks_classes(tree: Any) -> bool:
    if not isinstance(tree, Branch):
        return False
    return (tree.kind == "record" and tree.build is None) or any(map(_lacks_classes, tree.children))


def _digests(model: nn.Module) -> dict[str, str]:
    """A script's weights are buffers. Another model's buffers may be state."""
    return digests(dict(model.named_parameters()) or dict(model.named_buffers()))


def restore(
    graphs: Sequence[Graph], extra: Mapping[str, Any], model: Any, threads: int | None
) -> PartsModule:
    """The module that `save` wrote, around a copy of the float model."""
    pristine = runnable_copy(float_model(model))
    try:
        pairs = zip(extra[PARTS], graphs, strict=True)
        parts = [Part(str(item["module"]), graph, bool(item["open"])) for item, graph in pairs]
        weights = {str(name): str(digest) for name, digest in extra["weights"].items()}
        notes = list(map(str, extra["metadata"]["qfuse.notes"]))
        check_weights(_digests(pristine), weights)
        for part in parts:
            pristine.get_submodule(part.name)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise QfuseError("The file's list of parts is damaged. Save it again.") from None
    metadata = {**extra["metadata"], "qfuse.notes": notes}
    return PartsModule(pristine, parts, metadata, threads=threads)


def _unpickle(
    data: bytes, model: nn.Module, threads: int | None, settings: dict[str, Any] | None = None
) -> PartsModule:
    module = restore(*file.from_bytes(data, custom_operators=True), model, threads)
    module._begin(settings or {})
    return module
