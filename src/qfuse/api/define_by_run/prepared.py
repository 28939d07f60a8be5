"""Calibration of a model whose Python runs."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from qfuse.api.batches import Call, Feeder, refuse_non_finite
from qfuse.api.define_by_run.calling import Caller, Graphs
from qfuse.api.define_by_run.library import Entry
from qfuse.api.define_by_run.module import StretchedModule
from qfuse.api.define_by_run.observing import Catalogue
from qfuse.api.module import CpuModule
from qfuse.compiler import NO_CALIBRATION, Compilation, in_batch
from qfuse.errors import QfuseError, warn
from qfuse.frontends.torch.borrowing import warn_of_training
from qfuse.frontends.torch.lazy import Host, Run, Tape
from qfuse.frontends.torch.models import as_module
from qfuse.ir import Node, Source
from qfuse.passes import journal
from qfuse.quantization.diagnosis import warn_of_shortcomings
from qfuse.recipe import Recipe

# Export patches PyTorch for the whole process while it traces.
_CALIBRATING = threading.RLock()


class PreparedStretches(CpuModule):
    """Gives the float result, and observes each stretch on the way."""

    def __init__(
        self, model: nn.Module, example: Call, recipe: Recipe, threads: int | None = None
    ) -> None:
        host = Host(model)
        super().__init__(getattr(host.module, "config", None))
        self.recipe = recipe
        self.notes: list[str] = []
        self._feeder = Feeder(model)
        self._caller = Caller(host)
        self._catalogue = Catalogue(host, recipe, threads)
        self._calls = 0
        self._used_weights: set[str] = set()
        self._left_to_torch: dict[tuple[str, str], None] = {}
        names = [*recipe.keep_float, *(rule.name for rule in recipe.rules if rule.name)]
        Recipe(keep_float=names).check_matches(_stand_ins(host))
        if any(module.training for module in model.modules()):
            warn_of_training()
        with _CALIBRATING:
            self._catalogue_all(host.rehearse(*example), example)
        # The quantized model starts from the state that the user's has, not from calibration's.
        self._pristine = host.clone(share_buffers=False)

    @property
    def compilations(self) -> list[Compilation]:
        """One for each stretch that holds layers."""
        return [s.compilation for s in self._catalogue.stretches if s.compilation is not None]

    @property
    def graph(self) -> Graphs:
        """The fused graphs with their `observe` nodes."""
        return Graphs(compilation.calibrator.graph for compilation in self.compilations)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _CALIBRATING:
            batch, self._calls = self._calls, self._calls + 1
            call = Call(*self._caller.arguments(args, kwargs))
            refuse_non_finite(self._feeder.named_tensors(call), batch, masks=())
            with in_batch(batch):
                run = self._caller.call(*call)
                self._catalogue_all(run, call, observe=True)
        return run.result

    def _catalogue_all(self, run: Run, call: Call, *, observe: bool = False) -> None:
        wider = _wider_tapes(self._caller.host, call, run)
        for tape in run.tapes:
            if self._caller.host.state.isdisjoint(tape.weights):
                stretch = self._catalogue.find(tape, wider)
                if stretch is not None and observe:
                    stretch.observe(tape)
                    self._used_weights.update(tape.weights)
        if observe:
            self._left_to_torch.update(dict.fromkeys(run.left_to_torch))

    def convert(self, threads: int | None = None) -> StretchedModule:
        if not self._calls:
            raise QfuseError(NO_CALIBRATION)
        host = self._caller.host
        seen = [stretch for stretch in self._catalogue.stretches if stretch.seen]
        nodes = [node for stretch in seen if stretch.captured for node in stretch.captured.walk()]
        self.recipe.check_matches([*nodes, *_stand_ins(host)])
        stages = [stretch.convert() if stretch.captured else {} for stretch in seen]
        entries = [Entry(s.template, g.get("lowered")) for s, g in zip(seen, stages, strict=True)]
        graphs = [entry.graph for entry in entries if entry.graph is not None]
        problems = [
            f"The stretch at {s.example.name} runs in PyTorch, in float: {s.problem}"
            for s in seen
            if s.problem and s.example.has_layers
        ]
        for problem in dict.fromkeys(problems):
            warn(problem)
        warn_of_shortcomings(graphs)
        for layer in self._unreached() if graphs else ():
            journal.record_uncalibrated(graphs[0], layer)
        metadata = {
            "qfuse.recipe": self.recipe.to_dict(),
            "qfuse.notes": [*self._notes(len(graphs)), *problems, *self.notes],
        }
        earlier = {
            stage: Graphs(graph[stage] for graph in stages if graph)
            for stage in ("captured", "fused", "qdq")
        }
        self._pristine.learn_state(host.state)
        fresh = self._pristine.clone()
        fresh.compiles = host.compiles
        return StretchedModule(fresh, entries, metadata, stages=earlier, threads=threads)

    def _unreached(self) -> Iterator[str]:
        """The layers whose weights no stretch has read."""
        host = self._caller.host
        used = {id(host.tensors[name]) for name in self._used_weights}
        ran = {module for _, module in self._left_to_torch}
        for name, module in host.modules.items():
            weights = {id(weight) for weight in module.parameters(False) if weight.dim() > 1}
            scripted = isinstance(module, torch.jit.ScriptModule)
            if weights and used.isdisjoint(weights) and name not in ran and not scripted:
                yield name or "the model"

    def _notes(self, graphs: int) -> Iterator[str]:
        yield (
            f"The model's Python runs, around {graphs} graphs. The multiply-adds count each graph "
            "once, however often a call runs it."
        )
        modules = self._caller.host.modules
        calls = [f"{op} in {where}" if where else op for op, where in self._left_to_torch]
        calls += [
            f"the TorchScript module {name}"
            for name, module in modules.items()
            if isinstance(module, torch.jit.ScriptModule)
            and not isinstance(modules[name.rpartition(".")[0]], torch.jit.ScriptModule)
        ]
        if calls:
            yield f"Between the graphs, PyTorch runs these in float: {', '.join(calls)}."


def prepare_stretches(
    model: Any, example: Call, recipe: Recipe, threads: int | None, cause: QfuseError
) -> PreparedStretches:
    """`cause` tells why the model is not one graph."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise QfuseError(
            f"{cause} Pass the nn.Module that it was made from, whose Python can run."
        ) from cause
    prepared = PreparedStretches(as_module(model), example, recipe, threads)
    prepared.notes.append(
        f"The model was captured as it ran. {str(cause)[:1].upper()}{str(cause)[1:]}"
    )
    return prepared


def _stand_ins(host: Host) -> list[Node]:
    """A node for each module, since a rule may name one on a branch that has not run yet."""
    return [Node("", (), (), sources=[Source("", name)]) for name in host.modules]


def _wider_tapes(host: Host, call: Call, run: Run) -> Callable[[Tape], Tape | None]:
    """Finds a tape's like in a call on twice the batch: steered down the same path, or not."""

    @functools.cache
    def tapes(steered: bool) -> Sequence[Tape]:
        try:
            return host.rehearse(*_doubled(call), run.answers if steered else ()).tapes
        except Exception:
            # The model takes no such batch.
            return ()

    def wider(tape: Tape) -> Tape | None:
        candidates = (other for steered in (True, False) for other in tapes(steered))
        return next((t for t in candidates if (t.key, t.place) == (tape.key, tape.place)), None)

    return wider


def _doubled(call: Call) -> tuple[Sequence[Any], Mapping[str, Any]]:
    arguments = [*call.args, *call.kwargs.values()]
    if isinstance(arguments[0], list) and len(arguments[0]) == 1:
        # A batch as a list of images.
        arguments[0] = arguments[0] * 2
    else:
        tensors = [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf) and leaf.dim()]
        arguments = tree_map(functools.partial(_twice, tensors[0].shape[:1]), arguments)
    named = dict(zip(call.kwargs, arguments[len(call.args) :], strict=True))
    return arguments[: len(call.args)], named


def _twice(batch: torch.Size, item: Any) -> Any:
    is_batched = isinstance(item, torch.Tensor) and item.shape[:1] == batch
    return torch.cat([item, item]) if is_batched else item
